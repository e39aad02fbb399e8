# fmt: off
"""Routing for mixtures of experts. A pair is a token and one of its choices, numbered token * top_k + choice."""

import triton
import triton.language as tl

from treadle_engine.backends.triton.kernels.numbers import store


@triton.jit
def _argmax(ranked, index, INDEX_LIMIT: tl.constexpr):
    """Each row's highest value, and the first index that has it."""
    top = tl.max(ranked, 1)[:, None]
    return top, tl.min(tl.where(ranked == top, index, INDEX_LIMIT), 1)[:, None]


@triton.jit(do_not_specialize=["rows"])
def route(
    chosen, weights, logits, bias, scales, live_rows, rows, experts,
    TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    TOP_K_TILE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Chooses each row's experts from `logits` [rows, experts], into `chosen` and `weights`, both [rows, TOP_K].

    Rows from `live_rows` on are padding, and get expert -1.
    """
    row, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    valid = expert < experts
    x = tl.load(logits + row * experts + expert, (row < rows) & valid, float("-inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    ranked = tl.where(scores == scores, scores, 0.0)  # a row of NaN must still choose experts that exist
    if bias is not None:
        ranked += tl.load(bias + expert, valid, 0.0)
    ranked = tl.where(valid, ranked, float("-inf"))

    if TOP_GROUPS < GROUPS:
        group = expert // (experts // GROUPS)
        group_score = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
        for index in range(GROUPS):
            members = tl.where(group == index, ranked, float("-inf"))
            top, best_expert = _argmax(members, expert, COLUMNS)
            if SIGMOID:
                top += tl.max(tl.where(expert == best_expert, float("-inf"), members), 1)[:, None]
            group_score = tl.where(group == index, top, group_score)
        for _ in range(TOP_GROUPS):
            group_score = tl.where(group == _argmax(group_score, group, GROUPS)[1], float("-inf"), group_score)
        ranked = tl.where(group_score == float("-inf"), ranked, float("-inf"))

    choice = tl.arange(0, TOP_K_TILE)[None, :]
    picks, pick_weights = tl.full((ROWS, TOP_K_TILE), 0, tl.int32), tl.full((ROWS, TOP_K_TILE), 0, tl.float32)
    for rank in range(TOP_K):
        pick = tl.minimum(_argmax(ranked, expert, COLUMNS)[1], experts - 1)
        picks = tl.where(choice == rank, pick, picks)
        pick_weights = tl.where(choice == rank, tl.sum(tl.where(expert == pick, scores, 0.0), 1)[:, None], pick_weights)
        ranked = tl.where(expert == pick, float("-inf"), ranked)
    if NORMALIZE:
        pick_weights /= tl.sum(pick_weights, 1)[:, None] + 1e-20
    if scales is not None:
        pick_weights *= tl.load(scales + picks)
    inside = (row < rows) & (choice < TOP_K)
    tl.store(chosen + row * TOP_K + choice, tl.where(row < tl.load(live_rows), picks, -1), inside)
    tl.store(weights + row * TOP_K + choice, pick_weights, inside)


@triton.jit(do_not_specialize=["pairs"])
def permute(order, counts, totals, chosen, pairs, PAIRS: tl.constexpr):
    """Sorts the pairs by expert, stably, into `order` [pairs]. Each program handles one expert.

    `counts` [experts] gets the number of pairs of each, which is also added to `totals` if that is given.
    """
    expert, offset = tl.program_id(0), tl.arange(0, PAIRS)
    earlier = tl.full((PAIRS,), 0, tl.int32)
    for at in range(0, pairs, PAIRS):
        pair_expert = tl.load(chosen + at + offset, at + offset < pairs, -1)
        earlier += ((pair_expert >= 0) & (pair_expert < expert)).to(tl.int32)
    first = tl.sum(earlier, 0)
    end = first
    for at in range(0, pairs, PAIRS):
        matches = (tl.load(chosen + at + offset, at + offset < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(matches, 0) - 1, at + offset, matches == 1)
        end += tl.sum(matches, 0)
    tl.store(counts + expert, end - first)
    if totals is not None:
        tl.store(totals + expert, tl.load(totals + expert) + (end - first))


@triton.jit
def combine(
    out, out_stride, results, weights, live_rows, width, scale,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Adds the weighted sum of `results` [rows * TOP_K, width] to `out` [rows, width]."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    valid = row < tl.load(live_rows)
    inside = valid & (column < width)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = row * TOP_K + choice
        total += tl.load(weights + pair, valid, 0.0) * tl.load(results + pair * width + column, inside, 0.0)
    store(out + row * out_stride + column, scale * total, inside, True)
