"""How much of a cluster each copy of a model takes."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle_types.errors import RequestError

_log = logging.getLogger("treadle")


@dataclass(frozen=True, slots=True)
class ReplicaSizing:
    """The number of replicas, and the resources of each."""

    replicas: int
    cpus: float
    gpus: float
    threads: int

    @property
    def resources(self) -> dict[str, Any]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def limit_threads(self) -> None:
        """Set the replica's thread count, before its model loads. Ray reserves cores, but does not enforce that."""
        os.environ["TREADLE_THREADS"] = str(self.threads)


def size_replicas(
    options: Mapping[str, Any],
    replicas: int | None,
    cpus: float | None,
    gpus: float | None,
    *,
    spare: int = 0,
    must_fit: bool = False,
    machines: Sequence[Mapping[str, float]] | None = None,
) -> ReplicaSizing:
    """Size the replicas, choosing each of `replicas`, `cpus` and `gpus` that is None.

    `spare` cores of each machine stay free for other tasks. If the replicas do not fit, this raises `RequestError` with
    `must_fit`, and otherwise warns, since some clusters can grow.
    """
    if machines is None:
        import ray

        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if replicas is not None and not (isinstance(replicas, int) and replicas > 0):
        raise RequestError(f"replicas must be a whole number above 0, not {replicas!r:.60}")
    cores = [machine["CPU"] for machine in machines if machine.get("CPU")] or [1 + spare]
    all_gpus = sum(machine.get("GPU", 0) for machine in machines)
    ranks_on_ray = options.get("placement") == "ray"  # ranks reserve their own resources
    if gpus is None:
        runs_elsewhere = options.get("base_url") or ranks_on_ray
        on_gpus = all_gpus and not runs_elsewhere and not options.get("device", "auto").startswith("cpu")
        gpus = options.get("tensor_parallel", 1) * options.get("pipeline_parallel", 1) if on_gpus else 0
    replicas = replicas or (max(int(all_gpus / gpus), 1) if gpus else len(cores))
    per_machine = math.ceil(replicas / len(cores))
    threads = max(int(min(cores) / per_machine if cpus is None else cpus), 1)
    if cpus is None:
        even_share = 0 if ranks_on_ray else max(min(cores) - spare, 0) / per_machine
        cpus = min(math.floor(even_share) or math.floor(even_share * 100) / 100, 1 if gpus else math.inf)
    for unit, amount, available in (("cores", cpus, sum(cores)), ("GPUs", gpus, all_gpus)):
        if amount < 0 or (amount > 1 and amount % 1):
            raise RequestError(f"a replica takes a whole number of {unit} or a part of one, not {amount:g}")
        if amount * replicas > available + 1e-9:
            need = f"{replicas} replicas need {amount * replicas:g} {unit}"
            if must_fit:
                raise RequestError(f"{need}, and this machine has {available:g}")
            _log.warning("%s, and the cluster has %g; those that do not fit wait for it to grow", need, available)
    return ReplicaSizing(replicas, cpus, gpus, threads)
