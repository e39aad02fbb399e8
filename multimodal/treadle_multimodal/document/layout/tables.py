"""Finds the tables in a block of rows, so that each value stays under its heading."""

import bisect
import statistics
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from treadle_multimodal.document.layout.rows import LABEL, Cell, Row

# In heights of the text.
TABLE_BREAK = 3.0  # white space that ends a table
ALIGNED = 0.5

MAX_INTERRUPTION = 10  # rows of titles or descriptions between two of a table's own

Line = list[Cell | None]  # a line of the text; None is an empty cell


@dataclass(eq=False)
class Column:
    """The cells of one column, and the width that they cover together."""

    left: float
    right: float
    cells: dict[int, Cell] = field(default_factory=dict)  # by row


def find_table(rows: list[Row], first: int, is_right_to_left: bool) -> list[Line]:
    """A line for each row from `first` on that shares its columns. Rows that are no table have no empty cells."""
    step = -1 if is_right_to_left else 1
    columns: list[Column] = []
    count = 1  # up to the last row that has values in the columns
    if _may_start(rows, first):
        for number in range(len(rows) - first):
            row = rows[first + number]
            if number and (number > count + MAX_INTERRUPTION or _ends(rows[first], rows[first + number - 1], row)):
                break
            if len(row.cells) == 1 and not row.cells[0].is_plain_number and number > 1:
                continue  # a title or a description, which may span the columns
            if _add(columns, number, row):
                count = number + 1
            elif len(row.cells) > 1 and (row.is_item or row.is_heading or not _has_items_below(rows, first + number)):
                break
    rows, columns = rows[first : first + count], _with_headings_joined(columns)
    if not _is_table(rows, columns):
        return [_plain(row, step) for row in rows]
    return _lines(rows, columns[::step], step)


def _plain(row: Row, step: int) -> Line:
    return [*row.cells[::step]]


def _may_start(rows: list[Row], first: int) -> bool:
    """Two cells are more often a label and its value, unless both have only numbers below them."""
    cells, below = rows[first].cells, rows[first + 1].cells if first + 1 < len(rows) else []
    if len(cells) != 2:
        return len(cells) > 2
    overlapping = [cell for cell in below if cell.right > cells[0].left]
    has_numbers_below = bool(overlapping) and all(cell.is_number for cell in overlapping)
    return has_numbers_below and not any(cell.is_number or cell.is_label for cell in cells)


def _ends(top: Row, above: Row, row: Row) -> bool:
    """Whether a row is too far down, or heads another table."""
    gap = row.gap_below(above)
    return gap > TABLE_BREAK or (row.is_heading and (not top.is_heading or (gap > 1 and not above.is_heading)))


def _has_items_below(rows: list[Row], index: int) -> bool:
    return not any(cell.is_amount for cell in rows[index].cells) and any(
        row.is_item for row in rows[index + 1 : index + 1 + MAX_INTERRUPTION]
    )


def _add(columns: list[Column], number: int, row: Row) -> bool:
    """Puts each cell in the column that it overlaps, or in a new one. Fails if a cell spans columns or shares one."""
    places: list[tuple[int, int]] = []
    for cell in row.cells:
        slack = min(0.2 * cell.height, (cell.right - cell.left) / 4)
        start = bisect.bisect(columns, cell.left + slack, key=lambda column: column.right)
        end = bisect.bisect(columns, cell.right - slack, key=lambda column: column.left)
        if end - start > 1 or (places and start < max(places[-1])):
            return False
        places.append((start, end))
    for cell, (start, end) in reversed(list(zip(row.cells, places, strict=True))):
        if end <= start:
            columns.insert(start, Column(cell.left, cell.right))
        column = columns[start]
        column.left, column.right = min(column.left, cell.left), max(column.right, cell.right)
        column.cells[number] = cell
    return True


def _with_headings_joined(columns: list[Column]) -> list[Column]:
    """A heading on the left of a wide column need not overlap the numbers on its right. It is one column with them."""
    neighbours = [(pair, _may_join(*pair)) for pair in pairwise(columns)]
    dropped: set[Column] = set()
    for may_join, group in groupby(neighbours, lambda entry: entry[1]):
        pairs = [pair for pair, _ in group if may_join]
        if len(pairs) % 2 == 0:  # one column is left over, so the nearest go first
            pairs.sort(key=lambda pair: pair[1].left - pair[0].right)
        joined: set[Column] = set()
        for left, right in pairs:
            if not {left, right} & joined:
                left.cells, left.right = left.cells | right.cells, right.right
                joined |= {left, right}
                dropped.add(right)
    return [column for column in columns if column not in dropped]


def _may_join(left: Column, right: Column) -> bool:
    return (0 in left.cells) != (0 in right.cells) and not left.cells.keys() & right.cells.keys()


def _is_table(rows: list[Row], columns: list[Column]) -> bool:
    """Headings with values below them, or several full rows, in columns whose cells line up."""
    wide = [row for row in rows if len(row.cells) > 1]
    if len(rows) < 2 or len(columns) > len(rows[0].cells) + 1 or 2 * sum(map(_has_label, wide)) > len(wide):
        return False
    if 4 * sum(map(_is_aligned, columns)) < 3 * len(columns):
        return False
    if rows[0].is_heading or len(rows[0].cells) == 2:
        return True
    full = sum(len(row.cells) >= max(len(columns) - 1, 3) for row in rows)
    return not _has_label(rows[0]) and full >= max(0.6 * len(wide), 3)


def _has_label(row: Row) -> bool:
    return any(LABEL.search(cell.text) for cell in row.cells[:-1])


def _is_aligned(column: Column) -> bool:
    cells = [cell for number, cell in column.cells.items() if number]
    edges = [(cell.left, cell.right, (cell.left + cell.right) / 2) for cell in cells]
    for places in zip(*edges, strict=True):
        median = statistics.median_low(places)
        aligned = sum(abs(x - median) <= ALIGNED * cell.height for x, cell in zip(places, cells, strict=True))
        if 2 * aligned >= len(cells):
            return True
    return not cells


def _lines(rows: list[Row], columns: list[Column], step: int) -> list[Line]:
    grid: list[Line] = [[column.cells.get(number) for column in columns] for number in range(len(rows))]
    totals = _totals(rows, grid)
    # A column that only the totals use would be empty in every line.
    body = [line for number, line in enumerate(grid) if number not in totals]
    used = [index for index in range(len(columns)) if any(line[index] for line in body)]
    return [
        [line[index] for index in used] if number not in totals and any(line) else _plain(row, step)
        for number, (row, line) in enumerate(zip(rows, grid, strict=True))
    ]


def _totals(rows: list[Row], grid: list[Line]) -> set[int]:
    """The rows at a table's end that are a label and its amount, and so need no heading."""
    places = [[index for index, cell in enumerate(line) if cell] for line in grid]
    first = len(rows)
    while first > 2 and (len(cells := rows[first - 1].cells) < 2 or (len(cells) == 2 and not cells[0].is_number)):
        first -= 1
    pairs = [number for number in range(first, len(rows)) if len(places[number]) == 2]
    body = [filled for filled in places[1:first] if len(filled) > 1]
    amounts = {i for line in grid for i, cell in enumerate(line) if cell and cell.is_amount}
    if not (pairs and amounts and all(max(amounts) in filled for filled in body)):
        return set()  # values are in one column or another, so the column matters

    def is_set_off(number: int) -> bool:
        is_lower = rows[number].gap_below(rows[number - 1]) > max(rows[1].gap_below(rows[0]), 0) + 0.5
        return is_lower or _has_label(rows[number]) or not grid[number][0]

    is_long_list = len(pairs) > 2 and (len(body) > 1 or not rows[0].cells[0].words[0].is_exact)
    start = next((number for number in pairs if is_long_list or is_set_off(number)), len(rows))
    return {number for number in pairs if number >= start and places[number][-1] == max(amounts)}
