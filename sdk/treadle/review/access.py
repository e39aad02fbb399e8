"""Who may use the page: whoever has its secret address, from this machine and from no other site's page."""

import os
import secrets
import socket
import sys
from contextlib import suppress
from pathlib import Path

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK = "127.0.0.1"
ESTABLISHED = "01"  # a socket's state in /proc/net/tcp
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
        "media-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",  # the browser keeps no copy of a document on its disk
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessCheck:
    """Serves an app under /SECRET/, since every user of the machine can reach its port.

    The secret is in the path because a cookie would also be sent to whatever listens on the machine's other ports.
    The bare address leads there, but only for the user who started the server.
    """

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self._app, self._secret = app, secret

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        app, page = self._app, f"/{self._secret}/"
        is_redirected = scope["path"] == "/" and _client_uid(scope) == os.getuid()
        if refusal := self._refusal(page if is_redirected else scope["path"], Headers(scope=scope)):
            app = PlainTextResponse(refusal, 403)
        elif is_redirected:
            app = RedirectResponse(page)
        await app(scope, receive, send_with_headers)

    def _refusal(self, path: str, headers: Headers) -> str | None:
        host = headers.get("host", "")
        # A site can point its own name at this machine. The port may be any, as it differs through an SSH tunnel.
        if host.lower().partition(":")[0] not in (LOOPBACK, "localhost"):
            return f"treadle review answers only to {LOOPBACK} and localhost."
        is_from_page = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
        is_link = headers.get("sec-fetch-dest") == "document"
        if headers.get("origin", f"http://{host}") != f"http://{host}" or not (is_from_page or is_link):
            return "Requests from other sites' web pages are not allowed."
        given = path.removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), self._secret.encode()):
            return "Open the whole address that treadle review printed. It is new each time the command starts."
        return None


def _client_uid(scope: Scope) -> int | None:
    """The user who owns the other end of a connection, where Linux's table of sockets has it."""
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (scope["client"], scope["server"])
    ]
    with suppress(OSError):
        for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
            _, local, remote, state, _, _, _, uid, *_ = line.split()
            if [local, remote] == ends and state == ESTABLISHED:  # a closed socket shows root as its owner
                return int(uid)
    return None
