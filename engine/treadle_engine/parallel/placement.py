"""Which processors each rank of one host runs on."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class CpuAffinity(NamedTuple):
    """The processors and the thread count of one rank."""

    cpus: frozenset[int] | None  # None leaves it to the system
    threads: int


def numa_nodes(root: Path = Path("/sys/devices/system/node")) -> list[frozenset[int]]:
    """The processors that this process may use, node by node."""
    nodes = []
    for folder in sorted(root.glob("node[0-9]*"), key=lambda folder: int(folder.name.removeprefix("node"))):
        cpus = frozenset(int(cpu.name.removeprefix("cpu")) for cpu in folder.glob("cpu[0-9]*"))
        nodes.append(cpus & os.sched_getaffinity(0))
    return [node for node in nodes if node]


def assign_cpus(count: int, ranks_per_stage: int, threads: int, nodes: Sequence[frozenset[int]]) -> list[CpuAffinity]:
    """Divides the NUMA nodes and threads among a stage's ranks. Stages mostly run in turn, so they share them.

    A rank binds itself before it loads anything, and Linux gives it memory from the node that it runs on.
    """
    threads_per_rank = max(1, threads // ranks_per_stage)
    if len(nodes) < 2:
        return [CpuAffinity(None, threads_per_rank)] * count
    bound = []
    for rank in range(count):
        first = rank * len(nodes) // count
        bound.append(frozenset[int]().union(*nodes[first : max(first + 1, (rank + 1) * len(nodes) // count)]))
    found = []
    for rank, cpus in enumerate(bound):
        start = rank - rank % ranks_per_stage
        share = threads * len(cpus) // sum(map(len, nodes)) // bound[start : start + ranks_per_stage].count(cpus)
        found.append(CpuAffinity(cpus, max(1, share)))
    return found
