"""Fetches a URL under a policy. Every connection, a redirect's too, goes to an address that was checked."""

from __future__ import annotations

import contextlib
import functools
import http.client
import io
import ipaddress
import socket
import ssl
import string
import threading
import time
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import quote, urlsplit

from treadle_multimodal.io.policy import MediaPolicy, PrivateAddressError, one_line
from treadle_types.errors import MediaError

NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


def resolve(host: str, port: int) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]


def is_public(text: str) -> bool:
    """Whether an IP address is globally routable, looking through IPv4 addresses embedded in IPv6."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        carried = ipaddress.IPv4Address(address.packed[-4:]) if address in NAT64 else None
        if inner := carried or address.ipv4_mapped or address.sixtofour:
            return is_public(str(inner))
        if address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not address.is_reserved


def download(url: str, name: str, policy: MediaPolicy) -> bytes:
    """Returns a URL's body. Raises `MediaError`, which calls the file `name`, on a failure or a broken limit."""
    if urlsplit(url).username is not None:
        raise MediaError(f"cannot fetch {name}: a URL with a user name or password is not supported")
    transport = _Transport(name, policy)
    watchdog = threading.Timer(policy.timeout, transport.abort)  # a socket's own timeout restarts with every byte
    watchdog.daemon = True
    watchdog.start()
    try:
        data = _get(url, transport)
    except (OSError, http.client.HTTPException) as error:
        transport.time_left()
        raise MediaError(f"cannot fetch {name}: {_describe_error(error)}") from error
    finally:
        watchdog.cancel()
        transport.abort()
    transport.time_left()  # a body of no stated length that was cut off looks whole
    return data


def _describe_error(error: Exception) -> str:
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        return f"the server answered {error.code}"
    if isinstance(error, http.client.InvalidURL):  # its text repeats the query
        return "it is not a valid URL"
    reason = getattr(error, "reason", None)
    return one_line(reason if isinstance(reason, Exception) else error)


def _get(url: str, transport: _Transport) -> bytes:
    name, policy = transport.name, transport.policy
    opener = urllib.request.OpenerDirector()  # not build_opener, which also follows ftp: and file:
    for handler in (
        # A proxy would resolve the name itself, unchecked.
        urllib.request.ProxyHandler(None if policy.private_hosts is True else {}),
        transport,
        _Redirects(),
        urllib.request.HTTPErrorProcessor(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.UnknownHandler(),
    ):
        opener.add_handler(handler)
    request = urllib.request.Request(quote(url, safe=string.punctuation), headers={"User-Agent": "treadle"})
    body = io.BytesIO()
    with opener.open(request) as response:
        policy.check_size(response.length or 0, name)
        while piece := response.read(1 << 20):
            body.write(piece)
            policy.check_size(body.tell(), name)
        if response.length:
            raise MediaError(f"cannot fetch {name}: the connection closed {response.length:,} bytes early")
    return body.getvalue()


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: Any, response: Any, *rest: Any) -> urllib.request.Request | None:
        response.close()  # or urllib reads its body, however large
        return super().redirect_request(request, response, *rest)


class _Transport(urllib.request.AbstractHTTPHandler):
    """Opens one download's connections, checking each address and enforcing one deadline over all of them."""

    def __init__(self, name: str, policy: MediaPolicy) -> None:
        super().__init__()
        self.name, self.policy = name, policy
        self._deadline = time.monotonic() + policy.timeout
        self._sockets: list[socket.socket] = []

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        kind = _HTTPSConnection if request.type == "https" else _HTTPConnection
        return self.do_open(functools.partial(kind, transport=self), request)

    https_open = http_open

    def time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise MediaError(f"cannot fetch {self.name}: it took over the limit of {self.policy.timeout:g} s")
        return left

    def abort(self) -> None:
        with contextlib.suppress(IndexError):  # the watchdog and the caller may both be here
            while True:
                with self._sockets.pop() as connection, contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def watch(self, connection: socket.socket) -> None:
        """Keeps a duplicate of the socket for `abort`, since TLS and the response take over the original."""
        self._sockets.append(socket.fromfd(connection.fileno(), connection.family, connection.type))

    def connect(self, host: str, port: int) -> socket.socket:
        if not 0 < port < 65536:
            raise OSError(f"{port} is not a port")
        addresses = resolve(host, port)
        if not self.policy.trusts(host) and not all(map(is_public, addresses)):
            raise PrivateAddressError(f"cannot fetch {self.name}: {host} is not a public address")
        failure = OSError(f"{host} has no address")
        for address in addresses:
            try:
                connection = socket.create_connection((address, port), self.time_left())
            except OSError as error:
                failure = error
            else:
                self.watch(connection)
                return connection
        raise failure


class _HTTPConnection(http.client.HTTPConnection):
    """Connects to an address that was checked. The Host header still has the name."""

    def __init__(self, host: str, *, transport: _Transport, **_: Any) -> None:
        super().__init__(host)
        self._transport = transport

    def connect(self) -> None:
        self.sock = self._transport.connect(self.host, self.port)


class _HTTPSConnection(http.client.HTTPSConnection):
    """Connects over TLS to an address that was checked. The certificate is verified against the host name."""

    def __init__(self, host: str, *, transport: _Transport, **_: Any) -> None:
        self._transport, self._tls, self._is_proxied = transport, ssl.create_default_context(), False
        super().__init__(host, timeout=transport.time_left(), context=self._tls)

    def set_tunnel(self, *arguments: Any, **options: Any) -> None:
        self._is_proxied = True
        super().set_tunnel(*arguments, **options)

    def connect(self) -> None:
        if self._is_proxied:  # only under a policy that allows every address
            super().connect()
            self._transport.watch(self.sock)
        else:
            self.sock = self._tls.wrap_socket(self._transport.connect(self.host, self.port), server_hostname=self.host)
