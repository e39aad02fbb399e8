# fmt: off
"""Flash attention over pages, latents or an encoder's packed rows, and the merge of split keys.

`worklist.py` plans the work lists. Each is a count and then its items. Programs stride through it, so that a graph's
fixed grid serves a list of any length.
"""

import triton
import triton.language as tl

from treadle_engine.backends.triton.kernels.numbers import activate


@triton.jit
def load_columns(row_pointers, inside, FIRST: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    """Loads SIZE columns from column FIRST, padded with zeros to [rows, TILE]. `inside` masks rows, or is None."""
    column = tl.arange(0, TILE)[None, :]
    pointers = row_pointers[:, None] + FIRST + column
    if inside is None:
        x = tl.load(pointers) if SIZE == TILE else tl.load(pointers, column < SIZE, 0.0)
    elif SIZE == TILE:
        x = tl.load(pointers, inside[:, None], 0.0)
    else:
        x = tl.load(pointers, inside[:, None] & (column < SIZE), 0.0)
    return x


@triton.jit
def _vertical_keys(
    index, phase, start, end, BLOCK: tl.constexpr, STRIDE: tl.constexpr, STEP: tl.constexpr, VERTICALS: tl.constexpr
):
    """The keys at `index` among those of a tile's vertical blocks. One before `start` becomes `end`, and is not read.

    Of each STRIDE blocks, the tile's heads see VERTICALS. Its first head sees block b if STRIDE divides b + `phase`.
    """
    nth = index // BLOCK
    block = nth // VERTICALS * STRIDE + (STRIDE - (phase + nth % VERTICALS * STEP) % STRIDE) % STRIDE
    key = block * BLOCK + index % BLOCK
    return tl.where(key < start, end, key)


@triton.jit
def _attend_blocks(
    acc, row_max, row_sum, query, rope_query, first_key, last_key, cap, slope, reach, bias, position,
    max_distance, keys, values, key_scales, value_scales, stride, table, start, stop, skip_at, skip, end,
    scale, SIZE: tl.constexpr, ROPE_DIM: tl.constexpr, SIZE_TILE: tl.constexpr, ROPE_TILE: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr,
    first_local=None, row_phase=None, tile_phase=None, lowest=None,
    BLOCK: tl.constexpr = 0, STRIDE: tl.constexpr = 0, STEP: tl.constexpr = 0, VERTICALS: tl.constexpr = 0,
):
    """Updates the online softmax with the keys from `start` to `stop`, in blocks of KEYS.

    `acc` is [rows, SIZE_TILE]; `row_max`, `row_sum`, `first_key`, `last_key`, `slope` and `reach` are [rows]. Blocks
    from `skip_at` on are shifted by `skip` keys, which passes over those already done without a mask. No key from `end`
    on is read. `bias` points, for each row, to its bias for a key at its own `position`.

    With BLOCK, a row sees the pattern's blocks from `first_local` on, and its vertical ones. With VERTICALS too,
    `start` and `stop` count only the keys of the tile's vertical blocks, and none before `lowest` is read.
    """
    key_offset = tl.arange(0, KEYS)
    key = start + tl.where(start >= skip_at, skip, 0) + key_offset
    if VERTICALS > 0:
        key = _vertical_keys(key, tile_phase, lowest, end, BLOCK, STRIDE, STEP, VERTICALS)
    if table is not None:
        page = tl.load(table + (key >> 4), key < end, 0)
    for at in range(start, stop, KEYS):
        key = at + tl.where(at >= skip_at, skip, 0) + key_offset
        if VERTICALS > 0:
            key = _vertical_keys(key, tile_phase, lowest, end, BLOCK, STRIDE, STEP, VERTICALS)
        inside = key < end if MASKED else None
        if table is not None:
            base, token = page.to(tl.int64) * stride, key & 15
            # Page ids are loaded one iteration early, so that all pipeline stages prefetch keys and values.
            next_key = at + KEYS + tl.where(at + KEYS >= skip_at, skip, 0) + key_offset
            if VERTICALS > 0:
                next_key = _vertical_keys(next_key, tile_phase, lowest, end, BLOCK, STRIDE, STEP, VERTICALS)
            scale_at = page.to(tl.int64) * (stride // 4) + token
            page = tl.load(table + (next_key >> 4), next_key < end, 0)
        else:
            base, token = key.to(tl.int64) * stride, 0
        k = load_columns(keys + base + token * SIZE, inside, 0, SIZE, SIZE_TILE).to(query.dtype)
        scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        if key_scales is not None:
            key_scale = tl.load(key_scales + scale_at, key < end, 0.0)[None, :]
            value_scale = tl.load(value_scales + scale_at, key < end, 0.0)[None, :]
            scores *= key_scale
        if ROPE_DIM > 0:  # latent attention: the latent is key and value, and `values` holds the rope key
            rope_key = load_columns(values + base + token * ROPE_DIM, inside, 0, ROPE_DIM, ROPE_TILE).to(query.dtype)
            rope_scores = tl.dot(rope_query, tl.trans(rope_key), input_precision="ieee")
            if key_scales is not None:
                rope_scores *= value_scale
                value_scale = key_scale
            scores += rope_scores
            v = k
        else:
            v = load_columns(values + base + token * SIZE, inside, 0, SIZE, SIZE_TILE).to(query.dtype)
        if cap is not None:
            scores = cap * activate(scores * (1 / cap), "tanh")
        if slope is not None:
            scores += slope[:, None] * (key[None, :] - reach[:, None]).to(tl.float32)
        if bias is not None:
            offset = tl.minimum(tl.maximum(key[None, :] - position[:, None], -max_distance), max_distance)
            scores += tl.load(bias[:, None] + offset) * (1.4426950408889634 / scale)
        if MASKED:
            visible = (key[None, :] >= first_key[:, None]) & (key[None, :] <= last_key[:, None])
            if BLOCK > 0:
                block = key[None, :] // BLOCK
                visible &= (block >= first_local[:, None]) | ((block % STRIDE + row_phase[:, None]) % STRIDE == 0)
            scores = tl.where(visible, scores, float("-inf"))
        block_max = tl.max(scores, 1) * scale
        if key_scales is not None:  # the value scales shrink the weights, so raise them against float16 underflow
            block_max -= 6 if keys.dtype.element_ty.is_int8() else 8
        new_max = tl.maximum(row_max, block_max)
        weights = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        if key_scales is not None:
            weights *= value_scale
        acc = tl.dot(weights.to(query.dtype), v, acc * rescale[:, None], input_precision="ieee")
    return acc, row_max, row_sum


@triton.jit
def _store_whole(row_pointers, head, sinks, acc, row_max, row_sum, valid, SIZE: tl.constexpr):
    if sinks is not None:
        row_sum += tl.exp2(tl.load(sinks + head) * 1.4426950408889634 - row_max)
    column = tl.arange(0, acc.shape[1])[None, :]
    target = row_pointers + head * SIZE
    tl.store(target[:, None] + column, acc / row_sum[:, None], valid[:, None] & (column < SIZE))


@triton.jit
def _store_split(partials, lse, entry, acc, row_max, row_sum, valid, SIZE: tl.constexpr):
    """A token of a tile may see none of a split's keys. It then stores zeros, with a log-sum-exp of -inf."""
    tl.store(lse + entry, row_max + tl.log2(row_sum), valid)
    column = tl.arange(0, acc.shape[1])[None, :]
    result = acc / tl.where(row_sum == 0, 1.0, row_sum)[:, None]
    tl.store(partials + entry.to(tl.int64)[:, None] * SIZE + column, result, valid[:, None] & (column < SIZE))


@triton.jit
def attend(
    out, out_stride, queries, query_stride, keys, values, key_scales, value_scales, stride, pages,
    items, bounds, sinks, partials, lse, scale, cap, slopes, distance_bias, positions, max_distance,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, ROPE_DIM: tl.constexpr,
    SIZE_TILE: tl.constexpr, ROPE_TILE: tl.constexpr, GROUP_TILE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    local=None, block_offset=None,
    BLOCK: tl.constexpr = 0, STRIDE: tl.constexpr = 0, STEP: tl.constexpr = 0, VERTICALS: tl.constexpr = 0,
):
    """Computes attention for a work list. A row of the tile is one query head of one token; all share a key head.

    `queries` is [tokens, HEADS * (SIZE + ROPE_DIM)], and `bounds` is [tokens, 2]: the first and last visible key.
    An item with all of its tokens' keys writes `out` [tokens, HEADS * SIZE]. One with a split of them writes a row of
    `partials` [splits, HEADS * SIZE] for each token, and the log-sum-exp of its scores to `lse` [splits, HEADS].
    Without `out` every item is a split of one token's keys, and without `partials` none is a split. Logarithms are to
    base 2, so `scale` includes log2(e). `cap` applies to scores before they are scaled. The arguments from `local` on
    describe a `BlockSparsity`.
    """
    HEAD_TILES: tl.constexpr = (GROUP + GROUP_TILE - 1) // GROUP_TILE
    FIELDS: tl.constexpr = 5 if out is None or partials is None else 7
    key_head = tl.program_id(0) // HEAD_TILES
    lane = tl.arange(0, ROWS)
    in_group = tl.program_id(0) % HEAD_TILES * GROUP_TILE + lane % GROUP_TILE
    head = key_head * GROUP + tl.minimum(in_group, GROUP - 1)
    head_start = key_head * (SIZE if pages is None else 16 * SIZE)
    keys += head_start
    values += head_start
    if key_scales is not None:
        key_scales += 16 * key_head
        value_scales += 16 * key_head
    slope = None if slopes is None else tl.load(slopes + head) * (1.4426950408889634 / scale)
    bias = None if distance_bias is None else distance_bias + head * (2 * max_distance + 1) + max_distance

    for index in range(tl.program_id(1), tl.load(items), tl.num_programs(1)):
        item = items + 1 + FIELDS * index
        first, count, start, end = tl.load(item), tl.load(item + 1), tl.load(item + 3), tl.load(item + 4)
        table = None if pages is None else pages + tl.load(item + 2)
        row = first + tl.minimum(lane // GROUP_TILE, count - 1)  # spare lanes repeat the last token
        first_key, reach = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)
        last_key = tl.minimum(reach, end - 1)
        position = None if positions is None else tl.load(positions + row)
        source = queries + row.to(tl.int64) * query_stride + head * (SIZE + ROPE_DIM)
        query = load_columns(source, None, 0, SIZE, SIZE_TILE)
        rope_query = load_columns(source, None, SIZE, ROPE_DIM, ROPE_TILE) if ROPE_DIM > 0 else None
        acc = tl.full((ROWS, SIZE_TILE), 0, tl.float32)
        row_max, row_sum = tl.full((ROWS,), -1e30, tl.float32), tl.full((ROWS,), 0, tl.float32)

        skip_at, skip, first_local, row_phase = end, 0, None, None
        if BLOCK > 0:  # before the first token's local blocks, only the vertical ones are read
            first_local, row_phase = position // BLOCK + 1 - local, (block_offset + head * STEP) % STRIDE
            tile_phase = block_offset + (key_head * GROUP + tl.program_id(0) % HEAD_TILES * GROUP_TILE) * STEP
            near = tl.minimum(tl.maximum((tl.load(positions + first) // BLOCK + 1 - local) * BLOCK, start), end)
            begin = start // (STRIDE * BLOCK) * (VERTICALS * BLOCK)
            stop = tl.where(near > start, tl.cdiv(near, STRIDE * BLOCK) * (VERTICALS * BLOCK), begin)
            acc, row_max, row_sum = _attend_blocks(
                acc, row_max, row_sum, query, rope_query, first_key, tl.minimum(last_key, near - 1), cap, slope, reach,
                bias, position, max_distance, keys, values, key_scales, value_scales, stride, table, begin, stop, stop,
                0, near, scale, SIZE, ROPE_DIM, SIZE_TILE, ROPE_TILE, KEYS, True,
                first_local, row_phase, tile_phase, start, BLOCK, STRIDE, STEP, VERTICALS,
            )
            start = near
        elif out is not None:  # blocks that are visible to every token of the tile need no mask
            hidden = tl.maximum(tl.load(bounds + 2 * (first + count - 1)) - start, 0)
            skip_at = start + (hidden + KEYS - 1) // KEYS * KEYS
            skip = tl.maximum(tl.minimum(tl.load(bounds + 2 * first + 1) + 1, end) - skip_at, 0) // KEYS * KEYS
            acc, row_max, row_sum = _attend_blocks(
                acc, row_max, row_sum, query, rope_query, first_key, last_key, cap, slope, reach, bias, position,
                max_distance, keys, values, key_scales, value_scales, stride, table, skip_at, skip_at + skip, end, 0,
                end, scale, SIZE, ROPE_DIM, SIZE_TILE, ROPE_TILE, KEYS, False,
            )
        acc, row_max, row_sum = _attend_blocks(
            acc, row_max, row_sum, query, rope_query, first_key, last_key, cap, slope, reach, bias, position,
            max_distance, keys, values, key_scales, value_scales, stride, table, start, end - skip, skip_at, skip, end,
            scale, SIZE, ROPE_DIM, SIZE_TILE, ROPE_TILE, KEYS, True, first_local, row_phase, None, None, BLOCK, STRIDE,
        )

        valid = (lane // GROUP_TILE < count) & (in_group < GROUP)
        if out is None:
            entry = (index + lane // GROUP_TILE) * HEADS + head  # Ascend's port refuses one address for all lanes
            _store_split(partials, lse, entry, acc, row_max, row_sum, valid, SIZE)
        elif partials is None:  # noqa: SIM114, as this test is made while compiling and the next while running
            _store_whole(out + row.to(tl.int64) * out_stride, head, sinks, acc, row_max, row_sum, valid, SIZE)
        elif tl.load(item + 6) == 1:
            _store_whole(out + row.to(tl.int64) * out_stride, head, sinks, acc, row_max, row_sum, valid, SIZE)
        else:
            split = tl.load(item + 5) + (row - first) * tl.load(item + 6)
            _store_split(partials, lse, split * HEADS + head, acc, row_max, row_sum, valid, SIZE)


@triton.jit
def merge(
    out, out_stride, partials, lse, items, sinks,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SIZE_TILE: tl.constexpr, HEAD_TILE: tl.constexpr, SPLITS: tl.constexpr,
):
    """Combines the splits of each token's keys into `out` [tokens, HEADS * SIZE].

    `partials` is [splits, HEADS * SIZE], and `lse` is [splits, HEADS]. An item is a token, its first split and its
    count of splits.
    """
    head, column = tl.program_id(0) * HEAD_TILE + tl.arange(0, HEAD_TILE), tl.arange(0, SIZE_TILE)
    for index in range(tl.program_id(1), tl.load(items), tl.num_programs(1)):
        item = items + 1 + 3 * index
        row, first, count = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
        acc = tl.full((HEAD_TILE, SIZE_TILE), 0, tl.float32)
        row_max, row_sum = tl.full((HEAD_TILE,), -1e30, tl.float32), tl.full((HEAD_TILE,), 0, tl.float32)
        for at in range(0, count, SPLITS):
            split = at + tl.arange(0, SPLITS)[None, :]
            entry = (first + split).to(tl.int64) * HEADS + head[:, None]
            inside = (split < count) & (head[:, None] < HEADS)
            split_lse = tl.load(lse + entry, inside, float("-inf"))
            mask = inside[:, :, None] & (column[None, None, :] < SIZE)
            parts = tl.load(partials + entry[:, :, None] * SIZE + column[None, None, :], mask, 0.0)
            new_max = tl.maximum(row_max, tl.max(split_lse, 1))
            weights, rescale = tl.exp2(split_lse - new_max[:, None]), tl.exp2(row_max - new_max)
            acc = acc * rescale[:, None] + tl.sum(parts * weights[:, :, None], 1)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        if sinks is not None:
            row_sum += tl.exp2(tl.load(sinks + head, head < HEADS, 0.0) * 1.4426950408889634 - row_max)
        target = out + row * out_stride + head[:, None] * SIZE + column[None, :]
        tl.store(target, acc / row_sum[:, None], (head[:, None] < HEADS) & (column[None, :] < SIZE))
