"""Relays requests between Ray's proxy and the replicas.

The proxy chooses a replica before a request's body has come, and only cuts the connection when one dies. This reads
the body to find its conversation, and outlives a replica to tell the client what happened.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.cluster.serve.affinity import TURNS_FIELD, conversation_key
from treadle.cluster.serve.broadcast import BROADCAST_ROUTES, merge_responses
from treadle.cluster.serve.failures import error_messages
from treadle.cluster.serve.inboxes import start_inboxes
from treadle.cluster.serve.store import RemoteDatabase
from treadle.cores.remote.wire import JOB_ROUTE
from treadle.server.calls import INLINE_BODY_BYTES
from treadle.server.encoding import new_id
from treadle.server.http import access
from treadle.server.http.bodies import parse_json
from treadle.server.http.errors import HttpError
from treadle.server.settings import ServerSettings
from treadle.server.store import responses
from treadle_types.errors import OverloadedError, ServerError, TreadleError

_SCOPE_KEYS = "type method scheme path raw_path query_string headers server client subprotocols extensions".split()
_log = logging.getLogger("treadle.server")


class Ingress:
    """The Ray Serve deployment that runs a `Front`."""

    def __init__(self, settings: ServerSettings, replicas: DeploymentHandle, store: DeploymentHandle) -> None:
        self._front = Front(settings, replicas, store)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._front

    async def drain(self, seconds: float) -> None:
        await self._front.drain(seconds)


class Front:
    """The ASGI app that chooses a replica for each request, and relays its response."""

    def __init__(self, settings: ServerSettings, replicas: DeploymentHandle, store: DeploymentHandle) -> None:
        self._settings, self._replicas = settings, replicas
        self._database = RemoteDatabase(settings.data_folder, store)
        self._inboxes = start_inboxes()
        self._request_timeouts: set[asyncio.Timeout] = set()
        self._draining = False

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait for the others. Any still running after `seconds` ends with an error."""
        self._draining, limits = True, set(self._request_timeouts)
        for limit in limits:
            with suppress(RuntimeError):  # it has just ended
                limit.reschedule(asyncio.get_running_loop().time() + seconds)
        while limits & self._request_timeouts:
            await asyncio.sleep(0.02)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return
        scope = {name: scope[name] for name in _SCOPE_KEYS if name in scope}
        head, limit = None, asyncio.timeout(None)
        try:
            async with limit, aclosing(self._relay(scope, receive)) as messages:
                self._request_timeouts.add(limit)
                async for message in messages:
                    if head is None and "headers" in message:  # Ray's proxy adds this one again
                        message["headers"] = [pair for pair in message["headers"] if pair[0] != b"x-request-id"]
                    head = head or message
                    await send(message)
        except ClientDisconnect:
            return
        except (RayError, RayServeException, TimeoutError, HttpError) as error:
            http_error = _shutting_down() if limit.expired() else self._http_error(error)
            for message in error_messages(http_error, scope, head):
                await send(message)
        finally:
            self._request_timeouts.discard(limit)

    async def _relay(self, scope: Scope, receive: Receive) -> AsyncGenerator[Message, None]:
        if self._draining and scope["path"] != "/metrics":
            raise _shutting_down()
        if scope["type"] == "http" and scope["path"] in BROADCAST_ROUTES:
            broadcast = self._replicas.broadcast("fetch", scope)
            found = await broadcast.results_async(timeout_s=self._settings.stuck_seconds, return_exceptions=True)
            if not (answers := [answer for answer in found if not isinstance(answer, BaseException)]):
                raise found[0]
            head, body = merge_responses(scope["path"], answers)
            yield head
            yield {"type": "http.response.body", "body": body}
            return
        async with AsyncExitStack() as stack:
            body, name, inboxes = b"", None, None
            with suppress(HttpError):  # the replica then refuses it too, from the headers alone
                access.check_host(Headers(scope=scope), self._settings)
                owner = access.owner(scope, Headers(scope=scope), self._settings)
                if scope["type"] == "websocket":
                    inboxes = await self._forward_websocket(scope, receive, stack)
                else:
                    body = await self._read_body(scope, receive)
                    name = await self._routing_key(scope, body, owner)
            replicas = self._replicas.options(stream=True, **({"session_id": name} if name else {}))
            call = replicas.stream.remote(scope, body, inboxes)
            stack.callback(call.cancel)
            async with asyncio.timeout(self._settings.stuck_seconds):
                await anext(call)
            async for ready in call:
                for message in ready:
                    yield message

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        """Read the body, stopping once it is over the limit. The replica then refuses it."""
        body, http, limit = bytearray(), Request(scope, receive), self._settings.max_body
        if int(http.headers.get("content-length", 0)) <= limit:
            async for piece in http.stream():
                body += piece
                if len(body) > limit:
                    break
        return bytes(body)

    async def _routing_key(self, scope: Scope, data: bytes, owner: str) -> str | None:
        path = scope["path"]
        if (given := Headers(scope=scope).get("x-session-id")) or path not in TURNS_FIELD:
            return given
        text = bytearray(data.partition(b"\n")[0] if path == JOB_ROUTE else data)
        with suppress(TreadleError):
            is_small, parse = len(text) <= INLINE_BODY_BYTES, partial(parse_json, text, self._settings)
            body = parse() if is_small else await asyncio.to_thread(parse)
            if path == "/v1/responses" and isinstance(previous := body.get("previous_response_id"), str):
                body["input"] = await self._database.read(responses.opening, owner, previous)
            return conversation_key(path, body) if is_small else await asyncio.to_thread(conversation_key, path, body)
        return None

    async def _forward_websocket(self, scope: Scope, receive: Receive, stack: AsyncExitStack) -> Any:
        socket = scope["treadle.socket"] = new_id("socket_")

        async def forward() -> None:
            with suppress(RayError):  # the replica's next `take` fails too
                while (message := await receive())["type"] != "websocket.disconnect":
                    await self._inboxes.put.remote(socket, message)
                await self._inboxes.put.remote(socket, message)

        await self._inboxes.open.remote(socket)
        stack.callback(self._inboxes.close.remote, socket)
        stack.callback(asyncio.create_task(forward()).cancel)
        return self._inboxes

    def _http_error(self, error: Exception) -> HttpError:
        if isinstance(error, BackPressureError):
            limit = self._settings.max_waiting
            return HttpError.of(
                OverloadedError(f"too many requests are waiting for a replica (max_waiting is {limit})")
            )
        if isinstance(error, RayError) and not isinstance(error, RayTaskError):
            _log.warning("a request was lost with its replica")
            message = "the replica that had this request has died; send it again"
            return HttpError(503, message, "replica_lost", raised=ServerError)
        if isinstance(error, TimeoutError | DeploymentUnavailableError):
            return HttpError(503, "no replica is ready to take this request", "no_replica", raised=ServerError)
        return HttpError.of(error)


def _shutting_down() -> HttpError:
    return HttpError(503, "the server is shutting down", "shutting_down", raised=ServerError)
