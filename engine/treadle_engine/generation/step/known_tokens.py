"""Reads the logits of tokens that were not sampled: a prompt's, and forced ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle_engine.backends.probabilities import PendingTopTokens, known_logprobs, top_tokens
from treadle_engine.generation.choice import Choice
from treadle_engine.generation.request_tracker import RequestTracker
from treadle_engine.generation.step.rows import ForcedRows, ScoredRows

if TYPE_CHECKING:
    from torch import Tensor

    from treadle_engine.models.model import Model


def score(scored: ScoredRows, model: Model, tracker: RequestTracker) -> None:
    """Record the logprobs that are due, and deliver the outputs that waited for them."""
    wanted = [
        (sequence, offset + position, sequence.targets[position + 1])
        for sequence, offset in scored.items()
        for position in range(sequence.logits_from, min(sequence.computed, len(sequence.targets) - 1))
    ]
    max_rows = tracker.scheduler.max_sequences
    for start in range(0, len(wanted), max_rows):
        owners, rows, tokens = zip(*wanted[start : start + max_rows], strict=True)
        entries = known_logprobs(model.head(rows), tokens, [owner.alternatives for owner in owners])
        for owner, entry in zip(owners, entries, strict=True):
            owner.score(entry)
    for sequence in scored:
        if type(sequence) is Choice and not sequence.retired:
            tracker.deliver(sequence)


def head_with_forced(rows: list[int], forced: ForcedRows, model: Model, tracker: RequestTracker) -> Tensor | None:
    """Return [len(rows), vocab] logits. Forced rows share the call if they fit, so weights are read once."""
    max_rows = tracker.scheduler.max_sequences
    while forced and len(rows) + len(forced) > max_rows:
        _read_forced(forced[:max_rows], model.head([row for _, row in forced[:max_rows]]), tracker)
        forced = forced[max_rows:]
    if not forced:
        return model.head(rows) if rows else None
    logits = model.head([*rows, *(row for _, row in forced)])
    _read_forced(forced, logits[len(rows) :], tracker)
    return logits[: len(rows)] if rows else None


def record_forced(forced: ForcedRows, pending: Sequence[PendingTopTokens], tracker: RequestTracker) -> None:
    for (choice, _), found in zip(forced, pending, strict=True):
        if not choice.retired:
            choice.record_forced(found)
            if choice.finish_reason:
                tracker.deliver(choice)


def _read_forced(forced: ForcedRows, logits: Tensor, tracker: RequestTracker) -> None:
    ending = any(choice.finish_reason for choice, _ in forced)  # no later sample will wait for the device
    record_forced(forced, top_tokens(logits, range(len(forced)), wait=ending), tracker)
