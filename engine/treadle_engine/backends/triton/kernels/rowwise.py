# fmt: off
"""Ops that treat each row independently. A program takes a tile of ROWS by COLUMNS."""

import triton
import triton.language as tl

from treadle_engine.backends.triton.kernels.numbers import activate, gated_input, store


@triton.jit(do_not_specialize=["rows", "table_rows"])
def embed(
    out, out_stride, table, table_stride, ids, sampled, rows, width, table_rows, scale,
    ACCUMULATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Copies rows of `table` [table_rows, width], chosen by `ids` [rows], to `out` [rows, width].

    An id of -1 - r stands for the token that was sampled for row r in the last step, which is still in `sampled`.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    token = tl.load(ids + row, row < rows, 0)
    token = tl.where(token < 0, tl.load(sampled + 2 * (-1 - token), token < 0, 0), token)
    token = tl.minimum(tl.maximum(token, 0), table_rows - 1)
    values = tl.load(table + token.to(tl.int64) * table_stride + column, inside, 0.0).to(tl.float32)
    store(out + row * out_stride + column, values * scale, inside, ACCUMULATE)


@triton.jit(do_not_specialize=["rows"])
def norm(
    out, out_stride, x, x_stride, weight, bias, rows, group, eps,
    CENTRED: tl.constexpr, ACCUMULATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Applies RMSNorm or, with CENTRED, LayerNorm to each `group` columns of `x` [rows, width]."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    in_group = tl.arange(0, COLUMNS)[None, :]
    column = tl.program_id(1) * group + in_group
    inside = (row < rows) & (in_group < group)
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    factors = tl.load(weight + column, in_group < group, 0.0)
    if CENTRED:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / group, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / group + eps) * factors
    if bias is not None:
        values += tl.load(bias + column, in_group < group, 0.0)
    store(out + row * out_stride + column, values, inside, ACCUMULATE)


@triton.jit(do_not_specialize=["rows"])
def blend(
    out, out_stride, x, x_stride, gate, gate_stride, rows, width, scale,
    ONE_GATE: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Stores scale * x * activation(gate). `x` is [rows, width], and `gate` is the same, [rows, 1] or None."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    if gate is not None:
        values = gated_input(values, ACTIVATION)
    values *= scale
    if gate is not None:
        if ONE_GATE:
            gates = tl.load(gate + row * gate_stride, row < rows, 0.0)
        else:
            gates = tl.load(gate + row * gate_stride + column, inside, 0.0)
        values *= activate(gates.to(tl.float32), ACTIVATION)
    store(out + row * out_stride + column, values, inside, ACCUMULATE)


@triton.jit(do_not_specialize=["rows"])
def rotary(
    out, out_stride, positions, frequencies, rows, count, scale,
    AXES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Writes the cosines and then the sines of rope's angles to `out` [rows, 2 * count].

    `positions` is [rows, AXES], and `frequencies` is [AXES, count].
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < count)
    angles = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for axis in tl.static_range(AXES):
        position = tl.load(positions + row * AXES + axis, row < rows, 0).to(tl.float32)
        angles += position * tl.load(frequencies + axis * count + column, column < count, 0.0)
    tl.store(out + row * out_stride + column, scale * tl.cos(angles), inside)
    tl.store(out + row * out_stride + count + column, scale * tl.sin(angles), inside)
