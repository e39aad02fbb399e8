"""Estimates the probability that the model would have written a JSON value with no grammar mask.

A candidate token agrees (it writes the same value, perhaps laid out otherwise), disagrees, or is mere layout before the
value. A token's probability is that of all the candidates that agree with it, plus its share of the layout's.

A wrapper (a quote around a number, a bracket around a scalar) may hold the same value or another, such as "unknown".
Small models want one before most prices, and then copy the digits correctly. So it counts as layout only as far as the
model is sure of the value itself.
"""

import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

Parent = Literal["object", "array"] | None  # what holds a value

_LAYOUT_CHARACTERS = " \t\r\n`"
_NUMBER_PART = re.compile(r"[-+.\d]*(?:[eE][-+\d]*)?")
_AFTER_NUMBER = re.compile(r"(?![ ,]\d| \Z)[\s,}\]`]")  # "1,250" and "1 250" go on
_WRAPPER = re.compile(r'\s*(?:"|[{\[]\s*"?)')
_SCALAR_START = re.compile(r'["\d]|-\d|(?:null|true|false)\b')


class Alternative(NamedTuple):
    """A token that the model found likely in place of the one that was written."""

    text: str  # empty for a special token, such as the end of the turn
    probability: float
    allowed: bool


class AnswerToken(NamedTuple):
    """A token of the answer, from character `start` to before `end`."""

    start: int
    end: int
    among_allowed: float  # its probability among the tokens that the mask allowed; 1 if it was forced
    unmasked: float  # its probability among all tokens
    alternatives: Sequence[Alternative] = ()


class LeafValue:
    """A scalar or an empty container at `text[start:end]`."""

    def __init__(self, text: str, start: int, end: int, parent: Parent) -> None:
        self._text, self._start, self._end, self._parent = text, start, end, parent
        self._is_number = text[end - 1].isdigit()
        # The tokens that overlap this span decide it. The space before a value is where a model picks its type. A
        # number has no closing quote: the next token says 12 and not 12.5, and the one after a comma 1 and not 1,250.
        after = 0 if not self._is_number else 2 if parent == "object" and text.startswith(",", end) else 1
        self.span = start - (text[start - 1 : start] == " "), end + after

    def probability(self, tokens: Sequence[AnswerToken]) -> float:
        """The chance that the model, left alone, would have written this value. `tokens` are those in `span`."""
        unwrapped = math.prod(self._token_probability(token, 1.0) for token in tokens)
        return max(0.0, math.prod((self._token_probability(token, unwrapped) for token in tokens), start=1.0))

    def _token_probability(self, token: AnswerToken, same_if_wrapped: float) -> float:
        if token.start > self._end:
            return 1 - sum(other.probability for other in token.alternatives if other.text[:1].isdigit())
        if self._text[max(token.start, 0) : self._start].strip():  # it began as punctuation, as `["` does
            return token.among_allowed if self._text[self._start : token.end].strip('"') else 1.0
        if token.start <= self._start and self._parent is None:
            return self._opening_probability(token)
        agreed, layout = token.unmasked, 0.0
        for other in token.alternatives:
            if self._is_layout(token, other):
                layout += other.probability
            elif self._agrees(token, other):
                agreed += other.probability
            elif self._is_wrapper(token, other):
                layout += other.probability * same_if_wrapped
        return min(1.0, agreed + layout * token.among_allowed)

    def _opening_probability(self, token: AnswerToken) -> float:
        """Where the value is the whole answer, any preface is layout: only another scalar overrides it."""
        overriding = [
            other.probability
            for other in token.alternatives
            if not other.allowed and _SCALAR_START.match(other.text.lstrip()) and not self._agrees(token, other)
        ]
        return token.among_allowed * (1 - sum(overriding))

    def _is_layout(self, token: AnswerToken, other: Alternative) -> bool:
        if token.start > self._start or not other.text or other.text.strip(_LAYOUT_CHARACTERS):
            return False
        # Many tokenizers begin a number with a lone space. It is no override if a string then holds the digits.
        begins_number = other.text == " " and token.start < self._start and not self._is_number
        is_string = self._text[self._start] == '"'
        return not begins_number or (is_string and (not other.allowed or self._text[self._start + 1].isdigit()))

    def _is_wrapper(self, token: AnswerToken, other: Alternative) -> bool:
        is_empty = self._text[self._start] in "n[{"  # null, [] or {}
        return not (is_empty or other.allowed or token.start > self._start) and bool(_WRAPPER.fullmatch(other.text))

    def _agrees(self, token: AnswerToken, other: Alternative) -> bool:
        offset = max(token.start, self._start)
        wanted = other.text.lstrip() if token.start <= self._start else other.text
        if self._is_number:
            return self._agrees_on_number(offset, token.end, wanted)
        if self._text[offset : token.end] == '"' and offset == self._start and wanted.isdigit() and not other.allowed:
            return self._text.startswith(wanted, offset + 1)  # it would have written the same digits, without quotes
        if self._text[self._start : offset] == '"' and self._text[offset] != " ":
            wanted = wanted.lstrip(" ")  # a word's usual token has a space before it
        rest = self._text[offset : min(self._end, offset + len(wanted))]
        if other.allowed:  # a shorter token might have gone on differently
            return wanted.startswith(rest) and offset + len(rest) >= min(token.end, self._end)
        return bool(wanted) and wanted.lower().startswith(rest.lower())  # "USD" for "usd" is the same choice

    def _agrees_on_number(self, offset: int, token_end: int, wanted: str) -> bool:
        written, number = self._text[self._start : offset], self._text[self._start : self._end]
        after = _NUMBER_PART.sub("", wanted, count=1)
        digits = wanted.removesuffix(after)
        is_equal = _without_trailing_zeros(written + digits) == _without_trailing_zeros(number)
        if after or not wanted:
            return is_equal and (not wanted or _AFTER_NUMBER.match(after) is not None)
        if "." in written and offset >= self._end and is_equal:
            return True
        return offset + len(digits) >= token_end and number.startswith(written + digits)


def _without_trailing_zeros(number: str) -> str:
    """12.50 is 12.5, and 12.0 is 12."""
    return number.rstrip("0").removesuffix(".") if "." in number and "e" not in number.lower() else number
