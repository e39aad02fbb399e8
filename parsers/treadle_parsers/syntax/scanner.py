"""Scans text that arrives in pieces.

A reader is a generator that yields when it needs more text. No step here decides until more text could not change the
decision, so every reader built from them gives the same result for every split.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import TypeVar

from treadle_parsers.syntax import template

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the format allows here. It never leaves the parser."""


@dataclass(frozen=True, slots=True)
class TemplateMatch:
    """A template that matched, with the text of each of its fields."""

    which: int  # the position of the template that matched
    fields: dict[str, str]


class TemplateSet:
    """Templates to look for. Where several match at one place, the first wins."""

    def __init__(self, templates: tuple[str, ...]) -> None:
        complete, open_ended = [], []
        groups = (f"f{number}" for number in count())
        for which, text in enumerate(templates):
            complete.append(f"(?P<t{which}>{template.regex(text, groups, unfinished=False)})")
            open_ended += [template.regex(text, groups, unfinished=True), complete[-1]]
        starts = {template.leading_literal(text)[:1] for text in templates}
        first_character = "(?=[" + re.escape("".join(sorted(starts))) + "])" if starts and "" not in starts else ""
        self.at_end = re.compile(f"{first_character}(?:{'|'.join(complete) or '(?!)'})")
        self.so_far = re.compile(f"{first_character}(?:{'|'.join(open_ended) or '(?!)'})")


@lru_cache(maxsize=1024)
def template_set(*templates: str) -> TemplateSet:
    return TemplateSet(templates)


class Scanner:
    """A cursor over streamed text. Methods that return a `Reader` yield until enough text has arrived."""

    def __init__(self, text: str = "", at: int = 0, *, ended: bool = False) -> None:
        self.text, self.at, self.ended = text, at, ended
        self._recorded: list[str] | None = None
        self._recorded_from = 0

    def add(self, piece: str) -> None:
        if self._recorded is not None:
            self._recorded.append(self.text[self._recorded_from : self.at])
        self.text = self.text[self.at :] + piece
        self.at = self._recorded_from = 0

    def start_recording(self) -> None:
        """Start to record what is read."""
        self._recorded, self._recorded_from = [], self.at

    def stop_recording(self) -> str:
        """Stop recording, and give what was read since `start_recording`."""
        recorded, self._recorded = self._recorded or [], None
        return "".join(recorded) + self.text[self._recorded_from : self.at]

    def look_ahead(self, read: Callable[[Scanner], Reader[T]]) -> Reader[tuple[T, str]]:
        """Runs a reader from here without moving. Returns its result, and the text that it consumed."""
        ahead = Scanner(self.text, self.at, ended=self.ended)
        reader, arrived = read(ahead), list[str]()
        while True:
            try:
                next(reader)
            except StopIteration as stop:
                if arrived:
                    self.text = "".join([self.text, *arrived])
                return stop.value, self.text[self.at : len(self.text) - len(ahead.text) + ahead.at]
            # What arrives is set aside, since joining it piece by piece would take quadratic time.
            waiting, self.text = self.text[self.at :], self.text[: self.at]
            arrived.append(waiting)
            yield
            ahead.add(self.text[self.at :])
            ahead.ended = self.ended
            arrived.append(self.text[self.at :])
            self.text = self.text[: self.at]

    def put_back(self, text: str) -> None:
        """Make text that was read the next to be read."""
        self.add("")
        self.text = text + self.text

    def advance(self, length: int) -> str:
        """Move past characters that have arrived, and give them."""
        self.at += length
        return self.text[self.at - length : self.at]

    def peek(self, length: int = 1) -> Reader[str]:
        """Returns the next characters without moving; fewer only at the end of the text."""
        while len(self.text) - self.at < length and not self.ended:
            yield
        return self.text[self.at : self.at + length]

    def take(self, literal: str) -> Reader[bool]:
        """Move past exactly this text, if it is next."""
        while not self.text.startswith(literal, self.at):
            if self.ended or not literal.startswith(self.text[self.at : self.at + len(literal)]):
                return False
            yield
        self.at += len(literal)
        return True

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reader[str]:
        """Move past a run of a character class (a pattern like `[a-z]*`), which goes to `sink` or is returned."""
        parts: list[str] = []
        while True:
            found = characters.match(self.text, self.at)
            if found and found.end() > self.at:
                (sink or parts.append)(found.group())
                self.at = found.end()
            if self.at < len(self.text) or self.ended:
                return "".join(parts)
            yield

    def space(self) -> Reader[str]:
        return self.run(_SPACE)

    def after_space(self) -> Reader[str]:
        """Move past whitespace, and peek at the next character."""
        if self.at == len(self.text) or self.text[self.at].isspace():
            yield from self.run(_SPACE)
        return self.text[self.at : self.at + 1]

    def ends_within(self, literal: str) -> bool:
        """Whether the text has ended before all of this literal could come."""
        return self.ended and literal.startswith(self.text[self.at : self.at + len(literal) + 1])

    def expect(self, literal: str) -> Reader[None]:
        """Move past whitespace and exactly this text. Raises `Malformed` if it is not next."""
        yield from self.after_space()
        if not (yield from self.take(literal)):
            raise Malformed

    def expect_match(self, templates: TemplateSet, *, consume: bool = True) -> Reader[TemplateMatch]:
        """Move past whitespace and one of the templates. Raises `Malformed` if none is next."""
        yield from self.after_space()
        if found := (yield from self.match(templates, consume=consume)):
            return found
        raise Malformed

    def match(self, templates: TemplateSet, *, consume: bool = True) -> Reader[TemplateMatch | None]:
        """Move past one of the templates, if one is next."""
        while True:
            if self.at < len(self.text) or self.ended:
                found = (templates.at_end if self.ended else templates.so_far).match(self.text, self.at)
                if found is None:
                    return None
                if found.lastgroup:
                    self.at = found.end() if consume else self.at
                    return _describe(found)
            yield

    def until(self, templates: TemplateSet, sink: Sink, *, consume: bool = True) -> Reader[TemplateMatch | None]:
        """Send text to `sink` up to one of the templates, and move past it. None if the text ends first."""
        while True:
            found = (templates.at_end if self.ended else templates.so_far).search(self.text, self.at)
            stop = found.start() if found else len(self.text)
            if stop > self.at:
                sink(self.text[self.at : stop])
                self.at = stop
            if found and found.lastgroup:
                self.at = found.end() if consume else self.at
                return _describe(found)
            if self.ended:
                return None
            yield


def _describe(found: re.Match[str]) -> TemplateMatch:
    groups = found.groupdict().items()
    fields = {group.partition("_")[2]: text.strip() for group, text in groups if text and "_" in group}
    return TemplateMatch(int((found.lastgroup or "")[1:]), fields)
