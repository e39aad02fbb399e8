"""A forked child gets threads of its own, and never waits for those of its parent."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import asyncio, os, signal, time
from treadle.concurrency.threads import background_loop
from treadle.concurrency.flow import in_thread, finish

def work():
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), background_loop()).result()
    return finish(in_thread(os.getpid))

work()
time.sleep(0.1)  # so that the pool counts its thread as idle
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(work() != os.getpid())
assert os.waitpid(child, 0)[1] == 0
"""
OPEN_STREAMS = """
import asyncio, os, signal, threading
import treadle.session
from tests.sdk.held import Held, echo, say
from treadle import LLM, AsyncLLM, ModelError

model = Held(lambda job: say(job, "Hello"))
stream, later = LLM(model).stream("a"), AsyncLLM(model).stream("b")
results = LLM(Held(lambda job: job.text == "c" and echo(job))).map(["c", "d"])
next(stream), next(results), asyncio.run(anext(later))
model.jobs[0].on_cancel(lambda: os._exit(3))  # a remote job's would cut the connection that the parent reads
treadle.session.open_core = lambda *_: threading.Event().wait()
loading = AsyncLLM("slow")

if not (child := os.fork()):
    signal.alarm(30)
    calls = [lambda: list(stream), lambda: stream.reply, lambda: list(results), lambda: asyncio.run(anext(later))]
    for call in [*calls, lambda: asyncio.run(loading.chat("e")), lambda: loading.info]:
        try:
            call()
        except ModelError as error:
            assert "create the LLM in each worker" in str(error)
        else:
            os._exit(1)
    stream.close()
    asyncio.run(loading.close())
    model.jobs[0].cancel()
    os._exit(0)
model.jobs[0].on_cancel(lambda: None)
echo(model.jobs[0])
assert os.waitpid(child, 0)[1] == 0 and stream.reply.text == "Helloa"
"""


def test_work_begun_before_a_fork_fails_at_once_in_the_child():
    subprocess.run([sys.executable, "-c", OPEN_STREAMS], check=True, cwd=Path(__file__).parents[2])


def test_background_work_runs_in_a_forked_child():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
