"""Drafts with a smaller model that has the same tokenizer."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, repeat, takewhile
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from treadle_engine.backends.sampling import SampleInput
from treadle_engine.generation.choice import Choice
from treadle_engine.generation.speculation.speculator import AcceptanceRate, DraftBudget, Drafts, LastStep
from treadle_engine.scheduling.scheduler import Scheduler
from treadle_engine.scheduling.sequence import SequenceInputs, TokenSequence

if TYPE_CHECKING:
    from treadle_engine.models.model import Model

OVERHEAD = 0.03  # of a pass, as a share of the large model's


class DraftModelProposer:
    """Runs the draft model. It holds no pages between steps: each draft resumes from that model's prefix cache."""

    def __init__(self, model: Model, scheduler: Scheduler[TokenSequence], max_length: int, target: Model) -> None:
        self.model = model
        self.cost = OVERHEAD + model.weights.bytes_per_token / target.weights.bytes_per_token
        self._scheduler, self._max_length = scheduler, max_length
        self._vocab_size = min(model.vocab_size, target.vocab_size)
        self._rates: WeakKeyDictionary[Choice, AcceptanceRate] = WeakKeyDictionary()

    def draft(self, choices: Sequence[Choice], budget: DraftBudget, last: LastStep) -> Drafts:
        drafts: dict[Choice, TokenSequence] = {}
        wanted: dict[TokenSequence, int] = {}
        for choice in choices:
            acceptance = self._rates.setdefault(choice, AcceptanceRate()).acceptance(choice.tokens)
            count = min(budget.best_length(repeat(acceptance), self.cost), choice.tokens_left - 1)
            if count and len(choice.tokens) + count <= self._max_length:
                tokens = [token if token < self._vocab_size else 0 for token in choice.tokens]  # it may lack some
                drafts[choice] = draft = TokenSequence(tokens, SequenceInputs(choice.inputs.scope))
                wanted[draft] = len(draft.tokens) + count
                self._scheduler.add(draft)
        if drafts:
            self._generate(wanted)
        for choice, draft in drafts.items():
            rate = self._rates[choice]
            rate.start = len(choice.tokens)
            rate.draft_tokens = list(takewhile(lambda token: token < self._vocab_size, draft.tokens[rate.start :]))
            yield choice, rate.draft_tokens

    def _generate(self, wanted: dict[TokenSequence, int]) -> None:
        """Extend each sequence to its wanted length. A long prompt takes several calls to prefill."""
        scheduler, model = self._scheduler, self.model
        try:
            for _ in range(1 + max(length - len(draft.tokens) for draft, length in wanted.items())):
                batch, plan = scheduler.schedule()
                if not batch:
                    break
                model.forward(plan)
                counts = [len(chunk.tokens) for chunk in plan.chunks]
                ready = {}
                for draft, count, end in zip(batch, counts, accumulate(counts), strict=True):
                    scheduler.cache.advance(draft, count)
                    if draft.computed == len(draft.tokens):
                        ready[draft] = end - 1
                if not ready:
                    break
                sampled = model.backend.sample(model.head(list(ready.values())), [SampleInput()] * len(ready))
                for draft, pick in zip(ready, sampled, strict=True):
                    draft.tokens.append(max(pick.token, 0))
                    if len(draft.tokens) == wanted[draft]:
                        scheduler.remove(draft)
        finally:
            for draft in scheduler.running + scheduler.waiting:
                scheduler.remove(draft)
