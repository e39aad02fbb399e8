"""Identifies one rank among the processes of a model. It imports no torch."""

from typing import NamedTuple


class RankInfo(NamedTuple):
    """What a rank is told when it starts."""

    rank: int
    world: int  # the world size
    ranks_per_stage: int
    init_method: str  # where torch.distributed's ranks meet
    shared: int | None = None  # the descriptor of memory that the ranks of this stage share, if they do
    device: str = "cpu"
