"""A forked child gets threads of its own."""

import subprocess
import sys

PROGRAM = """
import asyncio, os, signal, time
from treadle.concurrency.threads import background_loop
from treadle.concurrency.flow import aside, finish

def work():
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), background_loop()).result()
    return finish(aside(os.getpid))

work()
time.sleep(0.1)  # so that the pool counts its thread as idle
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(work() != os.getpid())
assert os.waitpid(child, 0)[1] == 0
"""


def test_background_work_runs_in_a_forked_child():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
