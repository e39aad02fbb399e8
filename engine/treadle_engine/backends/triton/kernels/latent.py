# fmt: off
"""Latent attention in its expanded form: the cached tokens are gathered, expanded by a product, and attended to."""

import triton
import triton.language as tl

from treadle_engine.backends.triton.kernels.attention import load_columns


@triton.jit
def gather(
    tokens, cache, scales, page_stride, slots,
    RANK: tl.constexpr, ROPE_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Copies cached tokens into `tokens` [capacity, RANK + ROPE_DIM]. `slots` is a count and then each one's slot."""
    count, column = tl.load(slots), tl.arange(0, COLUMNS)[None, :]
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        slot = tl.load(slots + 1 + row, row < count, 0)
        page, token = (slot // 16).to(tl.int64), slot % 16
        offset = tl.where(column < RANK, token * RANK + column, 16 * RANK + token * ROPE_DIM + column - RANK)
        inside = (row < count) & (column < RANK + ROPE_DIM)
        x = tl.load(cache + page * page_stride + offset, inside, 0.0).to(tl.float32)
        if scales is not None:
            scale_at = scales + page * (page_stride // 4) + token
            x *= tl.where(column < RANK, tl.load(scale_at, row < count, 0.0), tl.load(scale_at + 16, row < count, 0.0))
        tl.store(tokens + row.to(tl.int64) * (RANK + ROPE_DIM) + column, x, inside)


@triton.jit
def attend_expanded(
    out, out_stride, queries, query_stride, expanded, rope_keys, rope_stride, items, scale,
    HEADS: tl.constexpr, NOPE_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, VALUE_SIZE: tl.constexpr,
    NOPE_TILE: tl.constexpr, ROPE_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):
    """Causal flash attention of one head, for a work list of tiles of a prompt's rows.

    `queries` is [rows, HEADS * (NOPE_DIM + ROPE_DIM)], `expanded` is [capacity, HEADS * (NOPE_DIM + VALUE_SIZE)], and
    `rope_keys` is [capacity, ROPE_DIM]. An item is a first row, a count of rows, the first row's own token among the
    expanded ones, and the start and end of the tile's tokens. `scale` includes log2(e).
    """
    head, lane = tl.program_id(0), tl.arange(0, ROWS)
    for index in range(tl.program_id(1), tl.load(items), tl.num_programs(1)):
        item = items + 1 + 5 * index
        count, end = tl.load(item + 1), tl.load(item + 4)
        offset = tl.minimum(lane, count - 1)  # spare lanes repeat the last row
        row, last_key = (tl.load(item) + offset).to(tl.int64), tl.load(item + 2) + offset
        source = queries + row * query_stride + head * (NOPE_DIM + ROPE_DIM)
        query = load_columns(source, None, 0, NOPE_DIM, NOPE_TILE)
        rope_query = load_columns(source, None, NOPE_DIM, ROPE_DIM, ROPE_TILE)
        acc = tl.full((ROWS, VALUE_TILE), 0, tl.float32)
        row_max, row_sum = tl.full((ROWS,), -1e30, tl.float32), tl.full((ROWS,), 0, tl.float32)
        for at in range(tl.load(item + 3), end, KEYS):
            key = at + tl.arange(0, KEYS)
            token = expanded + (key.to(tl.int64) * HEADS + head) * (NOPE_DIM + VALUE_SIZE)
            k = load_columns(token, key < end, 0, NOPE_DIM, NOPE_TILE)
            rope_key = load_columns(rope_keys + key.to(tl.int64) * rope_stride, key < end, 0, ROPE_DIM, ROPE_TILE)
            scores = tl.dot(query, tl.trans(k), input_precision="ieee")
            scores = tl.dot(rope_query, tl.trans(rope_key), scores, input_precision="ieee")
            scores = tl.where(key[None, :] <= last_key[:, None], scores * scale, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
            v = load_columns(token, key < end, NOPE_DIM, VALUE_SIZE, VALUE_TILE)
            acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        column = tl.arange(0, VALUE_TILE)[None, :]
        target = out + row[:, None] * out_stride + head * VALUE_SIZE + column
        tl.store(target, acc / row_sum[:, None], (lane[:, None] < count) & (column < VALUE_SIZE))
