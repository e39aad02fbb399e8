"""Server-sent events for any protocol, and cancelling work whose client has gone.

This is the path of every token, so it is bare ASGI: a wake-up, a few string joins and one write.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import closing
from typing import Any, Protocol, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.answer import updates
from treadle.core import Core, Update
from treadle.core.flow import AsyncStream, Flow, Wait
from treadle.reply import Reply
from treadle.request import Request
from treadle.server.errors import Refusal

T = TypeVar("T")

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
    unsent = writer.begin()
    with closing(updates(core, request)) as flow:
        try:
            while True:
                item = next(flow)
                if not isinstance(item, Wait):
                    updates_to_hold -= 1
                    unsent += writer.update(item)
                    continue
                if unsent and updates_to_hold <= 0:
                    yield unsent
                    unsent = ""
                yield item
        except StopIteration as stop:
            unsent += writer.end(stop.value)
        except Exception as error:
            if updates_to_hold > 0:
                raise
            unsent += writer.fail(Refusal.of(error))
    yield unsent
