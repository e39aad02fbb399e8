# fmt: off
"""Attention over pages, over latents and over an encoder's own rows, as work lists that `worklist.py` plans.

A list is its length and then its items. Programs go round it, so that a fixed grid serves a list of any length.
"""

import triton
import triton.language as tl


@triton.jit
def _columns(tile, inside, FIRST: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    """Loads SIZE columns, padded to TILE, with no mask that is not needed. `inside` masks rows."""
    column = tl.arange(0, TILE)[None, :]
    where = tile[:, None] + FIRST + column
    if inside is None:
        x = tl.load(where) if SIZE == TILE else tl.load(where, column < SIZE, 0.0)
    elif SIZE == TILE:
        x = tl.load(where, inside[:, None], 0.0)
    else:
        x = tl.load(where, inside[:, None] & (column < SIZE), 0.0)
    return x


@triton.jit
def _sweep(
    mixed, best, total, query, extra, low, reach,
    keys, values, key_scales, value_scales, stride, table, start, stop, gap_at, gap, end, scale,
    SIZE: tl.constexpr, EXTRA: tl.constexpr, SIZE_TILE: tl.constexpr, EXTRA_TILE: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr,
):
    """Takes in the keys from `start` to `stop`, but `gap` further on from `gap_at`. None from `end` on is read."""
    member = tl.arange(0, KEYS)
    key = start + tl.where(start >= gap_at, gap, 0) + member
    if table is not None:
        page = tl.load(table + (key >> 4), key < end, 0)
    for at in range(start, stop, KEYS):
        key = at + tl.where(at >= gap_at, gap, 0) + member
        inside = key < end if MASKED else None
        if table is not None:
            base, token = page.to(tl.int64) * stride, key & 15
            # Fetching the next pages a turn early leaves all of the pipeline's stages to the keys and values.
            ahead = at + KEYS + tl.where(at + KEYS >= gap_at, gap, 0) + member
            scale_at = page.to(tl.int64) * (stride // 4) + token
            page = tl.load(table + (ahead >> 4), ahead < end, 0)
        else:
            base, token = key.to(tl.int64) * stride, 0
        k = _columns(keys + base + token * SIZE, inside, 0, SIZE, SIZE_TILE).to(query.dtype)
        scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        if key_scales is not None:
            key_scale = tl.load(key_scales + scale_at, key < end, 0.0)[None, :]
            value_scale = tl.load(value_scales + scale_at, key < end, 0.0)[None, :]
            scores *= key_scale
        if EXTRA > 0:  # a latent is its own value, and where values would be lie the key's rotary columns
            turned = _columns(values + base + token * EXTRA, inside, 0, EXTRA, EXTRA_TILE).to(query.dtype)
            more = tl.dot(extra, tl.trans(turned), input_precision="ieee")
            if key_scales is not None:
                more *= value_scale
                value_scale = key_scale
            scores += more
            v = k
        else:
            v = _columns(values + base + token * SIZE, inside, 0, SIZE, SIZE_TILE).to(query.dtype)
        if MASKED:
            seen = (key[None, :] >= low[:, None]) & (key[None, :] <= reach[:, None])
            scores = tl.where(seen, scores, float("-inf"))
        top = tl.max(scores, 1) * scale
        if key_scales is not None:  # the scales will lower the weights, and float16 would lose the faint ones
            top -= 6 if keys.dtype.element_ty.is_int8() else 8
        higher = tl.maximum(best, top)
        weights = tl.exp2(scores * scale - higher[:, None])
        fade = tl.exp2(best - higher)
        best, total = higher, total * fade + tl.sum(weights, 1)
        if key_scales is not None:
            weights *= value_scale
        mixed = tl.dot(weights.to(query.dtype), v, mixed * fade[:, None], input_precision="ieee")
    return mixed, best, total


@triton.jit
def attend(
    out, out_stride, queries, query_stride, keys, values, key_scales, value_scales, stride, pages,
    items, bounds, sinks, log_totals, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, EXTRA: tl.constexpr,
    SIZE_TILE: tl.constexpr, EXTRA_TILE: tl.constexpr, GROUP_TILE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):
    """A row of the tile is one query head of one token, and all of them share a key head.

    With `log_totals`, an item is one token and a share of its keys, and its result goes to its own row of `out`.
    Scores are in bits: `scale` includes log2(e).
    """
    SHARES: tl.constexpr = (GROUP + GROUP_TILE - 1) // GROUP_TILE
    key_head = tl.program_id(0) // SHARES
    lane = tl.arange(0, ROWS)
    in_group = tl.program_id(0) % SHARES * GROUP_TILE + lane % GROUP_TILE
    head = key_head * GROUP + tl.minimum(in_group, GROUP - 1)
    head_start = key_head * (SIZE if pages is None else 16 * SIZE)
    keys += head_start
    values += head_start
    if key_scales is not None:
        key_scales += 16 * key_head
        value_scales += 16 * key_head

    for index in range(tl.program_id(1), tl.load(items), tl.num_programs(1)):
        item = items + 1 + 5 * index
        first, count, start, end = tl.load(item), tl.load(item + 1), tl.load(item + 3), tl.load(item + 4)
        table = None if pages is None else pages + tl.load(item + 2)
        row = first + tl.minimum(lane // GROUP_TILE, count - 1)  # spare lanes repeat the last token
        low, reach = tl.load(bounds + 2 * row), tl.minimum(tl.load(bounds + 2 * row + 1), end - 1)
        source = queries + row.to(tl.int64) * query_stride + head * (SIZE + EXTRA)
        query = _columns(source, None, 0, SIZE, SIZE_TILE)
        extra = _columns(source, None, SIZE, EXTRA, EXTRA_TILE) if EXTRA > 0 else None
        mixed = tl.full((ROWS, SIZE_TILE), 0, tl.float32)
        best, total = tl.full((ROWS,), -1e30, tl.float32), tl.full((ROWS,), 0, tl.float32)

        gap_at, gap = end, 0
        if log_totals is None:  # the blocks that every token sees whole need no mask
            gap_at = start + (tl.load(bounds + 2 * (first + count - 1)) - start + KEYS - 1) // KEYS * KEYS
            gap = tl.maximum(tl.load(bounds + 2 * first + 1) + 1 - gap_at, 0) // KEYS * KEYS
            mixed, best, total = _sweep(
                mixed, best, total, query, extra, low, reach,
                keys, values, key_scales, value_scales, stride, table, gap_at, gap_at + gap, end, 0, end, scale,
                SIZE, EXTRA, SIZE_TILE, EXTRA_TILE, KEYS, False,
            )
        mixed, best, total = _sweep(
            mixed, best, total, query, extra, low, reach,
            keys, values, key_scales, value_scales, stride, table, start, end - gap, gap_at, gap, end, scale,
            SIZE, EXTRA, SIZE_TILE, EXTRA_TILE, KEYS, True,
        )

        real = (lane // GROUP_TILE < count) & (in_group < GROUP)
        if log_totals is not None:
            row = index + 0 * lane
            tl.store(log_totals + row * HEADS + head, best + tl.log2(total), real)
        elif sinks is not None:
            total += tl.exp2(tl.load(sinks + head) * 1.4426950408889634 - best)
        column = tl.arange(0, SIZE_TILE)[None, :]
        target = out + row.to(tl.int64) * out_stride + head * SIZE
        tl.store(target[:, None] + column, mixed / total[:, None], real[:, None] & (column < SIZE))


@triton.jit
def merge(
    out, out_stride, shares, log_totals, items, sinks,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SIZE_TILE: tl.constexpr, HEAD_TILE: tl.constexpr, SHARES: tl.constexpr,
):
    """An item is a token, its first share and the number of them."""
    head, column = tl.program_id(0) * HEAD_TILE + tl.arange(0, HEAD_TILE), tl.arange(0, SIZE_TILE)
    for index in range(tl.program_id(1), tl.load(items), tl.num_programs(1)):
        item = items + 1 + 3 * index
        row, first, count = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
        mixed = tl.full((HEAD_TILE, SIZE_TILE), 0, tl.float32)
        best, total = tl.full((HEAD_TILE,), -1e30, tl.float32), tl.full((HEAD_TILE,), 0, tl.float32)
        for at in range(0, count, SHARES):
            share = at + tl.arange(0, SHARES)[None, :]
            entry = (first + share).to(tl.int64) * HEADS + head[:, None]
            inside = (share < count) & (head[:, None] < HEADS)
            logs = tl.load(log_totals + entry, inside, float("-inf"))
            wanted = inside[:, :, None] & (column[None, None, :] < SIZE)
            parts = tl.load(shares + entry[:, :, None] * SIZE + column[None, None, :], wanted, 0.0)
            higher = tl.maximum(best, tl.max(logs, 1))
            weights, fade = tl.exp2(logs - higher[:, None]), tl.exp2(best - higher)
            mixed = mixed * fade[:, None] + tl.sum(parts * weights[:, :, None], 1)
            best, total = higher, total * fade + tl.sum(weights, 1)
        if sinks is not None:
            total += tl.exp2(tl.load(sinks + head, head < HEADS, 0.0) * 1.4426950408889634 - best)
        target = out + row * out_stride + head[:, None] * SIZE + column[None, :]
        tl.store(target, mixed / total[:, None], (head[:, None] < HEADS) & (column[None, :] < SIZE))
