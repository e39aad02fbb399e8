"""A cache for results that are slow to make, in which callers that want the same result share the work."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from treadle_multimodal.io.memo import ContentCache
from treadle_types.errors import ServerError

Result = TypeVar("Result")

POLL_SECONDS = 0.1  # between calls of `cancelled`, during a wait


def check_cancelled(cancelled: Callable[[], bool]) -> None:
    if cancelled():
        raise ServerError("the request was cancelled")


class ResultCache(Generic[Result]):
    """Keeps results up to `budget` bytes, as `size_of` counts them."""

    def __init__(self, budget: int, size_of: Callable[[Result], int]) -> None:
        self._memo, self._size_of = ContentCache(budget), size_of
        self._making: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Result], cancelled: Callable[[], bool]) -> Result:
        """The cached result, or that of `make`. If `make` raises, the next caller that waits runs its own."""
        with self._lock:
            making = self._making.setdefault(key, threading.Semaphore())
        while not making.acquire(timeout=POLL_SECONDS):
            check_cancelled(cancelled)
        try:
            result: Result | None = self._memo.get(key)
            if result is None:
                result = make()
                self._memo.put(key, result, self._size_of(result))
            return result
        finally:
            making.release()
