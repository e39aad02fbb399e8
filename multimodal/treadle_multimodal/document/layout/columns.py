"""Finds blocks that stand side by side, such as columns of prose or two addresses, and puts one after the other.

A gutter runs between a table's columns too, and between labels and their values. Parting those would do more harm than
leaving two blocks interleaved, so rows are split only on evidence that the two sides are independent.
"""

import bisect
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from treadle_multimodal.document.layout.rows import LABEL, WIDE_GAP, WORD, Cell, Row, find_rows

MAX_DEPTH = 8  # of blocks within blocks
PROSE_WIDTH = 10  # in heights of the text
SECTION_GAP = 4  # the same
MAX_DESCRIPTION = 10  # rows between two of a table's items


Lines = list[list[Cell]]  # one side of a gutter, with an entry for each row


class Gutter(NamedTuple):
    """White space from `left` to `right`, down the rows from `first` to just before `end`."""

    left: float
    right: float
    first: int
    end: int


def find_blocks(cells: Sequence[Cell], is_right_to_left: bool, depth: int = 0) -> list[list[Row]]:
    """The page's rows in reading order, as runs in which nothing independent stands side by side."""
    rows = find_rows(cells)
    blocks, done = [], 0
    for gutter in _splits(rows, is_right_to_left) if depth < MAX_DEPTH else ():
        blocks.append(rows[done : gutter.first])
        sides = _sides(rows, gutter)
        for side in reversed(sides) if is_right_to_left else sides:
            blocks += find_blocks([cell for line in side for cell in line], is_right_to_left, depth + 1)
        done = gutter.end
    return [block for block in (*blocks, rows[done:]) if block]


def _splits(rows: list[Row], is_right_to_left: bool) -> list[Gutter]:
    """The gutters to split at, from the top. Where two cross the same rows, the longer is taken."""
    found, tables = [], _tables(rows)
    for gutter in _gutters(rows):
        parts = list(_paragraphs(rows, gutter))
        # A running head or a page number is no part of the columns.
        body = parts[parts[0].end - parts[0].first == 1 : len(parts) - (parts[-1].end - parts[-1].first == 1)]
        if body and _is_prose(*_sides(rows, merged := gutter._replace(first=body[0].first, end=body[-1].end))):
            found.append(merged)
        else:
            for stretch in _outside_tables(rows, gutter, tables):
                found += _between_blocks(rows, stretch, is_right_to_left)
    taken, splits = [False] * len(rows), []
    for gutter in sorted(found, key=lambda gutter: (gutter.first - gutter.end, gutter.left - gutter.right)):
        if not any(taken[gutter.first : gutter.end]):
            taken[gutter.first : gutter.end] = [True] * (gutter.end - gutter.first)
            splits.append(gutter)
    return sorted(splits, key=lambda gutter: gutter.first)


def _tables(rows: list[Row]) -> list[int | None]:
    """For each row of a table of numbers (an item, a heading, or a line between those), that table's first row."""
    tables: list[int | None] = [None] * len(rows)
    for index, row in enumerate(rows):
        if not row.is_item:
            continue
        first = table = index
        for above in range(index - 1, max(index - 1 - MAX_DESCRIPTION, -1), -1):
            if (earlier := tables[above]) is not None:
                if _is_same_size(row.cells[0], rows[above].cells[0]):
                    first, table = above, earlier
                break
            if rows[above].is_heading:
                first = table = above - (above > 0 and _is_upper_heading(rows[above - 1], rows[above]))
                break
        tables[first : index + 1] = [table] * (index + 1 - first)
    return tables


def _is_upper_heading(row: Row, heading: Row) -> bool:
    has_data = any(re.search(r"[\d:：]", cell.text) for cell in row.cells)
    return not has_data and heading.gap_below(row) < (0.4 if len(row.cells) > 1 else 0)


def _is_same_size(cell: Cell, other: Cell) -> bool:
    return not cell.words[0].is_exact or 0.88 < cell.height / other.height < 1.14


def _outside_tables(rows: list[Row], gutter: Gutter, tables: list[int | None]) -> Iterator[Gutter]:
    """The stretches of a gutter in which it parts neither a table nor a label from its amount."""
    across = {
        index: (left[-1], right[0])
        for index, (left, right) in enumerate(zip(*_sides(rows, gutter), strict=True), gutter.first)
        if left and right and _is_level(left[-1], right[0])
    }
    crossed = {tables[index] for index, cells in across.items() if _is_same_size(*cells)} - {None}

    def is_tied(index: int) -> bool:
        return tables[index] in crossed or (index in across and across[index][1].is_amount)

    for tied, group in groupby(range(gutter.first, gutter.end), is_tied):
        if not tied:
            run = list(group)
            yield gutter._replace(first=run[0], end=run[-1] + 1)


def _is_level(cell: Cell, other: Cell) -> bool:
    slack = 0.12 if cell.words[0].is_exact and other.words[0].is_exact else 0.4
    # Text of two sizes is level if it stands on one baseline.
    return abs(cell.middle - other.middle) <= slack * other.height + 0.3 * abs(cell.height - other.height)


def _between_blocks(rows: list[Row], gutter: Gutter, is_right_to_left: bool) -> Iterator[Gutter]:
    """The stretches that part two blocks. One goes on across a blank line, unless labels and values follow."""
    runs: list[list[Gutter]] = [[]]
    passing = set()
    for part in _paragraphs(rows, gutter):
        if _separates_blocks(rows, part, is_right_to_left):
            passing.add(part)
        if runs[-1] and rows[part.first].gap_below(rows[part.first - 1]) > SECTION_GAP:
            runs.append([])
        if part in passing or not _may_have_values(*_sides(rows, part)[:: -1 if is_right_to_left else 1]):
            runs[-1].append(part)
        else:
            runs.append([])
    if len(runs[-1]) > 1 and gutter.end < len(rows) and rows[gutter.end].gap_below(rows[gutter.end - 1]) < 0.5:
        last = runs[-1][-1]
        if not all(map(any, _sides(rows, last))):
            runs[-1].pop()  # the first lines of whatever closes the gutter
    for run in runs:
        if len(run) > 1 and _separates_blocks(rows, merged := run[0]._replace(end=run[-1].end), is_right_to_left):
            yield merged
        else:
            yield from (part for part in run if part in passing)


def _may_have_values(before: Lines, after: Lines) -> bool:
    pairs = ((left[-1], right[0]) for left, right in zip(before, after, strict=True) if left and right)
    return any(
        _is_level(label, value)
        and not LABEL.search(value.text)
        and (label.is_label or value.is_number or not re.search(r"[\d:：]", label.text))
        for label, value in pairs
    )


def _gutters(rows: list[Row]) -> Iterator[Gutter]:
    """Each gap between two cells, followed down and up as far as it stays open."""
    narrowest = WIDE_GAP * statistics.median(row.height for row in rows)
    gaps = [_gaps(row) for row in rows]

    def narrowed(gutter: Gutter, index: int) -> Gutter | None:
        start = bisect.bisect(gaps[index], gutter.left, key=lambda gap: gap[1])
        end = bisect.bisect(gaps[index], gutter.right, key=lambda gap: gap[0])
        shared = [(max(left, gutter.left), min(right, gutter.right)) for left, right in gaps[index][start:end]]
        left, right = max(shared, key=lambda gap: gap[1] - gap[0], default=(0, 0))
        span = min(gutter.first, index), max(gutter.end, index + 1)
        return Gutter(left, right, *span) if right - left >= narrowest else None

    def extended_up(gutter: Gutter) -> Gutter:
        while gutter.first and (longer := narrowed(gutter, gutter.first - 1)):
            gutter = longer
        return gutter

    running: list[Gutter] = []
    for index in range(len(rows)):
        continued: dict[int, Gutter] = {}  # by the gap that each passes through; the margins may hold several
        for gutter in running:
            if longer := narrowed(gutter, index):
                continued.setdefault(round(longer.right / narrowest), longer)
            else:
                yield extended_up(gutter)
        running = list(continued.values())
        used = {bisect.bisect(gaps[index], gutter.left, key=lambda gap: gap[1]) for gutter in running}
        for number, (left, right) in enumerate(gaps[index][1:-1], 1):
            if number not in used and right - left >= narrowest:
                running.append(Gutter(left, right, index, index + 1))
        if index and rows[index].gap_below(rows[index - 1]) < 0:  # two blocks whose lines are out of step
            left_gaps, right_gaps = sorted((gaps[index - 1], gaps[index]), key=lambda gaps: gaps[0][1])
            left, right = left_gaps[-1][0], right_gaps[0][1]
            if right - left >= narrowest and not any(left < gutter.right <= right for gutter in running):
                running.append(Gutter(left, right, index - 1, index + 1))
    yield from map(extended_up, running)


def _gaps(row: Row) -> list[tuple[float, float]]:
    gaps, edge = [], -math.inf
    for cell in row.cells:
        if cell.left > edge:
            gaps.append((edge, cell.left))
        edge = max(edge, cell.right)
    return [*gaps, (edge, math.inf)]


def _paragraphs(rows: list[Row], gutter: Gutter) -> Iterator[Gutter]:
    """The gutter, cut wherever there is clear space across both sides."""
    spaces = [below.gap_below(above) for above, below in pairwise(rows[gutter.first : gutter.end])]
    clear = max(statistics.median_low(spaces), 0) + 0.8 if spaces else 0
    cuts = [gutter.first + number for number, space in enumerate(spaces, 1) if space > clear]
    for first, end in pairwise([gutter.first, *cuts, gutter.end]):
        yield gutter._replace(first=first, end=end)


def _sides(rows: list[Row], gutter: Gutter) -> tuple[Lines, Lines]:
    middle, crossed = (gutter.left + gutter.right) / 2, rows[gutter.first : gutter.end]
    cuts = [(row.cells, bisect.bisect(row.cells, middle, key=lambda cell: cell.left)) for row in crossed]
    return [cells[:cut] for cells, cut in cuts], [cells[cut:] for cells, cut in cuts]


def _share(facts: Iterable[object]) -> float:
    return statistics.fmean([bool(fact) for fact in facts] or [0])


def _separates_blocks(rows: list[Row], gutter: Gutter, is_right_to_left: bool) -> bool:
    """Whether the two sides are independent of each other."""
    before, after = _sides(rows, gutter)
    if _is_prose(before, after):
        return True
    if is_right_to_left:
        before, after = [line[::-1] for line in after], [line[::-1] for line in before]
    shared = [sides for sides in zip(before, after, strict=True) if all(sides)]
    before, after = [line for line in before if line], [line for line in after if line]
    if min(len(before), len(after)) < 2:
        return False
    if _share(line[0].is_number for line in after) >= 0.5:
        return False  # values
    is_label_and_value = (labels[-1].is_label and not LABEL.search(values[0].text) for labels, values in shared)
    if _share(is_label_and_value) >= 0.5:
        return False  # labels
    if _share(line[-1].is_label for line in before) > 0.6 and not all(line[0].is_label for line in after):
        return False
    has_amounts = _share(any(cell.is_amount for cell in line[1:] or line) for line in after) >= 0.3
    if _share(LABEL.search(line[0].text) for line in after) > 0.6:
        return not (_is_label_column(before) and all(len(line) == 1 for line in after) and len(shared) == len(before))
    if has_amounts and _share(len(line) == 2 and not line[0].is_number for line in after) < 1:
        return False  # a table
    level = sum(_is_level(left_cells[-1], right_cells[0]) for left_cells, right_cells in shared)
    if level <= min(len(before), len(after)) / 2 and min(len(before), len(after)) > 2:
        return not _is_label_column(before) or _share(len(line) > 1 for line in after) > 0.5
    if has_amounts or not _is_address(before):
        return False
    return _is_address([line[:1] for line in after]) or _is_label_column([line[:1] for line in after])


def _is_prose(left: Lines, right: Lines) -> bool:
    """Full lines of words on both sides, and not the wrapped cells of a table with numbers in it."""
    sides = [line[-1] for line in left if line], [line[0] for line in right if line]
    if min(map(len, sides)) < 2:
        return False
    for cells in sides:
        widths = sorted(cell.right - cell.left for cell in cells)
        full = 0.7 * widths[len(widths) * 9 // 10]
        if _share(cell.right - cell.left >= full and _is_sentence(cell) for cell in cells) < 0.5:
            return False
    return _share(any(cell.is_amount for cell in a + b) for a, b in zip(left, right, strict=True)) < 0.2


def _is_sentence(cell: Cell) -> bool:
    is_unspaced = len(cell.text) >= 10 and max(cell.text) >= "\u2e80"
    uncapitalized = sum(not word.word.text[0].isupper() for word in cell.words)
    is_wordy = len(cell.words) >= 4 and 2 * uncapitalized >= len(cell.words)
    return cell.right - cell.left >= PROSE_WIDTH * cell.height and (is_unspaced or is_wordy) and not cell.is_number


def _is_label_column(lines: Lines) -> bool:
    return _share(len(line) == 1 and not re.search(r"\d", line[0].text) for line in lines) > 0.8


def _is_address(lines: Lines) -> bool:
    """One column, whose lines differ in kind and have numbers among their words. A table's are all of one kind."""
    if len(lines) < 3 or _share(len(line) == 1 for line in lines) < 0.75:
        return False
    texts = [line[0].text for line in lines]
    numbered = [text for text in texts[1:] if re.search(r"\d", text) and WORD.search(text)]
    shapes = Counter(re.sub(r"\D+", "a", re.sub(r"\d", "0", text)) for text in numbered)
    return 5 * len(numbered) >= len(texts) and max(shapes.values()) <= max(len(texts) / 2, 2 * (len(texts) > 3))
