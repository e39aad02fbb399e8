"""Lays out words with boxes as the text that a person would read from the page, in few tokens."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise

from treadle_multimodal.document.contents import PageWord
from treadle_multimodal.document.layout.columns import find_blocks
from treadle_multimodal.document.layout.rows import Cell, DeskewedWord, Row, find_cells, without_stretched_spaces
from treadle_multimodal.document.layout.scripts import RIGHT_TO_LEFT, UNSPACED, in_reading_order, is_right_to_left
from treadle_multimodal.document.layout.tables import Line, find_table
from treadle_multimodal.document.layout.wrapping import with_wrapped_cells_joined

PARAGRAPH_GAP = 0.9  # heights of the text, beyond the block's usual space between rows


def lay_out(words: Sequence[PageWord], width: float, height: float, skew: float = 0.0) -> tuple[str, list[PageWord]]:
    """The page's text, and its words in that order, each with its `start`.

    `width` and `height` are the page's, in any unit. `skew` is in radians, positive when lines fall to the right.
    """
    if not (words := [word for word in words if word.text.strip()]):
        return "", []
    right_to_left = is_right_to_left("".join(word.text for word in words))
    text = ""
    placed: list[PageWord] = []
    for block in find_blocks(find_cells(words, width, height, skew), right_to_left):
        rows = with_wrapped_cells_joined([without_stretched_spaces(row) for row in block])
        for separator, line in _lines(rows, right_to_left):
            text += separator if text else ""
            for piece in _pieces(line, right_to_left):
                if isinstance(piece, PageWord):
                    placed.append(PageWord(piece.text, piece.box, piece.score, len(text)))
                text += piece if isinstance(piece, str) else piece.text
    return text, placed


def _lines(rows: list[Row], right_to_left: bool) -> Iterator[tuple[str, Line]]:
    """Each line of a block, after the line breaks that go before it."""
    gaps = [below.gap_below(above) for above, below in pairwise(rows)]
    clear = PARAGRAPH_GAP + min(max(statistics.median_low(gaps or [0]), 0), 1)
    first = 0
    while first < len(rows):
        table = find_table(rows, first, right_to_left)
        for number, line in enumerate(table):
            yield "\n\n" if not number and (not first or gaps[first - 1] > clear) else "\n", line
        first += len(table)


def _pieces(line: Line, right_to_left: bool) -> Iterator[PageWord | str]:
    """A line's words, and what goes between them."""
    last = max(index for index, cell in enumerate(line) if cell)
    for index, cell in enumerate(line[: last + 1]):
        if index:
            yield " | " if line[index - 1] else "| "
        words = _in_order(cell, right_to_left) if cell else []
        for before, word in zip([None, *words], words, strict=False):
            if before and _is_spaced(before, word):
                yield " "
            yield word.word


def _in_order(cell: Cell, page_is_right_to_left: bool) -> list[DeskewedWord]:
    if not RIGHT_TO_LEFT.search(cell.text):
        return cell.words
    right_to_left = page_is_right_to_left or is_right_to_left(cell.text)
    return [word for line in cell.lines for word in in_reading_order(line, lambda w: w.word.text, right_to_left)]


def _is_spaced(before: DeskewedWord, word: DeskewedWord) -> bool:
    """Chinese and Japanese have a space only where the page shows one."""
    unspaced = [bool(UNSPACED.match(character)) for character in (before.word.text[-1], word.word.text[0])]
    return not any(unspaced) or word.left - before.right > (0.45 if all(unspaced) else 0.2) * word.height
