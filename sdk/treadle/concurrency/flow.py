"""Flows: logic written once, that runs under a blocking caller and under asyncio alike.

A flow is a generator that never blocks. It yields a `Wait` when it cannot go on, yields anything else to hand it to
its reader, and returns its result. Closing it, as Ctrl-C or a cancelled task does, runs its `finally` blocks, and
those cancel its work. A flow may be resumed before what it waits for is ready, and then yields a `Wait` again.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Generator, Iterable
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
Converted = TypeVar("Converted")


@dataclass(slots=True)
class Wait:
    """What a flow yields when it cannot continue yet. It says when to resume the flow."""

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
Task = Generator[Wait, None, Result]  # a flow with no items; `yield from` it as you would `await` a coroutine

_thread_pool = ThreadPool(8, "treadle-io")


def flat_map(
    flow: Flow[Item, Result], convert: Callable[[Item | Wait], Iterable[Converted | Wait]]
) -> Flow[Converted, Result]:
    """The flow with each item and wait replaced by what `convert` gives for it. Closing this one closes `flow`."""
    with closing(flow):
        while True:
            try:
                item = next(flow)
            except StopIteration as stop:
                result: Result = stop.value
                return result
            yield from convert(item)


def until(future: Future[Result], status: str = "", shares_terminal: bool = False) -> Task[Result]:
    """Wait for a future, and return its result."""
    if not future.done():
        done: Mailbox[None] = Mailbox()
        future.add_done_callback(lambda _: done.put(None, last=True))
        while True:
            yield Wait(partial(done.when_ready, each=False), status, shares_terminal=shares_terminal)
            if future.done():
                break
    return future.result()


def in_thread(
    work: Callable[..., Result], *arguments: Any, pool: ThreadPool = _thread_pool, status: str = ""
) -> Task[Result]:
    """Do blocking work on another thread."""
    future = pool.submit(work, *arguments)
    try:
        return (yield from until(future, status))
    finally:
        future.cancel()


class _BaseStream(Generic[Item, Result]):
    """Steps a flow and keeps its result or error, for `Stream` and `AsyncStream`."""

    def __init__(self, flow: Flow[Item, Result]) -> None:
        self._flow = flow
        self._result: list[Result] = []
        self._error: BaseException | None = None
        self._finished = False
        self._process: OwningProcess | None = None  # the one that began to read

    def _check_process(self) -> None:
        """A forked child has none of the threads that would wake a flow that its parent began."""
        if self._process is None:
            self._process = OwningProcess()
        elif not self._finished:
            self._process.check()

    @property
    def _is_inherited(self) -> bool:
        return self._process is not None and not self._process.is_current

    def _advance(self) -> Item | Wait | None:
        """The flow's next item, or None at its end."""
        if self._finished:
            return None
        try:
            return next(self._flow)
        except StopIteration as stop:
            self._result.append(stop.value)
            self._finished = True
            return None
        except BaseException as error:
            self._error, self._finished = error, True
            raise

    def _close(self) -> None:
        self._flow.close()
        self._finished = True

    def _result_or_raise(self) -> Result:
        if self._result:
            return self._result[0]
        raise self._error or RequestError("the stream has no reply, as it was not read to its end")


class Stream(_BaseStream[Item, Result]):
    """Runs a flow as a blocking iterator. Leaving its `with` block, or dropping it, cancels the rest."""

    def __init__(self, flow: Flow[Item, Result]) -> None:
        super().__init__(flow)
        self._lock = threading.RLock()  # another thread may close it
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        self._check_process()
        try:
            while True:
                with self._lock:
                    item = self._advance()
                if not isinstance(item, Wait):
                    break
                item.subscribe(partial(self._wakeups.put, None))
                with suppress(Empty):
                    self._wakeups.get(timeout=item.seconds_left)
        except BaseException:
            self.close()
            raise
        if item is None:
            raise StopIteration
        return item

    @property
    def reply(self) -> Result:
        """The complete reply. Reads the rest of the stream first."""
        for _ in self:
            pass
        return self._result_or_raise()

    def close(self) -> None:
        """Cancel the rest of the work. Any thread may call this."""
        if self._is_inherited:  # a thread of the parent may have held the lock
            return
        with self._lock:
            self._close()
        self._wakeups.put(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_BaseStream[Item, Result]):
    """`Stream`, for `async for` and `async with`."""

    _waiter: asyncio.Future[None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        self._check_process()
        try:
            while isinstance(item := self._advance(), Wait):
                loop = asyncio.get_running_loop()
                self._waiter = loop.create_future()
                wake = partial(_LoopWaker.for_loop(loop).wake, self._waiter)
                item.subscribe(wake)
                seconds = item.seconds_left
                timer = None if seconds is None else loop.call_later(seconds, wake)
                try:
                    await self._waiter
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
        """The complete reply, once the stream has been read to its end."""
        return self._result_or_raise()

    async def aclose(self) -> None:
        """Cancel the rest of the work."""
        self._close()
        if self._waiter and not self._waiter.done():  # another task is reading
            self._waiter.set_result(None)

    close = aclose

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class _LoopWaker:
    """Wakes an event loop's waiting streams in batches, so that an engine step costs one system call for all."""

    _by_loop: ClassVar[WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopWaker]] = WeakKeyDictionary()

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiters: list[asyncio.Future[None]] = []

    @classmethod
    def for_loop(cls, loop: asyncio.AbstractEventLoop) -> _LoopWaker:
        return cls._by_loop.get(loop) or cls._by_loop.setdefault(loop, cls())

    def wake(self, waiter: asyncio.Future[None]) -> None:
        with self._lock:
            self._waiters.append(waiter)
            if len(self._waiters) > 1:
                return
        with suppress(RuntimeError):  # the loop has closed, and nobody is left to wake
            waiter.get_loop().call_soon_threadsafe(self._resume_waiters)

    def _resume_waiters(self) -> None:
        with self._lock:
            waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


def finish(flow: Flow[Any, Result]) -> Result:
    """Run a flow to its end on this thread, and return its result."""
    with closing(flow):
        return Stream(flow).reply


async def finish_async(flow: Flow[Any, Result]) -> Result:
    """Run a flow to its end under asyncio, and return its result."""
    async with AsyncStream(flow) as stream:
        async for _ in stream:
            pass
        return stream.reply
