"""Cuts a text into parts that overlap, each with the header of the table that it begins in."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.extraction.sources import SourceText, Span

ROW_ANSWER_TOKENS = 30  # that a table's row adds to an answer with a list
OVERLAP = 1 / 8  # of a part, which the next one repeats, so that a row at the cut is whole in one of them
MAX_LINES_TO_TABLE = 5  # from the start of a part to its first row, if it begins in a table

# About a token: a few letters of an alphabet, or any other character. A server's tokenizer is not at hand.
_TOKEN = re.compile(r"[A-Za-zÀ-ԯ]{1,6}|\S")
_LINE = re.compile(r"[^\n]*\S[^\n]*")
_SEPARATOR = re.compile(r"[,;](?=\S)")  # of CSV; in prose a space follows


def estimate_tokens(text: str) -> int:
    return _TOKEN.subn("", text)[1]


def cells_of(line: str) -> list[str]:
    """The cells of a table's row, or none if the line is no row."""
    if "|" in line or "\t" in line.strip():
        return re.split(r"[|\t]", line)
    cells = _SEPARATOR.split(line)
    return cells if len(cells) > 2 else []


class Line(NamedTuple):
    """A line, or a piece of a long one."""

    span: Span
    size: int  # its tokens, and those that it is expected to add to the answer
    is_row: bool
    header: Span | None  # of the last table that began above it


@dataclass(frozen=True)
class Part:
    """Lines that the model is shown together."""

    lines: Sequence[Line]

    @property
    def size(self) -> int:
        return sum(line.size for line in self.lines)

    @property
    def body(self) -> Span:
        return Span(self.lines[0].span.start, self.lines[-1].span.end)

    @property
    def spans(self) -> list[Span]:
        """All that is shown: the body, after its table's header if that is in an earlier part."""
        header = next((line.header for line in self.lines[:MAX_LINES_TO_TABLE] if line.is_row), None)
        return [header, self.body] if header and header.end <= self.body.start else [self.body]


def whole_part(source_text: SourceText, has_lists: bool) -> Part:
    """All the lines that are not blank."""
    text, starts = source_text.text, source_text.section_starts
    spans = [Span(*found.span()) for found in _LINE.finditer(text)]
    lines, section, header, width, after_row = [], 0, None, 0, False
    for span, below in zip(spans, [*spans[1:], Span(0, 0)], strict=False):
        line = text[span.start : span.end]
        cells = cells_of(line)
        is_first = section != (section := bisect_right(starts, span.start))
        if is_first:
            header, width = None, 0
        if _are_labels(cells):
            begins_table = not after_row and len(cells) >= min(width, 3) and _has_values(text[slice(*below)])
            is_header = len(cells) > width or begins_table
        else:
            is_header = is_first and bool(cells)  # a sheet's columns may be years
        if is_header:
            header, width = span, len(cells)
        size = estimate_tokens(line) + 1 + (ROW_ANSWER_TOKENS if cells and has_lists else 0)
        lines.append(Line(span, size, bool(cells), header))
        after_row = bool(cells)
    return Part(lines)


def cut(text: str, whole: Part, size: int) -> list[Part]:
    """Parts of about equal size, none much over `size`."""
    lines = [piece for line in whole.lines for piece in _pieces(text, line, size)]
    overlap, total = int(size * OVERLAP), sum(line.size for line in lines)
    count = max(-(-(total - overlap) // (size - overlap)), 1)
    parts: list[Part] = []
    start = done = 0
    for end, line in enumerate(lines, 1):
        done += line.size
        if (done - overlap) * count >= (total - overlap) * (len(parts) + 1) or end == len(lines):
            parts.append(Part(lines[start:end]))
            start = _overlap_start(lines, start, end, size)
    return parts


def _overlap_start(lines: Sequence[Line], start: int, end: int, size: int) -> int:
    """The first line that the next part repeats. It repeats one at least, unless that one is very long."""
    first, repeated = end, 0
    while first > start + 1:
        repeated += lines[first - 1].size
        if repeated > (size / 3 if first == end else size * OVERLAP):
            break
        first -= 1
    return first


def _pieces(text: str, line: Line, size: int) -> Iterator[Line]:
    """A line whole or, if it is long, in pieces that end with a sentence or a word. Rows stay whole if they fit."""
    if line.size <= (size if line.is_row else size // 3):
        yield line
        return
    length = max((line.span.end - line.span.start) * size // line.size // 10, 20)
    piece = re.compile(rf".{{1,{length}}}$|.{{1,{length}}}(?:[.!?;]\s|[。！？])|.{{1,{length}}}\s|.{{1,{length}}}")
    for found in piece.finditer(text, *line.span):
        yield Line(Span(*found.span()), estimate_tokens(found[0]), False, None)


def _are_labels(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell.strip()]
    return len(filled) > 1 and not any(re.search(r"\d\d|^\W*\d\W*$", re.sub(r"\d+ ?%", "%", cell)) for cell in filled)


def _has_values(line: str) -> bool:
    return not _are_labels(cells_of(line))
