"""Places ranks on a Ray cluster. An actor starts those of one stage on its machine, and passes messages on."""

import contextlib
import logging
import os
import shutil
import socket
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from treadle_engine.parallel.launch import FAILED, HostConfig, LocalRanks, WorldConfig, new_folder
from treadle_types.errors import ModelError, ServerError

PLACING_SECONDS = 300  # an autoscaler may have machines to start
QUIET_SECONDS = 10  # of that wait, before the log says what it is for
POLL_SECONDS = 0.05
CLEARING_SECONDS = 3
RESOURCES = {"cuda": "GPU", "xpu": "GPU", "npu": "NPU"}  # Ray's names for devices

log = logging.getLogger("treadle")


class RankActor:
    """The Ray actor that starts one machine's ranks. They exit with it, and it with the process that made it."""

    def __init__(self) -> None:
        self._address, self._folder = str(ray.util.get_node_ip_address()), new_folder()

    def describe(self) -> tuple[str, Path]:
        return self._address, self._folder

    def sees(self, folder: Path) -> bool:
        return folder.is_dir()

    def free_port(self) -> str:
        family, _, _, _, socket_address = socket.getaddrinfo(address := self._address, 0)[0]
        with socket.socket(family) as probe:
            probe.bind(socket_address)
            return f"tcp://{f'[{address}]' if ':' in address else address}:{probe.getsockname()[1]}"

    def start(self, world_config: WorldConfig, ranks: range, local_ranks: list[int], init_method: str) -> None:
        environment = {} if len(local_ranks) == world_config.world else _interfaces(self._address)
        self._ranks = LocalRanks(world_config, HostConfig(ranks, local_ranks, self._folder, init_method, environment))

    def exchange(self, message: bytes) -> list[bytes]:
        self._ranks.send(message)
        while (answers := self._ranks.receive(POLL_SECONDS)) is None:
            pass
        return answers

    def watch(self) -> str:
        while not (ended := self._ranks.ended()):
            time.sleep(POLL_SECONDS)
        return ended

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class RayRanks:
    """`RankProcesses` in a placement group of a Ray cluster."""

    def __init__(self, world_config: WorldConfig) -> None:
        _connect()
        world, per_stage, device = world_config
        kind = device.partition(":")[0]
        if kind != "cpu" and kind not in RESOURCES:
            raise ModelError(f"placement='ray' cannot reserve devices of the kind {kind!r}")
        self._hosts: list[Any] = []
        self._watches: dict[Any, range] = {}
        self._calls: deque[list[Any]] = deque()
        needs = ["CPU", *([RESOURCES[kind]] if kind in RESOURCES else [])]  # one of each for a rank
        capacities = [min(node["Resources"].get(name, 0) for name in needs) for node in ray.nodes() if node["Alive"]]
        # A stage's ranks talk in every layer, so they stay together if they can. Stages go apart, for the memory.
        stages_that_fit = sum(capacity // per_stage for capacity in capacities)
        keeps_stages_together = stages_that_fit >= world // per_stage or sum(capacities) < world
        size = per_stage if keeps_stages_together else 1
        bundle = dict.fromkeys(needs, size)
        strategy = "SPREAD" if keeps_stages_together else "PACK"
        self._group = ray.util.placement_group([bundle] * (world // size), strategy)
        try:
            self._await_placement(f"{world // size} x {bundle}")
            self._start(world_config._replace(device=kind), size, bundle)
        except BaseException as error:
            self.stop()
            if isinstance(error, ray.exceptions.RayError):
                raise ModelError(f"Ray could not start the ranks: {_cause(error)}") from error
            raise

    def send(self, message: bytes) -> None:
        self._calls.append([host.exchange.remote(message) for host in self._hosts])

    def receive(self, seconds: float) -> list[bytes] | None:
        calls = self._calls[0]
        ready, waiting = ray.wait(calls, num_returns=len(calls), timeout=seconds)
        try:
            answers = [answer for part in ray.get(ready) for answer in part]
        except ray.exceptions.RayError as error:
            raise ServerError(_cause(error)) from error
        if failures := [answer for answer in answers if answer.startswith(FAILED)]:
            return failures[:1]
        if waiting:
            return None
        self._calls.popleft()
        return answers

    def ended(self) -> str | None:
        if not ray.is_initialized():
            return "Ray was shut down"
        for watch in ray.wait(list(self._watches), timeout=0)[0]:
            try:
                return str(ray.get(watch))
            except ray.exceptions.RayError:
                return f"Ray lost rank {self._watches[watch].start}, or its machine"
        return None

    def stop(self) -> None:
        if not ray.is_initialized():  # or else these calls would start a cluster
            return
        with contextlib.suppress(Exception):  # the cluster may be gone
            # Ray would kill the ranks before they could remove their folders.
            clearing = [host.clear.options(concurrency_group="watching").remote() for host in self._hosts]
            ray.wait(clearing, num_returns=len(clearing), timeout=CLEARING_SECONDS)
            if threading.main_thread().is_alive():  # at exit Ray does the rest, and a dead Ray would block these
                for host in self._hosts:
                    ray.kill(host)
                ray.util.remove_placement_group(self._group)

    def _await_placement(self, wanted: str) -> None:
        if _wait_for([ready := self._group.ready()], QUIET_SECONDS):
            return
        log.warning("waiting for the Ray cluster to have %s free", wanted)
        if not _wait_for([ready], PLACING_SECONDS):
            raise ModelError(f"placement='ray' needs {wanted} free, and waited {PLACING_SECONDS} seconds for that")

    def _start(self, world_config: WorldConfig, size: int, bundle: dict[str, int]) -> None:
        actor: Any = ray.remote(concurrency_groups={"watching": 2})(RankActor)
        others = dict(bundle)
        counts = {"num_cpus": others.pop("CPU"), "num_gpus": others.pop("GPU", 0), "resources": others}
        shares = [range(first, first + size) for first in range(0, world_config.world, size)]
        for index in range(len(shares)):
            where = PlacementGroupSchedulingStrategy(self._group, index)
            self._hosts.append(actor.options(scheduling_strategy=where, **counts).remote())
        addresses, folders = zip(*_results([host.describe.remote() for host in self._hosts]), strict=True)
        init_method = f"file://{folders[0]}/store"
        if not all(_results([host.sees.remote(folders[0]) for host in self._hosts])):
            [init_method] = _results([self._hosts[0].free_port.remote()])
        starts = []
        for host, ranks, address in zip(self._hosts, shares, addresses, strict=True):
            local_ranks = [rank for rank in range(world_config.world) if addresses[rank // size] == address]
            starts.append(host.start.remote(world_config, ranks, local_ranks, init_method))
        _results(starts)
        for host, ranks in zip(self._hosts, shares, strict=True):
            self._watches[host.watch.options(concurrency_group="watching").remote()] = ranks


def _connect() -> None:
    """Joins the cluster at RAY_ADDRESS. It does not search, as Ray waits minutes for a cluster that it cannot reach."""
    if ray.is_initialized():
        return
    if not (address := os.environ.get("RAY_ADDRESS")):
        raise ModelError("placement='ray' needs a Ray cluster: set RAY_ADDRESS, or call ray.init() first")
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise ModelError(f"the Ray cluster at RAY_ADDRESS={address} cannot be joined: {_cause(error)}") from error


def _wait_for(calls: list[Any], seconds: float) -> bool:
    """Whether the calls finish within `seconds`. It polls, so that a load can be interrupted."""
    deadline = time.monotonic() + seconds
    while ray.wait(calls, num_returns=len(calls), timeout=POLL_SECONDS)[1]:
        if time.monotonic() > deadline:
            return False
    return True


def _results(calls: list[Any]) -> list[Any]:
    if not _wait_for(calls, PLACING_SECONDS):
        raise ModelError(f"Ray did not start the ranks within {PLACING_SECONDS} seconds")
    return list(ray.get(calls))


def _cause(error: BaseException) -> str:
    error = getattr(error, "cause", None) or error
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _interfaces(address: str) -> dict[str, str]:
    """Variables that bind gloo and NCCL to this address's interface. By default gloo often picks loopback."""
    import psutil  # Ray brings it

    interfaces = psutil.net_if_addrs().items()
    names = [name for name, entries in interfaces if any(entry.address == address for entry in entries)]
    found = {}
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if not (chosen := os.environ.get(variable) or next(iter(names), None)):
            raise ModelError(f"no network interface has Ray's address {address}; set {variable} on that machine")
        found[variable] = chosen
    return found
