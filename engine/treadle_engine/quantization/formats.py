"""Describes weight matrices and their quantization, independently of any backend's layout."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

FLOAT_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
BYTE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}  # of caches
ZERO_POINTS = {"int8": 128, "int6": 32, "int5": 16, "int4": 8}
NARROW_BITS = {"int6": 6, "int5": 5}  # of the formats that an int4 model has beside int4 on a CPU
FP4_LEVELS = [sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
IQ4_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]  # of GGUF's IQ4_NL and IQ4_XS
# bitsandbytes' two types: quantiles of the normal distribution, and E2M1 with a much smaller first step.
NF4_LEVELS = [
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
BNB_FP4_LEVELS = [sign * level / 12 for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
LEVEL_TABLES: dict[str, Sequence[float]] = {
    "fp4": FP4_LEVELS,
    "iq4": IQ4_LEVELS,
    "nf4": NF4_LEVELS,
    "bnb_fp4": BNB_FP4_LEVELS,
}
SUPERBLOCK = 256  # inputs whose groups' scales share a factor, in GGUF's K-quants
BLOCK = 64  # quantized inputs are padded to, and rotated in, blocks of this many


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True, slots=True)
class Coding:
    """The format of a matrix that was already quantized in its checkpoint. `CodedMatrix` holds the data."""

    # A code stands for code - 2 ** (bits - 1), for itself, for an E4M3 number, or for an entry of one of LEVEL_TABLES.
    levels: Literal["integer", "natural", "fp4", "fp8", "iq4", "nf4", "bnb_fp4"]
    bits: int  # 2 to 6, or 8
    group: int  # how many inputs share a scale: a multiple of 16. The last group may be short
    offsets: bool = False  # each group has an offset as well as a scale
    ordered: bool = False  # the inputs are permuted (GPTQ's act-order)
    # A scale or offset is its super-block's float16 factor times a signed byte, or with 2 bits times 0 to 15.
    superblocks: bool = False
    # The checkpoint was made for inputs that are rounded to FP4 as well (W4A4). No pack depends on this.
    fp4_inputs: bool = field(default=False, repr=False)

    @property
    def zero_point(self) -> int:
        """What to subtract from an integer or natural code."""
        return 1 << self.bits - 1 if self.levels == "integer" else 0

    def header_bytes(self, inputs: int) -> int:
        """What a row's scales and offsets take."""
        groups, parts = -(-inputs // self.group), 2 if self.offsets else 1
        if self.superblocks:
            return -(-inputs // SUPERBLOCK) * parts * 2 + groups * (1 if self.bits == 2 else parts)
        return 4 + groups * parts * 2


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
        sizes = (128, BLOCK) if self.number in NARROW_BITS else (256, 192, 128, BLOCK)
        return next(size for size in sizes if self.padded_inputs % size == 0)

    @property
    def packed_coding(self) -> Coding | None:
        """How the codes are laid out, if as a checkpoint's are. That holds for int5 and int6 too."""
        if self.number in NARROW_BITS:
            return Coding("integer", NARROW_BITS[self.number], self.group)
        return self.coding

    @property
    def native_number(self) -> str:
        """What the native kernels multiply. They expand each panel of packed codes to it."""
        if (coding := self.packed_coding) and self.number != "float32":
            return "bfloat16" if coding.levels == "fp8" else "fine"
        return self.number

    @property
    def row_bytes(self) -> int:
        """What a row's codes or floats take, with its scales and offsets."""
        inputs = self.padded_inputs
        if coding := self.packed_coding:
            return coding.header_bytes(inputs) + inputs * coding.bits // 8
        if self.number == "int4":
            return inputs // 2 + 4 * inputs // self.group
        return inputs + 2 * inputs // self.group if self.quantized else inputs * FLOAT_TYPES[self.number].itemsize


class QuantizedMatrix(NamedTuple):
    """A matrix that was quantized on load.

    x W' = rotate(x * input_scale) V', where V = scales * (codes - zero point) + offsets, group by group.
    """

    codes: Tensor  # uint8 [rows, padded inputs]
    scales: Tensor  # float16 [rows, groups]
    offsets: Tensor | None  # float16 [rows, groups]
    input_scale: Tensor  # float32 [padded inputs]

    def to(self, device: torch.device) -> "QuantizedMatrix":
        offsets = None if self.offsets is None else self.offsets.to(device)
        return QuantizedMatrix(self.codes.to(device), self.scales.to(device), offsets, self.input_scale.to(device))


class CodedMatrix(NamedTuple):
    """A matrix that keeps the codes of its checkpoint.

    x W' = x[:, order] V', where V = scales * the codes' levels + offsets, group by group. Nothing is rotated.
    """

    codes: Tensor  # uint8 [rows, inputs]
    scales: Tensor  # float32 [rows, groups]; or from super-blocks, float16 [rows, groups, 2]: a factor and its multiple
    offsets: Tensor | None = None  # likewise
    order: Tensor | None = None  # int32 [experts, inputs]

    def to(self, device: torch.device) -> "CodedMatrix":
        offsets, order = (None if part is None else part.to(device) for part in (self.offsets, self.order))
        return CodedMatrix(self.codes.to(device), self.scales.to(device), offsets, order)

    def multiplied_out(self) -> "CodedMatrix":
        """The same matrix, with one number for each scale and offset."""
        if self.scales.ndim == 2:
            return self
        offsets = None if self.offsets is None else self.offsets[..., 0].float() * self.offsets[..., 1]
        return self._replace(scales=self.scales[..., 0].float() * self.scales[..., 1], offsets=offsets)

    def values(self, coding: Coding, rows: slice = slice(None)) -> Tensor:
        """Dequantizes rows of V, as float32 [rows, inputs]."""
        picked = CodedMatrix(self.codes[rows], self.scales[rows], None if self.offsets is None else self.offsets[rows])
        codes, scales, offsets, _ = picked.multiplied_out()
        if coding.levels in LEVEL_TABLES:
            levels = scales.new_tensor(LEVEL_TABLES[coding.levels])[codes.long()]
        elif coding.levels == "fp8":
            levels = codes.view(torch.float8_e4m3fn).float()
        else:
            levels = codes.float() - coding.zero_point
        groups = torch.arange(codes.shape[1], device=codes.device) // coding.group
        levels *= scales[:, groups]
        values: Tensor = levels if offsets is None else levels + offsets[:, groups]
        return values


Weight = Tensor | QuantizedMatrix | CodedMatrix
