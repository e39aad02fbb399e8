"""Identifies one rank among the processes of a model. It imports no torch."""

from typing import NamedTuple


class RankInfo(NamedTuple):
    """What one rank is told as it starts."""

    rank: int
    world: int  # how many ranks there are
    per_stage: int
    meeting: str  # torch.distributed's `init_method`
    shared: int | None = None  # the descriptor of memory that the ranks of this stage share, if they do
    device: str = "cpu"
