# fmt: off
"""The product on matrix units that apply each group's scale themselves. `matrices.py` describes the layout."""

import triton
import triton.language as tl

from treadle_engine.backends.triton.kernels.matmul import epilogue, tile_expert, tile_rows

E2M1 = tl.constexpr("e2m1")


@triton.jit(do_not_specialize=["rows", "slabs", "split_slabs"])
def multiply_scaled(
    out, out_stride, x, x_scales, x_row_scales, words, scales, row_scales, bias, counts, order,
    rows, top_k, experts, width, slabs, split_slabs, scale,
    SLAB: tl.constexpr, GROUP: tl.constexpr, EXPERTS: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):
    """`multiply`, for FP4 weights and for inputs from `round_inputs`. Scales are E4M3, or E8M0 as uint8."""
    expert, tile, listed_at = tile_expert(counts, experts, EXPERTS, ROWS)
    if expert >= experts:
        return
    row, inside = tile_rows(counts, order, expert, tile, listed_at, rows, experts, ROWS)
    source = (tl.where(inside, row, 0) // top_k).to(tl.int64)
    expert = expert.to(tl.int64)
    first = tl.program_id(1) * COLUMNS
    BYTES: tl.constexpr = SLAB // 2
    GROUPS: tl.constexpr = SLAB // GROUP
    weight_row = tl.minimum(first + tl.arange(0, COLUMNS), width - 1)
    byte, group = tl.arange(0, BYTES), tl.arange(0, GROUPS)[None, :]
    words += (expert * slabs * width + weight_row[:, None]) * BYTES + byte[None, :]
    scales += (expert * slabs * width + weight_row[:, None]) * GROUPS + group
    x += source[None, :] * slabs * BYTES + byte[:, None]
    x_scales += source[:, None] * slabs * GROUPS + group

    y = tl.full((COLUMNS, ROWS), 0, tl.float32)
    start = tl.program_id(2) * split_slabs
    for slab in tl.range(start, tl.minimum(start + split_slabs, slabs), num_stages=STAGES):
        skipped = tl.cast(slab, tl.int64) * width
        levels, factors = tl.load(words + skipped * BYTES), tl.load(scales + skipped * GROUPS)
        values, value_factors = tl.load(x + slab * BYTES), tl.load(x_scales + slab * GROUPS)
        y = tl.dot_scaled(levels, factors, E2M1, values, value_factors, E2M1, y)

    products = tl.trans(y)
    if row_scales is not None:
        products *= tl.load(row_scales + expert * width + weight_row)[None, :] * tl.load(x_row_scales + source)[:, None]
    if bias is not None:
        bias += expert * width
    out += (tl.program_id(2) * rows + row[:, None]).to(tl.int64) * out_stride
    epilogue(out, products, bias, first, inside[:, None], width, scale, GATED, ACTIVATION, ACCUMULATE, ROWS, COLUMNS)
