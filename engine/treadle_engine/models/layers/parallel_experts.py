"""A mixture of experts of which each rank of a stage holds some experts whole."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from treadle_engine.backends.base import Backend, Experts, Routing
from treadle_engine.backends.reference import route
from treadle_engine.models.layers.base import ForwardContext
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.sharding.split import ShardSpec


class ExpertParallelMoe:
    """Each rank holds whole experts. It routes its share of the rows, dispatches them, and combines the results."""

    def __init__(self, ops: Backend, split: ShardSpec, experts: Experts, total: int, counts: Tensor) -> None:
        assert split.group
        self._ops, self._split, self._group, self._experts = ops, split, split.group, experts
        self._total, self._counts = total, counts
        self._experts_per_rank = [len(replace(split, rank=rank).share(total, "experts")) for rank in range(split.ranks)]
        # Rows arrive already routed, so an identity router over one-hot inputs sends each to its expert.
        one_hot = torch.eye(len(counts))
        self._one_hot = one_hot.to(ops.device)
        repeat = ops.matrix(MatrixFormat("float32", len(counts), len(counts)), lambda: one_hot)
        self._local = experts._replace(router=repeat, top_k=1, routing=Routing())

    def __call__(self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, router_input: Tensor | None) -> None:
        partial, routed = ctx.buffer("partial", x.shape[1]), x if router_input is None else router_input

        def mix(rows: int) -> None:
            rank, ranks = self._split.rank, self._split.ranks
            local_rows = slice(rank * rows // ranks, (rank + 1) * rows // ranks)
            partial[:rows] = 0
            self._counts += self.exchange(partial[local_rows], x[local_rows], routed[local_rows], scale)

        self._group.backend.host_call(mix, len(x))
        self._group.all_reduce(out, partial, accumulate=True)

    def exchange(self, out: Tensor, x: Tensor, router_input: Tensor, scale: float) -> Tensor:
        """Adds the experts' output to `out` [rows, width]. Returns each local expert's count of rows."""
        group, experts, ranks, local_count = self._group, self._experts, self._split.ranks, len(self._counts)
        logits = x.new_empty(len(x), self._total, dtype=torch.float32)
        if len(x):
            self._ops.linear(logits, router_input, experts.router)
        chosen, weights = route(logits, experts.top_k, experts.routing)
        by_expert = chosen.flatten().argsort(stable=True)

        send_counts = torch.bincount(chosen.flatten(), minlength=self._total)
        # [ranks * local experts].
        receive_counts = group.all_to_all(send_counts, self._experts_per_rank, [local_count] * ranks)
        sent = [int(part.sum()) for part in torch.split(send_counts, self._experts_per_rank)]
        received = receive_counts.view(ranks, local_count).sum(1).tolist()
        rows = group.all_to_all(x[by_expert // experts.top_k], sent, received)

        results = torch.zeros_like(rows)
        if len(rows):
            targets = self._one_hot.to(rows.dtype).repeat(ranks, 1).repeat_interleave(receive_counts, 0)
            self._ops.moe(results, rows, self._local, scale, targets)
        returned = x.new_empty(len(by_expert), x.shape[1])
        returned[by_expert] = group.all_to_all(results, received, sent)
        out += (returned.view(*weights.shape, x.shape[1]) * weights[..., None]).sum(1)
        return receive_counts.view(ranks, local_count).sum(0)
