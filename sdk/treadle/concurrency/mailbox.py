"""A queue from any threads to one flow."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    """Putting is an append. A reader that wants only the whole is not woken for each item."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: list[Item] = []
        self._error: BaseException | None = None
        self._over = False
        self._wake: Callable[[], None] | None = None
        self._wake_for_each = False

    def put(self, item: Item, last: bool = False) -> None:
        with self._lock:
            if self._over:
                return
            self._items.append(item)
            self._over = last
            if not (last or self._wake_for_each):
                return
            wake, self._wake = self._wake, None
        if wake:
            wake()

    def fail(self, error: BaseException) -> None:
        with self._lock:
            if self._over:
                return
            self._error, self._over = error, True
            wake, self._wake = self._wake, None
        if wake:
            wake()

    def when_ready(self, wake: Callable[[], None], each: bool) -> None:
        """Call `wake` once, from any thread: when the last item has come or, with `each`, any has."""
        with self._lock:
            if not (self._over or (each and self._items)):
                self._wake, self._wake_for_each = wake, each
                return
        wake()

    @property
    def exhausted(self) -> bool:
        """Whether the last item has been taken."""
        with self._lock:
            return self._over and not self._items and not self._error

    def drain(self) -> list[Item]:
        """What has arrived. A failure is raised once everything before it has been taken."""
        with self._lock:
            items, self._items = self._items, []
            if not items and self._error:
                raise self._error
        return items
