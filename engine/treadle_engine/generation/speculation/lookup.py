"""Prompt lookup: guesses that text which has come before goes on as it did then."""

import math
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from treadle_engine.generation.choice import Choice
from treadle_engine.generation.speculation.speculator import Pass, Price

LONGEST = 32  # tokens in a match that is looked for
FIRST_DOUBT, LEAST_DOUBT = 4.0, 0.3
LEARNING_RATE = 0.3


class NgramMatcher:
    """Follows the longest earlier match of one sequence's end.

    A match of `length` tokens goes on with probability length / (length + doubt). The doubt is learned from every
    token, guessed or not, so finding out whether guesses would pay costs no rows.
    """

    def __init__(self) -> None:
        self.length = 0
        self.source = 0  # of the token that followed the match
        self._doubt = FIRST_DOUBT
        self._text = ""  # a character for each token, which `rfind` searches far faster than any index is built

    def follow(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        self._text += "".join(map(chr, new))
        for token in new:
            if not self.length:
                break
            right = tokens[self.source] == token
            surprise = self.length / (self.length + self._doubt) - right
            self._doubt = max(LEAST_DOUBT, self._doubt * math.exp(LEARNING_RATE * surprise))
            self.source, self.length = self.source + 1, self.length + 1 if right else 0
        if not self.length:
            self._search()

    def odds(self) -> Iterator[float]:
        return (length / (length + self._doubt) for length in range(self.length, self.length + LONGEST))

    def _search(self) -> None:
        text, wanted = self._text, 1
        end = len(text) - 1
        while wanted <= LONGEST and (at := text.rfind(text[-wanted:], 0, end)) >= 0:
            self.source, self.length = at + wanted, wanted
            end, wanted = self.source, wanted + 1


class Lookup:
    def __init__(self) -> None:
        self._echoes: WeakKeyDictionary[Choice, NgramMatcher] = WeakKeyDictionary()

    def draft(self, choices: Sequence[Choice], price: Price, last: Pass) -> Iterator[tuple[Choice, Sequence[int]]]:
        for choice in choices:
            echo = self._echoes.get(choice) or self._echoes.setdefault(choice, NgramMatcher())
            echo.follow(choice.tokens)
            if echo.length and (count := price.worthwhile(echo.odds())):
                following = choice.tokens[echo.source : echo.source + count]
                yield choice, (following * count)[:count]  # a match that runs into the end is a loop
