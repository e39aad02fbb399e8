"""Builds a section's text from lines, tables and pictures, in the notation of a PDF's layout."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import TypeAlias

from treadle_multimodal.document.office.list_numbers import BULLET

Block: TypeAlias = str | bytes  # a line, which may be blank; a `TableText`; or a picture's file

CHECKED, UNCHECKED = "[x]", "[ ]"
GAP = "\t"  # a wide gap on a line, which is only a space inside a cell
PLAIN_CHARACTERS = str.maketrans(
    {"☒": CHECKED, "☑": CHECKED, "☐": UNCHECKED, "\xa0": " ", "\xad": None, "\u200b": None, "\ufeff": None}
)
INVISIBLE_LINE = re.compile(r"[\s\u200c\u200d\u034f]*")
MIN_RAISE = 4  # half-points above the baseline that make a superscript; converters shift plain text by less
ORDINAL_ENDINGS = {"st", "nd", "rd", "th", "e", "er", "re", "ème", "o", "a"}


class TableText(str):
    """The lines of a table that has several columns."""


class BlockBuilder:
    """Blocks in reading order, as they are written."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._line: list[tuple[str, int]] = []
        self._anchored: list[Block] = []
        self._label = ""

    def write(self, text: str, rise: int = 0) -> None:
        """Adds text to the current line. Neighbours with the same `rise` above 0 are one superscript."""
        if self._line or text.strip():
            self._line.append((text, rise))

    def set_label(self, label: str) -> None:
        """Sets the bullet or number that goes before the current line."""
        self._label = label

    def anchor(self, blocks: Iterable[Block]) -> None:
        """Adds a picture or a text box without breaking the current line: after it, or before it if it is empty."""
        (self._anchored if self._line else self._blocks).extend(blocks)

    def end_line(self) -> None:
        """Ends the current line, if it has any text."""
        if self._line:
            self.break_line()

    def break_line(self) -> None:
        """Ends the current line, which may be blank."""
        line = ""
        for rise, pieces in groupby(self._line, lambda piece: piece[1]):
            text = "".join(text for text, _ in pieces)
            line += raised(text) if rise else text
        line = GAP.join(filter(None, map(plain, line.split(GAP))))
        line = "" if INVISIBLE_LINE.fullmatch(line) else line
        if self._label and (line or self._label != BULLET):  # a column of row numbers is a list with no text
            line = plain(self._label) + (line and f" {line}")
        self._blocks += [line, *self._anchored]
        self._line, self._anchored, self._label = [], [], ""

    def add(self, blocks: Iterable[Block]) -> None:
        """Adds blocks below the current line."""
        self.end_line()
        self._blocks.extend(blocks)

    def finish(self) -> list[Block]:
        self.end_line()
        return self._blocks


def plain(text: str) -> str:
    """Returns text as one line with single spaces."""
    return " ".join((text if text.isascii() else text.translate(PLAIN_CHARACTERS)).split())


def raised(text: str) -> str:
    """Returns a superscript as a word of its own, so that it does not join a number."""
    return f"{superscript_gap(text)}{text}{superscript_gap(text)}"


def superscript_gap(text: str) -> str:
    """Returns what goes on each side of a superscript."""
    return "" if text.strip() in ORDINAL_ENDINGS else " "


def row_text(cells: Iterable[str]) -> str:
    """Returns a table's row as a line, with empty cells kept up to its last value."""
    texts = [plain(cell).replace("|", r"\|") for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return "| ".join(text and f"{text} " for text in texts).rstrip()


def text_of(blocks: Iterable[Block]) -> str:
    """Returns the text of blocks as one line."""
    return plain(" ".join(block for block in blocks if isinstance(block, str)))


def labelled(label: str, blocks: list[Block]) -> list[Block]:
    """Returns a comment or a note as one line after its label, and then its pictures."""
    text = text_of(blocks)
    return [*([f"{label} {text}"] if text else []), *(block for block in blocks if isinstance(block, bytes))]


def joined(blocks: Iterable[Block]) -> list[str | bytes]:
    """Joins the text between pictures, with a blank line around each table."""
    result: list[str | bytes] = []
    for is_text, group in groupby(blocks, lambda block: isinstance(block, str)):
        if not is_text:
            result.extend(group)
        elif text := "\n".join(f"\n{line}\n" if isinstance(line, TableText) else str(line) for line in group).strip(
            "\n"
        ):
            result.append(re.sub(r"\n{3,}", "\n\n", text).replace(GAP, " | "))
    return result
