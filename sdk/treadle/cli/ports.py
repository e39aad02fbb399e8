"""Takes the port for a command that serves."""

import socket
from contextlib import ExitStack

from treadle.flags.errors import UsageError


def bind(host: str, port: int) -> socket.socket:
    """A socket that is bound and not yet listening. Raises `UsageError` if the port cannot be had."""
    with ExitStack() as on_failure:
        try:
            # The protocol must be named: asyncio turns off Nagle's delay only on sockets that say they are TCP.
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from None
        on_failure.pop_all()
    return listener
