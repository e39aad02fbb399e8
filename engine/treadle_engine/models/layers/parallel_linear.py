"""Tensor-parallel linear layers. Each rank holds part of the weight, and the caller gets the whole result."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from treadle_engine.models.layers.base import ForwardContext, Projection

if TYPE_CHECKING:
    from treadle_engine.sharding.group import ParallelGroup


class RowParallelLinear:
    """Each rank multiplies its share of the inputs, and an all-reduce adds the results."""

    def __init__(self, group: ParallelGroup, local: Projection) -> None:
        self._group, self._local, self.rows, self.inputs = group, local, local.rows, local.inputs

    def __call__(
        self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        self._local(ctx, partial := ctx.buffer("partial", self.rows), x, scale)
        self._group.all_reduce(out, partial, accumulate)


class ColumnParallelLinear:
    """Each rank computes some outputs. If it has only the inputs `columns`, it gathers the others first.

    Gathering is a sum of buffers that are zero outside each rank's own columns.
    """

    def __init__(
        self, group: ParallelGroup, local: Projection, rows: int, outputs: range, columns: range | None
    ) -> None:
        self._group, self._local, self._outputs, self._columns = group, local, outputs, columns
        self.rows, self.inputs = rows, len(columns) if columns else local.inputs

    def __call__(
        self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        if self._columns:
            padded, local = _padded(ctx, self._columns, self._local.inputs)
            ctx.ops.blend(local, x)
            self._group.all_reduce(x := ctx.buffer("gathered", self._local.inputs), padded)
        padded, local = _padded(ctx, self._outputs, self.rows)
        self._local(ctx, local, x, scale)
        self._group.all_reduce(out, padded, accumulate)


def _padded(ctx: ForwardContext, columns: range, width: int) -> tuple[Tensor, Tensor]:
    padded = ctx.buffer(("zero outside", columns), width)
    return padded, padded[:, columns.start : columns.stop]
