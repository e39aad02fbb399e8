"""Finds blocks that stand side by side, such as columns of prose or two addresses, and puts one after the other.

A gutter runs between a table's columns too, and between labels and their values. Parting those would do more harm than
leaving two blocks interleaved, so rows are split only on evidence that the two sides are independent.
"""

from __future__ import annotations

import bisect
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from treadle_multimodal.document.rows import WIDE_GAP, WORD, Cell, Row, find_rows

MAX_DEPTH = 8  # of blocks within blocks
PROSE_WIDTH = 10  # in heights of the text
LABEL = re.compile(r"[^\W\d][.)]? ?[:：]")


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
    found = []
    for gutter in _gutters(rows):
        parts = list(_paragraphs(rows, gutter))
        # A running head or a page number is no part of the columns.
        body = parts[parts[0].end - parts[0].first == 1 : len(parts) - (parts[-1].end - parts[-1].first == 1)]
        if len(body) > 1 and _is_prose(*_sides(rows, whole := gutter._replace(first=body[0].first, end=body[-1].end))):
            found.append(whole)
        else:
            found += [part for part in parts if _parts_blocks(rows, part, is_right_to_left)]
    taken, splits = [False] * len(rows), []
    for gutter in sorted(found, key=lambda gutter: (gutter.first - gutter.end, gutter.left)):
        if not any(taken[gutter.first : gutter.end]):
            taken[gutter.first : gutter.end] = [True] * (gutter.end - gutter.first)
            splits.append(gutter)
    return sorted(splits, key=lambda gutter: gutter.first)


def _gutters(rows: list[Row]) -> Iterator[Gutter]:
    """Each gap between two cells, followed down and up as far as it stays open."""
    narrowest = WIDE_GAP * statistics.median(row.height for row in rows)
    gaps = [_gaps(row) for row in rows]

    def narrowed(gutter: Gutter, index: int) -> Gutter | None:
        at = bisect.bisect(gaps[index], gutter.left, key=lambda gap: gap[1])
        to = bisect.bisect(gaps[index], gutter.right, key=lambda gap: gap[0])
        shared = [(max(left, gutter.left), min(right, gutter.right)) for left, right in gaps[index][at:to]]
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


Lines = list[list[Cell]]  # one side of a gutter, with an entry for each row


def _sides(rows: list[Row], gutter: Gutter) -> tuple[Lines, Lines]:
    middle, crossed = (gutter.left + gutter.right) / 2, rows[gutter.first : gutter.end]
    cuts = [(row.cells, bisect.bisect(row.cells, middle, key=lambda cell: cell.left)) for row in crossed]
    return [cells[:at] for cells, at in cuts], [cells[at:] for cells, at in cuts]


def _share(facts: Iterable[object]) -> float:
    return statistics.fmean([bool(fact) for fact in facts] or [0])


def _parts_blocks(rows: list[Row], gutter: Gutter, is_right_to_left: bool) -> bool:
    """Whether the two sides are independent of each other."""
    before, after = _sides(rows, gutter)
    if _is_prose(before, after):
        return True
    if is_right_to_left:
        before, after = [line[::-1] for line in after], [line[::-1] for line in before]
    shared = [(one, other) for one, other in zip(before, after, strict=True) if one and other]
    before, after = [line for line in before if line], [line for line in after if line]
    if min(len(before), len(after)) < 2:
        return False
    if _share(line[0].is_number or line[0].text[0] in ":：" for line in after) >= 0.5:
        return False  # values
    if _share(one[-1].text[-1] in ":：" and not LABEL.search(other[0].text) for one, other in shared) >= 0.5:
        return False  # labels
    has_amounts = _share(any(cell.is_amount for cell in line[1:] or line) for line in after) >= 0.3
    if _share(LABEL.search(line[0].text) for line in after) > 0.6:
        return not (_is_label_column(before) and all(len(line) == 1 for line in after) and len(shared) == len(before))
    if has_amounts and _share(len(line) == 2 and not line[0].is_number for line in after) < 1:
        return False  # a table
    level = sum(abs(one[-1].middle - other[0].middle) < 0.2 * other[0].height for one, other in shared)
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
    return _share(any(cell.is_amount for cell in one + other) for one, other in zip(left, right, strict=True)) < 0.2


def _is_sentence(cell: Cell) -> bool:
    is_unspaced = len(cell.text) >= 10 and max(cell.text) >= "\u2e80"
    is_wordy = len(cell.words) >= 4 and 2 * sum(not word.word.text[0].isupper() for word in cell.words) >= len(
        cell.words
    )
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
