"""Starts ranks as processes of this machine, and carries messages to and from them. It imports no torch."""

import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple, Protocol

from treadle_engine.backends.cpu import thread_count
from treadle_engine.parallel.placement import CpuAffinity, assign_cpus, numa_nodes
from treadle_engine.sharding.rank import RankInfo

SHARED_BYTES = 2 << 20  # for each rank; a larger sum takes several rounds
TRANSFER_SECONDS = 60  # for which a rank may stop reading or writing in the middle of a message
FAILED = b"!"  # starts the answer of a rank whose call raised; a pickle never does
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class WorldConfig(NamedTuple):
    """How many ranks a model has, numbered stage by stage, and on which devices."""

    world: int  # the world size
    ranks_per_stage: int
    device: str = "cpu"  # the first rank's; on accelerators the others take the following ones


class HostConfig(NamedTuple):
    """The ranks that one launcher process starts, and what they share."""

    ranks: range
    local_ranks: list[int]  # every rank on this machine, these included
    folder: Path  # temporary; the ranks remove it when they exit
    init_method: str
    environment: Mapping[str, str]


class RankProcesses(Protocol):
    """Running ranks, local or on Ray, each of which runs `worker.serve`."""

    def send(self, message: bytes) -> None:
        """Sends a message to every rank."""

    def receive(self, seconds: float) -> list[bytes] | None:
        """Every rank's next answer, or None after `seconds`. A failure comes alone, as the others may be blocked."""

    def ended(self) -> str | None:
        """Describes a rank that has exited, or returns None."""

    def stop(self) -> None:
        """Ends them all, whatever they are doing."""


class LocalRanks:
    """Ranks in fresh interpreters. They import nothing of the caller's, so a script needs no `__main__` guard."""

    def __init__(self, world_config: WorldConfig, host_config: HostConfig | None = None) -> None:
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self._connections: list[Connection] = []
        self._answers: dict[object, bytes] = {}
        if host_config is None:  # all ranks are on this machine
            all_ranks, folder = range(world_config.world), new_folder()
            host_config = HostConfig(all_ranks, list(all_ranks), folder, f"file://{folder}/store", {})
        self._folder = host_config.folder
        try:
            self._start_all(world_config, host_config)
        except BaseException:
            self.stop()
            raise

    def send(self, message: bytes) -> None:
        for connection in self._connections:
            connection.send_bytes(message)

    def receive(self, seconds: float) -> list[bytes] | None:
        while waiting := [connection for connection in self._connections if connection not in self._answers]:
            if not (ready := wait(waiting, seconds)):
                return None
            for connection in ready:
                self._answers[connection] = answer = connection.recv_bytes()  # type: ignore[union-attr]
                if answer.startswith(FAILED):
                    return [answer]
        return [self._answers.pop(connection) for connection in self._connections]

    def ended(self) -> str | None:
        for rank, process in self.processes.items():
            if (code := process.poll()) is None:
                continue
            if code == -signal.SIGKILL:
                return f"rank {rank} was killed, perhaps for lack of memory"
            return f"rank {rank} ended with {f'status {code}' if code >= 0 else f'signal {-code}'}"
        return None

    def stop(self) -> None:
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start_all(self, world_config: WorldConfig, host_config: HostConfig) -> None:
        world, per_stage, first_device = world_config
        local_count = len(host_config.local_ranks)
        affinities = assign_cpus(local_count, min(local_count, per_stage), thread_count(), numa_nodes())
        kind, _, first = first_device.partition(":")
        uses_shared_memory = kind == "cpu" and len(host_config.ranks) >= per_stage > 1
        shared = None
        with ExitStack() as files:
            for index, rank in enumerate(host_config.ranks):
                if uses_shared_memory and rank % per_stage == 0:
                    shared = _shared_memory(files, per_stage * SHARED_BYTES)
                device = kind if kind == "cpu" else f"{kind}:{int(first or 0) + index}"
                affinity = affinities[host_config.local_ranks.index(rank)]
                if kind != "cpu":  # which node is nearest to a device is not known
                    affinity = affinity._replace(cpus=None)
                rank_info = RankInfo(rank, world, per_stage, host_config.init_method, shared, device)
                self._start(rank_info, affinity, host_config)

    def _start(self, rank_info: RankInfo, affinity: CpuAffinity, host_config: HostConfig) -> None:
        ours, theirs = socket.socketpair()
        for limit in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            ours.setsockopt(socket.SOL_SOCKET, limit, struct.pack("ll", TRANSFER_SECONDS, 0))
        for end in (ours, theirs):
            end.setblocking(True)  # whatever default timeout the caller has set
        self._connections.append(Connection(ours.detach()))
        settings = [os.getpid(), str(self._folder), sorted(affinity.cpus or ()), theirs.fileno(), rank_info]
        environment = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, sys.path))),
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "NCCL_SOCKET_IFNAME": LOOPBACK,
            "TREADLE_THREADS": str(affinity.threads),
            "OMP_NUM_THREADS": str(affinity.threads),
        }
        with theirs:
            self.processes[rank_info.rank] = subprocess.Popen(
                [sys.executable, "-P", "-m", "treadle_engine.parallel.process", json.dumps(settings)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *([] if rank_info.shared is None else [rank_info.shared])],
                env={**os.environ, **environment, **host_config.environment},
                start_new_session=True,  # Ctrl-C is the caller's to handle, and it may go on using the model
            )


def new_folder() -> Path:
    """A temporary folder for the file through which ranks find each other."""
    return Path(tempfile.mkdtemp(prefix="treadle-ranks-"))


def _shared_memory(files: ExitStack, size: int) -> int:
    """The descriptor of an unnamed file of `size` bytes, which no crash can leave behind."""
    file = files.enter_context(tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None))  # noqa: SIM115
    file.write(bytes(size))  # a full disk is an error now, and not a crash later
    file.flush()
    return file.fileno()
