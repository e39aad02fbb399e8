"""What layers are built from: shared buffers, a pass's inputs, and linear layers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from treadle_engine.backends.base import Activation, Backend, Batch, Matrix
from treadle_engine.weights.loader import WeightLoader
from treadle_engine.weights.rows import WeightRows


class Workspace:
    """Activation buffers of [max_rows, width], allocated on first use and shared by every layer and step."""

    def __init__(self, backend: Backend, max_rows: int) -> None:
        self.backend, self.max_rows = backend, max_rows
        self._buffers: dict[tuple[object, int], Tensor] = {}

    def get(self, name: object, rows: int, width: int, precise: bool = False) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self.backend.buffer(self.max_rows, width, precise)
        return self._buffers[name, width][:rows]


@dataclass(frozen=True)
class ForwardContext:
    """What every layer needs in one forward pass over the rows of `batch`."""

    workspace: Workspace
    batch: Batch
    window_batch: Batch  # the same rows, with the sliding-window layers' page tables
    caches: Mapping[int, Sequence[Tensor]]  # by layer index
    adapters: Mapping[Projection, tuple[Matrix, Matrix]] = field(default_factory=dict)  # stacked LoRA A and B
    adapter_mask: Tensor | None = None  # [rows, total rank], 1 in the columns of each row's own adapter
    long: Tensor | None = None  # int32 [rows], 1 where a row's sequence has LongRoPE's long factors

    @property
    def ops(self) -> Backend:
        return self.workspace.backend

    def buffer(self, name: object, width: int, precise: bool = False) -> Tensor:
        return self.workspace.get(name, len(self.batch.positions), width, precise)


class Projection:
    """Linear layers that share an input, fused into one matrix unless they are quantized differently."""

    def __init__(
        self,
        loader: WeightLoader,
        parts: Sequence[WeightRows],
        *,
        gated: bool = False,
        bias: bool | Collection[str] = False,
        sensitive: bool = False,
    ) -> None:
        self.parts, self.gated, self.inputs = parts, gated, parts[0].width
        is_fused = loader.can_fuse(parts)
        self.rows = 0
        self.matrices: list[tuple[slice, Matrix]] = []  # each with the outputs that it gives
        for group in [parts] if is_fused else [[part] for part in parts]:
            columns = slice(self.rows, self.rows + sum(part.count for part in group))
            matrix = loader.linear(group, self.inputs, gated=gated and is_fused, bias=bias, sensitive=sensitive)
            self.matrices.append((columns, matrix))
            self.rows = columns.stop

    def __call__(
        self,
        ctx: ForwardContext,
        out: Tensor,
        x: Tensor,
        scale: float = 1.0,
        accumulate: bool = False,
        activation: Activation = "none",
    ) -> None:
        """Maps x [rows, inputs] to out [rows, outputs]. `activation` applies to the gates of a gated projection."""
        if len(self.matrices) == 1 and self not in ctx.adapters:
            ctx.ops.linear(out, x, self.matrices[0][1], activation, scale, accumulate)
        elif self.gated:
            both = ctx.buffer("gates and ups", self.rows)
            self._sum(ctx, both, x, 1.0, False)
            ctx.ops.blend(out, both[:, self.rows // 2 :], both[:, : self.rows // 2], activation, scale, accumulate)
        else:
            self._sum(ctx, out, x, scale, accumulate)

    def _sum(self, ctx: ForwardContext, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        for columns, matrix in self.matrices:
            ctx.ops.linear(out[:, columns], x, matrix, scale=scale, accumulate=accumulate)
        if self in ctx.adapters and ctx.adapter_mask is not None:
            (down, up), low = ctx.adapters[self], ctx.buffer("low rank", ctx.adapter_mask.shape[1])
            ctx.ops.linear(low, x, down)
            ctx.ops.blend(low, low, ctx.adapter_mask)
            ctx.ops.linear(out, low, up, scale=scale, accumulate=True)


@dataclass(frozen=True)
class Mlp:
    """An encoder's feed-forward block."""

    up: Matrix
    down: Matrix
    width: int
    activation: Activation

    def __call__(self, workspace: Workspace, residual: Tensor, x: Tensor) -> None:
        hidden = workspace.get("hidden", len(x), self.width)
        workspace.backend.linear(hidden, x, self.up, self.activation)
        workspace.backend.linear(residual, hidden, self.down, accumulate=True)
