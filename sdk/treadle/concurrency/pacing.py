"""Keeps long Python work on one thread from starving the others.

The model's thread needs the GIL many times in a step, and each time it waits for a busy thread to be interrupted. So
loops over a large request call `pace`, which sleeps for most of the time while anyone else needs the process.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

PACED_TIME_SHARE = 0.25  # for all paced work together
WORK_SECONDS = 0.002  # between two sleeps
CALLS_PER_CHECK = 32  # reading a thread's clock is a system call


class _Pacer:
    def __init__(self, request_count: Callable[[], int]) -> None:
        self._request_count, self._calls, self._last_check = request_count, 0, time.thread_time()

    def pace(self, check_now: bool) -> None:
        self._calls += 1
        is_due = check_now or self._calls % CALLS_PER_CHECK == 0
        if is_due and (worked := time.thread_time() - self._last_check) >= WORK_SECONDS:
            if self._request_count() > len(_active):
                time.sleep(worked * (len(_active) / PACED_TIME_SHARE - 1))
            self._last_check = time.thread_time()


_active: set[_Pacer] = set()
_current: ContextVar[_Pacer | None] = ContextVar("pacer", default=None)


@contextmanager
def paced(request_count: Callable[[], int]) -> Iterator[None]:
    """Makes `pace` take effect in this thread. `request_count` gives the requests under way, paced ones included."""
    pacer = _Pacer(request_count)
    token = _current.set(pacer)
    _active.add(pacer)
    try:
        yield
    finally:
        _active.discard(pacer)
        _current.reset(token)


def pace(check_now: bool = False) -> None:
    """Call it for each item of a loop whose length a client decides. Outside `paced` it does nothing.

    `check_now` is for items that take long.
    """
    if pacer := _current.get():
        pacer.pace(check_now)
