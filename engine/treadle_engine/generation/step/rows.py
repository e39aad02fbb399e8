"""Commits a forward pass to the cache, and sorts its rows by what their logits are needed for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle_engine.generation.beams import Beam
from treadle_engine.generation.choice import Choice, PrefillSequence
from treadle_engine.scheduling.cache_manager import CacheManager
from treadle_engine.scheduling.plan import StepPlan

ChoiceRows = dict[Choice, int]  # each choice's last row
ForcedRows = list[tuple[Choice, int]]  # the rows that predict forced tokens of values, each with its choice
ScoredRows = dict[PrefillSequence | Choice, int]  # the row that each sequence's position 0 would have


class BeamOrDraftRows(NamedTuple):
    """A choice that is not sampled with the batch: a beam, or one with draft tokens to verify."""

    choice: Choice
    rows: range  # of its last known token, and of each draft token
    draft_tokens: Sequence[int]


@dataclass(slots=True)
class PassRows:
    """A forward pass's rows, by what their logits are needed for."""

    ready: ChoiceRows = field(default_factory=dict)  # to sample together
    separate: list[BeamOrDraftRows] = field(default_factory=list)
    forced: ForcedRows = field(default_factory=list)
    scored: ScoredRows = field(default_factory=dict)  # with known tokens whose logprobs are due
    prefilled: list[PrefillSequence] = field(default_factory=list)  # computed to their end


def record_pass(batch: Sequence[PrefillSequence | Choice], plan: StepPlan, cache: CacheManager) -> PassRows:
    """Draft tokens are left out of the cache until they are verified."""
    rows, end = PassRows(), 0
    for sequence, chunk in zip(batch, plan.chunks, strict=True):
        count = len(chunk.tokens)
        end += count
        if sequence.retired:
            continue
        reached = chunk.start + count
        if sequence.logits_at and type(sequence) is Choice:
            for position in sequence.logits_at:
                if position < reached:
                    rows.forced.append((sequence, end + position - reached))
        drafted = reached - len(sequence.tokens)
        if drafted > 0 and isinstance(sequence, Choice):
            rows.separate.append(BeamOrDraftRows(sequence, range(end - drafted - 1, end), chunk.tokens[-drafted:]))
            continue
        cache.advance(sequence, count)
        if sequence.logits_from < sequence.computed:
            rows.scored[sequence] = end - sequence.computed
        if drafted < 0:
            continue
        if type(sequence) is Choice:
            if not sequence.finish_reason:
                rows.ready[sequence] = end - 1
        elif isinstance(sequence, Beam):
            rows.separate.append(BeamOrDraftRows(sequence, range(end - 1, end), ()))
        elif isinstance(sequence, PrefillSequence):
            rows.prefilled.append(sequence)
    return rows
