"""Runs a slow grammar's work off the compute thread, so that only its own request waits for it."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from time import thread_time
from types import TracebackType

from treadle_engine.grammar.limits import GrammarLimits, compiling
from treadle_engine.runtime import compute
from treadle_types.system.threads import ThreadPool

SLOW_SECONDS = 0.005  # of processor time, for one token
DECAY = 0.9  # of that estimate, with each token
WAIT_SECONDS = 0.001  # for work that is expected to be quick, so that its sequences miss no step

Work = Callable[[], object]
Then = Callable[[BaseException | None], None]

_pool = ThreadPool(8, "treadle-masks")
_working: set[GrammarWork] = set()  # each on a thread of the pool
os.register_at_fork(after_in_child=_working.clear)


class GrammarWork:
    """One request's grammar work. It takes at most one thread, however many choices the request has.

    As a context manager it times work that is done on the compute thread. Only that thread may call it.
    """

    def __init__(self, unbounded: bool) -> None:
        """`unbounded` means that the matcher has no limit on its work, so it always runs in the background."""
        self._unbounded = unbounded
        self._seconds = self._began = 0.0
        self._queued: deque[tuple[Work, Then]] = deque()
        self._running: Future[None] | None = None
        self._closed = False

    @property
    def in_background(self) -> bool:
        return self._unbounded or self._seconds > SLOW_SECONDS

    def __enter__(self) -> None:
        self._began = thread_time()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._record(thread_time() - self._began)

    def add(self, work: Work, callback: Then) -> None:
        """`work` runs on another thread, and `callback` on the compute thread, with the error if there was one."""
        self._queued.append((work, callback))

    def start(self) -> list[Future[None]]:
        """Start the queued work. Returns its future if it should be quick enough to wait for."""
        if self._running or not self._queued:
            return []
        tasks, self._queued = self._queued, deque()
        self._running = _pool.submit(self._run, tasks)
        return [self._running] if self._seconds * len(tasks) < WAIT_SECONDS else []

    def close(self) -> None:
        self._closed = True
        self._queued.clear()

    def _record(self, seconds: float) -> None:
        self._seconds = max(seconds, DECAY * self._seconds)

    def _run(self, tasks: deque[tuple[Work, Then]]) -> None:
        _working.add(self)
        while tasks and not self._closed:
            (work, callback), began, failure = tasks.popleft(), thread_time(), None
            try:
                with compiling(GrammarLimits()):  # with a deadline set, the grammar code releases the GIL often
                    work()
            except BaseException as error:  # a panic in a matcher's Rust is no Exception
                failure = error
            self._record(thread_time() - began)
            compute.compute_thread.post(partial(callback, failure))
        _working.discard(self)
        compute.compute_thread.post(self._start_next)

    def _start_next(self) -> None:
        self._running = None
        self.start()


def busy_threads() -> int:
    """How many threads are doing grammar work at this moment."""
    return len(_working)


def start_all(works: set[GrammarWork]) -> None:
    if quick := [future for work in works for future in work.start()]:
        wait(quick, WAIT_SECONDS)
