"""Server-sent events for any protocol, and cancelling work whose client has gone.

This is the path of every token, so it is bare ASGI: a wake-up, a few string joins and one write.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any, Protocol, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.answer import updates
from treadle.core import Core, Info, Job, Update
from treadle.core.flow import AsyncStream, Flow, Wait
from treadle.reply import Reply
from treadle.request import Request
from treadle.server.errors import Refusal

T = TypeVar("T")

# Waking this thread and a client takes a core from the model, and costs far more than writing a chunk. So tokens that
# come faster than this many seconds share a write.
TICK = 0.025

HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back
]


class Writer(Protocol):
    """One protocol's events for one request, as text. An update may give none."""

    def begin(self) -> str: ...
    def update(self, update: Update) -> str: ...
    def end(self, reply: Reply) -> str: ...
    def fail(self, refusal: Refusal) -> str: ...


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Do `work`, unless the client goes first. The request's body must have been read."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, gone), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        gone.cancel()


class EventStream(Response):
    def __init__(self, first: str, rest: AsyncStream[str, None]) -> None:
        self.background = None
        self._first, self._rest = first, rest

    @classmethod
    async def open(cls, core: Core, request: Request, writer: Writer) -> "EventStream":
        """Raises whatever is wrong with the request itself, while it can still have a status of its own."""
        stream = AsyncStream(_writes(core, request, writer))
        return cls(await anext(stream), stream)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(receive, self._send_all(send))
        except ClientDisconnect:
            pass
        finally:
            await self._rest.aclose()

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        await send({"type": "http.response.body", "body": self._first.encode(), "more_body": True})
        async for text in self._rest:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await send({"type": "http.response.body"})


def _writes(core: Core, request: Request, writer: Writer) -> Flow[str, None]:
    """Everything that has arrived goes out as one write, just before each wait."""
    # The first update says that the request was admitted. A grammar can still fail to compile until the second.
    updates_to_hold = 2 if request.shape or request.tools else 1
    paced = _Paced(core)
    opening, unsent = writer.begin(), ""
    with closing(updates(paced, request)) as flow:
        try:
            while True:
                item = next(flow)
                if not isinstance(item, Wait):
                    updates_to_hold -= 1
                    unsent += writer.update(item)
                    continue
                if updates_to_hold <= 0 and (opening or unsent):
                    yield opening + unsent
                    if unsent:  # the opening alone starts no rest, so the first token is never late
                        item = Wait(paced.after_rest)
                    opening = unsent = ""
                yield item
        except StopIteration as stop:
            unsent += writer.end(stop.value)
        except Exception as error:
            if updates_to_hold > 0:
                raise
            unsent += writer.fail(Refusal.of(error))
    yield opening + unsent


class _Paced:
    """A core for one request, whose reader can rest between writes."""

    def __init__(self, core: Core) -> None:
        self._core = core

    @property
    def info(self) -> Info:
        return self._core.info

    @property
    def identity(self) -> str:
        return self._core.identity

    def submit(self, request: Request) -> Job:
        self._job = self._core.submit(request)
        return self._job

    def close(self) -> None:
        """The core is shared, and stays open."""

    def after_rest(self, wake: Callable[[], None]) -> None:
        """The job's end wakes its reader at once; a token does so from the next tick, which all streams share."""
        loop = asyncio.get_running_loop()
        self._job.when_ready(wake, each=False)
        loop.call_at((loop.time() // TICK + 1) * TICK, self._job.when_ready, wake, True)
