"""Lays a matrix out for the native kernels. docs/kernels.md describes the layout."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from treadle_engine.backends.host_memory import allocate_zeroed
from treadle_engine.quantization.formats import (
    SUPERBLOCK,
    CodedMatrix,
    Coding,
    MatrixFormat,
    QuantizedMatrix,
    Weight,
    round_up,
)

PANEL = 32  # output rows that a kernel computes together


def packed_size(form: MatrixFormat) -> int:
    """The bytes that `pack` returns for a matrix of this format."""
    if form.coding and form.coding.ordered:
        return _panel_bytes(form) + 4 * round_up(form.experts * form.inputs, 2)
    return _panel_bytes(form) + (4 * form.padded_inputs if form.quantized else 0)


def _panel_bytes(form: MatrixFormat) -> int:
    return form.experts * round_up(form.rows, PANEL) * form.row_bytes


def in_panels(rows: Tensor, form: MatrixFormat) -> Tensor:
    """[experts * rows, width] -> [panels, PANEL, width], with each gate in the same panel as its up."""
    halves = 2 if form.gated else 1
    rows = rows.reshape(form.experts, halves, form.outputs, -1)
    if missing := -form.outputs % (PANEL // halves):
        rows = pad(rows, (0, 0, 0, missing))
    return torch.unflatten(rows, 2, (-1, PANEL // halves)).transpose(1, 2).reshape(-1, PANEL, rows.shape[-1])


def pack(weight: Weight, form: MatrixFormat) -> Tensor:
    """The weight in the kernels' layout, as uint8 [packed_size]."""
    data = allocate_zeroed(packed_size(form))
    if isinstance(weight, QuantizedMatrix):
        _pack_quantized(data, weight, form)
        return data
    if isinstance(weight, CodedMatrix):
        _pack_coded(data, weight, form)
        return data
    if form.padded_inputs > form.inputs:
        weight = pad(weight, (0, form.padded_inputs - form.inputs))
    lane = torch.int16 if form.number == "float16" else torch.int32
    lanes = in_panels(weight, form).contiguous().view(lane).transpose(1, 2)
    data.view(lane).view(lanes.shape).copy_(lanes)
    return data


def split(data: Tensor, form: MatrixFormat) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Views of packed bytes: the panels, the input scale [padded inputs] and the inputs' order [experts * inputs]."""
    panels, rest = data.tensor_split([_panel_bytes(form)])
    if form.coding and form.coding.ordered:
        return panels, None, rest.view(torch.int32)[: form.experts * form.inputs]
    return panels, rest.view(torch.float32) if form.quantized else None, None


def _pack_coded(data: Tensor, weight: CodedMatrix, form: MatrixFormat) -> None:
    panels, _, order = split(data, form)
    coding = form.packed_coding
    assert coding
    if order is not None and weight.order is not None:
        order.copy_(weight.order.flatten())
    if coding.superblocks:
        parts = _superblock_header(weight, coding, form.padded_inputs)
    else:
        parts = _row_header(weight.multiplied_out(), coding, form.padded_inputs)
    parts += _code_words(pad(weight.codes, (0, form.padded_inputs - weight.codes.shape[1])), coding.bits)
    panels, start = panels.view(-1, PANEL * form.row_bytes), 0
    for part in parts:
        columns = in_panels(part, form).transpose(1, 2)
        end = start + PANEL * part.shape[1] * part.itemsize
        panels[:, start:end].view(part.dtype).unflatten(1, (-1, PANEL)).copy_(columns)
        start = end


def _header(weight: CodedMatrix, coding: Coding, inputs: int) -> Tensor:
    """The scales beside the offsets, [rows, groups, 1 or 2, ...], with zeros for the groups of the padding."""
    header = torch.stack([part for part in (weight.scales, weight.offsets) if part is not None], 2)
    return pad(header, (0, 0) * (header.ndim - 2) + (0, -(-inputs // coding.group) - header.shape[1]))


def _row_header(weight: CodedMatrix, coding: Coding, inputs: int) -> list[Tensor]:
    """A factor for each row, and the float16 multiples of it."""
    header = _header(weight, coding, inputs).flatten(1)
    # A power of two keeps the scales within float16's range. A row's only scale stays exact.
    largest = header.abs().amax(1, keepdim=True).clamp_min(1e-30)
    has_row_scales = weight.scales.shape[1] == 1 and weight.offsets is None
    factors = largest if has_row_scales else torch.exp2(largest.log2().ceil() - 14)
    return [factors, (header / factors).half()]


def _superblock_header(weight: CodedMatrix, coding: Coding, inputs: int) -> list[Tensor]:
    """The float16 factors of each super-block, and the bytes that are their multiples."""
    factors, multiples = _header(weight, coding, inputs).unbind(3)
    multiples = multiples.to(torch.int8)
    if coding.bits == 2 and coding.offsets:
        multiples = multiples[..., 0] | multiples[..., 1] << 4
    return [factors[:, :: SUPERBLOCK // coding.group].flatten(1), multiples.flatten(1)]


def _code_words(codes: Tensor, bits: int) -> list[Tensor]:
    """The lowest 2, 4 or 8 bits of the codes, and then the planes of any further bits. Each is int32 [rows, words]."""
    lanes, low_bits = codes.contiguous().view(torch.int32), 2 if bits < 4 else 4 if bits < 8 else 8

    def gather(first_bit: int, width: int) -> Tensor:
        steps, mask = 8 // width, 0x01010101 * ((1 << width) - 1)
        fields = (lanes >> first_bit & mask).unflatten(1, (-1, steps))
        words: Tensor = reduce(torch.bitwise_or, (fields[..., step] << step * width for step in range(steps)))
        return words

    planes = [gather(bit, 1) for bit in range(low_bits, bits)]
    return [lanes if bits == 8 else gather(0, low_bits), *([torch.stack(planes, 2).flatten(1)] if planes else [])]


def _pack_quantized(data: Tensor, weight: QuantizedMatrix, form: MatrixFormat) -> None:
    panels, input_scale, _ = split(data, form)
    assert input_scale is not None
    input_scale.copy_(weight.input_scale)
    if form.packed_coding:
        _pack_coded(data, CodedMatrix(weight.codes, weight.scales.float()), form)
        return
    lanes = weight.codes.view(torch.int32)
    if form.number == "int4":
        lanes = lanes[:, 0::2] | lanes[:, 1::2] << 4
    groups = weight.scales.shape[1]
    lanes = in_panels(lanes, form).unflatten(2, (groups, -1)).permute(0, 2, 3, 1)
    headers = [in_panels(part, form).transpose(1, 2) for part in (weight.scales, weight.offsets) if part is not None]
    header = torch.cat(headers, 2).contiguous().view(torch.int32)
    packed = panels.view(torch.int32).view(len(lanes), groups, -1)
    packed[..., : header.shape[2]] = header
    packed[..., header.shape[2] :].unflatten(2, (-1, PANEL)).copy_(lanes)
