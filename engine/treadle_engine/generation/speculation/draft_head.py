"""Guesses with the layer that a checkpoint was trained with for the token after next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from treadle_engine.backends.sampling import SampleInput
from treadle_engine.generation.choice import Choice
from treadle_engine.generation.speculation.speculator import AcceptanceRate, Pass, Price

if TYPE_CHECKING:
    from treadle_engine.models.model import Model


class HeadProposer:
    """The layer has a cache of its own in the same pages, so it reads every row of every pass, guess or no guess."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._records: WeakKeyDictionary[Choice, AcceptanceRate] = WeakKeyDictionary()

    def draft(self, choices: Sequence[Choice], price: Price, last: Pass) -> Iterator[tuple[Choice, Sequence[int]]]:
        following: list[int] = []
        rows: dict[Choice, int] = {}  # of each choice's last token but one
        for sequence, chunk in zip(last[0], last[1].chunks, strict=True):
            count = len(chunk.tokens)
            known = sequence.targets[chunk.start + 1 : chunk.start + count + 2]
            if isinstance(sequence, Choice) and sequence in choices and 0 < len(known) <= count:
                rows[sequence] = len(following) + len(known) - 1
            following += known[:count] + [0] * (count - len(known))
        logits = self._model.draft(following, list(rows.values()))
        if not rows:
            return
        for choice, pick in zip(rows, self._model.backend.sample(logits, [SampleInput()] * len(rows)), strict=True):
            record = self._records.setdefault(choice, AcceptanceRate())
            odds = record.odds(choice.tokens)
            record.start, record.guesses = len(choice.tokens), [max(pick.token, 0)]
            if price.worthwhile([odds]):
                yield choice, record.guesses
