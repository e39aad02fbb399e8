"""Who may call: the API key, the names that the server answers to, and the sites whose web pages may call it."""

import base64
import hashlib
import ipaddress
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import Scope

from treadle.server.http.errors import HttpError
from treadle.server.settings import ServerSettings

KEY_SUBPROTOCOL = "openai-insecure-api-key."  # a browser's websocket can send no header of its own
_HOST_AND_PORT = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]*)?")


def check_host(headers: Headers, settings: ServerSettings) -> None:
    """Stops DNS rebinding: a site can point its own name at this machine, and its pages then count as same-origin.

    A server with a key answers to any name, since such a page does not have the key.
    """
    if settings.keys or (host := headers.get("host")) is None:
        return
    name = _host_name(host)
    listed = {_host_name(origin.partition("://")[2]) for origin in settings.origins} | {_host_name(settings.host)}
    from_browser = "origin" in headers or headers.get("user-agent", "").startswith("Mozilla/")
    is_service_name = "." not in name and not from_browser  # as in Docker Compose; no public site has such a name
    if not (name and (name in listed or _is_address_or_localhost(name) or is_service_name)):
        advice = f"give it --api-key, or --allow-origin http://{host:.200}"
        raise HttpError(403, f"a server with no key does not answer to this host name; {advice}", "host_not_allowed")


def check_origin(headers: Headers, settings: ServerSettings) -> None:
    """Refuse other sites' web pages. CORS alone hides the answer, but a form or a websocket would still run."""
    origin = headers.get("origin")
    if origin is not None and origin not in settings.origins and origin.partition("://")[2] != headers.get("host"):
        raise HttpError(403, "requests from other sites' web pages are not allowed; --allow-origin names exceptions")


def owner(scope: Scope, headers: Headers, settings: ServerSettings) -> str:
    """Check the caller's API key, and return a hash that identifies it. Raises `HttpError` for a wrong key."""
    if not settings.keys:
        return ""
    for given in _offered_keys(scope, headers):
        for key in settings.keys:
            if secrets.compare_digest(given.strip(), key.encode()):
                return hashlib.sha256(b"treadle owner " + key.encode()).hexdigest()[:32]
    error = HttpError(401, "send the server's API key as `Authorization: Bearer KEY` or `X-Api-Key`", "invalid_api_key")
    if "text/html" in headers.get("accept", ""):  # a browser then asks for the key, as a password
        error.headers["WWW-Authenticate"] = 'Basic realm="Treadle: the password is the API key", charset="UTF-8"'
    raise error


def _offered_keys(scope: Scope, headers: Headers) -> Iterator[bytes]:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield credentials.encode("latin-1")
    elif scheme.lower() == "basic":
        with suppress(ValueError):
            yield base64.b64decode(credentials, validate=True).partition(b":")[2]
    yield headers.get("x-api-key", "").encode("latin-1")
    for name in scope.get("subprotocols", ()):
        if name.startswith(KEY_SUBPROTOCOL):
            yield name.removeprefix(KEY_SUBPROTOCOL).encode(errors="replace")


def _host_name(host: str) -> str:
    """The name or address without its port, or "" if it is malformed."""
    found = _HOST_AND_PORT.fullmatch(host.lower())
    return (found[1] or found[2]) if found else ""


def _is_address_or_localhost(name: str) -> bool:
    try:
        return name == "localhost" or name.endswith(".localhost") or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
