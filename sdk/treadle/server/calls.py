"""What a route's handler works with: its own call, and the service that all calls share."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from fastapi import Depends
from starlette.datastructures import FormData
from starlette.requests import HTTPConnection, Request

from treadle.concurrency.pacing import paced
from treadle.server.http.bodies import QUICK_VALUES, count_punctuation, parse_json, rare_full_collections
from treadle.server.http.errors import HttpError
from treadle.server.registry.metering import ServedCore
from treadle.server.registry.models import ModelRegistry
from treadle.server.settings import ServerSettings
from treadle.server.store.database import Database
from treadle.types.job import ModelKind
from treadle_types.errors import OverloadedError

T = TypeVar("T")

MAX_FORM_FILES = 16
MAX_FORM_FIELDS = 256
INLINE_BODY_BYTES = 64 << 10  # processing a larger body on the event loop would stall every stream
SMALL_BODY_BYTES = 1 << 20  # a body this small is accepted even when the memory for bodies is used up
LARGEST_BODIES_AT_ONCE = 4  # the memory for all bodies, in multiples of `max_body`


@dataclass(eq=False)
class Service:
    """The state that all requests to one server share."""

    settings: ServerSettings
    models: ModelRegistry
    database: Database
    calls: set[HttpCall] = field(default_factory=set)  # in progress
    body_bytes: int = 0  # held in memory by those calls
    draining: bool = False
    started: int = field(default_factory=lambda: int(time.time()))


class HttpCall:
    """The state of one request or websocket. Its models and memory are held until it ends."""

    http: HTTPConnection  # set when a route asks for the call

    def __init__(self, service: Service, request_id: str) -> None:
        self.id = request_id
        self.service, self.settings, self.database = service, service.settings, service.database
        self.owner = ""  # a hash of the API key, which scopes whatever is stored or cached
        self.priority = 0
        self.error: HttpError | None = None
        self.cores: list[ServedCore] = []
        self.exit_stack = AsyncExitStack()
        self.exit_stack.callback(self._release)
        self._body_bytes = 0

    async def body(self) -> bytearray:
        """Read the body, counting it against the memory for bodies."""
        assert isinstance(self.http, Request)
        data = bytearray()
        async for piece in self.http.stream():
            self.hold(len(piece))
            data += piece
        return data

    def hold(self, size: int) -> None:
        """Count bytes that stay in memory until the call ends. Raises `OverloadedError` past the server's limit."""
        limit = LARGEST_BODIES_AT_ONCE * self.settings.max_body
        self._body_bytes += size
        self.service.body_bytes += size
        if self.service.body_bytes > limit and self._body_bytes > SMALL_BODY_BYTES:
            raise OverloadedError(f"the requests under way hold more than the limit of {limit:,} bytes")

    async def json(self) -> dict[str, Any]:
        """Read the body as a JSON object."""
        data = await self.body()
        if (punctuation := await self.offload(count_punctuation, data)) > QUICK_VALUES:
            self.exit_stack.enter_context(rare_full_collections())
        return await self.offload(parse_json, data, self.settings, punctuation)

    async def form(self) -> FormData:
        """Read a multipart body. Large files are spooled to disk."""
        assert isinstance(self.http, Request)
        if not self.http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise HttpError(400, "the body must be multipart/form-data")
        try:
            form = await self.http.form(
                max_files=MAX_FORM_FILES, max_fields=MAX_FORM_FIELDS, max_part_size=INLINE_BODY_BYTES
            )
        except (ValueError, LookupError) as error:
            raise HttpError(400, f"the body is not a well-formed multipart form: {error!s:.200}") from None
        self.exit_stack.push_async_callback(form.close)
        return form

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run work whose time grows with the body: inline for a small body, and otherwise paced, on a thread."""
        if self._body_bytes <= INLINE_BODY_BYTES:
            return work(*arguments)
        # A worker holds on to its task and result until it next runs, which may be after the call has ended. Passed
        # in lists, they are freed with the call, before full collections resume.
        tasks = [(work, arguments)]
        results: list[T] = []

        def paced_work() -> None:
            function, values = tasks.pop()
            with paced(lambda: len(self.service.calls)):
                results.append(function(*values))

        await asyncio.to_thread(paced_work)
        return results.pop()

    async def model(self, name: Any, kind: ModelKind | None = None) -> ServedCore:
        """Get the model that a client named, loading it if need be. With no name, take the only one of its kind."""
        name = self.service.models.resolve(name, kind)
        core = await self.exit_stack.enter_async_context(self.service.models.use(name, self.owner, self.priority))
        self.cores.append(core)
        return core

    def _release(self) -> None:
        self.service.body_bytes -= self._body_bytes
        self.__dict__.pop("http", None)  # its scope refers back to this call


async def _call_of(http: HTTPConnection) -> HttpCall:
    call: HttpCall = http.scope["treadle.call"]
    call.http = http
    return call


CurrentCall = Annotated[
    HttpCall, Depends(_call_of)
]  # a route's parameter of this type gets the call that the guard made
