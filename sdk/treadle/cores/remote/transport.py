"""HTTP to one server, over keep-alive connections that another thread can drop."""

import json
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit

from treadle.cores.remote import ERROR_HEADER
from treadle.cores.remote.wire import Failure, UpdateBatch, read_event
from treadle_multimodal.io.policy import one_line
from treadle_types import errors
from treadle_types.errors import RequestError, ServerError, TreadleError
from treadle_types.system.forks import OwningProcess

CONNECT_TIMEOUT_SECONDS = 10
READ_TIMEOUT_SECONDS = 120  # a server that is alive sends a heartbeat far more often
IDLE_SECONDS = 30  # well below the server's keep-alive timeout
CHUNK_BYTES = 1 << 20

_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
_ERRORS_BY_STATUS = {404: errors.ModelError, 400: RequestError, 413: RequestError, 429: errors.OverloadedError}


class Transport:
    """Posts to one server, and turns its refusals and lost connections into Treadle's errors."""

    def __init__(self, base_url: Any, api_key: Any) -> None:
        try:
            url = urlsplit(base_url if isinstance(base_url, str) else "")
            self._connection_class = _CONNECTIONS[url.scheme]
            self._host, self._port = url.hostname or "", url.port or self._connection_class.default_port
            if not self._host.encode("idna") or url.username is not None or url.query or url.fragment:
                raise ValueError
        except (KeyError, ValueError):
            raise RequestError("base_url must be an address such as 'http://127.0.0.1:8000'") from None
        if api_key is not None and not (isinstance(api_key, str) and api_key.strip().isprintable()):
            raise RequestError("api_key must be a line of text")
        self.address = f"{url.scheme}://{url.netloc}"
        self._prefix = quote(url.path.rstrip("/").removesuffix("/v1"), "/%")  # OpenAI's clients take it with /v1
        self._auth_header = {"Authorization": f"Bearer {api_key.strip()}".encode()} if api_key else {}
        self._idle: deque[tuple[float, HTTPConnection]] = deque()
        self._process = OwningProcess()

    def post(
        self,
        route: str,
        body: Mapping[str, Any],
        files: Sequence[bytes],
        on_cancel: Callable[[Callable[[], None]], None],
    ) -> Generator[UpdateBatch, None, None]:
        """The answer's batches. `on_cancel` is given a function that drops the connection, and so ends the work."""
        line = json.dumps(body, separators=(",", ":")).encode() + b"\n"
        headers = {"Content-Type": "application/octet-stream" if files else "application/json", **self._auth_header}
        headers["Content-Length"] = str(len(line) + sum(map(len, files)))
        active: list[HTTPConnection] = []
        try:
            active.append(self._connect())
            on_cancel(lambda: _disconnect(active))
            with suppress(BrokenPipeError, ConnectionResetError):  # a refusal may have come before the body's end
                active[0].request("POST", self._prefix + route, line, headers)
                for data in files:
                    for start in range(0, len(data), CHUNK_BYTES):  # the time limit is for each call
                        active[0].send(memoryview(data)[start : start + CHUNK_BYTES])
            with active[0].getresponse() as response:
                for batch in self._batches(response):
                    if batch.last:
                        response.read()
                        self._idle.append((time.monotonic(), active.pop()))
                        yield batch
                        return
                    yield batch
            raise ServerError(f"the server at {self.address} ended its answer early")
        except TreadleError:
            raise
        except (OSError, HTTPException, ValueError) as error:
            raise self._network_error("lost the connection to" if active else "cannot reach", error) from None
        finally:
            while active:
                active.pop().close()

    def command(self, route: str, model: str) -> None:
        """Post to a route that takes only a model's name, such as /sleep."""
        try:
            with closing(self._connect()) as connection:
                connection.sock.settimeout(None)  # it waits for other clients' requests, with no heartbeat
                connection.request("POST", f"{self._prefix}{route}?model={quote(model)}", None, self._auth_header)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise self._response_error(response)
        except (OSError, HTTPException) as error:
            raise self._network_error("cannot reach", error) from None

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[1].close()

    def _connect(self) -> HTTPConnection:
        if not self._process.is_current:  # on its parent's connections, a forked child could get the parent's answers
            self._idle, self._process = deque(), OwningProcess()
        with suppress(IndexError):
            while True:
                since, connection = self._idle.pop()
                if time.monotonic() - since < IDLE_SECONDS and _is_open(connection):
                    return connection
                connection.close()
        connection = self._connection_class(self._host, self._port, timeout=CONNECT_TIMEOUT_SECONDS)
        connection.connect()
        connection.sock.settimeout(READ_TIMEOUT_SECONDS)
        return connection

    def _batches(self, response: HTTPResponse) -> Iterator[UpdateBatch]:
        if response.status != 200:
            raise self._response_error(response)
        for line in response:
            if line.startswith(b"data: "):
                if isinstance(event := read_event(line), Failure):
                    raise _error_class(event.raised, ServerError)(event.message)
                yield event

    def _network_error(self, problem: str, error: Exception) -> ServerError:
        return ServerError(f"{problem} the server at {self.address}: {one_line(error)}")

    def _response_error(self, response: HTTPResponse) -> TreadleError:
        try:
            error = json.loads(response.read(CHUNK_BYTES))["error"]
            message, code = str(error["message"]), error.get("code")
        except (ValueError, LookupError, TypeError):
            message, code = "", None
        if response.status == 401:
            return ServerError(f"the server at {self.address} refused the API key; give the right one as api_key")
        if not message or (response.status in (404, 405) and code != "model_not_found"):
            return ServerError(f"{self.address} answered {response.status}; is it a `treadle serve` of this version?")
        by_status = _ERRORS_BY_STATUS.get(response.status, ServerError)
        return _error_class(response.getheader(ERROR_HEADER, ""), by_status)(message)


def _error_class(name: str, default: type[TreadleError]) -> type[TreadleError]:
    kind = getattr(errors, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, TreadleError) else default


def _is_open(connection: HTTPConnection) -> bool:
    """An idle connection that has something to read has been closed by the server."""
    if connection.sock is None:
        return False
    poll = select.poll()
    poll.register(connection.sock, select.POLLIN)
    return not poll.poll(0)


def _disconnect(active: list[HTTPConnection]) -> None:
    for connection in active[:]:
        with suppress(OSError, AttributeError):  # it may have closed meanwhile
            socket.socket.shutdown(connection.sock, socket.SHUT_RDWR)
