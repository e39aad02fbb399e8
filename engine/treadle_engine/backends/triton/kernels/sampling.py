# fmt: off
"""Sampling with no sort. A first pass summarizes each chunk of 128 tokens, and later ones read only some chunks.

A token's gap is the row's maximum logit minus its own. Top-k, top-p and min-p each keep the tokens whose gap is at most
some cutoff. Gaps are never negative, so their bits can be compared as integers. Mass is unnormalized probability.

`settings` [rows, 6]: 1 / temperature (0 if greedy), top-k, top-p, min-p's cutoff, a uniform number, a mask or -1.
`stats` [rows, 3, chunks]: a chunk's maximum logit and, relative to it, its kept mass and its mass at temperature 1.
`limits` [rows, 2]: the row's maximum logit, and its cutoff.
"""

import triton
import triton.language as tl

NEG_INF = tl.constexpr(float("-inf"))


@triton.jit(do_not_specialize=["count"])
def edit_logits(logits, stride, bounds, tokens, amounts, REPEATED: tl.constexpr, EDITS: tl.constexpr):
    """Applies repetition penalties (REPEATED) or biases to `logits` in place, a row to a program.

    Row r's `tokens` are those from `bounds[r, 0]` to `bounds[r, 1]`. `amounts` has a penalty for each row, whose tokens
    are distinct, or a bias for each token.
    """
    row = tl.program_id(0)
    end = tl.load(bounds + 2 * row + 1)
    for at in range(tl.load(bounds + 2 * row), end, EDITS):
        index = at + tl.arange(0, EDITS)
        pointers = logits + row.to(tl.int64) * stride + tl.load(tokens + index, index < end, 0)
        if REPEATED:
            x, penalty = tl.load(pointers, index < end, 0.0), tl.load(amounts + row)
            tl.store(pointers, tl.where(x < 0, x * penalty, x / penalty), index < end)
        else:  # the engine repeats a token only to ban it, and then the order of the additions does not matter
            tl.atomic_add(pointers, tl.load(amounts + index, index < end, 0.0), index < end)


@triton.jit
def _mass(x, maximum, inv_temp):
    return tl.where(x > NEG_INF, tl.exp((x - maximum) * inv_temp), 0.0)


@triton.jit
def _gap(x, maximum):
    return (maximum - x).to(tl.int32, bitcast=True)


@triton.jit
def chunk_stats(stats, logits, stride, settings, masks, limits, vocabulary, chunks, CHUNKS: tl.constexpr):
    """Fills `stats`. With `masks`, first applies them to `logits`. With `limits`, recomputes only the kept mass."""
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1) * CHUNKS + tl.arange(0, CHUNKS)
    token = chunk[:, None] * 128 + tl.arange(0, 128)[None, :]
    x = tl.load(logits + row * stride + token, token < vocabulary, NEG_INF)
    if masks is not None:
        mask = tl.load(settings + 6 * row + 5).to(tl.int32)
        words = masks + mask.to(tl.int64) * ((vocabulary + 31) // 32)
        masked = token < tl.where(mask >= 0, vocabulary, 0)
        word = tl.load(words + (token >> 5), masked, -1)
        x = tl.where((word >> (token & 31)) & 1 == 1, x, NEG_INF)
        tl.store(logits + row * stride + token, x, masked)
    maximum = tl.max(tl.where(x == x, x, -NEG_INF), 1)
    masses = _mass(x, maximum[:, None], tl.load(settings + 6 * row))
    entry = stats + 3 * row * chunks + chunk
    if limits is not None:
        cutoff = tl.load(limits + 2 * row + 1).to(tl.int32, bitcast=True)
        masses = tl.where(_gap(x, tl.load(limits + 2 * row)) <= cutoff, masses, 0.0)
    else:
        tl.store(entry, maximum, chunk < chunks)
        tl.store(entry + 2 * chunks, tl.sum(_mass(x, maximum[:, None], 1.0), 1), chunk < chunks)
    tl.store(entry + chunks, tl.sum(masses, 1), chunk < chunks)


@triton.jit
def _mass_below(trials, values, size, listed, count, maximum, inv_temp, TILE: tl.constexpr):
    """For each of 16 trial cutoffs, the mass of the values with a smaller gap: of all, or of `count` listed chunks."""
    masses = tl.full((16, TILE), 0, tl.float32)
    for at in range(0, size if listed is None else 128 * count, TILE):
        index = at + tl.arange(0, TILE)
        if listed is not None:
            index = tl.load(listed + (index >> 7), index < 128 * count, size) * 128 + (index & 127)
        x = tl.load(values + index, index < size, NEG_INF)
        masses += tl.where(_gap(x, maximum)[None, :] < trials[:, None], _mass(x, maximum, inv_temp)[None, :], 0.0)
    return tl.sum(masses, 1)


@triton.jit
def _find_cutoff(target, values, size, listed, count, maximum, inv_temp, TILE: tl.constexpr):
    """The smallest cutoff that keeps a mass of `target`, by radix search. With an `inv_temp` of 0, mass is a count."""
    cutoff = tl.full((), 0, tl.int32)
    for digit in range(8):
        trials = cutoff + (tl.arange(0, 16) << (28 - 4 * digit))  # an overflow is negative, so never chosen
        too_low = _mass_below(trials, values, size, listed, count, maximum, inv_temp, TILE) < target
        cutoff = tl.max(tl.where(too_low, trials, cutoff), 0)
    return cutoff


@triton.jit
def find_cutoffs(
    limits, lists, stats, logits, stride, settings, vocabulary, chunks, CHUNKS: tl.constexpr, TILE: tl.constexpr
):
    """Fills `limits`, a row for each program. `lists` [rows, chunks] is scratch space for the candidate chunks."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    settings += 6 * row
    inv_temp, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    cutoff = tl.load(settings + 3).to(tl.int32, bitcast=True)
    stats += 3 * row * chunks
    logits += row * stride
    listed = lists + row * chunks
    maxima = tl.load(stats + chunk, chunk < chunks, NEG_INF)
    maximum = tl.max(maxima, 0)
    if (top_k > 0) | (top_p < 1):
        total = tl.sum(tl.load(stats + chunks + chunk, chunk < chunks, 0.0) * _mass(maxima, maximum, inv_temp), 0)
        # The cutoff over the chunks' maxima alone is an upper bound on the true one.
        target = tl.where(top_k > 0, top_k, top_p * total)
        bound = _find_cutoff(target, stats, chunks, None, 0, maximum, tl.where(top_k > 0, 0.0, inv_temp), TILE)
        is_candidate = ((_gap(maxima, maximum) <= bound) & (maxima > NEG_INF)).to(tl.int32)
        count = tl.sum(is_candidate, 0)
        tl.store(listed + tl.cumsum(is_candidate, 0) - 1, chunk, is_candidate == 1)
        tl.debug_barrier()
        if top_k > 0:
            kept = tl.minimum(_find_cutoff(top_k, logits, vocabulary, listed, count, maximum, 0.0, TILE), 0x7F800000)
            trials = tl.full((16,), 1, tl.int32) + kept
            total = tl.max(_mass_below(trials, logits, vocabulary, listed, count, maximum, inv_temp, TILE), 0)
            cutoff = tl.minimum(cutoff, kept)
        if top_p < 1:
            nucleus = _find_cutoff(top_p * total, logits, vocabulary, listed, count, maximum, inv_temp, TILE)
            cutoff = tl.minimum(cutoff, nucleus)
    tl.store(limits + 2 * row, maximum)
    tl.store(limits + 2 * row + 1, cutoff.to(tl.float32, bitcast=True))


@triton.jit
def _search_cdf(masses, target, index, INDEX_LIMIT: tl.constexpr):
    """The first index whose cumulative mass exceeds `target`, and the remainder of `target` there.

    If rounding leaves no such index, it is the last one with any mass.
    """
    first = tl.min(tl.where((tl.cumsum(masses, 0) > target) & (masses > 0), index, INDEX_LIMIT), 0)
    first = tl.minimum(first, tl.max(tl.where(masses > 0, index, 0), 0))
    return first, target - tl.sum(tl.where(index < first, masses, 0.0), 0)


@triton.jit
def sample(sampled, stats, logits, stride, settings, limits, vocabulary, chunks, CHUNKS: tl.constexpr):
    """Samples a chunk, and then a token in it. `sampled` [rows, 2] gets the token and the bits of its certainty.

    The token is -1 if the row's maximum is not finite.
    """
    row, chunk, in_chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS), tl.arange(0, 128)
    inv_temp = tl.load(settings + 6 * row)
    entry = stats + 3 * row * chunks + chunk
    maxima = tl.load(entry, chunk < chunks, NEG_INF)
    maximum = tl.max(maxima, 0)
    masses = tl.load(entry + chunks, chunk < chunks, 0.0) * _mass(maxima, maximum, inv_temp)
    masses = tl.where(inv_temp > 0, masses, tl.where(maxima == maximum, 1.0, 0.0))
    found, target = _search_cdf(masses, tl.load(settings + 6 * row + 4) * tl.sum(masses, 0), chunk, CHUNKS)

    token = 128 * found + in_chunk
    x = tl.load(logits + row * stride + token, token < vocabulary, NEG_INF)
    weights = tl.where(inv_temp > 0, _mass(x, maximum, inv_temp), tl.where(x == maximum, 1.0, 0.0))
    if limits is not None:
        weights = tl.where(_gap(x, maximum) <= tl.load(limits + 2 * row + 1).to(tl.int32, bitcast=True), weights, 0.0)
    within = _search_cdf(weights, target, in_chunk, 128)[0]

    total = tl.sum(tl.load(entry + 2 * chunks, chunk < chunks, 0.0) * _mass(maxima, maximum, 1.0), 0)
    certainty = tl.exp(tl.sum(tl.where(in_chunk == within, x, 0.0), 0) - maximum) / total
    is_finite = (maximum > NEG_INF) & (maximum < -NEG_INF)
    certainty = tl.where(is_finite & (tl.load(settings + 6 * row + 5) >= 0), certainty, 0.0)
    tl.store(sampled + 2 * row, tl.where(is_finite, 128 * found + within, -1))
    tl.store(sampled + 2 * row + 1, certainty.to(tl.int32, bitcast=True))
