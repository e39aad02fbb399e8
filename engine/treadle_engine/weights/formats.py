"""What a weight matrix is, before any backend lays it out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
ZERO_POINTS = {"int8": 128, "int4": 8}
BLOCK = 64  # quantized inputs are padded to, and rotated in, blocks of this many


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True, slots=True)
class MatrixFormat:
    """A matrix has `experts * rows` rows. If gated, an expert's rows are its gates and then its ups."""

    number: str  # a key of FLOAT_TYPES or ZERO_POINTS
    outputs: int
    inputs: int
    gated: bool = False
    experts: int = 1

    @property
    def rows(self) -> int:
        return self.outputs * (2 if self.gated else 1)

    @property
    def quantized(self) -> bool:
        return self.number in ZERO_POINTS

    @property
    def padded_inputs(self) -> int:
        return round_up(self.inputs, BLOCK)

    @property
    def group(self) -> int:
        """How many inputs share a scale."""
        if self.number == "int4":
            return BLOCK
        return next(size for size in (256, 192, 128, BLOCK) if self.padded_inputs % size == 0)

    @property
    def group_bytes(self) -> int:
        """A group's codes or floats, with its scale and offset."""
        if not self.quantized:
            return self.group * FLOAT_TYPES[self.number].itemsize
        return self.group + 2 if self.number == "int8" else self.group // 2 + 4


class Footprint(NamedTuple):
    """The size of some matrices, and what one token reads and multiplies of them."""

    count: int
    stored_bytes: int
    count_per_token: int
    bytes_per_token: int

    @classmethod
    def of(cls, forms: Iterable[MatrixFormat], experts_per_token: int = 1) -> "Footprint":
        totals = [0, 0, 0, 0]
        for form in forms:
            count, size = form.rows * form.inputs, form.rows * form.padded_inputs // form.group * form.group_bytes
            used = min(form.experts, experts_per_token)
            for i, amount in enumerate((form.experts * count, form.experts * size, used * count, used * size)):
                totals[i] += amount
        return cls(*totals)


class Quantized(NamedTuple):
    """x W' = rotate(x * input_scale) V', where V = scales * (codes - zero point) + offsets, group by group."""

    codes: Tensor  # uint8 [rows, padded inputs]
    scales: Tensor  # float16 [rows, groups]
    offsets: Tensor | None  # float16 [rows, groups]
    input_scale: Tensor  # float32 [padded inputs]


Weight = Tensor | Quantized
