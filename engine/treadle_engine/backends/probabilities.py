"""Reads probabilities from logits: the likeliest tokens, and logprobs.

An accelerator's rows are read together, since each read waits for it. A CPU's go one at a time, which keeps each in
its cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from treadle_engine.request import TokenLogprob

if TYPE_CHECKING:
    from torch import Tensor

MAX_CANDIDATES = 16
MIN_PROBABILITY = 1e-4
_NEGLIGIBLE_GAP = 16.0  # a token this far below the highest logit has a ten-millionth of its probability

TopTokens = list[tuple[int, float]]  # tokens and their probabilities, the likeliest first
PendingTopTokens = Callable[[], TopTokens]
PendingLogprob = Callable[[int], TokenLogprob]  # given the sampled token


def top_tokens(logits: Tensor, rows: Sequence[int], wait: bool = True) -> list[PendingTopTokens]:
    """Return a function for each of these rows of [rows, vocab] `logits`, which gives its top tokens.

    The logits may be overwritten meanwhile. Without `wait` the device is not synchronized, so call the functions only
    after a later sample has been read.
    """
    if not rows:
        return []
    if not logits.is_cpu:
        return _on_device(logits, rows, wait)
    table = logits.float().numpy()
    return [_on_host(table[row]).copy for row in rows]


def host_logprobs(logits: Tensor, rows: Sequence[int]) -> list[Tensor]:
    """Return the [vocab] logprobs of each of these rows, on the host."""
    return [row for block in _log_softmax(logits, rows) for row in block.cpu()]


def known_logprobs(logits: Tensor, tokens: Sequence[int], alternatives: Sequence[int]) -> list[TokenLogprob]:
    """Return the logprob of each row's token, with that row's number of alternatives."""
    import torch

    found: list[TokenLogprob] = []
    ids = torch.tensor(tokens, device=logits.device)[:, None]
    for block in logits.split_with_sizes([1] * len(logits)) if logits.is_cpu else [logits]:
        rows, logprobs = slice(len(found), len(found) + len(block)), block.log_softmax(-1)
        parts = logprobs.gather(1, ids[rows])[:, 0], *logprobs.topk(max(alternatives[rows]))
        found += map(_entry, tokens[rows], *(part.tolist() for part in parts), alternatives[rows])
    return found


def pending_logprobs(logits: Tensor, rows: Sequence[int], alternatives: Sequence[int]) -> list[PendingLogprob]:
    """Start copying these rows' logprobs to the host. Call the functions only after a later sample has been read."""
    found: list[PendingLogprob] = []

    def read(parts: list[Tensor], row: int, count: int, token: int) -> TokenLogprob:
        logprobs, values, ids = parts
        return _entry(token, float(logprobs[row, token]), values[row].tolist(), ids[row].tolist(), count)

    for block in _log_softmax(logits, rows):
        counts = alternatives[len(found) : len(found) + len(block)]
        parts = [part.to("cpu", non_blocking=True) for part in (block, *block.topk(max(counts)))]
        found += [partial(read, parts, row, count) for row, count in enumerate(counts)]
    return found


def _entry(token: int, logprob: float, values: list[float], ids: list[int], count: int) -> TokenLogprob:
    return TokenLogprob(token, logprob, tuple(zip(ids[:count], values[:count], strict=True)))


def _log_softmax(logits: Tensor, rows: Sequence[int]) -> Iterator[Tensor]:
    """Yield these rows' logprobs, in blocks of [some rows, vocab]."""
    if logits.is_cpu:
        yield from (logits[row : row + 1].float().log_softmax(-1) for row in rows)
    elif rows:
        import torch

        # Stacked, because a list of rows would have to be copied to the device, which waits for it.
        yield torch.stack([logits[row] for row in rows]).float().log_softmax(-1)


def _on_host(logits: NDArray[np.float32]) -> TopTokens:
    """Exponentiates only the tokens near the top, which is several times quicker than a softmax and a top-k."""
    highest = logits.max()
    if not np.isfinite(highest):
        return []
    near = np.flatnonzero(logits >= highest - _NEGLIGIBLE_GAP)
    weights = np.exp(logits[near] - highest)
    total = weights.sum()
    kept = np.flatnonzero(weights >= MIN_PROBABILITY * total)
    kept = kept[np.argsort(-weights[kept], kind="stable")[:MAX_CANDIDATES]]
    return list(zip(near[kept].tolist(), (weights[kept] / total).tolist(), strict=True))


def _on_device(logits: Tensor, rows: Sequence[int], wait: bool) -> list[PendingTopTokens]:
    first = min(rows)  # a slice, because a list of rows would have to be copied to the device
    top = logits[first : max(rows) + 1].float().softmax(-1).topk(min(MAX_CANDIDATES, logits.shape[1]))
    probabilities, tokens = (part.to("cpu", non_blocking=not wait) for part in top)
    table = cache(lambda: (tokens.tolist(), probabilities.tolist()))

    def read(row: int) -> TopTokens:
        return [pair for pair in zip(*(part[row] for part in table()), strict=True) if pair[1] >= MIN_PROBABILITY]

    return [partial(read, row - first) for row in rows]
