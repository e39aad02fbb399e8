"""Simplifies a text's characters, so that one pattern matches every script."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import regex

NO_BREAK_SPACE = "\u00a0"
HIDDEN = "\0"
"""Stands for each character of a span that has already been read as something else."""

_NOT_ASCII = regex.compile(r"[^\x00-\x7f]")
_PUNCTUATION = {
    **dict.fromkeys("\u2007\u2009\u202f", NO_BREAK_SPACE),
    **dict.fromkeys("\u200e\u200f\u061c\u3000", " "),  # direction marks, and the ideographic space
    **dict.fromkeys("‐‑‒–—", "-"),
    **dict.fromkeys("’‘ʼ´\u066c", "'"),  # U+066C, the Arabic thousands separator, is never a decimal mark
    **dict.fromkeys("\u05f3\u0970", "."),  # the Hebrew and Devanagari marks of an abbreviation
    "\u060c": ",",
    "\u066a": "%",
}


@lru_cache(maxsize=8192)
def _simplify_character(character: str) -> str:
    if character.isdecimal():
        return str(int(character))
    if "\uff01" <= character <= "\uffe6":  # full-width forms
        narrow = unicodedata.normalize("NFKC", character)
        return narrow if len(narrow) == 1 else character
    return _PUNCTUATION.get(character, character)


def simplify(text: str) -> str:
    """Give the text with ASCII digits and punctuation. Every character keeps its position."""
    return str(_NOT_ASCII.sub(lambda match: _simplify_character(match[0]), text))


def simplify_spaces(text: str) -> str:
    """As `simplify`, where it does not matter whether a space may break."""
    return simplify(text).replace(NO_BREAK_SPACE, " ")


def fold(word: str) -> str:
    """Give the key that a word is looked up by: no case, accents or full stops."""
    if not word.isascii():
        word = "".join(c for c in unicodedata.normalize("NFKD", word) if not "\u0300" <= c <= "\u036f")
    return word.casefold().replace(".", "").replace("ı", "i").replace("ł", "l").strip()


def hide(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Overwrite the spans, which are in order and do not overlap."""
    pieces, position = [], 0
    for start, end in spans:
        pieces += [text[position:start], HIDDEN * (end - start)]
        position = end
    return "".join(pieces) + text[position:]


def before(pattern: str) -> regex.Pattern:
    """Compile a pattern whose `match(text, 0, position)` tests what ends at the position."""
    return regex.compile(pattern, regex.REVERSE)
