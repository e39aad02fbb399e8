"""Which rows of which stored tensors make up a matrix. Layers are fused, split and reordered by naming them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treadle_engine.quantization.formats import BLOCK, SUPERBLOCK, CodedMatrix, Coding, round_up


@dataclass(frozen=True, slots=True)
class WeightRows:
    """The rows `picked`, or all, of a tensor; of each expert's matrix, if it holds a stack of them."""

    name: str
    shape: tuple[int, ...]  # as stored
    picked: Sequence[int] | None = None
    transposed: bool = False  # the last two axes are inputs and outputs
    inputs: int = 0  # where several axes make up the inputs, as in a convolution
    columns: range | None = None  # only these inputs
    experts: range | None = None  # only these of a stack

    @classmethod
    def of(cls, layer: str, outputs: int, inputs: int, picked: Sequence[int] | None = None) -> WeightRows:
        return cls(f"{layer}.weight", (outputs, inputs), picked)

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def count(self) -> int:
        return self.shape[0] if self.picked is None else len(self.picked)

    @property
    def width(self) -> int:
        return len(self.columns) if self.columns else self.shape[-2 if self.transposed else -1]

    @property
    def key(self) -> tuple[object, ...]:
        """Identifies this selection in the pack cache."""
        return self.name, self.picked, *((self.columns, self.experts) if self.columns or self.experts else ())

    def only(self, *runs: range) -> WeightRows:
        """Narrows the selection to these ranges of it, which are in order."""
        picked = range(self.shape[-1 if self.transposed else -2]) if self.picked is None else self.picked
        if sum(map(len, runs)) == len(picked):
            return self
        parts = [picked[run.start : run.stop] for run in runs]
        return replace(self, picked=parts[0] if len(parts) == 1 else [row for part in parts for row in part])

    def with_columns(self, columns: range) -> WeightRows:
        return self if len(columns) == self.width else replace(self, columns=columns)

    def with_experts(self, experts: range) -> WeightRows:
        return self if len(experts) == self.shape[0] else replace(self, experts=experts)

    def coding_of_columns(self, stored: Coding) -> Coding | None:
        """The coding of the selected columns, or None if the codes cannot be cut there.

        Where `columns` start within a group, smaller groups repeat its scale.
        """
        if not (columns := self.columns):
            return stored
        group = math.gcd(stored.group, columns.start)
        if columns.start // stored.group == columns[-1] // stored.group:
            group = round_up(len(columns), BLOCK)
        superblocks = stored.superblocks and columns.start % SUPERBLOCK == 0
        return None if stored.ordered or group % 16 else replace(stored, group=group, superblocks=superblocks)

    def pick(self, weight: Tensor | CodedMatrix, coding: Coding | None = None) -> Tensor | CodedMatrix:
        """Cuts the selection from the whole weight [rows, inputs]. Cutting codes by column needs their `coding`."""
        columns = slice(self.columns.start, self.columns.stop) if self.columns else slice(None)
        if not isinstance(weight, CodedMatrix):
            weight = self.select_rows(weight.view(self.shape).mT.flatten(0, -2) if self.transposed else weight)
            return weight[:, columns].contiguous() if self.columns else weight
        groups: slice | list[int] = slice(None)
        if self.columns:
            cut = coding and self.coding_of_columns(coding)
            assert coding and cut
            groups = [column // coding.group for column in self.columns[:: cut.group]]
        offsets = None if weight.offsets is None else self.select_rows(weight.offsets)[:, groups]
        codes, scales = self.select_rows(weight.codes)[:, columns], self.select_rows(weight.scales)[:, groups]
        return CodedMatrix(codes, scales, offsets, weight.order)

    def select_rows(self, values: Tensor) -> Tensor:
        """Applies the selection to anything with an entry for each row, such as a bias or scales."""
        if (picked := self.picked) is None and not self.experts:
            return values
        stack = torch.unflatten(values, 0, (math.prod(self.shape[:-2]), -1))
        if self.experts:
            stack = stack[self.experts.start : self.experts.stop]
        if picked is not None:
            stack = stack[
                :, slice(picked.start, picked.stop, picked.step) if isinstance(picked, range) else list(picked)
            ]
        return stack.flatten(0, 1)


def join(weights: Sequence[Tensor | CodedMatrix], experts: int) -> Tensor | CodedMatrix:
    """Concatenates weights by row. All are floats, or share a coding but for offsets and order."""
    coded = [weight for weight in weights if isinstance(weight, CodedMatrix)]
    if not coded:
        floats = [weight for weight in weights if isinstance(weight, Tensor)]
        return torch.cat(floats) if len(floats) > 1 else floats[0]
    offsets = order = None
    if any(piece.offsets is not None for piece in coded):
        given = [torch.zeros_like(piece.scales) if piece.offsets is None else piece.offsets for piece in coded]
        offsets = torch.cat(given)
    if any(piece.order is not None for piece in coded):
        plain = torch.arange(coded[0].codes.shape[1], dtype=torch.int32)[None]
        firsts = (coded[expert * len(coded) // experts] for expert in range(experts))
        order = torch.cat([plain if piece.order is None else piece.order for piece in firsts])
    codes, scales = torch.cat([piece.codes for piece in coded]), torch.cat([piece.scales for piece in coded])
    return CodedMatrix(codes, scales, offsets, order)
