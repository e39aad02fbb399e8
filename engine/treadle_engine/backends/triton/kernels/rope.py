# fmt: off
"""Rotary position embeddings, fused with the write to the KV cache.

A page holds each part (a head's keys, a head's values, a latent) for its 16 tokens, part after part. In a cache of
bytes the float32 scales follow, 16 for each part. A row's slot is 16 * page + token, or -1 for padding.
"""

import triton
import triton.language as tl

from treadle_engine.backends.triton.kernels.numbers import magnitude, to_byte


@triton.jit
def _partner(column, ROPE_DIM: tl.constexpr):
    """The column that rope pairs with each one. Columns from ROPE_DIM on are their own partners."""
    return tl.where(
        column < ROPE_DIM // 2, column + ROPE_DIM // 2, tl.where(column < ROPE_DIM, column - ROPE_DIM // 2, column)
    )


@triton.jit
def _rotate(x, partners, angles, column, inside, ROPE_DIM: tl.constexpr):
    """Applies rope to `x`, given its partner columns. `angles` points at each row's cosines, followed by its sines."""
    first = column < ROPE_DIM // 2
    angles += tl.where(first, column, column - ROPE_DIM // 2)
    cos = tl.load(angles, inside & (column < ROPE_DIM), 1.0).to(tl.float32)
    sin = tl.load(angles + ROPE_DIM // 2, inside & (column < ROPE_DIM), 0.0).to(tl.float32)
    return x * cos + partners * tl.where(first, -sin, sin)


@triton.jit
def _write_cache(cache, scales, page_stride, slot, part, start, x, column, SIZE: tl.constexpr, MAX_VALUE: tl.constexpr):
    """Stores `x` [rows, SIZE] in the part that begins at `start` in each slot's page. With `scales`, as 8 bits.

    `part` is [rows, 1]. So is `slot`, or for one row it is a scalar: Ascend's port cannot divide a tensor of one slot.
    """
    page, token = (slot // 16).to(tl.int64), slot % 16
    is_live = tl.broadcast_to(slot, part.shape) >= 0
    if scales is not None:
        scale = tl.max(magnitude(x), 1)[:, None] / MAX_VALUE + 1e-30
        tl.store(scales + page * (page_stride // 4) + 16 * part + token, scale, is_live)
        x = to_byte(x / scale, cache.dtype.element_ty)
    tl.store(cache + page * page_stride + start + token * SIZE + column, x, is_live & (column < SIZE))


@triton.jit(do_not_specialize=["rows"])
def rope(
    qkv, stride, rotary, rotary_stride, query_norm, key_norm, value_norm, cache, scales, page_stride, slots, rows, eps,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, ROPE_DIM: tl.constexpr, MAX_VALUE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Normalizes and rotates the heads of `qkv` in place, and writes its keys and values to the cache.

    `qkv` is [rows, (QUERIES + 2 * KEYS) * SIZE], and `rotary` is [rows, ROPE_DIM]. A row of the tile is one head of one
    token.
    """
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    row, head = (index // (QUERIES + 2 * KEYS)).to(tl.int64), index % (QUERIES + 2 * KEYS)
    column = tl.arange(0, COLUMNS)[None, :]
    partner = _partner(column, ROPE_DIM)
    inside = (row < rows) & (column < SIZE)
    is_query, is_value = head < QUERIES, head >= QUERIES + KEYS
    source = qkv + row * stride + head * SIZE
    x = tl.load(source + column, inside, 0.0).to(tl.float32)
    partners = tl.load(source + partner, inside, 0.0).to(tl.float32)
    if query_norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
        factor = tl.where(
            is_query, tl.load(query_norm + column, column < SIZE), tl.load(key_norm + column, column < SIZE)
        )
        key_weight = tl.load(key_norm + partner, column < SIZE, 0.0)
        partners *= inverse_rms * tl.where(is_query, tl.load(query_norm + partner, column < SIZE, 0.0), key_weight)
        if value_norm is not None:
            factor = inverse_rms * tl.where(is_value, tl.load(value_norm + column, column < SIZE), factor)
        else:
            factor = tl.where(is_value, 1.0, inverse_rms * factor)
        x = tl.where(inside, x * factor, 0.0)
    if rotary is not None:
        x = tl.where(is_value, x, _rotate(x, partners, rotary + row * rotary_stride, column, inside, ROPE_DIM))
    tl.debug_barrier()  # another thread may still need this element as its partner
    tl.store(source + column, x, inside)
    if cache is not None:
        slot, part = tl.load(slots + row, (row < rows) & (head >= QUERIES), -1), head - QUERIES
        _write_cache(cache, scales, page_stride, slot, part, part * 16 * SIZE, x, column, SIZE, MAX_VALUE)


@triton.jit
def latent(
    queries, query_stride, rope_queries, rope_stride, compressed, stride, rotary, rotary_stride, weight,
    cache, scales, page_stride, slots, eps,
    HEADS: tl.constexpr, RANK: tl.constexpr, NOPE_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, MAX_VALUE: tl.constexpr,
    HEAD_TILE: tl.constexpr, RANK_TILE: tl.constexpr, ROPE_TILE: tl.constexpr,
):
    """Applies rope to one token's queries, and caches its normalized latent and its rope key.

    `rope_queries` is [rows, HEADS * ROPE_DIM], `compressed` is [rows, RANK + ROPE_DIM], and `queries` is [rows, HEADS *
    (NOPE_DIM + ROPE_DIM)], of which the rope columns are written.
    """
    row = tl.program_id(0).to(tl.int64)
    compressed += row * stride
    angles = rotary + row * rotary_stride
    slot, part = tl.load(slots + row), tl.arange(0, 1)[:, None]
    head, column = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, ROPE_TILE)[None, :]
    partner, inside = _partner(column, ROPE_DIM), (head < HEADS) & (column < ROPE_DIM)

    rope_queries += row * rope_stride + head * ROPE_DIM
    query = tl.load(rope_queries + column, inside, 0.0).to(tl.float32)
    query_partners = tl.load(rope_queries + partner, inside, 0.0).to(tl.float32)
    query = _rotate(query, query_partners, angles, column, column < ROPE_DIM, ROPE_DIM)
    tl.store(queries + row * query_stride + head * (NOPE_DIM + ROPE_DIM) + NOPE_DIM + column, query, inside)

    key = tl.load(compressed + RANK + column, column < ROPE_DIM, 0.0).to(tl.float32)
    partners = tl.load(compressed + RANK + partner, column < ROPE_DIM, 0.0).to(tl.float32)
    key = _rotate(key, partners, angles, column, column < ROPE_DIM, ROPE_DIM)
    _write_cache(cache, scales, page_stride, slot, part + 1, 16 * RANK, key, column, ROPE_DIM, MAX_VALUE)

    rank_column = tl.arange(0, RANK_TILE)[None, :]
    x = tl.load(compressed + rank_column, rank_column < RANK, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / RANK + eps) * tl.load(weight + rank_column, rank_column < RANK, 0.0)
    _write_cache(cache, scales, page_stride, slot, part, 0, x, rank_column, RANK, MAX_VALUE)
