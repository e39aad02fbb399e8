"""Makes one row of the lines that a table's row takes when its cells wrap."""

import bisect
from itertools import pairwise, product

from treadle_multimodal.document.layout.rows import LABEL, Cell, Row

# In heights of the text.
LEADING = 0.6  # the most white space between two lines of one cell
OVERLAPPING = -0.15  # as a gap: the lines of a wrapped cell reach into the row that is centred beside them
MAX_LINES = 12


def with_wrapped_cells_joined(rows: list[Row]) -> list[Row]:
    """The rows, with the lines of each wrapped cell in one cell."""
    rows = _with_headings_joined(_with_centred_cells_joined(rows))
    rows = _with_first_lines_joined(rows)
    joined: list[Row] = []
    for index, row in enumerate(rows):
        after = rows[index + 1] if index + 1 < len(rows) else None
        if joined and _continues(joined[-1], row, after) and (both := _stacked(joined[-1], row)):
            joined[-1] = both
        else:
            joined.append(row)
    return joined


def _under(row: Row, cell: Cell) -> list[Cell]:
    """The cells of a row that a cell of another row overlaps from side to side."""
    index = bisect.bisect(row.cells, cell.left, key=lambda other: other.right)
    return row.cells[index : bisect.bisect_left(row.cells, cell.right, key=lambda other: other.left)]


def _stacked(above: Row, below: Row) -> Row | None:
    """The two as one, unless a cell spans two of the other's, or amounts would share a cell."""
    cells = dict.fromkeys(above.cells)
    for cell in below.cells:
        upper = _under(above, cell)
        if len(upper) > 1 or any(len(_under(below, other)) > 1 or other not in cells for other in upper):
            return None
        if upper:
            if (cell.is_amount and upper[0].is_number) or upper[0].is_amount or len(upper[0].lines) >= MAX_LINES:
                return None
            del cells[upper[0]]
        cells[Cell(upper[0].lines + cell.lines) if upper else cell] = None
    return Row(sorted(cells, key=lambda cell: cell.left))


def _with_centred_cells_joined(rows: list[Row]) -> list[Row]:
    """Cells that stand halfway between the two lines of a wrapped one are a row of their own, or in either line's."""
    joined: list[Row] = []
    index = 0
    while index < len(rows):
        count, row = 1, rows[index]
        for tried in (3, 2):
            near = rows[max(index - 1, 0) : index], rows[index : index + tried], rows[index + tried : index + tried + 1]
            if len(near[1]) == tried and (centred := _centred(*near)):
                count, row = tried, centred
                break
        joined.append(row)
        index += count
    return joined


def _centred(before: list[Row], rows: list[Row], after: list[Row]) -> Row | None:
    if any(below.gap_below(above) > LEADING for above, below in pairwise(rows)):
        return None
    borders = [*product(before, rows[:1]), *product(rows[-1:], after)]
    if any(below.gap_below(above) < OVERLAPPING for above, below in borders):
        return None  # two columns whose lines are out of step
    if len(rows) == 3 and _is_around_item(before, rows, after):
        upper = _stacked(rows[0], rows[1])
        return _stacked(upper, rows[2]) if upper and len(upper.cells) == len(rows[1].cells) else None
    row = _stacked(rows[0], rows[-1])
    if row and len(rows) == 3:
        row = None if any(_under(row, cell) for cell in rows[1].cells) else _stacked(row, rows[1])
    wrapped = [cell for cell in row.cells if len(cell.lines) > 1] if row else []
    if not (row and wrapped and len(wrapped) < len(row.cells)):
        return None
    halfway, reach = (wrapped[0].middle + wrapped[0].last_middle) / 2, (wrapped[0].last_middle - wrapped[0].middle) / 5
    is_centred = all(abs(cell.middle - halfway) < reach for cell in row.cells if len(cell.lines) == 1)
    is_certain = len(rows) == 3 or row.cells[0].words[0].is_exact
    return row if is_centred and reach < 0.35 * row.height and is_certain else None


def _is_around_item(before: list[Row], rows: list[Row], after: list[Row]) -> bool:
    """Whether three rows stand apart from their neighbours, and the outer two are lines of a cell of the middle one."""
    first, item, last = rows
    if not (item.is_item and len(first.cells) == len(last.cells) == 1):
        return False
    cells = _under(item, first.cells[0])
    if cells != _under(item, last.cells[0]) or any(cell.is_number for cell in (*cells, *first.cells)):
        return False
    outer = [below.gap_below(above) for above, below in [*product(before, [first]), *product([last], after)]]
    return min(outer, default=0) > max(item.gap_below(first), last.gap_below(item)) + 0.25


def _with_first_lines_joined(rows: list[Row]) -> list[Row]:
    """A label may stand beside the last line of its value, so that the first line is a row of its own above it."""
    joined: list[Row] = []
    for row in rows:
        is_joined = len(joined) > 1 and _is_first_line(joined[-2], joined[-1], row)
        if is_joined and (both := _stacked(joined[-1], row)):
            joined[-1] = both
        else:
            joined.append(row)
    return joined


def _is_first_line(before: Row, line: Row, row: Row) -> bool:
    if not (len(line.cells) == 1 and len(row.cells) == 2 and row.cells[0].is_label):
        return False
    first, value, gap = line.cells[0], row.cells[1], row.gap_below(line)
    is_aligned = abs(first.left - value.left) < value.height / 4 and not LABEL.search(first.text)
    return value.words[0].is_exact and is_aligned and gap <= LEADING and line.gap_below(before) > gap + 0.25


def _with_headings_joined(rows: list[Row]) -> list[Row]:
    """Lines with no numbers that stand close together above a table's first item."""
    joined: list[Row] = []
    for index, row in enumerate(rows):
        above = joined[-1] if joined else None
        if above and _is_heading_line(above) and _is_heading_line(row) and row.gap_below(above) <= LEADING:
            both = _stacked(above, row)
            is_mostly_stacked = both and len(both.cells) <= max(len(above.cells), len(row.cells)) + 1
            # One cell at the margin is a title, or the first item's name.
            is_apart = both and any(len(r.cells) == 1 and r.cells[0].left < both.cells[0].right for r in (above, row))
            is_apart = is_apart or not any(later.is_item for later in rows[index + 1 : index + 5])
            if both and both.is_heading and is_mostly_stacked and not is_apart:
                joined[-1] = both
                continue
        joined.append(row)
    return joined


def _is_heading_line(row: Row) -> bool:
    return not any(character.isdigit() or character in ":：" for cell in row.cells for character in cell.text)


def _continues(item: Row, row: Row, after: Row | None) -> bool:
    """Whether a row has only the next lines of an item's cells."""
    if len(item.cells) < 3 or len(row.cells) >= len(item.cells) or row.gap_below(item) > LEADING:
        return False
    if any(LABEL.search(cell.text) for cell in row.cells):
        return False
    if not any(cell.is_number for cell in item.cells) and len(row.cells) > 1:
        return False
    if after and after.is_item and not row.cells[0].is_amount and _has_no_words(after, row):
        return False  # it names the next item, as on a receipt that gives each two lines
    cells_above = [_under(item, cell) for cell in row.cells]
    if len(row.cells) == 1 and row.cells[0].is_amount:
        return item.is_item and row.cells[0].left > item.cells[-1].right  # its total, set a little lower
    if any(cell.is_number for cell in row.cells):
        # An article's number under its name, and a total that stands beside the middle of their lines.
        codes = [(over[0], cell) for cell, over in zip(row.cells, cells_above, strict=True) if over and cell.is_number]
        is_code = [cell.text.isdigit() and len(cell.text) > 5 and not above.is_plain_number for above, cell in codes]
        return item.is_item and bool(codes) and all(is_code)
    return all(above and _is_wrapped(item, above[0], cell) for cell, above in zip(row.cells, cells_above, strict=True))


def _has_no_words(row: Row, above: Row) -> bool:
    return all(other.is_number for cell in above.cells for other in _under(row, cell))


def _is_wrapped(item: Row, above: Cell, cell: Cell) -> bool:
    """Whether a cell's first word had no room on the line above."""
    last, height = above.lines[-1], cell.height
    if above.is_plain_number or not 0.8 < height / above.height < 1.25:
        return False
    if cell.left < above.left - height / 2 and cell.right < above.right - height / 2:
        return False
    edge = next((other.left for other in item.cells if other.left > above.left), above.right)
    free_width = edge - last[-1].right - (cell.words[0].right - cell.left)
    is_mid_sentence = cell.text[0].islower() or last[-1].word.text[-1] in ",-"
    # The next cell's text begins some way into its column, and far into it if that is a number.
    return free_width < (6 if len(last) > 2 else 3) * height or (is_mid_sentence and len(last) > 2)
