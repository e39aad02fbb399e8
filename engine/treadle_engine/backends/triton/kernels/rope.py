# fmt: off
"""Rope, and the writing of the cache.

A page holds each part (a head's keys, a head's values, a latent) for its 16 tokens, part after part. In a cache of
bytes the float32 scales follow, 16 for each part. A row's slot is 16 * page + token, or -1 for padding.
"""

import triton
import triton.language as tl

from treadle_engine.backends.triton.kernels.numbers import magnitude, to_byte


@triton.jit
def _partner(column, TURNED: tl.constexpr):
    return tl.where(column < TURNED // 2, column + TURNED // 2, tl.where(column < TURNED, column - TURNED // 2, column))


@triton.jit
def _turn(x, partners, angles, column, inside, TURNED: tl.constexpr):
    """`angles` points at each row's cosines, which its sines follow."""
    first = column < TURNED // 2
    angles += tl.where(first, column, column - TURNED // 2)
    cos = tl.load(angles, inside & (column < TURNED), 1.0).to(tl.float32)
    sin = tl.load(angles + TURNED // 2, inside & (column < TURNED), 0.0).to(tl.float32)
    return x * cos + partners * tl.where(first, -sin, sin)


@triton.jit
def _write(cache, scales, page_stride, slot, part, start, x, column, SIZE: tl.constexpr, MOST: tl.constexpr):
    """Each row of `x` goes to a part that begins at `start` in its page."""
    page, token = (slot // 16).to(tl.int64), slot % 16
    if scales is not None:
        scale = tl.max(magnitude(x), 1)[:, None] / MOST + 1e-30
        tl.store(scales + page * (page_stride // 4) + 16 * part + token, scale, slot >= 0)
        x = to_byte(x / scale, cache.dtype.element_ty)
    tl.store(cache + page * page_stride + start + token * SIZE + column, x, (slot >= 0) & (column < SIZE))


@triton.jit(do_not_specialize=["rows"])
def rope(
    qkv, stride, rotary, rotary_stride, query_norm, key_norm, value_norm, cache, scales, page_stride, slots, rows, eps,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr, MOST: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """A row of the tile is one head of one token."""
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    row, head = (index // (QUERIES + 2 * KEYS)).to(tl.int64), index % (QUERIES + 2 * KEYS)
    column = tl.arange(0, COLUMNS)[None, :]
    partner = _partner(column, TURNED)
    inside = (row < rows) & (column < SIZE)
    is_query, is_value = head < QUERIES, head >= QUERIES + KEYS
    source = qkv + row * stride + head * SIZE
    x = tl.load(source + column, inside, 0.0).to(tl.float32)
    partners = tl.load(source + partner, inside, 0.0).to(tl.float32)
    if query_norm is not None:
        inverse = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
        own = tl.where(is_query, tl.load(query_norm + column, column < SIZE), tl.load(key_norm + column, column < SIZE))
        other = tl.load(key_norm + partner, column < SIZE, 0.0)
        partners *= inverse * tl.where(is_query, tl.load(query_norm + partner, column < SIZE, 0.0), other)
        if value_norm is not None:
            own = inverse * tl.where(is_value, tl.load(value_norm + column, column < SIZE), own)
        else:
            own = tl.where(is_value, 1.0, inverse * own)
        x = tl.where(inside, x * own, 0.0)
    if rotary is not None:
        x = tl.where(is_value, x, _turn(x, partners, rotary + row * rotary_stride, column, inside, TURNED))
    tl.debug_barrier()  # another thread may still need this element as its partner
    tl.store(source + column, x, inside)
    if cache is not None:
        slot, part = tl.load(slots + row, (row < rows) & (head >= QUERIES), -1), head - QUERIES
        _write(cache, scales, page_stride, slot, part, part * 16 * SIZE, x, column, SIZE, MOST)


@triton.jit
def latent(
    queries, query_stride, turned, turned_stride, compressed, stride, rotary, rotary_stride, weight,
    cache, scales, page_stride, slots, eps,
    HEADS: tl.constexpr, RANK: tl.constexpr, TURNED: tl.constexpr, MOST: tl.constexpr,
    HEAD_TILE: tl.constexpr, RANK_TILE: tl.constexpr, TURNED_TILE: tl.constexpr,
):
    """One token: applies rope to its queries, and caches its normalized latent and its rotary key."""
    row = tl.program_id(0).to(tl.int64)
    compressed += row * stride
    angles = rotary + row * rotary_stride
    slot = tl.load(slots + row + tl.arange(0, 1)[:, None])
    head, column = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, TURNED_TILE)[None, :]
    partner, inside = _partner(column, TURNED), (head < HEADS) & (column < TURNED)

    turned += row * turned_stride + head * TURNED
    query = tl.load(turned + column, inside, 0.0).to(tl.float32)
    query = _turn(query, tl.load(turned + partner, inside, 0.0).to(tl.float32), angles, column, column < TURNED, TURNED)
    tl.store(queries + row * query_stride + head * (RANK + TURNED) + RANK + column, query, inside)

    key = tl.load(compressed + RANK + column, column < TURNED, 0.0).to(tl.float32)
    partners = tl.load(compressed + RANK + partner, column < TURNED, 0.0).to(tl.float32)
    key = _turn(key, partners, angles, column, column < TURNED, TURNED)
    _write(cache, scales, page_stride, slot, 1, 16 * RANK, key, column, TURNED, MOST)

    member = tl.arange(0, RANK_TILE)[None, :]
    x = tl.load(compressed + member, member < RANK, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / RANK + eps) * tl.load(weight + member, member < RANK, 0.0)
    _write(cache, scales, page_stride, slot, 0, 0, x, member, RANK, MOST)
