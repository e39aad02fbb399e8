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

COLLECTIVE_TIMEOUT = timedelta(hours=1)  # the process that started the ranks gives up long before


@cache
def init_stage_group(rank_info: RankInfo) -> dist.ProcessGroup:
    """Waits for the other ranks, and gives the group of this one's stage."""
    library = dist.get_default_backend_for_device(rank_info.device)  # gloo, NCCL, or another maker's own
    dist.init_process_group(library, rank_info.init_method, COLLECTIVE_TIMEOUT, rank_info.world, rank_info.rank)
    stage: dist.ProcessGroup = dist.new_subgroups(rank_info.ranks_per_stage, timeout=COLLECTIVE_TIMEOUT)[0]
    return stage


class ParallelGroup:
    """The collectives of one rank: with the ranks of its stage, and with the stages before and after."""

    def __init__(self, rank_info: RankInfo, backend: RankBackend) -> None:
        self.rank_info, self._stage, self.backend = rank_info, init_stage_group(rank_info), backend
        self._memory = None
        if rank_info.shared is not None:
            self._memory = torch.frombuffer(mmap.mmap(rank_info.shared, 0), dtype=torch.uint8)

    def all_reduce(self, out: Tensor, x: Tensor, accumulate: bool = False) -> None:
        """out = (or +=) the sum of the stage's `x`, which is left as it is."""
        rank, ranks = self.rank_info.rank, self.rank_info.ranks_per_stage
        if self._memory is not None and isinstance(self.backend, NativeRank):
            self.backend.all_reduce(out, x, self._memory, rank % ranks, ranks, accumulate)
            return

        def through_torch(rows: int) -> None:
            dist.all_reduce(total := x[:rows].clone(), group=self._stage)
            (out[:rows].add_ if accumulate else out[:rows].copy_)(total)

        self.backend.host_call(through_torch, len(out))

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends `sent[i]` rows to rank i of the stage, and returns `received[i]` from each. Only in `host_call`."""
        out = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x, received, sent, group=self._stage)
        return out

    def receive(self, stream: Tensor) -> None:
        """Receives the residual stream [rows, width] from the stage before, if there is one."""
        self._with_neighbour(dist.recv, stream, self.rank_info.rank - self.rank_info.ranks_per_stage)

    def send(self, stream: Tensor) -> None:
        """Sends the residual stream to the next stage, if there is one."""
        self._with_neighbour(dist.send, stream, self.rank_info.rank + self.rank_info.ranks_per_stage)

    def _with_neighbour(self, move: Callable[[Tensor, int], object], stream: Tensor, other: int) -> None:
        def call(rows: int) -> None:
            move(stream[:rows], other)

        if 0 <= other < self.rank_info.world:
            self.backend.host_call(call, len(stream))
