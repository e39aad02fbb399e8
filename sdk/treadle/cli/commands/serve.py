"""`treadle serve`: check the flags, take the port, load the models, and answer until stopped."""

import ipaddress
import os
import socket
from argparse import Namespace
from contextlib import ExitStack

from treadle.cli.console import UsageError, notice
from treadle.cli.models import load_options
from treadle.cluster.connection import connected
from treadle.server.http import logs
from treadle.server.registry.catalog import catalog
from treadle.server.settings import Settings
from treadle_engine.options import parse_size
from treadle_multimodal import MediaPolicy


def run(args: Namespace) -> int:
    settings = settings_of(args)
    with _bind(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]

        def announce() -> None:
            if not settings.keys and not ipaddress.ip_address(host).is_loopback:
                notice("anyone who can reach this machine can use the server; --api-key limits that")
            names = ", ".join(dict.fromkeys(args.models))
            notice(f"serving {names} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")

        if args.replicas:
            listener.close()  # for Ray's proxy to take
            with connected("--replicas") as is_local:
                from treadle.cluster.serving import serve_until_stopped

                serve_until_stopped(args, host, port, is_local, announce)
            return 0
        models = catalog(args.models, load_options(args), settings)
        from treadle.server.running import Server, tune_process

        logs.start(args.log_level)
        server = Server(models, settings)
        server.service.models.preload()
        tune_process()
        listener.listen()
        announce()
        server.run([listener])
    return 0


def settings_of(args: Namespace) -> Settings:
    if not all(key.strip() for key in args.keys):
        raise UsageError("the API key is empty")  # an unset shell variable must not open the server
    if not args.keys and os.environ.get("TREADLE_REQUIRE_API_KEY", "").lower() not in ("", "0", "false", "no", "off"):
        raise UsageError(  # the Docker image sets it, as it listens on every interface
            "this server needs an API key: set TREADLE_API_KEY, or TREADLE_REQUIRE_API_KEY=0 to let anyone use it"
        )
    if args.media_folder and not args.media_folder.is_dir():
        raise UsageError(f"--media-folder {args.media_folder} is not a folder")
    media = MediaPolicy(
        files=args.media_folder or False,
        private_hosts=frozenset(args.allow_host),
        max_bytes=args.max_body_mib << 20,
        max_pixels=int(args.max_megapixels * 1e6),
        max_pages=args.max_pages,
        max_seconds=args.max_audio_hours * 3600,
        max_items=args.max_media_items,
        max_item_tokens=args.max_media_tokens,
        timeout=args.download_timeout,
        decode_timeout=args.decode_timeout,
    )
    return Settings(
        api_key=[key.strip() for key in args.keys],
        host=args.host,
        origins=frozenset(origin.rstrip("/").lower() for origin in args.allow_origin),
        adapters={name: source or name for name, _, source in (given.partition("=") for given in args.adapter)},
        max_body=media.max_bytes,
        max_nesting=args.max_nesting,
        max_inputs=args.max_inputs,
        max_waiting=getattr(args, "max_waiting", Settings().max_waiting),
        media=media,
        data_folder=args.data_folder or Settings().data_folder,
        memory_budget=args.memory_budget and parse_size("--memory-budget", args.memory_budget),
        drain_seconds=args.drain_timeout,
        stuck_seconds=args.stuck_timeout,
        allow_profile=args.allow_profile,
        allow_sleep=args.allow_sleep,
    )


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
