"""Prompt lookup (n-gram) speculation: drafts the tokens that followed an earlier match of the sequence's end."""

import math
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from treadle_engine.generation.choice import Choice
from treadle_engine.generation.speculation.speculator import DraftBudget, Drafts, LastStep

MAX_NGRAM = 32  # the longest match that is searched for
INITIAL_SMOOTHING, MIN_SMOOTHING = 4.0, 0.3
LEARNING_RATE = 0.3


class NgramMatcher:
    """Tracks the longest earlier match of one sequence's end.

    A match of `length` tokens continues with probability length / (length + smoothing). The smoothing is learned from
    every token, drafted or not, so learning costs no rows.
    """

    def __init__(self) -> None:
        self.length = 0
        self.source = 0  # index of the token that followed the match
        self._smoothing = INITIAL_SMOOTHING
        self._text = ""  # a character for each token, which `rfind` searches far faster than any index is built

    def follow(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        self._text += "".join(map(chr, new))
        for token in new:
            if not self.length:
                break
            matches = tokens[self.source] == token
            error = self.length / (self.length + self._smoothing) - matches
            self._smoothing = max(MIN_SMOOTHING, self._smoothing * math.exp(LEARNING_RATE * error))
            self.source, self.length = self.source + 1, self.length + 1 if matches else 0
        if not self.length:
            self._search()

    def acceptance(self) -> Iterator[float]:
        return (length / (length + self._smoothing) for length in range(self.length, self.length + MAX_NGRAM))

    def _search(self) -> None:
        text, wanted = self._text, 1
        end = len(text) - 1
        while wanted <= MAX_NGRAM and (at := text.rfind(text[-wanted:], 0, end)) >= 0:
            self.source, self.length = at + wanted, wanted
            end, wanted = self.source, wanted + 1


class NgramProposer:
    def __init__(self) -> None:
        self._matchers: WeakKeyDictionary[Choice, NgramMatcher] = WeakKeyDictionary()

    def draft(self, choices: Sequence[Choice], budget: DraftBudget, last: LastStep) -> Drafts:
        for choice in choices:
            matcher = self._matchers.get(choice) or self._matchers.setdefault(choice, NgramMatcher())
            matcher.follow(choice.tokens)
            if matcher.length and (count := budget.best_length(matcher.acceptance())):
                following = choice.tokens[matcher.source : matcher.source + count]
                yield choice, (following * count)[:count]  # a match that reaches the end is periodic
