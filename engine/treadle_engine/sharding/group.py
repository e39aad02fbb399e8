"""How one rank exchanges activations with the others. Each exchange is an op, so a pass with some is still recorded."""

import mmap
from collections.abc import Callable
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from treadle_engine.sharding.backends import NativeRank, RankBackend
from treadle_engine.sharding.rank import RankInfo

PATIENCE = timedelta(hours=1)  # the process that started the ranks gives up long before


@cache
def join(place: RankInfo) -> dist.ProcessGroup:
    """Waits for the other ranks, and gives the group of this one's stage."""
    library = dist.get_default_backend_for_device(place.device)  # gloo, NCCL, or another maker's own
    dist.init_process_group(library, place.meeting, PATIENCE, place.world, place.rank)
    stage: dist.ProcessGroup = dist.new_subgroups(place.per_stage, timeout=PATIENCE)[0]
    return stage


class Group:
    def __init__(self, place: RankInfo, backend: RankBackend) -> None:
        self.place, self._stage, self.backend = place, join(place), backend
        self._memory = None
        if place.shared is not None:
            self._memory = torch.frombuffer(mmap.mmap(place.shared, 0), dtype=torch.uint8)

    def all_reduce(self, out: Tensor, x: Tensor, accumulate: bool = False) -> None:
        """out = (or +=) the sum of the stage's `x`, which is left as it is."""
        rank, ranks = self.place.rank, self.place.per_stage
        if self._memory is not None and isinstance(self.backend, NativeRank):
            self.backend.all_reduce(out, x, self._memory, rank % ranks, ranks, accumulate)
            return

        def through_torch(rows: int) -> None:
            dist.all_reduce(total := x[:rows].clone(), group=self._stage)
            (out[:rows].add_ if accumulate else out[:rows].copy_)(total)

        self.backend.between_ops(through_torch, len(out))

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """So many rows go to each rank of the stage, and so many come from each. It is only for `between_ops`."""
        out = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x, received, sent, group=self._stage)
        return out

    def receive(self, stream: Tensor) -> None:
        """From the stage before, if there is one."""
        self._with_neighbour(dist.recv, stream, self.place.rank - self.place.per_stage)

    def send(self, stream: Tensor) -> None:
        """To the stage after, if there is one."""
        self._with_neighbour(dist.send, stream, self.place.rank + self.place.per_stage)

    def _with_neighbour(self, move: Callable[[Tensor, int], object], stream: Tensor, other: int) -> None:
        def call(rows: int) -> None:
            move(stream[:rows], other)

        if 0 <= other < self.place.world:
            self.backend.between_ops(call, len(stream))
