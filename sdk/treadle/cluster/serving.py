"""The server as an application of Ray Serve, and `treadle serve --replicas`, which runs it."""

import logging
import re
import shlex
import signal
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from treadle.cluster.serve.front import Ingress
from treadle.cluster.serve.replica import Replica
from treadle.cluster.serve.store import Store
from treadle.cluster.sizing import size_replicas
from treadle.flags.arguments import parse
from treadle.flags.serving import replica_settings_of
from treadle.server.registry.catalog import catalog
from treadle.server.settings import ReplicaSettings
from treadle_engine import EngineOptions
from treadle_types.errors import RequestError, ServerError

NAME = "treadle"
TARGET_LOAD = 1 / 8  # of `max_sequences`: with more requests than this for each replica, another is added
FRONT_TARGET_REQUESTS = 256  # likewise, for the processes that relay them
DRAIN_GRACE_SECONDS = 10  # past a drain's own limit, for its last errors to be sent

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
# So that losing any other machine loses only its own requests, and the store finds its file again.
_ON_THE_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
_QUIET = {"log_level": "ERROR", "enable_access_log": False}


def application(args: Mapping[str, str]) -> serve.Application:
    """Build the server as a Ray Serve application, for a Serve config file.

    Args:
        args: One member, `command`: the arguments that would follow `treadle serve`.

    Raises:
        TreadleError: The command is wrong, or sets `--host` or `--port`.
    """
    if args.keys() != {"command"}:
        raise RequestError("args must have one member, command: what would follow `treadle serve`")
    words = shlex.split(args["command"])
    if flags := {"--host", "--port"} & {word.partition("=")[0] for word in words}:
        raise RequestError(f"{min(flags)} does not apply to an application; set it in the file's http_options")
    return _build_application(replica_settings_of(parse(["serve", *words])), is_local=False)


def serve_until_stopped(
    config: ReplicaSettings, host: str, port: int, is_local: bool, announce: Callable[[], None]
) -> None:
    """Start Ray Serve, call `announce` when the replicas are ready, and serve until SIGTERM or Ctrl-C."""
    if is_local:  # a wrong name is reported at once, and the replicas do not all download the same files
        catalog(config.models, config.load_options, config.server)
    app, stop = _build_application(config, is_local), threading.Event()
    logging.getLogger("ray.serve").disabled = True
    if (found := serve.status()).proxies or found.applications:  # it would keep its own host and port
        raise ServerError(
            "Ray Serve already runs on this cluster; add treadle.cluster:application to its config file, "
            "or end it with ray.serve.shutdown()"
        )
    front = None
    try:
        serve.start(http_options={"host": host, "port": port, "keep_alive_timeout_s": 75}, logging_config=_QUIET)
        try:
            front = serve.run(app, name=NAME, logging_config=_QUIET)
        except RuntimeError as error:
            parts = serve.status().applications[NAME].deployments.values()
            messages = re.findall(r"errors\.\w+Error: (.*)", "\n".join(part.message for part in parts))
            raise ServerError(messages[-1] if messages else f"the replicas did not start: {error}") from None
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        announce()
        stop.wait()
    finally:
        if stop.is_set() or not is_local:  # after Ctrl-C, the command's own cluster simply ends
            _shut_down(front, config.server.drain_seconds if stop.is_set() else 0)


def _shut_down(front: DeploymentHandle | None, seconds: float) -> None:
    try:
        if front is not None:  # Serve's own drain would end the idle store under the requests that have yet to write
            with suppress(RayServeException, TimeoutError):
                front.broadcast("drain", seconds).results(
                    timeout_s=seconds + DRAIN_GRACE_SECONDS, return_exceptions=True
                )
        with suppress(RayServeException, TimeoutError):
            serve.delete(NAME)
    finally:
        if serve.status().applications.keys() <= {NAME}:  # or its proxy would keep the port from the next run
            serve.shutdown()


def _build_application(config: ReplicaSettings, is_local: bool) -> serve.Application:
    settings, options = config.server, config.load_options
    sizing = size_replicas(options, config.max_replicas, config.cpus, config.gpus, must_fit=is_local)
    max_sequences = options.get("max_sequences", EngineOptions().max_sequences)
    max_requests = sizing.replicas * max_sequences + settings.max_waiting
    common: dict[str, Any] = {"health_check_period_s": 2, "graceful_shutdown_timeout_s": settings.drain_seconds}

    store = serve.deployment(Store, ray_actor_options=_ON_THE_HEAD, max_ongoing_requests=max_requests, **common)
    replica = serve.deployment(
        Replica,
        ray_actor_options=sizing.resources,
        autoscaling_config=_autoscaling(config.min_replicas, sizing.replicas, max(max_sequences * TARGET_LOAD, 1)),
        max_ongoing_requests=max_sequences,  # past it, a conversation's request goes to the next replica
        max_queued_requests=settings.max_waiting,
        request_router_config=RequestRouterConfig(
            request_router_class=_ROUTER, request_router_kwargs={"num_fallback_replicas": sizing.replicas - 1}
        ),
        max_constructor_retry_count=2,
        **common,
    )
    front = serve.deployment(
        serve.ingress()(Ingress),
        name="Front",
        ray_actor_options=_ON_THE_HEAD,
        autoscaling_config=_autoscaling(1, sizing.replicas, FRONT_TARGET_REQUESTS),
        max_ongoing_requests=2 * max_requests,  # so that the replicas' queue fills first, and refuses
        **common,
    )
    bound_store = store.bind(settings.data_folder)
    return front.bind(settings, replica.bind(config, sizing, bound_store), bound_store)


def _autoscaling(minimum: int, maximum: int, target: float) -> dict[str, Any]:
    delays = {"upscale_delay_s": 10, "look_back_period_s": 15}
    return {"min_replicas": minimum, "max_replicas": maximum, "target_ongoing_requests": target, **delays}
