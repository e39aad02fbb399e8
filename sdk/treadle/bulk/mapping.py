"""Runs many requests at once from one thread, and yields their results in the order of the inputs."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, cast

from treadle.bulk.checkpoint import MapCheckpoint, ReplyKey
from treadle.bulk.work import BulkWork
from treadle.concurrency.deadlines import with_timeout
from treadle.concurrency.flow import Flow, Wait, in_thread
from treadle.concurrency.mailbox import Mailbox
from treadle.types.reply import Reply
from treadle.types.snapshots import Snapshots
from treadle_types.errors import RequestError, TreadleError
from treadle_types.media import Media

if TYPE_CHECKING:
    from treadle_multimodal import MediaPolicy

LOOKAHEAD = 4  # times `concurrency`: how many results may wait behind a slow one

_END, _NOT_READY = object(), object()


class NotManyInputs(RequestError, TypeError):
    """`map` was given a single input. Iterating over it would give its characters or keys."""


@dataclass(slots=True)
class _Task:
    """One input, from its admission until its result is yielded."""

    snapshots: Snapshots | None
    wait: Wait | None = None  # what its flow is waiting for
    flow: Generator[Wait, None, Reply] | None = None
    reply_key: ReplyKey | None = None  # where to store a success
    result: Reply | TreadleError | None = None


class Mapper:
    """One run of `map` or `extract_many`. It takes an input only when fewer than `concurrency` are running."""

    def __init__(
        self,
        inputs: Any,
        *,
        concurrency: int,
        checkpoint: str | PathLike[str] | None,
        progress: bool | Callable[[int, int | None], object] | None,
        asynchronous: bool,
        timeout: float | None = None,
    ) -> None:
        is_iterable = isinstance(inputs, Iterable) or (asynchronous and isinstance(inputs, AsyncIterable))
        if not is_iterable or isinstance(inputs, str | bytes | Mapping | Media):
            raise NotManyInputs(f"map takes an iterable of inputs, not a {type(inputs).__name__}; for one, use chat")
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise RequestError("progress must be true, false or a function of (done, total)")
        self._inputs, self._concurrency, self._timeout = inputs, concurrency, timeout
        self._total = len(inputs) if isinstance(inputs, Sized) else None
        self._policy: MediaPolicy | None = None
        self._path, self._progress = checkpoint, progress
        self._checkpoint: MapCheckpoint | None = None
        self._ready: Mailbox[_Task | None] = Mailbox()
        self._window: deque[_Task] = deque()  # inputs whose results have not been yielded, in order
        self._running = self._done = 0
        self._report_progress: Callable[[], object] = lambda: None

    def results(self, work: BulkWork, policy: "MediaPolicy | None") -> Flow[Reply | TreadleError, None]:
        """Yield a reply or an error for each input. Files are read under `policy`, which must be the model's."""
        self._policy = policy
        if work.check:  # a bad schema fails the whole job, not each input
            yield from in_thread(work.check)
        if self._path is not None:
            self._checkpoint = yield from in_thread(MapCheckpoint, self._path, work.identity, policy)
        with ExitStack() as cleanup:
            cleanup.callback(self._cancel)
            self._start_progress(cleanup)
            if isinstance(self._inputs, Iterable):
                yield from self._schedule(work, iter(self._inputs))
            else:
                inputs = _poll_async(aiter(self._inputs), partial(self._ready.put, None))
                cleanup.callback(inputs.close)
                yield from self._schedule(work, inputs)

    def _schedule(self, work: BulkWork, inputs: Iterator[Any]) -> Flow[Reply | TreadleError, None]:
        """Advance the tasks that are ready, yield finished results, and admit new inputs, until all are done."""
        window, has_more = self._window, True
        input_error: Exception | None = None
        while has_more or window:
            for task in self._ready.drain():
                if task and task.flow:
                    self._advance(work, task)
            if window and (result := window[0].result) is not None:
                window.popleft()
                yield result
                continue
            item: Any = _NOT_READY
            if has_more and self._running < self._concurrency and len(window) < LOOKAHEAD * self._concurrency:
                try:
                    item = next(inputs, _END)
                except Exception as error:  # the inputs before it still get their results
                    item, input_error = _END, error
            if item is _END:
                has_more = False
            elif item is _NOT_READY:
                yield from self._wait(work)
            else:
                yield from self._admit(work, item)
        if input_error:
            raise input_error

    def _wait(self, work: BulkWork) -> Generator[Wait, None, None]:
        """Wait until a task is ready or one's deadline passes."""
        waiting = [(task, task.wait) for task in self._window if task.wait]
        deadlines = [wait.wake_at for _, wait in waiting if wait.wake_at is not None]
        status = waiting[0][1].status if waiting else ""
        yield Wait(partial(self._ready.when_ready, each=True), status, min(deadlines, default=None))
        now = time.monotonic()
        for index, (task, wait) in enumerate(waiting):
            if index == 0 or (wait.wake_at is not None and wait.wake_at <= now):  # the first also updates the status
                self._advance(work, task)

    def count(self) -> str:
        """Describe the progress so far."""
        return f"{self._done} done" if self._total is None else f"{self._done} of {self._total} done"

    def _admit(self, work: BulkWork, item: Any) -> Generator[Wait, None, None]:
        """Answer an input from the checkpoint, or start its request."""
        snapshots = Snapshots(self._policy)
        task = _Task(snapshots)
        self._window.append(task)
        try:
            # Read before the next input is taken: a generator may close or overwrite this file, or reuse this array.
            taking = snapshots.take(work.request(item), download=self._checkpoint is not None)  # a key needs the bytes
            request = yield from with_timeout(taking, self._timeout)
            if checkpoint := self._checkpoint:
                described = work.described(request)
                key = (
                    (yield from in_thread(checkpoint.key, described)) if described.media else checkpoint.key(described)
                )
                task.reply_key = checkpoint.next_reply_key(key) if key else None
                for stored in checkpoint.find(task.reply_key) if task.reply_key else ():
                    if reply := work.restored(request, stored):
                        return self._finish(task, reply)
        except Exception as error:
            return self._finish(task, _as_result(error))
        task.flow = cast(Generator[Wait, None, Reply], with_timeout(snapshots.run(work.run, request), self._timeout))
        self._running += 1
        return self._advance(work, task)

    def _advance(self, work: BulkWork, task: _Task) -> None:
        """Run a task until its next wait or its end. A success is stored in the checkpoint."""
        assert task.flow
        result: Reply | TreadleError
        try:
            task.wait = next(task.flow)
            task.wait.subscribe(partial(self._ready.put, task))
            return
        except StopIteration as stop:
            result = stop.value
        except Exception as error:
            result = _as_result(error)
        self._running -= 1
        if self._checkpoint and task.reply_key and isinstance(result, Reply):
            self._checkpoint.store(task.reply_key, work.stored(result))
        self._finish(task, result)

    def _finish(self, task: _Task, result: Reply | TreadleError) -> None:
        if task.snapshots and isinstance(result, Reply):
            task.snapshots.attach(result)
        task.flow, task.wait, task.snapshots, task.result = None, None, None, result
        self._done += 1
        self._report_progress()

    def _cancel(self) -> None:
        for task in self._window:
            if task.flow:
                task.flow.close()

    def _start_progress(self, cleanup: ExitStack) -> None:
        if callable(progress := self._progress):
            self._report_progress = lambda: progress(self._done, self._total)
        elif progress:
            from tqdm.auto import tqdm

            self._report_progress = cleanup.enter_context(tqdm(total=self._total, unit="input")).update


def _as_result(error: Exception) -> TreadleError:
    if isinstance(error, TreadleError):
        return error
    wrapped = TreadleError(" ".join(f"{type(error).__name__}: {error}".split()))  # from a caller's validator, say
    wrapped.__cause__ = error
    return wrapped


def _poll_async(inputs: AsyncIterator[Any], wake: Callable[[], None]) -> Generator[Any, None, None]:
    """Wrap an async iterator as a plain one. It yields `_NOT_READY` until an item comes, and then calls `wake`."""

    async def pull() -> Any:
        return await anext(inputs, _END)

    while True:
        future: Future[Any] = asyncio.run_coroutine_threadsafe(pull(), asyncio.get_running_loop())
        future.add_done_callback(lambda _: wake())
        try:
            while not future.done():
                yield _NOT_READY
        finally:
            future.cancel()
        yield future.result()
