"""Decides how many draft tokens are worth verifying. It reads no clock, so runs are reproducible."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

from treadle_engine.generation.choice import Choice, PrefillSequence
from treadle_engine.scheduling.plan import StepPlan

if TYPE_CHECKING:
    from treadle_engine.models.model import Model

MAX_ROWS, MAX_ROWS_ON_ACCELERATOR = 48, 128  # in a step
MAX_SEQUENCES_ON_CPU = 8  # with more a CPU is compute-bound, and a draft row costs as much as it can save
MAX_DRAFT_TOKENS = 15
MIN_SPEEDUP = 1.05
PRIOR_ACCEPTANCE, PRIOR_WEIGHT = 0.75, 3.0
DECAY = 0.98  # of an acceptance rate's counts, each step, so that a poor proposer is tried again later

# The cost of one more row, as a fraction of a one-row step, which is bound by reading the weights.
ROW_COST = 0.125
ROW_COST_ON_ACCELERATOR = 0.02
ROW_COST_WITH_EXPERTS = 0.45  # each row reads further experts' weights


LastStep = tuple[Sequence[PrefillSequence | Choice], StepPlan]
Drafts = Iterator[tuple[Choice, Sequence[int]]]


class DraftBudget(NamedTuple):
    """What draft tokens cost in the next step."""

    max_tokens: int  # draft tokens for each choice
    cost: float  # of one draft token for every choice, as a fraction of a plain step

    def best_length(self, acceptance: Iterable[float], extra_cost: float = 0.0) -> int:
        """Return the draft length with the most tokens a second.

        `acceptance` gives each draft token's probability of being accepted, if those before it are.
        """
        count, tokens, reached, best = 0, 1.0, 1.0, 1.0
        for probability in acceptance:
            reached *= probability
            gain = (tokens + reached) / (1 + (count + 1) * (self.cost + extra_cost))
            if count == self.max_tokens or gain <= best:
                break
            count, tokens, best = count + 1, tokens + reached, gain
        return count if best >= MIN_SPEEDUP else 0


@dataclass(slots=True)
class AcceptanceRate:
    """A decaying estimate of how often one choice's draft tokens are accepted."""

    accepted: float = 0.0
    proposed: float = 0.0
    start: int = 0
    draft_tokens: Sequence[int] = ()

    def acceptance(self, tokens: list[int]) -> float:
        """Score the last draft against `tokens`, and return the probability that a draft token is accepted."""
        self.accepted, self.proposed = self.accepted * DECAY, self.proposed * DECAY
        for draft_token, token in zip(self.draft_tokens, tokens[self.start :], strict=False):
            self.accepted, self.proposed = self.accepted + (draft_token == token), self.proposed + 1
            if draft_token != token:
                break
        self.draft_tokens = ()
        return (self.accepted + PRIOR_ACCEPTANCE * PRIOR_WEIGHT) / (self.proposed + PRIOR_WEIGHT)


class Proposer(Protocol):
    """A source of draft tokens. It is called after each step, while the model holds that step's hidden states."""

    def draft(self, choices: Sequence[Choice], budget: DraftBudget, last: LastStep) -> Drafts:
        """Yield each choice that is worth drafting for, with its draft tokens."""


class Speculator:
    """Chooses which sequences to draft for, within a step's budget of rows."""

    def __init__(self, proposer: Proposer, model: Model, max_sequences: int) -> None:
        self.proposer = proposer
        on_cpu = model.backend.device.type == "cpu"
        self.row_cost = ROW_COST if on_cpu else ROW_COST_ON_ACCELERATOR
        if model.weights.count_per_token < model.weights.total:
            self.row_cost = ROW_COST_WITH_EXPERTS
        self._max_rows = min(max_sequences, MAX_ROWS if on_cpu else MAX_ROWS_ON_ACCELERATOR)
        self._max_sequences = min(self._max_rows // 2, MAX_SEQUENCES_ON_CPU if on_cpu else max_sequences)

    def propose(self, running: Sequence[PrefillSequence | Choice], last: LastStep) -> None:
        """Set `draft_tokens` on the running choices that can use them."""
        count = len(running) or 1
        share = self._max_rows // count  # of the rows, for each sequence
        choices = [
            sequence
            for sequence in (running if count <= self._max_sequences else ())
            if type(sequence) is Choice
            and not (sequence.paused or sequence.state.has_slow_grammar)
            and sequence.generated
            and not sequence.finish_reason
            and len(sequence.tokens) - sequence.computed < share
            and not sequence.state.reads_logits
        ]
        for choice, draft_tokens in self.proposer.draft(choices, _draft_budget(share, count, self.row_cost), last):
            with choice.state.grammar_work or nullcontext():
                choice.draft_tokens = choice.allowed(draft_tokens[: choice.tokens_left - 1])


@cache
def _draft_budget(share: int, count: int, row_cost: float) -> DraftBudget:
    return DraftBudget(min(MAX_DRAFT_TOKENS, share - 1), count * row_cost / (1 + (count - 1) * row_cost))
