"""Lays a matrix out for the native kernels. docs/kernels.md describes the layout."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from treadle_engine.backends.host_memory import allocate_zeroed
from treadle_engine.quantization.formats import Coded, MatrixFormat, Quantized, Weight, round_up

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
    if isinstance(weight, Quantized):
        _pack_quantized(data, weight, form)
        return data
    if isinstance(weight, Coded):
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


def _pack_coded(data: Tensor, weight: Coded, form: MatrixFormat) -> None:
    panels, _, order = split(data, form)
    coding = form.coding
    assert coding
    if order is not None and weight.order is not None:
        order.copy_(weight.order.flatten())
    # A power of two for each row keeps its scales within float16's range. A row's only scale stays exact.
    header = torch.stack([part for part in (weight.scales, weight.offsets) if part is not None], 2)
    largest = header.abs().amax((1, 2))[:, None].clamp_min(1e-30)
    row_scales = largest if header[0].numel() == 1 else torch.exp2(largest.log2().ceil() - 14)
    header = pad(header, (0, 0, 0, -(-form.padded_inputs // coding.group) - header.shape[1]))
    lanes = pad(weight.codes, (0, form.padded_inputs - form.inputs)).contiguous().view(torch.int32)
    parts = [row_scales, (header.flatten(1) / row_scales).half()]
    if coding.bits == 8:
        parts.append(lanes)
    else:
        parts.append(lanes[:, 0::2] & 0x0F0F0F0F | (lanes[:, 1::2] & 0x0F0F0F0F) << 4)
    if coding.bits in (5, 6):
        eights, places = lanes.unflatten(1, (-1, 8)), torch.arange(8, dtype=torch.int32)
        planes = [((eights >> bit & 0x01010101) << places).sum(2, dtype=torch.int32) for bit in range(4, coding.bits)]
        parts.append(torch.stack(planes, 2).flatten(1))
    panels, start = panels.view(-1, PANEL * form.row_bytes), 0
    for part in parts:
        columns = in_panels(part, form).transpose(1, 2)
        end = start + PANEL * part.shape[1] * part.itemsize
        panels[:, start:end].view(part.dtype).unflatten(1, (-1, PANEL)).copy_(columns)
        start = end


def _pack_quantized(data: Tensor, weight: Quantized, form: MatrixFormat) -> None:
    panels, input_scale, _ = split(data, form)
    assert input_scale is not None
    input_scale.copy_(weight.input_scale)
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
