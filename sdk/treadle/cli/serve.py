"""`treadle serve`: check the flags, take the port, load the models, and answer until stopped."""

import gc
import ipaddress
import os
import socket
from argparse import Namespace
from contextlib import ExitStack, closing

from treadle.cli.console import UsageError, notice
from treadle.cli.models import load_options
from treadle.core import open_core
from treadle.server.settings import Settings
from treadle_multimodal import MediaPolicy


def run(args: Namespace) -> int:
    settings = _settings(args)
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(args.host, args.port))
        options = load_options(args)
        cores = {name: stack.enter_context(closing(open_core(name, **options))) for name in dict.fromkeys(args.models)}
        from treadle.server.running import Server

        server = Server(cores, settings)
        gc.freeze()  # or each full collection would walk all of torch, between two tokens
        listener.listen()
        host, port = listener.getsockname()[:2]
        if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
            notice("anyone who can reach this machine can use the server; --api-key limits that")
        notice(f"serving {', '.join(cores)} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        server.run([listener])
    return 0


def _settings(args: Namespace) -> Settings:
    key = os.environ.get("TREADLE_API_KEY") if args.key is None else args.key
    if key is not None and not key.strip():
        raise UsageError("the API key is empty")  # an unset shell variable must not open the server
    if args.media_folder and not args.media_folder.is_dir():
        raise UsageError(f"--media-folder {args.media_folder} is not a folder")
    max_body = args.max_body_mib << 20
    hosts = frozenset(host.lower() for host in args.allow_host)
    media = MediaPolicy(files=args.media_folder or False, private_hosts=hosts, max_bytes=max_body)
    return Settings(api_key=key and key.strip(), max_body=max_body, max_nesting=args.max_nesting, media=media)


def _bind(host: str, port: int) -> socket.socket:
    """Before the models load, so that a port in use is reported at once."""
    with ExitStack() as unless_bound:
        try:
            # The protocol must be named: asyncio turns off Nagle's delay only on sockets that say they are TCP.
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = unless_bound.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from None
        unless_bound.pop_all()
    return listener
