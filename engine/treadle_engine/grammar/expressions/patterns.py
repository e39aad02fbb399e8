"""Regular expressions: ECMA-262's dialect, which JSON Schema uses, and Python's spellings where they do not clash."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from treadle_engine.grammar.expressions import expr as x
from treadle_engine.grammar.expressions.expr import ANY_TEXT, EMPTY, NOTHING, Expr, Ranges
from treadle_engine.grammar.limits import tick
from treadle_types.errors import SchemaError

_SPACES = [(9, 13), (0x2000, 0x200A), *((ord(c), ord(c)) for c in " \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")]
_CLASSES = {"d": ((48, 57),), "w": ((48, 57), (65, 90), (95, 95), (97, 122)), "s": x.merged(_SPACES)}
_CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "0": 0, "a": 7}
_DOT = x.chars(x.inverse([(10, 10), (13, 13), (0x2028, 0x2029)]))
_COUNT = re.compile(r"([*+?])|\{(\d{1,10})\}|\{(\d{0,10}),(\d{0,10})\}")
_OPENER = re.compile(r"\?(?:([=!])|P?<\w+>|([isu]*)([:)]))")
_CODE = re.compile(r"x(\w\w)|[xu]\{(\w+)\}|u(\w{4})|U(\w{8})")
_PAIR = re.compile(r"u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_PROPERTY = re.compile(r"[pP](?:\{([\w=\- ]+)\}|(\w))")


class NotRegularError(SchemaError):
    """The pattern may be well formed, but uses something that a grammar cannot follow."""


@dataclass(slots=True)
class _Group:
    """A group with an assertion inside, or a lookahead. Its meaning depends on what follows it."""

    options: list[list[_Item]]
    look: str = ""  # "=" or "!"


_Item = Expr | _Group | str  # the strings are "^" and "$"


@lru_cache(256)
def whole(pattern: str) -> Expr:
    """The texts that `pattern` matches from end to end."""
    return _bind(_Parser(pattern).parse(), EMPTY, True)


@lru_cache(256)
def anywhere(pattern: str) -> Expr:
    """The texts in which a search finds `pattern`."""
    item = _Parser(pattern).parse()
    first, later = _bind(item, ANY_TEXT, True), _bind(item, ANY_TEXT, False)
    return x.seq(ANY_TEXT, first) if first is later else x.alt(first, x.seq(x.rep(x.ANY_CHAR, 1), later))


def _bind(item: _Item, rest: Expr, at_start: bool) -> Expr:
    """The item and then `rest`, which reaches to the end of the text."""
    if isinstance(item, Expr):
        return x.seq(item, rest)
    if isinstance(item, str):
        return x.both([EMPTY, rest]) if item == "$" else rest if at_start else NOTHING
    alternatives = []
    for option in item.options:
        alternative = ANY_TEXT if item.look else rest
        lead = next((i for i, part in enumerate(option) if not _is_assertion(part)), len(option))
        if at_start and any(map(_has_caret, option[lead + 1 :])):
            raise NotRegularError("a ^ in the middle of a pattern cannot be enforced")
        for index in reversed(range(len(option))):
            alternative = _bind(option[index], alternative, at_start and index <= lead)
        alternatives.append(alternative)
    found = x.alt(*alternatives)
    return x.both([rest], [found]) if item.look == "!" else x.both([rest, found]) if item.look else found


def _is_assertion(item: _Item) -> bool:
    return isinstance(item, str) or (isinstance(item, _Group) and bool(item.look))


def _has_caret(item: _Item) -> bool:
    return any(_has_caret(p) for option in item.options for p in option) if isinstance(item, _Group) else item == "^"


@lru_cache(64)
def _property_ranges(name: str) -> Ranges:
    import numpy as np
    import regex

    all_characters = np.arange(x.LAST_CHAR + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    try:
        return tuple((run.start(), run.end() - 1) for run in regex.finditer(rf"\p{{{name}}}+", all_characters))
    except regex.error:
        raise SchemaError(f"unknown Unicode property {name!r} in a pattern") from None


class _Parser:
    """A recursive-descent parser of one pattern. `at` is its position."""

    def __init__(self, pattern: str) -> None:
        self.pattern, self.at, self.flags = pattern, 0, ""

    def parse(self) -> _Item:
        item = self._options()
        if self.at < len(self.pattern):
            raise self._error("an unmatched )")
        return item

    def _error(self, cause: str, kind: type[SchemaError] = SchemaError) -> SchemaError:
        return kind(f"the pattern {self.pattern[:80]!r} has {cause} at character {self.at}")

    def _unsupported(self, feature: str) -> SchemaError:
        return self._error(f"{feature}, which no grammar can enforce,", NotRegularError)

    def _take(self, text: str) -> bool:
        found = self.pattern.startswith(text, self.at)
        self.at += found * len(text)
        return found

    def _match(self, shape: re.Pattern[str]) -> re.Match[str] | None:
        found = shape.match(self.pattern, self.at)
        self.at = found.end() if found else self.at
        return found

    def _next(self) -> str:
        if self.at == len(self.pattern):
            raise self._error("an early end")
        self.at += 1
        return self.pattern[self.at - 1]

    def _options(self, look: str = "") -> _Item:
        options: list[list[_Item]] = [[]]
        while self.at < len(self.pattern) and self.pattern[self.at] != ")":
            tick()
            if self._take("|"):
                options.append([])
            else:
                options[-1].append(self._counted(self._atom()))
        plain = [[item for item in option if isinstance(item, Expr)] for option in options]
        return _Group(options, look) if look or plain != options else x.alt(*(x.seq(*option) for option in plain))

    def _counted(self, item: _Item) -> _Item:
        count = self._match(_COUNT)
        if count is None:
            return item
        sign, exact, low, high = count.groups()
        minimum = int(exact or low or sign == "+")
        maximum = 1 if sign == "?" else int(exact or high) if exact or high else None
        if maximum is not None and maximum < minimum:
            raise self._error("a count that runs backwards")
        if self._take("+"):
            raise self._unsupported("a possessive count")
        self._take("?")  # laziness does not change what matches
        if isinstance(item, Expr):
            return x.rep(item, minimum, maximum)
        if maximum != 1:
            raise self._unsupported("a repeated assertion")
        return item if minimum else _Group([[item], []])

    def _atom(self) -> _Item:
        character = self._next()
        if character == "(":
            return self._group()
        if character == "[":
            return self._class()
        if character in "^$":
            return character
        if character in "*+?":
            raise self._error("nothing to repeat")
        if character == ".":
            return x.ANY_CHAR if "s" in self.flags else _DOT
        if character != "\\":
            return x.chars(self._cased(ord(character)))
        if self._take("A"):
            return "^"
        return "$" if self._take("Z") or self._take("z") else x.chars(self._cased(self._escape()))

    def _group(self) -> _Item:
        outer, lookahead = self.flags, ""
        if opener := self._match(_OPENER):
            lookahead, self.flags = opener[1] or "", outer + (opener[2] or "")
            if opener[3] == ")":
                return EMPTY
        elif self._take("?"):
            raise self._unsupported("a lookbehind, flag or special group")
        item = self._options(lookahead)
        if not self._take(")"):
            raise self._error("an unclosed (")
        self.flags = outer
        return item

    def _class(self) -> Expr:
        negated, ranges = self._take("^"), list[tuple[int, int]]()
        while not self._take("]"):
            member = self._member()
            if isinstance(member, int) and not self.pattern.startswith("-]", self.at) and self._take("-"):
                last = self._member()
                if isinstance(last, int) and last < member:
                    raise self._error("a range that runs backwards")
                member = ((member, last),) if isinstance(last, int) else ((member, member), (45, 45), *last)
            ranges += self._cased(member)
        return x.chars(x.inverse(ranges) if negated else ranges)

    def _member(self) -> int | Ranges:
        tick()
        return 8 if self._take("\\b") else self._escape() if self._take("\\") else ord(self._next())

    def _escape(self) -> int | Ranges:
        if pair := self._match(_PAIR):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self._match(_CODE):
            try:
                return ord(chr(int(code[code.lastindex or 0], 16)))
            except (ValueError, OverflowError):
                raise self._error("a bad character code") from None
        if named := self._match(_PROPERTY):
            ranges = _property_ranges(named[1] or named[2])
            return ranges if named[0][0] == "p" else x.inverse(ranges)
        letter = self._next()
        if letter in "dwsDWS":
            return _CLASSES[letter] if letter.islower() else x.inverse(_CLASSES[letter.lower()])
        if letter in "bBk123456789":
            raise self._unsupported("a word boundary" if letter in "bB" else "a backreference")
        return ord(self._next()) % 32 if letter == "c" else _CONTROLS.get(letter, ord(letter))

    def _cased(self, member: int | Ranges) -> Ranges:
        ranges = ((member, member),) if isinstance(member, int) else member
        if "i" not in self.flags:
            return ranges
        # Wider ranges are the negated classes, which hold both cases already.
        others = (chr(code).swapcase() for low, high in ranges if high - low < 0x800 for code in range(low, high + 1))
        return ranges + tuple((ord(other), ord(other)) for other in others if len(other) == 1)
