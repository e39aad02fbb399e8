"""Runs many requests at once from one thread, and yields their results in the order of the inputs."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

from treadle.bulk.checkpoint import MapCheckpoint, ReplyKey
from treadle.bulk.work import BulkWork
from treadle.concurrency.deadlines import check_timeout, with_timeout
from treadle.concurrency.flow import Flow, Task, in_thread
from treadle.concurrency.gather import TaskGroup
from treadle.types.reply import Reply
from treadle.types.request import Request
from treadle.types.snapshots import RequestSnapshots
from treadle_types.errors import RequestError, TreadleError
from treadle_types.media import Media
from treadle_types.options import check_int

if TYPE_CHECKING:
    from treadle_multimodal import MediaPolicy

LOOKAHEAD = 4  # times `concurrency`: how many results may wait behind a slow one

_END, _NOT_READY = object(), object()


class NotManyInputs(RequestError, TypeError):
    """`map` was given a single input. Iterating over it would give its characters or keys."""


@dataclass(slots=True)
class _Entry:
    """One input, from its admission until its result is yielded."""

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
        self._concurrency, self._timeout = check_int("concurrency", concurrency, 1), check_timeout(timeout)
        is_iterable = isinstance(inputs, Iterable) or (asynchronous and isinstance(inputs, AsyncIterable))
        if not is_iterable or isinstance(inputs, str | bytes | Mapping | Media):
            raise NotManyInputs(f"map takes an iterable of inputs, not a {type(inputs).__name__}; for one, use chat")
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise RequestError("progress must be true, false or a function of (done, total)")
        self._inputs, self._path, self._progress = inputs, checkpoint, progress
        self._total = len(inputs) if isinstance(inputs, Sized) else None
        self._checkpoint: MapCheckpoint | None = None
        self._running = TaskGroup()
        self._window: deque[_Entry] = deque()  # inputs whose results have not been yielded, in order
        self._done = 0
        self._report_progress: Callable[[], object] = lambda: None

    def results(self, work: BulkWork, policy: "MediaPolicy | None") -> Flow[Reply | TreadleError, None]:
        """Yield a reply or an error for each input. Files are read under `policy`, which must be the model's."""
        if work.check:  # a bad schema fails the whole job, not each input
            yield from in_thread(work.check)
        if self._path is not None:
            self._checkpoint = yield from in_thread(MapCheckpoint, self._path, work.identity, policy)
        with ExitStack() as cleanup:
            cleanup.callback(self._running.close)
            self._start_progress(cleanup)
            if isinstance(self._inputs, Iterable):
                inputs = iter(self._inputs)
            else:
                inputs = cleanup.enter_context(closing(_poll_async(aiter(self._inputs), self._running.wake)))
            yield from self._schedule(work, policy, inputs)

    def count(self) -> str:
        """Describe the progress so far."""
        return f"{self._done} done" if self._total is None else f"{self._done} of {self._total} done"

    def _schedule(
        self, work: BulkWork, policy: "MediaPolicy | None", inputs: Iterator[Any]
    ) -> Flow[Reply | TreadleError, None]:
        """Step the tasks that are ready, yield finished results, and admit new inputs, until all are done."""
        window, has_more = self._window, True
        input_error: Exception | None = None
        while has_more or window:
            self._running.step_ready()
            if window and (result := window[0].result) is not None:
                window.popleft()
                yield result
                continue
            item: Any = _NOT_READY
            if has_more and len(self._running) < self._concurrency and len(window) < LOOKAHEAD * self._concurrency:
                try:
                    item = next(inputs, _END)
                except Exception as error:  # the inputs before it still get their results
                    item, input_error = _END, error
            if item is _END:
                has_more = False
            elif item is _NOT_READY:
                yield from self._running.wait()
            else:
                yield from self._admit(work, RequestSnapshots(policy), item)
        if input_error:
            raise input_error

    def _admit(self, work: BulkWork, snapshots: RequestSnapshots, item: Any) -> Flow[Any, None]:
        """Answer an input from the checkpoint, or start its request."""
        self._window.append(entry := _Entry())
        try:
            # Read before the next input is taken: a generator may close or overwrite this file, or reuse this array.
            taking = snapshots.take(work.request(item), download=self._checkpoint is not None)  # a key needs the bytes
            request = yield from with_timeout(taking, self._timeout)
            if checkpoint := self._checkpoint:
                keyed = work.for_key(request)
                key = (yield from in_thread(checkpoint.key, keyed)) if keyed.media else checkpoint.key(keyed)
                entry.reply_key = checkpoint.next_reply_key(key) if key else None
                for stored in checkpoint.find(entry.reply_key) if entry.reply_key else ():
                    if reply := work.from_checkpoint(request, stored):
                        return self._finish(entry, snapshots.attach(reply))
        except Exception as error:
            return self._finish(entry, _as_result(error))
        return self._running.step(self._run(work, snapshots, request, entry))

    def _run(self, work: BulkWork, snapshots: RequestSnapshots, request: Request, entry: _Entry) -> Task[None]:
        """Answer one request, and store a success in the checkpoint."""
        try:
            reply = yield from with_timeout(snapshots.run(work.run, request), self._timeout)
        except Exception as error:
            return self._finish(entry, _as_result(error))
        if self._checkpoint and entry.reply_key:
            self._checkpoint.store(entry.reply_key, work.to_checkpoint(reply))
        return self._finish(entry, snapshots.attach(reply))

    def _finish(self, entry: _Entry, result: Reply | TreadleError) -> None:
        entry.result = result
        self._done += 1
        self._report_progress()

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
