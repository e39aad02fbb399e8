"""`treadle serve`: check the flags, take the port, load the models, and answer until stopped."""

import ipaddress
from argparse import Namespace
from contextlib import closing

from treadle.cli.console import notice
from treadle.cli.ports import bind
from treadle.cluster.connection import connected
from treadle.flags.loading import load_options
from treadle.flags.serving import replica_settings_of, settings_of
from treadle.server.http import logs
from treadle.server.registry.catalog import catalog
from treadle_engine import prefetch_packs
from treadle_types.system.garbage import import_uncollected


def run(args: Namespace) -> int:
    settings = settings_of(args)
    with bind(args.host, args.port) as listener:  # before the models load, so that a port in use is reported at once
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

                serve_until_stopped(replica_settings_of(args), host, port, is_local, announce)
            return 0
        models = catalog(args.models, load_options(args), settings)
        first = args.models[0]  # which always loads
        with closing(prefetch_packs(first, models[first].options)):
            import_uncollected("treadle.server.running")
            from treadle.server.running import Server, tune_process

            logs.start(args.log_level)
            server = Server(models, settings)
            server.service.models.preload()
        tune_process()
        listener.listen()
        announce()
        server.run([listener])
    return 0
