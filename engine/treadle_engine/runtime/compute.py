"""The one thread of a process that steps every loaded model.

The native kernels' thread pool takes every core and runs one op at a time, so a second thread could only wait for it.
"""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from time import monotonic
from typing import Protocol, TypeVar

T = TypeVar("T")

UNWINDING_SECONDS = 10  # an interrupted load that takes longer to stop is waiting on the network, not in a kernel

_log = logging.getLogger("treadle.engine")


class Steppable(Protocol):
    """Work that the compute thread runs a step at a time: a model's runner, batcher or encoder."""

    def step(self) -> bool:
        """Do a little work. False when there was none."""

    def close(self) -> None: ...


class ComputeThread:
    """Runs posted calls between steps, and gives each busy `Steppable` equal time. It keeps no idle one alive."""

    def __init__(self) -> None:
        self._reset()
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.stopped = False
        self._calls: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.began: float | None = None  # when the current step or call started
        self._busy: dict[Steppable, float] = {}  # seconds of compute time used by each
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def post(self, call: Callable[[], object]) -> None:
        """Queue a call for the compute thread. It never blocks or locks, so a finalizer may call it."""
        self._calls.put(call)

    def finish(self, call: Callable[[], object]) -> None:
        """Post a call and wait for it. On the compute thread itself, it runs once the current step is over."""
        if self.stopped or self._thread is None:
            call()
            return
        self.post(call)
        if threading.current_thread() is not self._thread:
            done = threading.Event()
            self.post(done.set)
            done.wait()

    def start(self) -> None:
        with self._starting:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="treadle-compute", daemon=True)
                thread.start()
                self._thread = thread

    def wake(self, worker: Steppable) -> None:
        """Step a worker until it has nothing to do. Call this only on the compute thread."""
        if worker not in self._busy:  # time spent idle earns no credit
            self._busy[worker] = min(self._busy.values(), default=0.0)

    def stalled_for(self) -> float:
        """Seconds that the step or call under way has taken; 0 when there is none. Safe on any thread."""
        began = self.began
        return 0.0 if began is None else monotonic() - began

    def _run(self) -> None:
        while not self.stopped:
            try:
                self._turn()
            except BaseException:  # workers catch their own failures; any other must not stop the thread
                _log.exception("unexpected failure on the compute thread")
        for worker in list(self._busy):
            worker.close()

    def _turn(self) -> None:
        busy = self._busy
        if not busy or not self._calls.empty():
            self.began = None
            call = self._calls.get()
            self.began = monotonic()
            call()
            return
        worker = min(busy, key=busy.__getitem__)
        self.began = began = monotonic()
        try:
            working = worker.step()
        except BaseException:  # its state may be corrupt, so close it; another step would fail the same way
            del busy[worker]
            self.post(worker.close)
            raise
        busy[worker] += monotonic() - began
        if not working:
            del busy[worker]

    def _stop(self) -> None:
        """Stop the thread at exit, since a daemon thread frozen inside a kernel would abort the process."""
        if self._thread is not None:
            self.post(lambda: setattr(self, "stopped", True))
            self._thread.join()
        self.stopped = True


compute_thread = ComputeThread()


def run_loader(work: Callable[[], T]) -> T:
    """Run a load on a thread of its own, which Ctrl-C and the interpreter's exit interrupt.

    torch keeps state for each thread: the caller's modes must not reach the model's buffers, and the OpenMP team that
    quantizes the weights should end with the load.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            if not result.done():
                result.set_exception(error)

    def interrupt() -> None:
        """Stop the load, which would otherwise go on unseen and abort the process at exit."""
        if loader.ident is not None and not result.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(loader.ident), ctypes.py_object(SystemExit))
            wait([result], UNWINDING_SECONDS)

    loader = threading.Thread(target=run, name="treadle-load", daemon=True)
    atexit.register(interrupt)
    try:
        loader.start()
        return result.result()
    finally:
        atexit.unregister(interrupt)
        interrupt()
