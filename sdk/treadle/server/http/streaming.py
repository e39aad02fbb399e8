"""Server-sent events for any protocol.

This is the path of every token, so it is bare ASGI: a wake-up, a few string joins and one write.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any, ClassVar, Protocol, Self

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.concurrency.flow import AsyncStream, Flow, Wait
from treadle.cores import Core, Job, Update
from treadle.server.http.errors import HttpError
from treadle.structured.answer import updates
from treadle.types.reply import Reply
from treadle.types.request import Request
from treadle_parsers import get_format
from treadle_types.errors import OutputError, RequestError

# Waking this thread and a client takes a core from the model, and costs far more than writing a chunk. So tokens that
# come within one tick share a write, and the tick grows with the streams, to keep that cost near 1% of the time.
TICK, TICK_FOR_EACH_STREAM, LONGEST_TICK = 0.025, 0.0125, 0.2
HEARTBEAT = 10.0  # the longest silence, in seconds
STATUS_DELAY = 12.0  # seconds to wait in case the request fails; longer than a grammar may take to compile

HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back
]


class UpdateWriter(Protocol):
    """Writes one request's updates, and its end, as a protocol's events. An update may give no text."""

    def update(self, update: Update) -> str: ...
    def end(self, reply: Reply) -> str: ...


class EventWriter(UpdateWriter, Protocol):
    """Writes a whole stream: also its opening, which may use the first update, and its failure."""

    def begin(self) -> str: ...
    def fail(self, error: HttpError, /) -> str: ...


Texts = AsyncGenerator[str, None] | AsyncStream[str, None]


def comment() -> str:
    return ": waiting\n\n"


class EventStream(Response):
    """Sends `opening`, then each text, and a heartbeat whenever it has been silent. An error ends it with `fail`."""

    under_way: ClassVar[set["EventStream"]] = set()

    def __init__(
        self, texts: Texts, fail: Callable[[HttpError], str], opening: str = "", heartbeat: Callable[[], str] = comment
    ) -> None:
        self.background = None
        self._texts, self._fail, self._opening, self._heartbeat = texts, fail, opening, heartbeat
        self._first: asyncio.Future[str] | None = None
        self._silent = False

    @classmethod
    async def open(
        cls, core: Core, request: Request, writer: EventWriter, heartbeat: Callable[[], str] = comment
    ) -> "EventStream":
        """Start a request's stream. An early error is raised here, while the response can still have its status."""
        texts = AsyncStream(stream_texts(core, request, writer))
        stream = await cls(texts, writer.fail, heartbeat=heartbeat).wait_for_first()
        stream._opening = writer.begin() + stream._opening
        return stream

    async def wait_for_first(self) -> Self:
        """Wait a while for the first text, which may be empty, so that an error before it is raised here."""
        first = self._first = asyncio.ensure_future(anext(self._texts, ""))
        try:
            await asyncio.wait([first], timeout=STATUS_DELAY)
        except BaseException:
            first.cancel()
            raise
        if first.done():
            self._opening, self._first = self._opening + first.result(), None
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        heartbeat_task = None

        def write(text: str) -> Awaitable[None]:
            self._silent = False
            return send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        self.under_way.add(self)
        try:
            await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
            await write(self._opening)
            heartbeat_task = asyncio.ensure_future(self._send_heartbeats(write))
            try:
                if self._first:
                    await write(await self._first)
                async for text in self._texts:
                    await write(text)
            except Exception as error:
                http_error = scope["treadle.call"].error = HttpError.of(error)
                await write(self._fail(http_error))
            heartbeat_task.cancel()
            await send({"type": "http.response.body"})
        finally:
            self.under_way.discard(self)
            if heartbeat_task:
                heartbeat_task.cancel()
            if self._first and self._first.cancel():
                await asyncio.wait([self._first])
            await self._texts.aclose()

    async def _send_heartbeats(self, write: Callable[[str], Awaitable[None]]) -> None:
        while True:
            self._silent = True
            await asyncio.sleep(HEARTBEAT / 2)
            if self._silent:
                await write(self._heartbeat())


def stream_texts(core: Core, request: Request, writer: UpdateWriter) -> Flow[str, None]:
    """Yield the writer's text for a request. Updates that have arrived together are joined into one write."""
    # The first update says that the request was admitted. A grammar can still fail to compile until the second.
    updates_before_status = 2 if request.shape or request.tools else 1
    recorder, unsent, begun = _JobRecorder(core), "", False
    open_calls: dict[tuple[int, str], list[str]] = {}  # the pieces of their arguments, by choice and id
    with closing(updates(recorder, request, untrusted=True)) as flow:
        try:
            while True:
                item = next(flow)
                if not isinstance(item, Wait):
                    updates_before_status -= 1
                    if request.tools:
                        _check_calls(item, open_calls, core.info.format)
                    unsent += writer.update(item)
                    continue
                if updates_before_status <= 0 and (unsent or not begun):
                    yield unsent
                    if unsent:  # wait for a tick only after text, so that the first token is never delayed
                        item = Wait(partial(wake_on_tick, recorder.job))
                    unsent, begun = "", True
                yield item
        except StopIteration as stop:
            reply = stop.value
        except Exception:
            if updates_before_status <= 0:
                yield unsent
            raise
    yield unsent + writer.end(reply)


def _check_calls(update: Update, open_calls: dict[tuple[int, str], list[str]], format: str | None) -> None:
    """Fail the stream if a call that looked whole was cut inside a string, since its client would run it."""
    for event in update.events:
        if event.type == "tool_call_delta":
            open_calls.setdefault((update.index, event.id), []).append(event.text)
        elif event.type == "tool_call":
            open_calls.pop((update.index, event.call.id), None)
    if not (update.end and open_calls and _has_unescaped_strings(format)):
        return
    for text in ("".join(pieces) for (index, _), pieces in open_calls.items() if index == update.index):
        try:
            json.loads(text)
        except ValueError:
            continue
        raise OutputError("the model wrote the end of a tool call inside an argument, so the call is cut short", text)


def _has_unescaped_strings(format: str | None) -> bool:
    try:
        return any(style.arguments.last_closer() for style in get_format(format or "").calls)
    except RequestError:  # it has none, or a checkpoint's own
        return False


class _JobRecorder:
    """Wraps a core for one request, to keep the job that it submits."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core, name)

    def submit(self, request: Request) -> Job:
        self.job = self._core.submit(request)
        return self.job


def wake_on_tick(job: Job, wake: Callable[[], None]) -> None:
    """Call `wake` at once if the job ends, and for a token no sooner than the next tick, which all streams share."""
    loop = asyncio.get_running_loop()
    job.when_ready(wake, each=False)
    tick = min(max(TICK, len(EventStream.under_way) * TICK_FOR_EACH_STREAM), LONGEST_TICK)
    loop.call_at((loop.time() // tick + 1) * tick, job.when_ready, wake, True)
