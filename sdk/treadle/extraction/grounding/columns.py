"""Text that runs down one of several columns, so that other cells stand between its lines."""

import re
from collections.abc import Sequence
from itertools import accumulate

from treadle.extraction.grounding.text_search import LABELLED_LINE, TextSearch, is_contact_line, is_postal_line, letters
from treadle.extraction.sources import Span

CELL = re.compile(r"[^\s|](?:[^\n|]*[^\s|])?")
_WORD = re.compile(r"[^\W\d]{2}")
_PART_OF_ADDRESS = re.compile(r"\W*(?:address|street|city|town|district|county|state|province|country|pin)\b", re.I)
_ANSWER_PIECE = re.compile(r"[A-Za-z\d]+|.", re.S)  # a line may end after any of these, and not inside one


def find_in_column(text: str, search: TextSearch, answer: str) -> list[list[Span]]:
    """Each place where the answer is a cell in each of several rows, as a span for each row."""
    if "|" not in text or not _WORD.search(answer):
        return []
    breaks = set(accumulate(len(letters(piece)) for piece in _ANSWER_PIECE.findall(answer)))
    places = [_down_from(text, start, letters(answer), breaks) for start in search.starts(answer)]
    return [parts for parts in places if len(parts) > 1]


def without_contact_details(text: str, parts: Sequence[Span]) -> list[Span]:
    kept = list(parts)
    while len(kept) > 1 and is_contact_line(text[slice(*kept[-1])]) and not _is_labelled(text, kept[0]):
        kept.pop()
    return kept


def without_labelled_column(text: str, span: Span) -> list[Span]:
    """An address without the cells such as "Date: …" that stand beside its lines."""
    rows = [_cells(text, start) for start in _line_starts(text, span)]
    start = text.rfind("\n", 0, span.start)
    around = [_cells(text, max(start, 0))] if start > 0 else []
    if sum(len(row) > 1 for row in around + rows) < 2:  # one wide gap makes no column
        return [span]
    inside = [[cell for cell in row if cell.end > span.start and cell.start < span.end] for row in rows]
    kept = [[cell for cell in cells if cell in _unlabelled(text, row)] for row, cells in zip(rows, inside, strict=True)]
    if kept == inside or not any(kept):
        return [span]
    return [Span(max(row[0].start, span.start), min(row[-1].end, span.end)) for row in kept if row]


def _down_from(text: str, start: int, wanted: str, breaks: set[int]) -> list[Span]:
    """The parts of the text whose letters are `wanted`, or none. It may end at one of the `breaks` in each row."""
    row = _cells(text, start)
    column = next(index for index, cell in enumerate(row) if cell.end > start)
    parts = [Span(start, row[column].end)]
    found = letters(text[start : row[column].end])
    while found != wanted:
        if not wanted.startswith(found) or len(found) not in breaks:
            return []
        rest, width = wanted[len(found) :], len(row)
        below = _row_below(text, row)
        if len(below) == 1 < width and _is_labelled(text, below[0]) and not _beginning(text, below[0], rest):
            below = _row_below(text, below)  # the other column has a line more
        # Empty cells are not printed, so a row of another width is counted from either side.
        columns = [index for index in (column, column + len(below) - width) if 0 <= index < len(below)]
        if not (going_on := [(index, part) for index in columns if (part := _beginning(text, below[index], rest))]):
            return []
        row, (column, part) = below, going_on[0]
        parts.append(part)
        found += letters(text[part.start : part.end])
    return parts


def _beginning(text: str, cell: Span, wanted: str) -> Span | None:
    """The cell if `wanted` begins with it, or the cell's first words if they are all that is wanted."""
    if (printed := letters(text[cell.start : cell.end])) and wanted.startswith(printed):
        return cell
    ends = (cell.start + word.end() for word in re.finditer(r"\w+", text[cell.start : cell.end]))
    return next((Span(cell.start, end) for end in ends if letters(text[cell.start : end]) == wanted), None)


def _unlabelled(text: str, row: Sequence[Span]) -> list[Span]:
    """A row's cells without those that are a label or a label's value, unless it has no others."""
    cells = [
        cell
        for index, cell in enumerate(row)
        if not _is_labelled(text, cell) and not (index and text[row[index - 1].end - 1] == ":")
    ]
    return cells or list(row)


def _is_labelled(text: str, cell: Span) -> bool:
    printed = text[cell.start : cell.end]
    return bool(LABELLED_LINE.fullmatch(printed)) and not (is_postal_line(printed) or _PART_OF_ADDRESS.match(printed))


def _line_starts(text: str, span: Span) -> list[int]:
    return [span.start, *(span.start + newline.end() for newline in re.finditer("\n", text[span.start : span.end]))]


def _row_below(text: str, row: Sequence[Span]) -> list[Span]:
    end = text.find("\n", row[-1].end)
    return _cells(text, end + 1) if end >= 0 else []


def _cells(text: str, offset: int) -> list[Span]:
    """The cells of the line that has the offset."""
    start, end = text.rfind("\n", 0, offset) + 1, text.find("\n", offset)
    return [Span(*cell.span()) for cell in CELL.finditer(text, start, len(text) if end < 0 else end)]
