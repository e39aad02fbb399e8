"""Decides how many tokens are worth guessing. It reads no clock, so a request runs the same way every time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

from treadle_engine.generation.choice import Choice, Preamble
from treadle_engine.scheduling.plan import StepPlan

if TYPE_CHECKING:
    from treadle_engine.models.model import Model

MOST_ROWS = 16  # in a step; past this a CPU is bound by its products, and a row costs what it can gain
MOST_ROWS_ON_ACCELERATOR = 128
MOST_GUESSES = 15
LEAST_GAIN = 1.05
FIRST_ODDS, FIRST_WEIGHT = 0.75, 3.0
MEMORY = 0.98  # of a record, each step; so a drafter that was given up is tried again now and then

# What one more row adds to a step of one row, whose time goes on reading weights.
ROW_COST = 0.125
ROW_COST_ON_ACCELERATOR = 0.02
ROW_COST_WITH_EXPERTS = 0.45  # it brings in experts of its own


Pass = tuple[Sequence[Preamble | Choice], StepPlan]


class Price(NamedTuple):
    most: int  # guesses for each choice
    cost: float  # of one guess for each choice, as a share of a plain step

    def worthwhile(self, odds: Iterable[float], extra_cost: float = 0.0) -> int:
        """How many guesses give the most tokens a second. `odds` are each one's, if those before it are right."""
        count, tokens, reached, best = 0, 1.0, 1.0, 1.0
        for chance in odds:
            reached *= chance
            gain = (tokens + reached) / (1 + (count + 1) * (self.cost + extra_cost))
            if count == self.most or gain <= best:
                break
            count, tokens, best = count + 1, tokens + reached, gain
        return count if best >= LEAST_GAIN else 0


@dataclass(slots=True)
class AcceptanceRate:
    """How often one choice's guesses have been right of late."""

    right: float = 0.0
    tried: float = 0.0
    start: int = 0
    guesses: Sequence[int] = ()

    def odds(self, tokens: list[int]) -> float:
        """Of the next guess, once the last ones are marked against what came."""
        self.right, self.tried = self.right * MEMORY, self.tried * MEMORY
        for guess, token in zip(self.guesses, tokens[self.start :], strict=False):
            self.right, self.tried = self.right + (guess == token), self.tried + 1
            if guess != token:
                break
        self.guesses = ()
        return (self.right + FIRST_ODDS * FIRST_WEIGHT) / (self.tried + FIRST_WEIGHT)


class Drafter(Protocol):
    """Called at the end of each step, while the model still holds that step's hidden states."""

    def draft(self, choices: Sequence[Choice], price: Price, last: Pass) -> Iterator[tuple[Choice, Sequence[int]]]:
        """Those of the choices that are worth guessing for, each with its guesses."""


class Speculator:
    def __init__(self, drafter: Drafter, model: Model, max_sequences: int) -> None:
        self.drafter = drafter
        on_cpu = model.backend.device.type == "cpu"
        self.row_cost = ROW_COST if on_cpu else ROW_COST_ON_ACCELERATOR
        if model.weights.count_per_token < model.weights.total:
            self.row_cost = ROW_COST_WITH_EXPERTS
        self._most_rows = min(max_sequences, MOST_ROWS if on_cpu else MOST_ROWS_ON_ACCELERATOR)

    def propose(self, running: Sequence[Preamble | Choice], last: Pass) -> None:
        count = len(running) or 1
        share = self._most_rows // count  # of the rows, for each sequence
        choices = [
            each
            for each in (running if share > 1 else ())
            if type(each) is Choice
            and not (each.paused or each.job.has_slow_grammar)
            and each.generated
            and not each.finish_reason
            and len(each.tokens) - each.computed < share
            and not each.job.reads_logits
        ]
        for choice, guesses in self.drafter.draft(choices, _price(share, count, self.row_cost), last):
            with choice.job.grammar_work or nullcontext():
                choice.ahead = choice.allowed(guesses[: choice.tokens_left - 1])


@cache
def _price(share: int, count: int, row_cost: float) -> Price:
    return Price(min(MOST_GUESSES, share - 1), count * row_cost / (1 + (count - 1) * row_cost))
