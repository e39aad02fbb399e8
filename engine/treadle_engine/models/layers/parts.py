"""Reads a decoder's weights by name."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from treadle_engine.backends.base import Norm
from treadle_engine.models.layers.base import Projection
from treadle_engine.models.layers.parallel_linear import ColumnParallelLinear, RowParallelLinear
from treadle_engine.models.spec import DecoderSpec
from treadle_engine.sharding.split import UNSHARDED, ShardSpec
from treadle_engine.weights.loader import WeightLoader
from treadle_engine.weights.module_names import translated
from treadle_engine.weights.rows import WeightRows


@dataclass(frozen=True)
class WeightScope:
    """The weights whose names start with `prefix`. `scope / "mlp"` is the scope of a submodule.

    Names are given as Llama has them, and `spec.names` translates them.
    """

    loader: WeightLoader
    spec: DecoderSpec
    prefix: str
    projections: list[Projection] = field(default_factory=list)  # all that were made, for adapters to find
    split: ShardSpec = UNSHARDED

    def __truediv__(self, name: object) -> Self:
        return replace(self, prefix=f"{self.stored_name(str(name))}.")

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self.loader

    def stored_name(self, name: str) -> str:
        return self.prefix + translated(name, self.spec.names)

    def within(self, weight: str, *names: str) -> Self:
        """The first of the submodules `names` that has `weight`, since checkpoints name the same module differently."""
        return self / next((name for name in names if f"{name}.{weight}" in self), names[0])

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.loader.vector(self.stored_name(name), *shape)

    def norm(self, name: str, size: int | None = None) -> Norm:
        spec, size = self.spec, size or self.spec.width
        bias = self.vector(f"{name}.bias", size) if spec.norm_bias else None
        return Norm(self.vector(f"{name}.weight", size) + spec.norm_offset, spec.eps, bias, spec.layer_norms)

    def rows(
        self, layer: str, outputs: int, inputs: int | None = None, picked: Sequence[int] | None = None
    ) -> WeightRows:
        """Names a linear layer's weight [outputs, inputs]. By default `inputs` is the hidden size."""
        return WeightRows.of(self.stored_name(layer), outputs, inputs or self.spec.width, picked)

    def projection(
        self, *rows: WeightRows, gated: bool = False, bias: bool = False, sensitive: bool = False
    ) -> Projection:
        self.projections.append(Projection(self.loader, rows, gated=gated, bias=bias, sensitive=sensitive))
        return self.projections[-1]

    def row_parallel(
        self, rows: WeightRows, columns: range, bias: bool = False, unit: int = 16
    ) -> Projection | RowParallelLinear | ColumnParallelLinear:
        """A projection of which this rank has the inputs `columns`, starting at a multiple of `unit`."""
        if self.split.ranks == 1 or not self.split.group:
            return self.projection(rows, bias=bias)
        # Its quantization groups cannot be split.
        if (coding := self.loader.coding(rows)) and (coding.ordered or unit % 16):
            return self.column_parallel(rows, bias=bias, columns=columns)
        return RowParallelLinear(
            self.split.group, self.projection(rows.with_columns(columns), bias=bias and self.split.rank == 0)
        )

    def column_parallel(
        self, rows: WeightRows, bias: bool = False, columns: range | None = None
    ) -> Projection | ColumnParallelLinear:
        """A projection whose outputs are divided among the ranks, and then gathered by all of them."""
        if self.split.ranks == 1 or not self.split.group:
            return self.projection(rows, bias=bias)
        local_columns = self.split.columns(rows.count)
        return ColumnParallelLinear(
            self.split.group, self.projection(rows.only(local_columns), bias=bias), rows.count, local_columns, columns
        )


def strided_rows(count: int, stride: int, start: int, size: int) -> list[int]:
    """`size` rows from `start` on, out of each of `count` runs of `stride` rows."""
    return [run * stride + row for run in range(count) for row in range(start, start + size)]
