"""Lays a matrix out for the device.

In a gated matrix, gates and ups alternate row by row. Floats are otherwise kept as they come. Codes are cut along the
inputs into slabs, and stored [experts, slabs, rows, words], so that a tile is contiguous. A slab of bytes is
one plane; a slab of 4-bit codes is four planes, one in each nibble of every 16 bits. No plane crosses a group, and each
has its scale, and perhaps its offset, in the slab's header.

FP4 that the matrix units read themselves is stored as they want it: neighbouring codes share a byte, and the headers
are a byte for each group, [experts, slabs, rows, groups].
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from treadle_engine.platforms import Platform
from treadle_engine.quantization.formats import CodedMatrix, Coding, MatrixFormat, QuantizedMatrix, Weight, round_up
from treadle_engine.quantization.fp4 import split_scales

FP8_TYPES = {"e4m3fn": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz, "e5m2": torch.float8_e5m2}
# What the largest value is scaled to. E5M2 goes higher, but smaller scales would underflow float16 in attention.
MAX_VALUES = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 240, torch.float8_e5m2: 448}
FP4, FP4_SLAB = torch.float4_e2m1fn_x2, 128


@dataclass(frozen=True, slots=True)
class DeviceMatrix:
    """A packed matrix on the device."""

    form: MatrixFormat
    words: Tensor  # floats [experts * rows, inputs], or codes [experts, slabs, rows, words]
    bias: Tensor | None  # float32 [experts * rows]
    operand: torch.dtype  # what the inputs are multiplied as
    code: str = "float"  # a case of the kernels' `decode`
    planes: int = 1  # in a slab
    plane: int = 0  # inputs in a plane
    headers: Tensor | None = None  # int32 [experts, slabs * header words, rows padded to 16]
    params: int = 0  # scales and offsets for each plane. With none, the only header is the row's one scale
    param_dtype: torch.dtype = torch.float32
    input_scale: Tensor | None = None  # float32 [padded inputs], if the inputs are rotated
    order: Tensor | None = None  # int64 [experts, inputs], if the inputs are permuted
    row_scales: Tensor | None = None  # float32 [experts * rows], NVFP4's second scales if the operand is FP4

    @property
    def depth(self) -> int:
        """The inputs, with their padding."""
        return self.form.inputs if self.code == "float" else self.words.shape[1] * self.planes * self.plane


def lay_out(
    platform: Platform, dtype: torch.dtype, form: MatrixFormat, weight: Weight, bias: Tensor | None
) -> DeviceMatrix:
    """Packs a weight on the device. `dtype` is the model's."""
    place = torch.device(platform.device)
    weight = weight.to(place)
    bias = None if bias is None else _interleave_gates(bias.to(place, torch.float32)[:, None], form).flatten()
    if isinstance(weight, Tensor):
        operand = torch.float32 if dtype == torch.float32 else weight.dtype
        return DeviceMatrix(form, _interleave_gates(weight, form).flatten(0, 1).contiguous(), bias, operand)

    coding = form.coding or Coding("integer", 4 if form.number == "int4" else 8, form.group)
    if isinstance(weight, CodedMatrix):
        wants_fp4 = coding.fp4_inputs and platform.fp4 and dtype != torch.float32
        if wants_fp4 and (matrix := _lay_out_fp4(form, weight, coding, bias)):
            return matrix
        weight, coding = _as_integers(weight.multiplied_out(), coding)
    inputs, planes = weight.codes.shape[1], 4 if coding.bits == 4 else 1
    group = coding.group if coding.group < inputs else 0
    params = [weight.scales] if weight.offsets is None else [weight.scales, weight.offsets]
    plane = math.gcd(group, 128 if planes == 1 else 64 if -inputs % 256 < 128 else 32)
    depth = round_up(inputs, planes * plane)
    operand = _operand(platform, dtype, coding, group, isinstance(weight, QuantizedMatrix))
    code, words = _words(pad(weight.codes, (0, depth - inputs)), coding, operand, plane)

    headers, param_dtype, count = torch.stack(params, 2), torch.float32, len(params) if group or len(params) > 1 else 0
    if count:
        groups = torch.arange(0, depth, plane, device=place) // coding.group
        headers = headers[:, groups.clamp(max=headers.shape[1] - 1)]
        if planes * count % 2 == 0:
            param_dtype = headers.dtype if operand.itemsize == 1 else dtype
    if operand == torch.float8_e4m3fnuz:
        headers = headers * 2
    headers = _interleave_gates(headers.to(param_dtype).flatten(1).view(torch.int32), form).transpose(1, 2)
    slabs = torch.unflatten(_interleave_gates(words, form), 2, (depth // (planes * plane), -1))
    return DeviceMatrix(
        form,
        slabs.transpose(1, 2).contiguous(),
        bias,
        operand,
        code,
        planes,
        plane,
        pad(headers, (0, -form.rows % 16)).contiguous(),
        count,
        param_dtype,
        weight.input_scale if isinstance(weight, QuantizedMatrix) else None,
        weight.order.long() if isinstance(weight, CodedMatrix) and weight.order is not None else None,
    )


def _lay_out_fp4(form: MatrixFormat, weight: CodedMatrix, coding: Coding, bias: Tensor | None) -> DeviceMatrix | None:
    """None if the weight is neither NVFP4 nor MXFP4, as with another size of group, or scales of more bits."""
    if coding.ordered or not (split := split_scales(weight.scales, coding.group)):
        return None
    (scales, second), slabs = split, -(-form.inputs // FP4_SLAB)

    def in_slabs(rows: Tensor, slab_bytes: int) -> Tensor:
        padded = _interleave_gates(pad(rows, (0, slabs * slab_bytes - rows.shape[1])), form)
        return torch.unflatten(padded, 2, (slabs, slab_bytes)).transpose(1, 2).contiguous()

    words = in_slabs(weight.codes[:, ::2] | weight.codes[:, 1::2] << 4, FP4_SLAB // 2)
    headers = in_slabs(scales.view(torch.uint8), FP4_SLAB // coding.group).view(scales.dtype)
    row_scales = None if second is None else _interleave_gates(second[:, None], form).flatten()
    return DeviceMatrix(form, words, bias, FP4, "fp4", 1, FP4_SLAB, headers, row_scales=row_scales)


def _as_integers(weight: CodedMatrix, coding: Coding) -> tuple[CodedMatrix, Coding]:
    """The same values, with integer and natural codes as integer ones of at least 4 bits, which the kernels decode."""
    wanted = replace(coding, levels="integer", bits=max(coding.bits, 4))
    if coding.levels not in ("integer", "natural") or coding == wanted:
        return weight, coding
    if coding.bits < 4:
        return weight._replace(codes=weight.codes + (wanted.zero_point - coding.zero_point)), wanted
    offsets = weight.scales * wanted.zero_point + (0 if weight.offsets is None else weight.offsets)
    return weight._replace(offsets=offsets), replace(wanted, offsets=True)


def _operand(platform: Platform, dtype: torch.dtype, coding: Coding, group: int, rotated: bool) -> torch.dtype:
    """The dtype in which inputs are multiplied: 8 bits if they are rotated, or if the format was made for that."""
    if not platform.matrix_units:
        return dtype
    if rotated:
        return torch.int8 if coding.bits == 8 or platform.fast_integers else dtype
    if dtype != torch.float32 and coding.bits == 8 and not coding.offsets:
        if coding.levels == "integer" and not group:
            return torch.int8
        if coding.levels == "fp8" and platform.fp8 and group % 128 == 0:
            return FP8_TYPES[platform.fp8]
    return dtype


def _words(codes: Tensor, coding: Coding, operand: torch.dtype, plane: int) -> tuple[str, Tensor]:
    if coding.bits == 4:
        nibbles = codes.view(len(codes), -1, 4, plane)
        halves = torch.stack([nibbles[:, :, low] | nibbles[:, :, low + 1] << 4 for low in (0, 2)], -1)
        return "int4" if coding.levels == "integer" else coding.levels, halves.flatten(1).view(torch.int32)
    if coding.levels == "integer":
        return "byte", (codes - 2 ** (coding.bits - 1)).view(torch.int8)
    if operand == torch.float8_e4m3fnuz:  # there the same bits mean half the value, and minus zero is NaN
        codes = codes.masked_fill(codes == 0x80, 0)
    return ("byte", codes.view(operand)) if operand.itemsize == 1 else ("fp8 bits", codes.view(torch.int8))


def _interleave_gates(rows: Tensor, form: MatrixFormat) -> Tensor:
    """[experts * rows, width] -> [experts, rows, width]"""
    return rows.reshape(form.experts, -1, form.outputs, rows.shape[1]).transpose(1, 2).flatten(1, 2)
