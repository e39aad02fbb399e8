"""Finds the bytes of each row in a batch file: JSON lines, one JSON array, or objects that are indented over lines."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import BinaryIO, NamedTuple

_SPACE = " \t\r\n"
_STARTS_ARRAY_OR_INDENTED = re.compile(r"\s*(\[\s*([{\]]|$)|\{\s*$)")
_UP_TO_BRACKET = re.compile(r'(?:[^"{}]++|"(?:[^"\\]++|\\.?)*+"?)*+([{}]|\Z)')
_BETWEEN_ROWS = re.compile(r"[ \t\r\n,\[\]]*")


class RowSpan(NamedTuple):
    """The bytes of one row, and where they are in the file."""

    line: int  # on which it starts
    start: int
    data: bytes


def row_spans(file: BinaryIO) -> Iterator[RowSpan]:
    """Yield each row, and any other text that stands where a row should. The file must be seekable."""
    head = file.read(4)
    encoding: str = json.detect_encoding(head)
    mark = "".encode(encoding)  # as long as the file's byte-order mark
    if encoding.startswith("utf-8"):
        encoding = "latin-1"  # a character for each byte, so that bytes that are not UTF-8 fail only their own row
    elif mark:
        encoding += "-le" if head[0] == 0xFF else "-be"
    start = file.seek(len(mark))
    text = io.TextIOWrapper(file, encoding, errors="replace", newline="")
    try:
        for line, piece, is_row in _pieces(text):
            data = piece.encode(encoding)
            if is_row:
                yield RowSpan(line, start, data)
            start += len(data)
    finally:
        if not file.closed:
            text.detach()  # or it would close the file


def _pieces(text: Iterable[str]) -> Iterator[tuple[int, str, bool]]:
    """Yield all of the text in pieces, each with its line's number and whether it is a row."""
    lines = enumerate(text, 1)
    is_first = True
    for number, line in lines:
        row = line.rstrip(_SPACE)
        if row and is_first and _STARTS_ARRAY_OR_INDENTED.match(row):
            yield from _objects(chain([(number, line)], lines))
            return
        is_first = is_first and not row
        yield number, row, bool(row)
        yield number, line[len(row) :], False


def _objects(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str, bool]]:
    """As `_pieces`, where a row ends at its closing brace."""
    depth, first, parts = 0, 0, list[str]()
    for number, line in lines:
        position = 0
        while position < len(line):
            if not parts:
                end = _BETWEEN_ROWS.match(line, position).end()  # type: ignore[union-attr]
                yield number, line[position:end], False
                if (position := end) == len(line):
                    break
                first = number
            match = _UP_TO_BRACKET.match(line, position)
            assert match
            if not depth and match[1] == "{" and match.start(1) > position:  # text that is no object comes first
                yield number, line[position : match.start(1)], True
                position = match.start(1)
                continue
            parts.append(match[0])
            position, depth = match.end(), max(depth + {"{": 1, "}": -1, "": 0}[match[1]], 0)
            if not depth:
                yield first, "".join(parts), True
                parts.clear()
    if parts:
        yield first, "".join(parts), True
