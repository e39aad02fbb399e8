"""Flows: logic written once, that runs under a blocking caller and under asyncio alike.

A flow is a generator that never blocks. It yields a `Wait` when it cannot go on, yields anything else to hand it to
its reader, and returns its result. Closing it, as Ctrl-C or a cancelled task does, runs its `finally` blocks, and
those cancel its work. A flow may be resumed before what it waits for is ready, and then yields a `Wait` again.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ClassVar, Generic, Self, TypeVar
from weakref import WeakKeyDictionary

from treadle.concurrency.mailbox import Mailbox
from treadle_types.errors import RequestError
from treadle_types.system.forks import OwningProcess
from treadle_types.system.threads import ThreadPool

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(slots=True)
class Wait:
    subscribe: Callable[[Callable[[], None]], object]  # arranges one call of its argument, from any thread
    status: str = ""  # how far the work has come, for a display of progress
    wake_at: float | None = None  # a `time.monotonic()` at which to resume the flow in any case
    shares_terminal: bool = False  # whether the caller's own code is running, which may print or prompt

    def no_later_than(self, moment: float) -> Wait:
        return self if self.wake_at is not None and self.wake_at <= moment else replace(self, wake_at=moment)

    @property
    def seconds_left(self) -> float | None:
        return None if self.wake_at is None else min(max(self.wake_at - time.monotonic(), 0), threading.TIMEOUT_MAX)


Flow = Generator[Item | Wait, None, Result]

_workers = ThreadPool(8, "treadle-io")


def until(future: Future[Result], status: str = "", shares_terminal: bool = False) -> Generator[Wait, None, Result]:
    if not future.done():
        done: Mailbox[None] = Mailbox()
        future.add_done_callback(lambda _: done.put(None, last=True))
        while True:
            yield Wait(partial(done.when_ready, each=False), status, shares_terminal=shares_terminal)
            if future.done():
                break
    return future.result()


def in_thread(work: Callable[..., Result], *arguments: Any) -> Generator[Wait, None, Result]:
    """Do blocking work on another thread."""
    future = _workers.submit(work, *arguments)
    try:
        return (yield from until(future))
    finally:
        future.cancel()


class _Reader(Generic[Item, Result]):
    def __init__(self, flow: Flow[Item, Result]) -> None:
        self._flow = flow
        self._result: list[Result] = []
        self._error: BaseException | None = None
        self._over = False
        self._process: OwningProcess | None = None  # the one that began to read

    def _check_process(self) -> None:
        """A forked child has none of the threads that would wake a flow that its parent began."""
        if self._process is None:
            self._process = OwningProcess()
        elif not self._over:
            self._process.check()

    @property
    def _is_inherited(self) -> bool:
        return self._process is not None and not self._process.is_current

    def _advance(self) -> Item | Wait | None:
        """The flow's next item, or None at its end."""
        if self._over:
            return None
        try:
            return next(self._flow)
        except StopIteration as stop:
            self._result.append(stop.value)
            self._over = True
            return None
        except BaseException as error:
            self._error, self._over = error, True
            raise

    def _close(self) -> None:
        self._flow.close()
        self._over = True

    def _outcome(self) -> Result:
        if self._result:
            return self._result[0]
        raise self._error or RequestError("the stream has no reply, as it was not read to its end")


class Stream(_Reader[Item, Result]):
    """Iterate over it, then read `.reply`. Leaving its `with` block, or dropping it, cancels what is left."""

    def __init__(self, flow: Flow[Item, Result]) -> None:
        super().__init__(flow)
        self._turn = threading.RLock()  # another thread may close it
        self._woken: SimpleQueue[None] = SimpleQueue()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        self._check_process()
        try:
            while True:
                with self._turn:
                    item = self._advance()
                if not isinstance(item, Wait):
                    break
                item.subscribe(partial(self._woken.put, None))
                with suppress(Empty):
                    self._woken.get(timeout=item.seconds_left)
        except BaseException:
            self.close()
            raise
        if item is None:
            raise StopIteration
        return item

    @property
    def reply(self) -> Result:
        """The whole reply. Reads whatever is left of the stream first."""
        for _ in self:
            pass
        return self._outcome()

    def close(self) -> None:
        if self._is_inherited:  # a thread of the parent may have held the lock
            return
        with self._turn:
            self._close()
        self._woken.put(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Reader[Item, Result]):
    """`Stream`, for `async for` and `async with`."""

    _waiting: asyncio.Future[None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        self._check_process()
        try:
            while isinstance(item := self._advance(), Wait):
                loop = asyncio.get_running_loop()
                self._waiting = loop.create_future()
                wake = partial(_Bell.of(loop).ring, self._waiting)
                item.subscribe(wake)
                seconds = item.seconds_left
                timer = None if seconds is None else loop.call_later(seconds, wake)
                try:
                    await self._waiting
                finally:
                    if timer:
                        timer.cancel()
        except BaseException:
            self._close()
            raise
        if item is None:
            raise StopAsyncIteration
        return item

    @property
    def reply(self) -> Result:
        """The whole reply, once the stream has been read to its end."""
        return self._outcome()

    async def aclose(self) -> None:
        self._close()
        if self._waiting and not self._waiting.done():  # another task is reading
            self._waiting.set_result(None)

    close = aclose

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class _Bell:
    """Wakes a loop's waiting streams. One step feeds many streams, and costs the model's thread one system call."""

    _all: ClassVar[WeakKeyDictionary[asyncio.AbstractEventLoop, _Bell]] = WeakKeyDictionary()

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._due: list[asyncio.Future[None]] = []

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop) -> _Bell:
        return cls._all.get(loop) or cls._all.setdefault(loop, cls())

    def ring(self, waiter: asyncio.Future[None]) -> None:
        with self._lock:
            self._due.append(waiter)
            if len(self._due) > 1:
                return
        with suppress(RuntimeError):  # the loop has closed, and nobody is left to wake
            waiter.get_loop().call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        with self._lock:
            due, self._due = self._due, []
        for waiter in due:
            if not waiter.done():
                waiter.set_result(None)


def finish(flow: Flow[Any, Result]) -> Result:
    with closing(flow):
        return Stream(flow).reply


async def finish_async(flow: Flow[Any, Result]) -> Result:
    async with AsyncStream(flow) as stream:
        async for _ in stream:
            pass
        return stream.reply
