"""Lays a matrix out for the native kernels. docs/kernels.md describes the layout."""

import mmap

import torch
from torch import Tensor
from torch.nn.functional import pad

from treadle_engine.weights.formats import MatrixFormat, Quantized, Weight, round_up
from treadle_engine.weights.store import use_huge_pages

PANEL = 32


def reserve(size: int) -> Tensor:
    """Zeroed bytes that take memory only once written, and go straight back to the system when dropped."""
    return torch.frombuffer(use_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)), dtype=torch.uint8)


def packed_size(form: MatrixFormat) -> int:
    groups = form.experts * round_up(form.rows, PANEL) * form.padded_inputs // form.group
    return groups * form.group_bytes + (4 * form.padded_inputs if form.quantized else 0)


def in_panels(rows: Tensor, form: MatrixFormat) -> Tensor:
    """[experts * rows, width] -> [panels, PANEL, width], with each gate in the same panel as its up."""
    halves = 2 if form.gated else 1
    rows = rows.reshape(form.experts, halves, form.outputs, -1)
    if missing := -form.outputs % (PANEL // halves):
        rows = pad(rows, (0, 0, 0, missing))
    return torch.unflatten(rows, 2, (-1, PANEL // halves)).transpose(1, 2).reshape(-1, PANEL, rows.shape[-1])


def pack(weight: Weight, form: MatrixFormat) -> Tensor:
    data = reserve(packed_size(form))
    if isinstance(weight, Quantized):
        _pack_quantized(data, weight, form)
        return data
    if form.padded_inputs > form.inputs:
        weight = pad(weight, (0, form.padded_inputs - form.inputs))
    lane = torch.int16 if form.number == "float16" else torch.int32
    lanes = in_panels(weight, form).contiguous().view(lane).transpose(1, 2)
    data.view(lane).view(lanes.shape).copy_(lanes)
    return data


def split(data: Tensor, form: MatrixFormat) -> tuple[Tensor, Tensor | None]:
    """The panels and the input scale in packed bytes."""
    if not form.quantized:
        return data, None
    return data[: -4 * form.padded_inputs], data[-4 * form.padded_inputs :].view(torch.float32)


def _pack_quantized(data: Tensor, weight: Quantized, form: MatrixFormat) -> None:
    panels, input_scale = split(data, form)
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
