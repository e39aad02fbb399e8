"""Markdown as OCR models write it: headings and emphasis, and tables in HTML or with pipes.

It is not rendered, since what looks like markup is mostly printed: list numbers, <someone@example.com>, ****1234.
Markup is overwritten by as many other characters, so that each word keeps its probabilities.
"""

import html
import re
from collections.abc import Iterator
from itertools import groupby

from treadle.cores.reading.vision.doctags import ROW_END
from treadle.cores.reading.vision.marks import InkMarks
from treadle.cores.reading.vision.text import ScoredText, ScoredWord, place_in_table
from treadle_multimodal.document.contents import PageWord

Row = list[list[ScoredWord]]  # the words of each cell
MAX_SPAN = 100  # columns or rows of one cell

_REMOVED = "\0"  # in place of markup inside a word
_SPACING = re.compile(
    r"^[ \t]*(?:```.*|#{1,6} |(?:[-*_] ?){3,}$|\|[ :|]*-[ :|-]*$)"  # a fence, a heading's mark, a rule, a table's rule
    r"|!\[[^\]\n]*\]\([^)\n]*\)(?: ?\d+,\d+,\d+,\d+)?"  # a figure, perhaps with its box
    r"|</?(?:br|hr|p|div|img|ul|ol|li|h[1-6]|center|caption|thead|tbody|tfoot)(?: [^<>\n]*)?/?>",
    re.MULTILINE,
)
_INLINE = re.compile(r"</?(?:b|i|u|em|strong|span|sub|sup)(?: [^<>\n]*)?>")
_EMPHASIS = re.compile(r"(?<![\w*\\])(\*{1,3})([^\s*](?:[^*\n]*[^\s*\\])?)\1(?![\w*])")
_ESCAPE = re.compile(r"\\([$%&#*_|\[\]])")
_TABLE = re.compile(r"<table\b.*?(?:</table>|\Z)", re.DOTALL)
_TABLE_TAG = re.compile(r"<(/?)(table|tr|td|th)\b([^<>]*)(?:>|\Z)")
_PIPE = re.compile(r"(?<!\\)\|")


def with_printed_rows(text: str) -> str:
    """The text at the same length, with a row's end only where the page has one. HTML has a line for each cell."""
    return _TABLE.sub(lambda table: table[0].replace("\n", " ").replace("</tr>", f" {ROW_END}"), text)


def place_markdown(written: ScoredText, marks: InkMarks) -> list[PageWord]:
    """Boxes for the words. Markdown has no places, so its lines and rows go evenly down the printed part."""
    text = _SPACING.sub(lambda found: " " * len(found[0]), written.text)
    text = _INLINE.sub(lambda found: _REMOVED * len(found[0]), text)
    text = _EMPHASIS.sub(lambda found: found[2].center(len(found[0]), _REMOVED), text)
    blocks = [rows for block in _blocks(ScoredText(text, written.probabilities)) if (rows := list(filter(any, block)))]
    left, top, right, bottom = marks.bounds
    row_height, words = (bottom - top) / max(sum(map(len, blocks)), 1), []
    for rows in blocks:
        words += place_in_table(rows, (left, top, right, top + len(rows) * row_height), 1.5 * marks.height)
        top += len(rows) * row_height
    return words


def _blocks(written: ScoredText) -> Iterator[list[Row]]:
    """Each table, and each run of lines between tables as rows of one cell."""
    done = 0
    for table in _TABLE.finditer(written.text):
        yield from _line_blocks(written[done : table.start()])
        yield _html_rows(written[table.start() : table.end()])
        done = table.end()
    yield from _line_blocks(written[done:])


def _line_blocks(written: ScoredText) -> Iterator[list[Row]]:
    lines = (written[line.start() : line.end()] for line in re.finditer(r"\S(?:.*\S)?", written.text))
    for is_table, group in groupby(lines, lambda line: line.text.startswith("|")):
        yield [_pipe_cells(line) if is_table else [_words(line)] for line in group]


def _pipe_cells(line: ScoredText) -> Row:
    starts = [pipe.end() for pipe in _PIPE.finditer(line.text)]
    ends = [*(start - 1 for start in starts[1:]), len(line.text)]
    return [_words(line[start:end]) for start, end in zip(starts, ends, strict=True) if start < len(line.text)]


def _html_rows(table: ScoredText) -> list[Row]:
    """A merged cell's words are in the first of its columns and rows. The table may stop anywhere."""
    rows: list[Row] = [[]]
    covered_until: dict[int, int] = {}  # by column, the last row that a merged cell covers
    tags = list(_TABLE_TAG.finditer(table.text))
    for tag, end in zip(tags, [*(match.start() for match in tags[1:]), len(table.text)], strict=False):
        words = _words(table[tag.end() : end])
        if tag[0].startswith("<tr"):
            rows.append([])
        if words or tag[0].startswith(("<td", "<th")):
            row = rows[-1]
            while covered_until.get(len(row), 0) >= len(rows):
                row.append([])
            columns = range(len(row), len(row) + _span(tag[3], "colspan"))
            covered_until |= dict.fromkeys(columns, len(rows) + _span(tag[3], "rowspan") - 1)
            row.append(words)
    return rows


def _span(attributes: str, name: str) -> int:
    found = re.search(rf"{name}=\W?([1-9]\d{{0,3}})", attributes)
    return min(int(found[1]), MAX_SPAN) if found else 1


def _words(written: ScoredText) -> list[ScoredWord]:
    return [(part, score) for word, score in written.words() for part in _unescaped(word).split()]


def _unescaped(word: str) -> str:
    """Only entities with their semicolon count, or the "&copy" of a printed address would."""
    return re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), _ESCAPE.sub(r"\1", word.replace(_REMOVED, "")))
