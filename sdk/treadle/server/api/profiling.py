"""A torch profiler trace of whatever the models are doing."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from tempfile import TemporaryDirectory

from treadle.server.http.errors import HttpError
from treadle_engine import compute_thread

MAX_SECONDS = 30

_profiler = threading.Lock()  # a process has one


async def trace(seconds: float) -> bytes:
    if not _profiler.acquire(blocking=False):
        raise HttpError(409, "a trace is already being taken")
    # Shielded, so that a client that leaves cannot leave the profiler on.
    return await asyncio.shield(asyncio.to_thread(_trace, seconds))


def _trace(seconds: float) -> bytes:
    try:
        from torch.profiler import profile

        # The CPU kernels are not torch ops, and show only as calls from Python.
        profiler = profile(with_stack=True)
        _on_compute_thread(profiler.start)  # it records the ops of the thread that starts it
        time.sleep(seconds)
        _on_compute_thread(profiler.stop)
        with TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            profiler.export_chrome_trace(str(path))
            return path.read_bytes()
    finally:
        _profiler.release()


def _on_compute_thread(work: Callable[[], object]) -> None:
    done: Future[object] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    compute_thread.start()
    compute_thread.post(run)
    done.result()
