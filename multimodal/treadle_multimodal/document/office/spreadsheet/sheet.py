"""Lays out one sheet of a workbook in any format."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from openpyxl.utils.cell import get_column_letter

from treadle_multimodal.document.office.blocks import Block, labelled, row_text
from treadle_multimodal.document.office.context import ReadContext
from treadle_multimodal.document.office.tables import grid_lines

MAX_COLUMNS = 16384
MAX_NAMED_CELLS = 5  # in a notice
MARGIN_CODE = re.compile(r'&(?:"[^"]*"|K[0-9A-Fa-f+-]{6}|\d+|.)')


class Sheet:
    """Collects a sheet's content. Rows and columns count from 1, and only cells with a value take memory.

    Attributes:
        drawings: The blocks of each picture, chart and text box, with the row in which it starts.
    """

    def __init__(self, name: str, context: ReadContext) -> None:
        self.name = name
        self.hidden_rows: set[int] = set()
        self.hidden_columns: set[int] = set()
        self.headers: list[Block] = []
        self.footers: list[Block] = []
        self.drawings: list[tuple[int, list[Block]]] = []
        self._context = context
        self._rows: defaultdict[int, dict[int, str]] = defaultdict(dict)
        self._cell_count = self._length = 0
        self._comments: list[Block] = []
        self._uncalculated: list[str] = []

    def set(self, row: int, column: int, text: str, value: object = None) -> None:
        """Sets a cell's text. `value` is what the cell stores, which its format may hide."""
        if text and not text.isspace():
            self._cell_count += 1
            self._length += len(text)
            self._context.check_cells(self._cell_count)
            self._context.check_characters(self._length)
            self._rows[row][column] = text
        else:
            self._context.leave_out_value(value)

    def merge(self, ranges: Iterable[tuple[range, range]]) -> None:
        """Empties all but the first cell of each merged range of rows and columns, as the others are not shown."""
        columns = {row: sorted(cells) for row, cells in self._rows.items()}
        rows, visited = sorted(columns), 0
        for merged_rows, merged_columns in ranges:
            covered = _within(rows, merged_rows)
            self._context.check_cells(visited := visited + len(covered))
            for row in covered:
                for column in _within(columns[row], merged_columns):
                    if (row, column) != (merged_rows.start, merged_columns.start):
                        self._rows[row].pop(column, None)

    def add_uncalculated(self, row: int, column: int) -> None:
        """Records a formula that was saved without its value."""
        self._uncalculated.append(_cell_name(row, column))

    def add_comment(self, row: int, column: int, text: str) -> None:
        self._comments += labelled(f"Comment: ({_cell_name(row, column)})", [text])

    def leave_out(self) -> None:
        """Gives notice of a hidden sheet."""
        self._context.notice(f"sheet {self.name} is hidden, and was not read")

    def finish(self) -> None:
        """Adds the sheet to the document."""
        if cells := self._uncalculated:
            rest = f" and {len(cells) - MAX_NAMED_CELLS:,} more" if len(cells) > MAX_NAMED_CELLS else ""
            self._context.notice(
                f"in sheet {self.name}, formulas were saved without their values, in "
                f"{', '.join(cells[:MAX_NAMED_CELLS])}{rest}; open the file in a spreadsheet program and save it again"
            )
        rows = self._shown_rows()
        lines: list[Block] = []
        for (number, line), last in zip(rows.items(), [0, *rows], strict=False):
            skipped = range(last + 1, number)
            lines += [line] if all(row in self.hidden_rows for row in skipped) else ["", line]
        above: list[Block] = []
        below: list[Block] = []
        first_row = next(iter(rows), 0)
        for row, blocks in sorted(self.drawings, key=lambda drawing: drawing[0]):
            (above if row <= first_row else below).extend([*blocks, ""])  # so that none cuts a table in two
        headers, footers = dict.fromkeys(self.headers), dict.fromkeys(self.footers)
        blocks = [*headers, "", *above, *lines, "", *below, *footers, "", *self._comments]
        self._context.add_section(f"sheet {self.name}", blocks)

    def _shown_rows(self) -> dict[int, str]:
        used = {column for row in self._rows.values() for column in row}
        self._context.leave_out("hidden row{s}", len(self.hidden_rows & self._rows.keys()))
        self._context.leave_out("hidden column{s}", len(self.hidden_columns & used))
        hidden = sorted(self.hidden_columns)
        places = {column: column - bisect_left(hidden, column) for column in used - self.hidden_columns}
        rows = {
            number: cells
            for number in sorted(self._rows.keys() - self.hidden_rows)
            if (cells := {places[column]: text for column, text in self._rows[number].items() if column in places})
        }
        return dict(zip(rows, grid_lines(list(rows.values()), self._context), strict=True))


def margin_text(code: str) -> str:
    """The text of one of Excel's headers or footers, without its fonts, and its fields such as the page's number."""
    replacements = {"&&": "&", "&L": "\0", "&C": "\0", "&R": "\0"}
    text = MARGIN_CODE.sub(lambda found: replacements.get(found[0], ""), code)
    return margin_line(text.split("\0"))


def margin_line(pieces: Iterable[str]) -> str:
    """Joins the left, middle and right of a header or footer, but not what is left of "Page 1 of 2" without fields."""
    return row_text(piece for piece in pieces if not re.fullmatch(r"(?:\W|page|of)*", piece, re.IGNORECASE))


def _within(numbers: list[int], span: range) -> list[int]:
    return numbers[bisect_left(numbers, span.start) : bisect_left(numbers, span.stop)]


def _cell_name(row: int, column: int) -> str:
    return f"{get_column_letter(column)}{row}"
