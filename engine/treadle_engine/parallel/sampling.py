"""Sampling on a rank, so that a step's logits need not travel to the calling process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from treadle_engine.backends.probabilities import TopTokens, pending_logprobs, top_tokens
from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.request import TokenLogprob

if TYPE_CHECKING:
    from torch import Tensor

    from treadle_engine.backends.base import Backend


class RowRequest(NamedTuple):
    """What is wanted of one row of the last forward pass."""

    row: int
    wants_top_tokens: bool
    draw: SampleInput | None = None
    alternatives: int | None = None  # beside the sampled token's logprob; None for no logprob


class RowResult(NamedTuple):
    """What a rank sends back in place of one row of logits."""

    top_tokens: TopTokens | None
    sampled: SampleOutput | None
    logprob: TokenLogprob | None


def sample_rows(backend: Backend, logits: Tensor, requests: Sequence[RowRequest]) -> list[RowResult]:
    """Answers a request for each row of `logits`, which it may overwrite. Those with a draw come first."""
    reporting = [row for row, request in enumerate(requests) if request.wants_top_tokens]
    found = {row: read() for row, read in zip(reporting, top_tokens(logits, reporting), strict=True)}
    counts = {row: request.alternatives for row, request in enumerate(requests) if request.alternatives is not None}
    pending = dict(zip(counts, pending_logprobs(logits, list(counts), list(counts.values())), strict=True))
    draws = [request.draw for request in requests if request.draw is not None]
    sampled = dict(enumerate(backend.sample(logits[: len(draws)], draws) if draws else ()))
    logprobs = {row: read(sampled[row].token) for row, read in pending.items() if sampled[row].token >= 0}
    return [RowResult(found.get(row), sampled.get(row), logprobs.get(row)) for row in range(len(requests))]
