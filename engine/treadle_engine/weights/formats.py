"""What a weight matrix is, before any backend lays it out."""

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


class Quantized(NamedTuple):
    """x W' = rotate(x * input_scale) V', where V = scales * (codes - zero point) + offsets, group by group."""

    codes: Tensor  # uint8 [rows, padded inputs]
    scales: Tensor  # float16 [rows, groups]
    offsets: Tensor | None  # float16 [rows, groups]
    input_scale: Tensor  # float32 [padded inputs]

    def to(self, device: torch.device) -> "Quantized":
        offsets = None if self.offsets is None else self.offsets.to(device)
        return Quantized(self.codes.to(device), self.scales.to(device), offsets, self.input_scale.to(device))


Weight = Tensor | Quantized
