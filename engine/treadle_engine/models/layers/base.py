"""What layers are built from: shared buffers, a pass's inputs, and linear layers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from torch import Tensor

from treadle_engine.backends.base import Activation, Backend, Batch, Matrix
from treadle_engine.weights.loader import Loader
from treadle_engine.weights.rows import Rows


class Workspace:
    """Buffers by name and width, made on first use and then fixed, so that every layer and step shares them."""

    def __init__(self, backend: Backend, most_rows: int) -> None:
        self.backend, self.most_rows = backend, most_rows
        self._buffers: dict[tuple[object, int], Tensor] = {}

    def get(self, name: object, rows: int, width: int, precise: bool = False) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self.backend.buffer(self.most_rows, width, precise)
        return self._buffers[name, width][:rows]


@dataclass(frozen=True)
class Pass:
    """One forward pass over the rows of `batch`."""

    space: Workspace
    batch: Batch
    window_batch: Batch  # with the windowed layers' pages
    caches: Mapping[int, Sequence[Tensor]]  # each layer's
    adapters: Mapping[Projection, tuple[Matrix, Matrix]] = field(default_factory=dict)  # their A's and their B's
    adapter_mask: Tensor | None = None  # 1 in the columns of each row's own adapter

    @property
    def ops(self) -> Backend:
        return self.space.backend

    def buffer(self, name: object, width: int, precise: bool = False) -> Tensor:
        return self.space.get(name, len(self.batch.positions), width, precise)


class Projection:
    """Linear layers that share an input. They are one matrix, unless they were published in different formats."""

    def __init__(
        self,
        loader: Loader,
        parts: Sequence[Rows],
        *,
        gated: bool = False,
        bias: bool | Collection[str] = False,
        delicate: bool = False,
    ) -> None:
        self.parts, self.gated, self.inputs = parts, gated, parts[0].width
        whole = loader.joinable(parts)
        groups = [parts] if whole else [[part] for part in parts]
        *starts, self.rows = accumulate((sum(part.count for part in group) for group in groups), initial=0)
        self.matrices = [
            (slice(start, end), loader.linear(group, self.inputs, gated=gated and whole, bias=bias, delicate=delicate))
            for group, start, end in zip(groups, starts, [*starts[1:], self.rows], strict=True)
        ]

    def __call__(
        self,
        step: Pass,
        out: Tensor,
        x: Tensor,
        scale: float = 1.0,
        accumulate: bool = False,
        activation: Activation = "none",
    ) -> None:
        """`activation` is for the gates."""
        if len(self.matrices) == 1 and self not in step.adapters:
            step.ops.linear(out, x, self.matrices[0][1], activation, scale, accumulate)
        elif self.gated:
            both = step.buffer("gates and ups", self.rows)
            self._sum(step, both, x, 1.0, False)
            step.ops.blend(out, both[:, self.rows // 2 :], both[:, : self.rows // 2], activation, scale, accumulate)
        else:
            self._sum(step, out, x, scale, accumulate)

    def _sum(self, step: Pass, out: Tensor, x: Tensor, scale: float, accumulate: bool) -> None:
        for columns, matrix in self.matrices:
            step.ops.linear(out[:, columns], x, matrix, scale=scale, accumulate=accumulate)
        if self in step.adapters and step.adapter_mask is not None:
            (down, up), low = step.adapters[self], step.buffer("low rank", step.adapter_mask.shape[1])
            step.ops.linear(low, x, down)
            step.ops.blend(low, low, step.adapter_mask)
            step.ops.linear(out, low, up, scale=scale, accumulate=True)


@dataclass(frozen=True)
class Mlp:
    """An encoder's feed-forward block."""

    up: Matrix
    down: Matrix
    width: int
    activation: Activation

    def __call__(self, space: Workspace, stream: Tensor, x: Tensor) -> None:
        hidden = space.get("hidden", len(x), self.width)
        space.backend.linear(hidden, x, self.up, self.activation)
        space.backend.linear(stream, hidden, self.down, accumulate=True)
