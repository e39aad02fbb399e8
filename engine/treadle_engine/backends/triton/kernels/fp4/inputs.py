# fmt: off
"""Rounds a product's inputs to NVFP4 or MXFP4, as `quantization/fp4.py` defines it."""

import triton
import triton.language as tl

from treadle_engine.backends.triton.kernels.numbers import magnitude


@triton.jit
def _nearest_e4m3(x):
    """The nearest normal E4M3 number to a float32 of at most 448, and its byte. A tie goes to the even one."""
    bits = tl.maximum(x, 0.015625).to(tl.int32, bitcast=True)
    bits = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
    return (bits << 20).to(tl.float32, bitcast=True), bits - (120 << 3)


@triton.jit
def _power_for(largest):
    """The power of two that scales a group's largest magnitude to [3.5, 7), and its E8M0 byte, which for inf is NaN."""
    exponent = tl.maximum(((largest.to(tl.int32, bitcast=True) + (1 << 21)) >> 23) - 2, 1)
    return (exponent << 23).to(tl.float32, bitcast=True), tl.where(largest < float("inf"), exponent, 255)


@triton.jit
def _nearest_e2m1(x):
    """The code of the nearest FP4 level: the count of midpoints below it, and the sign. A tie goes to the even one."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75).to(tl.int32) + (size > 1.25).to(tl.int32)
    code += (size >= 1.75).to(tl.int32) + (size > 2.5).to(tl.int32) + (size >= 3.5).to(tl.int32)
    return code + (size > 5).to(tl.int32) + tl.where(x < 0, 8, 0)


@triton.jit(do_not_specialize=["rows"])
def round_inputs(
    codes, scales, row_scales, x, x_stride, rows, inputs, depth,
    GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Rounds `x` [rows, inputs] into the bytes `codes` [rows, depth // 2] and `scales` [rows, depth // GROUP].

    `row_scales` [rows] is NVFP4's second scale, and None for MXFP4. The first of two codes is the low nibble.
    """
    row, first = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS
    valid, lane = row < rows, tl.arange(0, COLUMNS)[None, :]
    x += row * x_stride + lane
    groups = tl.load(x + first, valid & (first + lane < inputs), 0.0).to(tl.float32)
    groups = tl.reshape(groups, (ROWS, COLUMNS // GROUP, GROUP))
    if row_scales is None:
        scale, scale_byte = _power_for(tl.max(magnitude(groups), 2))
    else:
        largest = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for at in range(0, inputs, COLUMNS):
            largest = tl.maximum(largest, magnitude(tl.load(x + at, valid & (at + lane < inputs), 0.0).to(tl.float32)))
        row_scale = tl.max(largest, 1)[:, None] / (6 * 448) + 1e-30
        tl.store(row_scales + row, row_scale, valid)
        scale, scale_byte = _nearest_e4m3(tl.max(tl.abs(groups), 2) / (6 * row_scale))
        scale *= row_scale
    group = first // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :]
    tl.store(scales + row * (depth // GROUP) + group, scale_byte, valid & (group < depth // GROUP))
    low, high = tl.split(tl.reshape(_nearest_e2m1(groups / scale[:, :, None]), (ROWS, COLUMNS // 2, 2)))
    pair = first // 2 + tl.arange(0, COLUMNS // 2)[None, :]
    tl.store(codes + row * (depth // 2) + pair, low | high << 4, valid & (pair < depth // 2))
