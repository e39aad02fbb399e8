"""Verifies draft tokens: samples each position as a plain step would, until a sample differs from the draft.

This is rejection sampling with a one-hot draft distribution. A position's mask, bans and penalties follow from the
tokens before it, so positions go in turn, and each is sampled for all the choices at once.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

from treadle_engine.backends.probabilities import PendingTopTokens, top_tokens
from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.generation.choice import Choice
from treadle_engine.generation.request_tracker import RequestTracker

if TYPE_CHECKING:
    from torch import Tensor

    from treadle_engine.backends.base import Backend

# Yields each row to sample, with its draw, or None if the grammar has forced the token and only its top tokens are
# wanted. It is sent the sample and the top tokens.
Answer = tuple[SampleOutput | None, PendingTopTokens | None]
Verification = Generator[tuple[int, SampleInput | None], Answer, None]


class Draft(NamedTuple):
    """The tokens proposed for one choice in this step."""

    choice: Choice
    tokens: Sequence[int]
    first_row: int  # of the logits, that of its last known token; those of its draft tokens follow


def verify(drafts: Sequence[Draft], logits: Tensor, backend: Backend, tracker: RequestTracker) -> None:
    """Commit and deliver the accepted tokens of each draft, and the one after them."""
    live: list[tuple[Choice, Verification, Answer | None]]
    live = [(draft.choice, _verification(draft, tracker), None) for draft in drafts]
    while live:
        asking: list[tuple[Choice, Verification, int]] = []
        draws: dict[int, SampleInput] = {}
        for choice, verification, answer in live:
            if choice.retired:
                continue
            try:
                with choice.state.grammar_work or nullcontext():
                    row, draw = verification.send(answer) if answer else next(verification)
            except StopIteration:
                continue
            except Exception as error:
                tracker.fail(choice.state, error)
                continue
            asking.append((choice, verification, row))
            if draw is not None:
                draws[row] = draw
        reporting = [row for choice, _, row in asking if choice.state.reports_candidates]
        found = dict(zip(reporting, top_tokens(logits, reporting), strict=True))
        sampled = dict(zip(draws, _sample(logits, draws, backend), strict=True))
        live = [(choice, verification, (sampled.get(row), found.get(row))) for choice, verification, row in asking]


def _sample(logits: Tensor, draws: dict[int, SampleInput], backend: Backend) -> Sequence[SampleOutput]:
    if logits.is_cpu or not draws:  # there is nothing to wait for, so the rows are not copied
        return [backend.sample(logits[row : row + 1], [draw])[0] for row, draw in draws.items()]
    import torch

    return backend.sample(torch.stack([logits[row] for row in draws]), list(draws.values()))


def _verification(draft: Draft, tracker: RequestTracker) -> Verification:
    choice, known, kept = draft.choice, len(draft.choice.tokens), 0
    while True:
        if len(choice.tokens) == known + kept:  # otherwise the grammar has forced this one
            sampled, found = yield draft.first_row + kept, choice.sample_input()
            assert sampled is not None
            choice.commit(sampled, found)
        elif choice.logits_at[:1] == [known + kept - 1]:
            _, found = yield draft.first_row + kept, None
            assert found is not None
            choice.record_forced(found)
        if choice.finish_reason or kept == len(draft.tokens) or choice.tokens[known + kept] != draft.tokens[kept]:
            break
        kept += 1
    tracker.scheduler.cache.advance(choice, known + kept - choice.computed)
    tracker.totals.drafted_tokens += len(draft.tokens)
    tracker.totals.accepted_tokens += kept
    tracker.deliver(choice)
