"""A queue from any threads to one flow."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    """A thread-safe queue that wakes its reader by a callback, for each item or only for the last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: list[Item] = []
        self._error: BaseException | None = None
        self._finished = False
        self._wake: Callable[[], None] | None = None
        self._wake_on_each_item = False

    def put(self, item: Item, last: bool = False) -> None:
        """Add an item. After the `last` one or a failure, further items are ignored."""
        with self._lock:
            if self._finished:
                return
            self._items.append(item)
            self._finished = last
            if not (last or self._wake_on_each_item):
                return
            wake, self._wake = self._wake, None
        if wake:
            wake()

    def fail(self, error: BaseException) -> None:
        """End the queue with an error, which `drain` raises."""
        with self._lock:
            if self._finished:
                return
            self._error, self._finished = error, True
            wake, self._wake = self._wake, None
        if wake:
            wake()

    def when_ready(self, wake: Callable[[], None], each: bool) -> None:
        """Call `wake` once, from any thread: when the last item has come or, with `each`, any has."""
        with self._lock:
            if not (self._finished or (each and self._items)):
                self._wake, self._wake_on_each_item = wake, each
                return
        wake()

    @property
    def exhausted(self) -> bool:
        """Whether the last item has been taken."""
        with self._lock:
            return self._finished and not self._items and not self._error

    def drain(self) -> list[Item]:
        """Take all the items that have arrived. A failure is raised once the items before it have been taken."""
        with self._lock:
            items, self._items = self._items, []
            if not items and self._error:
                raise self._error
        return items
