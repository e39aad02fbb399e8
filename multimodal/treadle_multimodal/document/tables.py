"""Finds the tables in a block of rows, so that each value stays under its heading."""

from __future__ import annotations

import bisect
import statistics
from dataclasses import dataclass, field
from itertools import pairwise

from treadle_multimodal.document.rows import Cell, Row

# In heights of the text.
TABLE_BREAK = 3.0  # white space that ends a table
ALIGNED = 0.5

Line = list[list[Cell]]  # a line of the text: for each column, no cell, one, or the lines of a wrapped cell


@dataclass(eq=False)
class Column:
    left: float
    right: float
    cells: dict[int, Cell] = field(default_factory=dict)  # by row


def find_table(rows: list[Row], first: int, is_right_to_left: bool) -> tuple[int, list[Line]]:
    """How many rows from `first` on share its columns, and their lines. Rows that are no table have no empty cells."""
    columns: list[Column] = []
    count = 0  # up to the last row that is in the columns
    for number in range(len(rows) - first if len(rows[first].cells) > 2 else 0):
        row = rows[first + number]
        if number and (row.gap_below(rows[first + number - 1]) > TABLE_BREAK or number > count + 2):
            break
        if number and _starts_another(rows[first + number - 1], row):
            break
        if _add(columns, number, row):
            count = number + 1
        elif len(row.cells) > 1:  # a single cell across the columns is a title or a long description
            break
    rows = rows[first : first + max(count, 1)]
    columns, step = _with_headings_joined(columns), -1 if is_right_to_left else 1
    if not _is_table(rows, columns):
        return len(rows), [_plain(row)[::step] for row in rows]
    return len(rows), _lines(rows, columns[::step], step)


def _plain(row: Row) -> Line:
    return [[cell] for cell in row.cells]


def _is_heading(row: Row) -> bool:
    return len(row.cells) > 2 and not any(cell.is_number or cell.text[-1] in ":：" for cell in row.cells)


def _starts_another(above: Row, row: Row) -> bool:
    return row.gap_below(above) > 1 and _is_heading(row) and not _is_heading(above)


def _add(columns: list[Column], number: int, row: Row) -> bool:
    """Puts each cell in the column that it overlaps, or in a new one. Fails if a cell spans columns or shares one."""
    places = []
    for cell in row.cells:
        slack = min(0.2 * cell.height, (cell.right - cell.left) / 4)
        at = bisect.bisect(columns, cell.left + slack, key=lambda column: column.right)
        to = bisect.bisect(columns, cell.right - slack, key=lambda column: column.left)
        if to - at > 1 or (to > at and places and places[-1] == (at, to)):
            return False
        places.append((at, to))
    for cell, (at, to) in reversed(list(zip(row.cells, places, strict=True))):
        if to <= at:
            columns.insert(at, Column(cell.left, cell.right))
        column = columns[at]
        column.left, column.right = min(column.left, cell.left), max(column.right, cell.right)
        column.cells[number] = cell
    return True


def _with_headings_joined(columns: list[Column]) -> list[Column]:
    """A heading on the left of a wide column need not overlap the numbers on its right. It is one column with them."""
    pairs = sorted(pairwise(columns), key=lambda pair: (len(pair[0].cells) > 1, pair[1].left - pair[0].right))
    joined: set[Column] = set()
    dropped: set[Column] = set()
    for left, right in pairs:
        is_apart = (0 in left.cells) == (0 in right.cells) or left.cells.keys() & right.cells.keys()
        if not (is_apart or {left, right} & joined):
            left.cells, left.right = left.cells | right.cells, right.right
            joined |= {left, right}
            dropped.add(right)
    return [column for column in columns if column not in dropped]


def _is_table(rows: list[Row], columns: list[Column]) -> bool:
    """Headings with values below them, or several full rows, in columns whose cells line up."""
    wide = [row for row in rows if len(row.cells) > 1]
    if len(wide) < 2 or len(columns) > len(rows[0].cells) + 2 or 2 * sum(map(_has_label, wide)) >= len(wide):
        return False
    if 4 * sum(map(_is_aligned, columns)) < 3 * len(columns):
        return False
    return _is_heading(rows[0]) or sum(len(row.cells) > 2 for row in rows) >= 3


def _has_label(row: Row) -> bool:
    return any(cell.text[-1] in ":：" or cell.text[0] in ":：" for cell in row.cells)


def _is_aligned(column: Column) -> bool:
    cells = [cell for number, cell in column.cells.items() if number]
    edges = [(cell.left, cell.right, (cell.left + cell.right) / 2) for cell in cells]
    for places in zip(*edges, strict=True):
        usual = statistics.median_low(places)
        if 2 * sum(abs(x - usual) <= ALIGNED * cell.height for x, cell in zip(places, cells, strict=True)) >= len(
            cells
        ):
            return True
    return not cells


def _lines(rows: list[Row], columns: list[Column], step: int) -> list[Line]:
    grid: list[Line] = [[[c.cells[n]] if n in c.cells else [] for c in columns] for n in range(len(rows))]
    totals = _totals(rows, grid)
    kept = _with_wrapped_cells_joined(rows[:totals], grid[:totals], columns)
    # A column that only the totals use would be empty in every line.
    used = [index for index in range(len(columns)) if any(line[index] for _, line in kept)]
    lines = [[line[index] for index in used] if any(line) else _plain(rows[number]) for number, line in kept]
    return lines + [_plain(row)[::step] for row in rows[totals:]]


def _totals(rows: list[Row], grid: list[Line]) -> int:
    """The row from which a table goes on as labels with one value each, which need no heading."""

    def is_total(number: int) -> bool:
        cells = [cell for column in grid[number] for cell in column]
        return len(cells) < 2 or (not cells[0].is_number and (len(cells) == 2 or _has_label(rows[number])))

    first = len(rows)
    while first > 2 and is_total(first - 1):
        first -= 1
    pairs = [number for number in range(first, len(rows)) if len(rows[number].cells) > 1]
    places = {
        max(index for index, column in enumerate(grid[number]) if column) for number in pairs if any(grid[number])
    }
    body = [line for line in grid[1:first] if sum(map(bool, line)) > 1]
    if not pairs or len(places) > 1 or not any(line[place] for line in body for place in places):
        return len(rows)  # the values are in several columns, so the column matters
    for number in pairs:
        is_set_off = rows[number].gap_below(rows[number - 1]) > rows[1].gap_below(rows[0]) + 0.5
        if is_set_off or _has_label(rows[number]) or not grid[number][0] or len(pairs) > 2:
            return number if all(line[place] for line in body for place in places) else len(rows)
    return len(rows)


def _with_wrapped_cells_joined(rows: list[Row], grid: list[Line], columns: list[Column]) -> list[tuple[int, Line]]:
    """The lines with their first rows' numbers, once each row that only continues the cells above has joined them."""
    full = [number for number, line in enumerate(grid) if number and _has_number(line)]
    usual_gap = statistics.median([rows[number].gap_below(rows[number - 1]) for number in full] or [0])
    starts = sorted(column.left for column in columns)

    def continues(above: Cell, cell: Cell, gap: float) -> bool:
        if above.is_number or gap > 0.6 or not 0.8 < cell.height / above.height < 1.25:
            return False
        if cell.left < above.left - ALIGNED * cell.height and cell.right < above.right - ALIGNED * cell.height:
            return False
        at = bisect.bisect(starts, above.left)
        room = starts[at] - above.right if at < len(starts) else 0
        return gap < usual_gap - 0.15 or room < cell.words[0].right - cell.left + 3 * cell.height

    lines: list[tuple[int, Line]] = []
    for number, line in enumerate(grid):
        filled = [index for index, column in enumerate(line) if column]
        above = lines[-1][1] if lines else []
        gap = rows[number].gap_below(rows[number - 1]) if number else 0
        if not (filled and any(above)):
            lines.append((number, line))
        elif gap < -0.2 and not any(above[index] for index in filled):  # cells centred beside a wrapped one
            for index in filled:
                above[index] = line[index]
        elif (
            not _has_number(line)
            and len(filled) < sum(map(bool, above))
            and not _heads_next(grid, number, filled)
            and all(above[index] and continues(above[index][-1], line[index][0], gap) for index in filled)
        ):
            for index in filled:
                above[index] += line[index]
        else:
            lines.append((number, line))
    return lines


def _has_number(line: Line) -> bool:
    return any(cell.is_number for column in line for cell in column)


def _heads_next(grid: list[Line], number: int, filled: list[int]) -> bool:
    """Whether the row below holds this row's numbers, as on a receipt that gives an item two lines."""
    below = grid[number + 1] if number + 1 < len(grid) else []
    return _has_number(below) and all(cell.is_number for index in filled for cell in below[index])
