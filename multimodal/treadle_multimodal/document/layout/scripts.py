"""What the layout needs to know of writing systems: their direction, and whether they use spaces."""

import unicodedata
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeVar

import regex

T = TypeVar("T")

UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\u30fc\uff01-\uff60]")
RIGHT_TO_LEFT = regex.compile(r"[\p{Bidi_Class=R}\p{Bidi_Class=AL}]")
LEFT_TO_RIGHT = regex.compile(r"\p{Bidi_Class=L}")
PUNCTUATED = regex.compile(r"([.,:;،()\[\]]*+)(.+?)([.,:;،()\[\]]*)")
OPENING, CLOSING = str.maketrans(")]", "(["), str.maketrans("([", ")]")


def is_right_to_left(text: str) -> bool:
    """Whether most of the text's letters are in a right-to-left script."""
    count = len(RIGHT_TO_LEFT.findall(text))
    return count > 0 and count >= len(LEFT_TO_RIGHT.findall(text))


def in_reading_order(items: Sequence[T], text_of: Callable[[T], str], right_to_left: bool) -> list[T]:
    """Words that are given from left to right. A run in the other direction keeps its own order."""
    same, other = (RIGHT_TO_LEFT, LEFT_TO_RIGHT) if right_to_left else (LEFT_TO_RIGHT, RIGHT_TO_LEFT)
    ordered = list(reversed(items) if right_to_left else items)
    start = end = None
    for index, text in enumerate([*map(text_of, ordered), None]):
        if text is None or same.search(text):
            if start is not None:
                ordered[start:end] = ordered[start:end][::-1]
            start = None
        elif other.search(text):
            start, end = index if start is None else start, index + 1
    return ordered


def spell_word(glyphs: Sequence[str], line_is_right_to_left: bool) -> str:
    """One word of a line that has right-to-left text, from its glyphs as they stand from left to right."""
    word = "".join(glyphs)
    if RIGHT_TO_LEFT.search(word):
        directions = groupby(range(len(glyphs)), lambda index: _is_forward(glyphs, index))
        runs = [(is_forward, [glyphs[index] for index in run]) for is_forward, run in directions]
        word = "".join("".join(run if is_forward else run[::-1]) for is_forward, run in reversed(runs))
    elif line_is_right_to_left and (found := PUNCTUATED.fullmatch(word)):
        word = found[3][::-1] + found[2] + found[1][::-1]
    # Files and PDFium each mirror brackets or not, so a bracket's place tells more than its code.
    if found := PUNCTUATED.fullmatch(word):
        word = found[1].translate(OPENING) + found[2] + found[3].translate(CLOSING)
    return word


def _is_forward(glyphs: Sequence[str], index: int) -> bool:
    """Latin letters and numbers, with the marks inside them, run from left to right in every script."""
    if unicodedata.bidirectional(glyphs[index][0]) in ("L", "EN", "AN"):
        return True
    around = glyphs[index - 1 : index + 2 : 2] if index else ()
    return len(around) == 2 and all(glyph[0].isalnum() and not RIGHT_TO_LEFT.search(glyph) for glyph in around)
