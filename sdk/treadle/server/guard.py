"""The middleware in front of every route: access checks, size limits, error responses, logs and metrics."""

import asyncio
import logging
import re
import time
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect

from treadle.server.calls import HttpCall, Service
from treadle.server.encoding import new_id
from treadle.server.http import access, logs
from treadle.server.http.errors import HttpError, anthropic_error, is_anthropic, json_response, openai_error

CLIENT_CLOSED_REQUEST = 499  # nginx's status for it; only logs and metrics see it
BODY_PAUSE = 60.0  # the longest wait for the next chunk of a body, in seconds

_REQUEST_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
_log = logging.getLogger("treadle.server")


class RequestGuard:
    """ASGI middleware that gives each request a `HttpCall`, and cleans up after it."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._app if scope["type"] == "lifespan" else self._serve)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, started = Headers(scope=scope), time.perf_counter()
        given = headers.get("x-request-id", "")
        call = HttpCall(self._service, given if _REQUEST_ID.fullmatch(given) else new_id("req_"))
        scope["treadle.call"] = call
        connection, request_id_token = _Connection(call, receive, send), logs.request_id.set(call.id)
        self._service.calls.add(call)
        try:
            async with call.exit_stack:
                try:
                    self._admit(call, scope, headers, connection)
                    await self._app(scope, connection.receive, connection.send)
                finally:
                    connection.close()
        except asyncio.CancelledError:
            if not connection.disconnected or connection.task.uncancel():
                raise
        except (ClientDisconnect, WebSocketDisconnect):
            connection.disconnected = True
        except Exception as error:
            call.error = HttpError.of(error)
            if not connection.status:  # otherwise the connection is closed, which the client can tell
                await _error_response(call, call.error, scope)(scope, receive, connection.send)
        finally:
            self._service.calls.discard(call)
            status = CLIENT_CLOSED_REQUEST if connection.disconnected else connection.status
            _log_and_count(call, scope, status, time.perf_counter() - started)
            logs.request_id.reset(request_id_token)

    def _admit(self, call: HttpCall, scope: Scope, headers: Headers, connection: "_Connection") -> None:
        """Check the host, origin, key and size, and set the call's owner and priority. Raises `HttpError`."""
        if "treadle.inner" in scope:  # a row of a batch, whose sender was admitted with the batch
            call.owner, call.priority = scope["treadle.inner"]
            return
        access.check_host(headers, call.settings)
        if scope["path"] != "/health":
            access.check_origin(headers, call.settings)
            call.owner = access.owner(scope, headers, call.settings)
            if self._service.draining and scope["path"] != "/metrics":
                raise HttpError(503, "the server is shutting down", "shutting_down")
            call.priority = _priority(headers)
            connection.check_size(int(headers.get("content-length", 0)))


class _Connection:
    """Wraps `receive` and `send`, to limit the body and to cancel the handler when the client disconnects."""

    def __init__(self, call: HttpCall, receive: Receive, send: Send) -> None:
        task = asyncio.current_task()
        assert task
        self.task, self._call, self._receive, self._send = task, call, receive, send
        self.status, self.disconnected = 0, False
        self._size, self._finished = 0, False
        self._disconnect: asyncio.Future[Message] | None = None

    def check_size(self, size: int) -> None:
        if size > (limit := self._call.settings.max_body):
            raise HttpError(413, f"the body is larger than the limit of {limit:,} bytes", "request_too_large")

    async def receive(self) -> Message:
        if self._disconnect:
            return await asyncio.shield(self._disconnect)
        try:
            async with asyncio.timeout(None if self.status else BODY_PAUSE):
                message = await self._receive()
        except TimeoutError:
            raise HttpError(408, f"no more of the body came within the limit of {BODY_PAUSE:g} s") from None
        if message["type"] == "http.request":
            self._size += len(message.get("body", b""))
            self.check_size(self._size)
            if not message.get("more_body"):  # the only message that can follow is a disconnect
                self._disconnect = asyncio.ensure_future(self._receive())
                self._disconnect.add_done_callback(self._on_disconnect)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.body":
            if not message.get("more_body"):
                self._finished = True
        elif message["type"] in ("http.response.start", "websocket.http.response.start", "websocket.accept"):
            self.status = message.get("status", 101)
            name = self._call.id.encode()  # OpenAI's clients read the first header, and Anthropic's the second
            message["headers"] = [*(message.get("headers") or ()), (b"x-request-id", name), (b"request-id", name)]
        await self._send(message)

    def close(self) -> None:
        self._finished = True
        if self._disconnect:
            self._disconnect.cancel()

    def _on_disconnect(self, _: object) -> None:
        if not self._finished:
            self.disconnected = True
            self.task.cancel()


def _priority(headers: Headers) -> int:
    text = headers.get("x-priority", "0")
    if not re.fullmatch(r"-?[0-9]{1,9}", text):
        raise HttpError(400, f"the X-Priority header must be a whole number, not {text!r:.60}")
    return int(text)


def _error_response(call: HttpCall, error: HttpError, scope: Scope) -> ASGIApp:
    body = anthropic_error(error) | {"request_id": call.id} if is_anthropic(scope) else openai_error(error)
    return json_response(body, error.status, error.headers)


def _log_and_count(call: HttpCall, scope: Scope, status: int, seconds: float) -> None:
    metrics = call.service.models.metrics
    method = scope.get("method", "GET")
    method = method if method in HTTPMethod.__members__ else "other"
    route = getattr(scope.get("route"), "path", "other")
    code = call.error and (call.error.code or str(call.error.status))  # its message may quote the prompt
    metrics.http.labels(route, method, status).inc()
    if code:
        metrics.errors.labels(code).inc()
    level = logging.DEBUG if route in ("/health", "/metrics") and status == 200 else logging.INFO
    if _log.isEnabledFor(level):
        fields = {"method": method, "path": scope["path"][:200], "status": status, "error": code}
        if call.cores:
            fields["model"] = call.cores[0].name
            fields["prompt_tokens"] = sum(core.prompt_tokens_used for core in call.cores)
            fields["completion_tokens"] = sum(core.completion_tokens_used for core in call.cores)
        _log.log(level, "request", extra={"fields": fields | {"seconds": round(seconds, 4)}})
