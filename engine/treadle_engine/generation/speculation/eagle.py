"""Drafts with an EAGLE-3 head."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from treadle_engine.backends.sampling import SampleInput
from treadle_engine.generation.choice import Choice
from treadle_engine.generation.speculation.draft_head import following_tokens
from treadle_engine.generation.speculation.draft_model import OVERHEAD
from treadle_engine.generation.speculation.speculator import AcceptanceRate, DraftBudget, Drafts, LastStep
from treadle_engine.scheduling.plan import Chunk

if TYPE_CHECKING:
    from treadle_engine.models.eagle.model import ModelWithEagle


class EagleProposer:
    """Drafts a chain of the head's likeliest tokens. The head has a KV cache, so it reads every row of every pass."""

    def __init__(self, model: ModelWithEagle) -> None:
        self._model = model
        self.cost = OVERHEAD + model.head_bytes / model.weights.bytes_per_token
        self._rates: WeakKeyDictionary[Choice, AcceptanceRate] = WeakKeyDictionary()

    def draft(self, choices: Sequence[Choice], budget: DraftBudget, last: LastStep) -> Drafts:
        following, rows = following_tokens(choices, last)
        self._model.head_passes.read(last[1], following)
        lengths: dict[Choice, int] = {}
        for choice in rows:
            acceptance = self._rates.setdefault(choice, AcceptanceRate()).acceptance(choice.tokens)
            if (length := min(budget.best_length(repeat(acceptance), self.cost), choice.tokens_left - 1)) > 0:
                lengths[choice] = length
        if not lengths:
            return
        for choice, draft_tokens in self._generate(lengths, rows).items():
            rate = self._rates[choice]
            rate.start, rate.draft_tokens = len(choice.tokens), draft_tokens
            yield choice, draft_tokens

    def _generate(self, lengths: dict[Choice, int], rows: dict[Choice, int]) -> dict[Choice, list[int]]:
        """What the head caches for draft tokens lies past the computed ones, where the next `read` overwrites it."""
        model = self._model
        # Longest first, so that those that go on are always the first rows.
        drafts: dict[Choice, list[int]] = {
            choice: [] for choice in sorted(lengths, key=lambda choice: -lengths[choice])
        }
        pages = {choice: [*choice.pages, page] for choice, page in zip(drafts, model.spare_pages, strict=False)}
        model.head_passes.start([rows[choice] for choice in drafts])
        for step in range(max(lengths.values())):
            chunks = [
                Chunk((tokens or choice.tokens)[-1:], len(choice.tokens) - 2 + step, pages[choice])
                for choice, tokens in drafts.items()
                if step < lengths[choice]
            ]
            picks = model.backend.sample(model.head_passes.draft(chunks), [SampleInput()] * len(chunks))
            for tokens, pick in zip(drafts.values(), picks, strict=False):
                tokens.append(model.eagle.token_ids[max(pick.token, 0)])
        return drafts
