"""The tokens that the model found likeliest before the mask, which show whether a grammar overrode it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from treadle_engine.request import Candidate

if TYPE_CHECKING:
    from torch import Tensor

MAX_CANDIDATES = 16
MIN_PROBABILITY = 1e-4
_NEGLIGIBLE_GAP = 16.0  # a token this far below the highest logit has a ten-millionth of its probability

TopTokens = list[tuple[int, float]]  # tokens and their probabilities, the likeliest first
PendingTopTokens = Callable[[], TopTokens]


def top_tokens(logits: Tensor, rows: Sequence[int], wait: bool = True) -> list[PendingTopTokens]:
    """Return a function for each of these rows of [rows, vocab] `logits`, which gives its top tokens.

    The logits may be overwritten meanwhile. Without `wait` the device is not synchronized, so call the functions only
    after a later sample has been read.
    """
    if not rows:
        return []
    if logits.device.type != "cpu":
        return _on_device(logits, rows, wait)
    table = logits.float().numpy()
    return [_on_host(table[row]).copy for row in rows]


def candidates(found: TopTokens, mask: NDArray[np.int32] | None) -> list[Candidate]:
    """Marks the tokens that the mask allows. A forced token has no mask."""
    return [
        Candidate(token, probability, mask is not None and bool(mask.item(token >> 5) >> (token & 31) & 1))
        for token, probability in found
    ]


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
