"""Quantizes a matrix on load, with no calibration data.

A few outlier channels are what makes integer products lose quality. So both sides of the product are rotated, which
leaves it unchanged and spreads each outlier over a block, and only then rounded.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from treadle_engine.quantization.formats import BLOCK, ZERO_POINTS, CodedMatrix, MatrixFormat, QuantizedMatrix
from treadle_engine.torch_threads import limit_threads
from treadle_types.system.threads import ThreadPool

T = TypeVar("T")

PIECE = 1 << 17  # weights handled at once: each pass over them stays in the processor's cache
INT4_REFITS = 3
PEAK_EXCESSES = (-0.25, 0.25, 0.75)  # in steps: how far past the lowest level a group's largest weight may lie
SMALLEST_SCALE = 2.0**-24  # float16's
MAX_THREADS = 4  # more would wait for the GIL between operations

# torch's own threads spin at the end of every operation. Quantizing is thousands of small operations, so when another
# process holds a core, nearly all the time would go on spinning. These threads sleep while they wait.
_pool = ThreadPool(min(torch.get_num_threads(), MAX_THREADS), "treadle-quantize", partial(limit_threads, 1))


@cache
def _hadamard() -> Tensor:
    index = np.arange(BLOCK)
    return torch.from_numpy((-1.0) ** np.bitwise_count(index[:, None] & index) / BLOCK**0.5).float()


def rotate(x: Tensor) -> Tensor:
    """The Walsh-Hadamard transform of each block of each row, padded with zeros. It is its own inverse."""
    if x.shape[1] % BLOCK:
        x = pad(x, (0, -x.shape[1] % BLOCK))
    return (x.reshape(-1, BLOCK) @ _hadamard().to(x.device)).view(x.shape)


def quantize(weight: Tensor, form: MatrixFormat, balance: bool = True) -> QuantizedMatrix:
    """Quantizes `weight` [rows, inputs] to integers. `balance` evens out the columns first, except for int8."""
    # Random signs keep inputs of one sign, as after a ReLU, from piling up in one rotated channel.
    input_scale = torch.from_numpy(np.random.RandomState(0).choice([-1.0, 1.0], form.inputs)).float().to(weight.device)
    if balance and form.number != "int8":
        # Rotation spreads a large column's error too, so half of its excess, in ratio, moves to the 8-bit input.
        energies = _map_pieces(lambda rows: weight[rows].float().square().sum(0), weight)
        energy = sum(energies, input_scale.new_tensor(1e-30))
        input_scale *= (energy / energy.mean() + 1e-3) ** 0.25
    codes = weight.new_empty(len(weight), form.padded_inputs, dtype=torch.uint8)
    scales = weight.new_empty(len(weight), form.padded_inputs // form.group, dtype=torch.float16)
    offsets = torch.empty_like(scales) if form.number == "int4" else None

    def round_piece(rows: slice) -> None:
        groups = rotate(weight[rows].float() / input_scale).unflatten(1, (-1, form.group))
        if form.number == "int8":
            levels, scales[rows] = _round_int8(groups)
        elif offsets is None:
            levels, scales[rows] = _fit_scale(groups, ZERO_POINTS[form.number])
        else:
            levels, scales[rows], offsets[rows] = _fit_int4(groups)
        codes[rows] = levels.add_(ZERO_POINTS[form.number]).flatten(1).to(torch.int16)

    _map_pieces(round_piece, weight)
    return QuantizedMatrix(codes, scales, offsets, pad(input_scale, (0, form.padded_inputs - form.inputs)))


def quantize_fp8(weight: Tensor) -> CodedMatrix:
    """One scale a row. An E4M3 number keeps its precision beside an outlier, so nothing is rotated."""
    codes = weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales = weight.new_empty(len(weight), 1, dtype=torch.float32)

    def round_piece(rows: slice) -> None:
        scales[rows] = weight[rows].abs().amax(1, keepdim=True).float() / 448 + 1e-30
        codes[rows].copy_((weight[rows] / scales[rows]).clamp_(-448, 448))

    _map_pieces(round_piece, weight)
    return CodedMatrix(codes.view(torch.uint8), scales)


def _map_pieces(work: Callable[[slice], T], weight: Tensor) -> list[T]:
    """Applies `work` to each range of rows: on the thread pool for the CPU, and in turn for an accelerator."""
    step = max(1, (PIECE if weight.is_cpu else PIECE << 8) // weight.shape[1])
    pieces = [slice(first, first + step) for first in range(0, len(weight), step)]
    return list(_pool.map(work, pieces) if weight.is_cpu else map(work, pieces))


def rotated_values(weight: QuantizedMatrix, form: MatrixFormat, rows: slice = slice(None)) -> Tensor:
    """Dequantizes rows of the matrix that `QuantizedMatrix` calls V, as float32 [rows, padded inputs]."""
    levels = weight.codes[rows].float().unflatten(1, (-1, form.group)) - ZERO_POINTS[form.number]
    values: Tensor = levels * weight.scales[rows, :, None]
    return (values if weight.offsets is None else values + weight.offsets[rows, :, None]).flatten(1)


def _round_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds `groups` [rows, groups, group size] symmetrically. Returns levels, and scales [rows, groups]."""
    scale = (groups.abs().amax(-1, keepdim=True) / 127 + SMALLEST_SCALE).half()
    return groups.div_(scale.float()).round_().clamp_(-127, 127), scale[..., 0]


def _fit_scale(groups: Tensor, zero_point: int) -> tuple[Tensor, Tensor]:
    """Tries a few scales for each group, refits them by least squares, and keeps the best. A scale may be negative."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    unit = groups / torch.where(peak == 0, 1, peak)
    scale, best = torch.zeros_like(peak), torch.zeros_like(peak)
    for excess in PEAK_EXCESSES:
        levels = (unit * -(zero_point + excess)).round_().clamp_(-zero_point, zero_point - 1)
        product = (levels * unit).sum(-1, keepdim=True)
        fitted = product / levels.square_().sum(-1, keepdim=True).clamp_min(1)
        scale, best = torch.where(fitted * product > best, fitted, scale), best.maximum(fitted * product)
    scale = (scale * peak).half()
    levels = groups.div_(torch.where(scale == 0, 1, scale).float())
    return levels.round_().clamp_(-zero_point, zero_point - 1), scale[..., 0]


def _fit_int4(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Alternates between rounding to levels and a least-squares line through them."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    mean = groups.mean(-1, keepdim=True)
    scale = (high - low) / 15.6 + SMALLEST_SCALE
    offset = (high + low + scale) / 2
    for _ in range(INT4_REFITS):
        levels = (groups - offset).div_(scale).round_().clamp_(-8, 7)
        centre = levels.mean(-1, keepdim=True)
        levels -= centre
        spread = (levels * levels).sum(-1, keepdim=True).clamp_min(1e-6)
        scale = ((levels * groups).sum(-1, keepdim=True) / spread).clamp_min(SMALLEST_SCALE).half().float()
        offset = (mean - scale * centre).half().float()
    return groups.sub_(offset).div_(scale).round_().clamp_(-8, 7), scale[..., 0], offset[..., 0]
