"""Connects a command to Ray: to the cluster at RAY_ADDRESS, or else to one that it starts on this machine."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from treadle_types.errors import ServerError, TreadleError

_NO_STATISTICS = {"RAY_USAGE_STATS_ENABLED": "0"}
_OWN_CLUSTER = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback alone; whatever its name says, on Linux too
    "RAY_AUTH_MODE": "token",  # Serve has a port in each replica that does not heed the line above
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray's own, about itself
    "RAY_worker_niceness": "0",  # or any busy program on the machine would starve the models
}


def require_ray(feature: str) -> None:
    if not all(map(find_spec, ("ray", "pyarrow", "mmh3"))):  # the last two come with Ray Data and Ray Serve
        raise TreadleError(f"{feature} needs Ray: install treadle[ray]")


@contextmanager
def connected(feature: str) -> Iterator[bool]:
    """Connect for the length of the block. Yields whether the cluster was started here, and so ends with it."""
    require_ray(feature)
    address = os.environ.get("RAY_ADDRESS") or "local"
    is_local = address == "local"
    os.environ.update((_NO_STATISTICS | _OWN_CLUSTER if is_local else _NO_STATISTICS) | dict(os.environ))
    import ray

    local_options = {}
    if is_local:
        from treadle_engine import thread_count

        # Ray would count hyperthreads as cores.
        local_options = {"include_dashboard": False, "num_cpus": thread_count()}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address, logging_level=logging.ERROR, **local_options)
        except (ConnectionError, ValueError) as error:
            raise ServerError(f"cannot use Ray at {address}: {error}") from None
        yield is_local
    finally:
        ray.shutdown()
        signal.signal(signal.SIGTERM, on_sigterm)
