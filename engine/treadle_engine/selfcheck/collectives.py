"""Checks the collectives of a split model's rank. Every rank can work out what each of the others sends."""

import torch
from torch import Tensor

from treadle_engine.sharding.group import ParallelGroup
from treadle_types.errors import ModelError

# NCCL chooses its protocol by a message's size. The second run of each size replays the graph that the first captured.
ROWS = (256, 256, 1, 1)


def check_collectives(group: ParallelGroup, width: int, expert_parallel: bool) -> None:
    """Runs each collective that a pass uses, within a recorded pass. Raises `ModelError` for a wrong result."""
    ops, rank, ranks = group.backend, group.rank_info.rank, group.rank_info.ranks_per_stage
    stage = range(rank - rank % ranks, rank - rank % ranks + ranks)
    x, total, received = (ops.buffer(max(ROWS), width) for _ in range(3))

    def step(rows: int) -> None:
        group.receive(received[:rows])
        if ranks > 1:
            group.all_reduce(total[:rows], x[:rows])
        group.send(x[:rows])

    replay = ops.record(step, max(ROWS))
    for run, rows in enumerate(ROWS):
        x.copy_(_numbers(rank, run, width))
        replay(rows)
        results = {}
        if ranks > 1:
            expected = torch.stack([_numbers(member, run, width)[:rows] for member in stage]).sum(0)
            results["all_reduce"] = total[:rows], expected
        if rank >= ranks:
            results["send"] = received[:rows], _numbers(rank - ranks, run, width)[:rows]
        if expert_parallel:
            expected = torch.stack([_numbers(member, run, width)[rank % ranks] for member in stage])
            results["all_to_all"] = group.all_to_all(x[:ranks], [1] * ranks, [1] * ranks), expected
        for name, (actual, expected) in results.items():
            if not torch.equal(actual.float().cpu(), expected):
                raise ModelError(f"rank {rank} got a wrong result from {name}")


def _numbers(rank: int, run: int, width: int) -> Tensor:
    """What a rank sends: whole numbers so small that the sum of 64 ranks is exact in bfloat16."""
    generator = torch.Generator().manual_seed(rank * len(ROWS) + run)
    return torch.randint(4, (max(ROWS), width), generator=generator, dtype=torch.float32)
