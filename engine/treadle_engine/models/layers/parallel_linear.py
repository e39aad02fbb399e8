"""Linear layers of which each rank holds a part. To their callers they are whole."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from treadle_engine.models.layers.base import Pass, Projection

if TYPE_CHECKING:
    from treadle_engine.sharding.group import Group


class Summed:
    """Each rank has some of the inputs, and the matrix's columns for those."""

    def __init__(self, group: Group, own: Projection) -> None:
        self._group, self._own, self.rows, self.inputs = group, own, own.rows, own.inputs

    def __call__(self, step: Pass, out: Tensor, x: Tensor, scale: float = 1.0, accumulate: bool = False) -> None:
        self._own(step, partial := step.buffer("partial", self.rows), x, scale)
        self._group.all_reduce(out, partial, accumulate)


class Spread:
    """Each rank makes some of the outputs. If it has only the inputs `columns`, it gathers the others first.

    Gathering is a sum of buffers that are zero outside each rank's own columns.
    """

    def __init__(self, group: Group, own: Projection, rows: int, outputs: range, columns: range | None) -> None:
        self._group, self._own, self._outputs, self._columns = group, own, outputs, columns
        self.rows, self.inputs = rows, len(columns) if columns else own.inputs

    def __call__(self, step: Pass, out: Tensor, x: Tensor, scale: float = 1.0, accumulate: bool = False) -> None:
        if self._columns:
            padded, own = _padded(step, self._columns, self._own.inputs)
            step.ops.blend(own, x)
            self._group.all_reduce(x := step.buffer("gathered", self._own.inputs), padded)
        padded, own = _padded(step, self._outputs, self.rows)
        self._own(step, own, x, scale)
        self._group.all_reduce(out, padded, accumulate)


def _padded(step: Pass, columns: range, width: int) -> tuple[Tensor, Tensor]:
    padded = step.buffer(("zero but for", columns), width)
    return padded, padded[:, columns.start : columns.stop]
