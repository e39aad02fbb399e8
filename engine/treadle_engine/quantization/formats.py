"""Describes weight matrices and their quantization, independently of any backend's layout."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

FLOAT_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
BYTE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}  # of caches
ZERO_POINTS = {"int8": 128, "int4": 8}
FP4_LEVELS = [sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
BLOCK = 64  # quantized inputs are padded to, and rotated in, blocks of this many


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True, slots=True)
class Coding:
    """The format of a matrix that was already quantized in its checkpoint. `Coded` holds the data."""

    levels: Literal["integer", "fp4", "fp8"]  # a code stands for code - 2 ** (bits - 1), an E2M1 or an E4M3 number
    bits: int  # 4, 5, 6 or 8
    group: int  # how many inputs share a scale: a multiple of 16. The last group may be short
    offsets: bool = False  # each group has an offset as well as a scale
    ordered: bool = False  # the inputs are permuted (GPTQ's act-order)


@dataclass(frozen=True, slots=True)
class MatrixFormat:
    """A matrix's shape, [experts * rows, inputs], and its number format.

    If gated, an expert's rows are its gates and then its ups. The `repr` is part of the pack cache's key.
    """

    number: str  # a key of FLOAT_TYPES or ZERO_POINTS
    outputs: int
    inputs: int
    gated: bool = False
    experts: int = 1
    coding: Coding | None = field(default=None, repr=False)  # with one, `number` is the precision that was asked for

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

    @property
    def row_bytes(self) -> int:
        if self.coding is None:
            return self.padded_inputs // self.group * self.group_bytes
        groups = -(-self.padded_inputs // self.coding.group)
        return 4 + groups * (4 if self.coding.offsets else 2) + self.padded_inputs * self.coding.bits // 8


class Quantized(NamedTuple):
    """A matrix that was quantized on load.

    x W' = rotate(x * input_scale) V', where V = scales * (codes - zero point) + offsets, group by group.
    """

    codes: Tensor  # uint8 [rows, padded inputs]
    scales: Tensor  # float16 [rows, groups]
    offsets: Tensor | None  # float16 [rows, groups]
    input_scale: Tensor  # float32 [padded inputs]

    def to(self, device: torch.device) -> "Quantized":
        offsets = None if self.offsets is None else self.offsets.to(device)
        return Quantized(self.codes.to(device), self.scales.to(device), offsets, self.input_scale.to(device))


class Coded(NamedTuple):
    """A matrix that keeps the codes of its checkpoint.

    x W' = x[:, order] V', where V = scales * the codes' levels + offsets, group by group. Nothing is rotated.
    """

    codes: Tensor  # uint8 [rows, inputs]
    scales: Tensor  # float32 [rows, groups]
    offsets: Tensor | None = None  # float32 [rows, groups]
    order: Tensor | None = None  # int32 [experts, inputs]

    def to(self, device: torch.device) -> "Coded":
        offsets, order = (None if part is None else part.to(device) for part in (self.offsets, self.order))
        return Coded(self.codes.to(device), self.scales.to(device), offsets, order)

    def values(self, coding: Coding, rows: slice = slice(None)) -> Tensor:
        """Dequantizes rows of V, as float32 [rows, inputs]."""
        codes = self.codes[rows]
        if coding.levels == "integer":
            levels = codes.float() - 2 ** (coding.bits - 1)
        elif coding.levels == "fp4":
            levels = self.scales.new_tensor(FP4_LEVELS)[codes.long()]
        else:
            levels = codes.view(torch.float8_e4m3fn).float()
        groups = torch.arange(codes.shape[1], device=codes.device) // coding.group
        levels *= self.scales[rows][:, groups]
        values: Tensor = levels if self.offsets is None else levels + self.offsets[rows][:, groups]
        return values


Weight = Tensor | Quantized | Coded
