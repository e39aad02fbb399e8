"""Joins a page's words into cells (phrases with no wide gap in them), and cells into rows."""

from __future__ import annotations

import bisect
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise

from treadle_multimodal.document.contents import PageWord

# Distances are in heights of the text, unless they say otherwise.
WIDE_GAP = 0.8
NARROW_GAP = 0.38  # wider than a space, so it may part two cells
WIDE_GAP_IN_CHARACTERS = 1.6  # between one space and two, in a fixed-width font
READER_SLACK = 1.6  # a reader's boxes fit the ink, so its spaces look wider
SAME_ROW = 0.55  # between the middles of two cells
MAX_CHAINS = 12  # the phrases on its line that a word is tried with, so that a pile of words costs no more
NEIGHBOURS = 4  # the cells to the right that are tried as a cell's neighbour

COLONS = ":："
LABEL = re.compile(r"[^\W\d][.)]? ?[:：]")
WORD = re.compile(r"[^\W\d_]{3}|[^\W\d_\x00-\u2e7f]")  # three letters, or one of a script that needs fewer
AMOUNT = re.compile(r"(?<![\d.,])\d+(?:[.,' ]\d{3}|,\d\d(?=,))*[.,]\d\d(?:\d\d)?(?![.,]?\d)")


@dataclass(slots=True)
class DeskewedWord:
    """A word in the page's own units, with the page's skew taken out."""

    word: PageWord
    left: float
    right: float
    middle: float
    height: float

    @property
    def is_exact(self) -> bool:
        """From a text layer. A reader's boxes are estimates."""
        return self.word.score == 1


@dataclass(eq=False)
class Cell:
    """Words from left to right, on one line unless it wraps."""

    lines: list[list[DeskewedWord]]

    def __post_init__(self) -> None:
        self.words = [word for line in self.lines for word in line]
        self.left, self.right = min(word.left for word in self.words), max(word.right for word in self.words)
        self.height = statistics.median_high(word.height for word in self.words)
        self.middle = statistics.median(word.middle for word in self.lines[0])
        self.last_middle = statistics.median(word.middle for word in self.lines[-1])

    @cached_property
    def text(self) -> str:
        return " ".join(placed.word.text for placed in self.words)

    @cached_property
    def is_number(self) -> bool:
        """A number, date or code, perhaps with a short unit."""
        digits = sum(map(str.isdigit, self.text))
        letters = sum(map(str.isalpha, self.text))
        has_few_letters = not WORD.search(self.text) or (letters <= 3 and digits >= letters)
        return digits > 0 and has_few_letters and not LABEL.search(self.text)

    @cached_property
    def is_plain_number(self) -> bool:
        """A quantity or an amount, and neither a code nor a size such as 3 cm x 4 cm."""
        if not self.is_number or sum(map(str.isalpha, self.text)) > 3 or ": " in self.text:
            return False
        return self.is_amount or not self.text[0].isalpha()

    @cached_property
    def is_amount(self) -> bool:
        return self.is_number and bool(AMOUNT.search(self.text))

    @property
    def is_label(self) -> bool:
        return self.text[-1] in COLONS


@dataclass(eq=False)
class Row:
    """Cells from left to right."""

    cells: list[Cell]

    def __post_init__(self) -> None:
        self.height = statistics.median(cell.height for cell in self.cells)
        self.middle = statistics.fmean(cell.middle for cell in self.cells)
        self._first_middle = self._last_middle = self.middle
        if any(len(cell.lines) > 1 for cell in self.cells):
            self._first_middle = min(cell.middle for cell in self.cells)
            self._last_middle = max(cell.last_middle for cell in self.cells)

    def gap_below(self, above: Row) -> float:
        """The white space between two rows, in heights of the smaller."""
        between = self._first_middle - above._last_middle - (self.height + above.height) / 2
        return between / min(self.height, above.height)

    @cached_property
    def is_heading(self) -> bool:
        """It could head a table."""
        return len(self.cells) > 2 and not any(cell.is_number or LABEL.search(cell.text) for cell in self.cells)

    @cached_property
    def is_item(self) -> bool:
        """It has a table's run of numbers."""
        numbers = [cell for cell in self.cells if cell.is_number]
        return len(self.cells) > 2 and len(numbers) > 1 and any(cell.is_amount for cell in numbers)


def find_cells(words: Sequence[PageWord], width: float, height: float, skew: float) -> list[Cell]:
    """Each word joins its left neighbour, so a line is followed even where the paper curls."""
    placed = sorted((_placed(word, width, height, skew) for word in words), key=lambda word: word.left)
    band = statistics.median(word.height for word in placed)
    chains: list[list[DeskewedWord]] = []
    ends: defaultdict[int, dict[int, None]] = defaultdict(dict)  # the chains whose last word is in each band
    for word in placed:
        near = {index for level in _bands(word, band) for index in islice(reversed(ends[level]), MAX_CHAINS)}
        for index in near:
            if word.left - chains[index][-1].right > 4 * chains[index][-1].height:  # no later word is any nearer
                for level in _bands(chains[index][-1], band):
                    ends[level].pop(index, None)
        fits = [index for index in sorted(near) if _continues(chains[index], word)]
        index = min(fits, key=lambda index: abs(chains[index][-1].middle - word.middle), default=len(chains))
        if fits:
            for level in _bands(chains[index][-1], band):
                ends[level].pop(index, None)
            chains[index].append(word)
        else:
            chains.append([word])
        for level in _bands(word, band):
            ends[level][index] = None
    _flatten(chains)
    rows = find_rows([Cell([chain]) for chain in chains])
    return [cell for index in range(len(rows)) for cell in _recut(rows, index)]


def _recut(rows: list[Row], index: int) -> Iterator[Cell]:
    """A row's cells, parted where a narrow gap is a column's edge, and with each colon joined to its label."""
    near = (row for row in rows[max(index - 3, 0) : index + 4] if row is not rows[index])
    edges = sorted(cell.left for row in near for cell in row.cells[1:])
    pieces: list[list[DeskewedWord]] = []
    for cell in rows[index].cells:
        gaps = [right.left - left.right for left, right in pairwise(cell.words)]
        is_inside = bool(pieces) and cell.left < pieces[-1][-1].right and len(cell.words[0].word.text) < 3  # an index
        if not (is_inside or (pieces and cell.text[0] in COLONS)):
            pieces.append([])
        pieces[-1].append(cell.words[0])
        narrowest = min(gaps, default=0)
        for (left, right), gap in zip(pairwise(cell.words), gaps, strict=True):
            slack = 0.1 * cell.height
            aligned = bisect.bisect(edges, right.left + slack) - bisect.bisect(edges, right.left - slack)
            min_gap = max((NARROW_GAP if left.is_exact else WIDE_GAP) * cell.height, 1.3 * narrowest)
            is_edge = aligned >= 2 and gap > min_gap
            if (is_edge and right.word.text[0] not in COLONS) or _are_two_numbers(left, right):
                pieces.append([])
            pieces[-1].append(right)
    return (Cell([sorted(piece, key=lambda word: word.left)]) for piece in pieces)


def _are_two_numbers(left: DeskewedWord, right: DeskewedWord) -> bool:
    """And not the groups of one, as in 1 234,56."""
    left_text, right_text = left.word.text, right.word.text
    if not (left_text[-1].isdigit() and right_text[0].isdigit()):
        return False
    if AMOUNT.fullmatch(left_text) and AMOUNT.fullmatch(right_text):
        return True
    gap, character = right.left - left.right, (left.right - left.left) / len(left_text)
    is_fixed_width_space = abs(gap - character) < 0.03 * left.height
    if not left.is_exact:
        return gap > WIDE_GAP * left.height and bool(AMOUNT.fullmatch(left_text) or AMOUNT.fullmatch(right_text))
    return gap > NARROW_GAP * left.height and not is_fixed_width_space


def _placed(word: PageWord, width: float, height: float, skew: float) -> DeskewedWord:
    """Moves a word's box from fractions of the page to its units, and turns it by the skew."""
    left, top, right, bottom = word.box
    x, y = (left + right) / 2 * width, (top + bottom) / 2 * height
    across, down = (right - left) * width, (bottom - top) * height
    sin, cos = math.sin(skew), math.cos(skew)
    x, y = x * cos + y * sin, y * cos - x * sin
    # The box of a sloping word is larger than the word.
    down = max(down - across * abs(sin), down / 3, height / 5000)
    across = max(across - down * abs(sin), across / 3)
    return DeskewedWord(word, x - across / 2, x + across / 2, y, down)


def _bands(word: DeskewedWord | Cell, band: float) -> range:
    return range(int((word.middle - word.height / 2) // band), int((word.middle + word.height / 2) // band) + 1)


def _continues(chain: list[DeskewedWord], word: DeskewedWord) -> bool:
    """Whether a word follows the chain's last on its line, with no more than a space between them."""
    last = chain[-1]
    small, large = sorted((last.height, word.height))
    if abs(last.middle - word.middle) > large / 2 or large > 2.5 * small:
        return False
    character = (last.right - last.left + word.right - word.left) / (len(last.word.text) + len(word.word.text))
    widest = max(WIDE_GAP * large, WIDE_GAP_IN_CHARACTERS * min(character, 0.65 * large))
    return -small <= word.left - last.right <= widest * (1 if last.is_exact else READER_SLACK)


def _flatten(chains: list[list[DeskewedWord]]) -> None:
    """Takes out the slope that the lines near each height still have, as on paper that is not flat."""
    slopes = sorted(
        (statistics.fmean(word.middle for word in chain), slope, chain[-1].right - chain[0].left)
        for chain in chains
        if (slope := _slope(chain)) is not None
    )
    if len(slopes) < 3:
        return
    centre = (min(chain[0].left for chain in chains) + max(chain[-1].right for chain in chains)) / 2
    for chain in chains:
        index = bisect.bisect(slopes, (chain[0].middle,))
        near = slopes[max(index - 3, 0) : index + 3]
        slope = _weighted_median([(slope, length) for _, slope, length in near])
        for word in chain:
            word.middle -= slope * ((word.left + word.right) / 2 - centre)


def _slope(chain: list[DeskewedWord]) -> float | None:
    first, last = chain[0], chain[-1]
    run = (last.left + last.right - first.left - first.right) / 2
    if run < 4 * first.height or not 0.8 < first.height / last.height < 1.25:
        return None
    return (last.middle - first.middle) / run


def _weighted_median(pairs: list[tuple[float, float]]) -> float:
    remaining = sum(weight for _, weight in pairs) / 2
    for value, weight in sorted(pairs):
        if (remaining := remaining - weight) <= 0:
            return value
    return 0.0


def find_rows(cells: Sequence[Cell]) -> list[Row]:
    """From the top. The best aligned neighbours are joined first, and no row holds one cell above another."""
    row_of = {cell: [cell] for cell in cells}
    for left, right in _neighbours(cells):
        larger, smaller = sorted((row_of[left], row_of[right]), key=len, reverse=True)
        if larger is not smaller and not any(_is_stacked(cell, larger) for cell in smaller):
            for cell in smaller:
                bisect.insort(larger, cell, key=lambda cell: cell.left)
                row_of[cell] = larger
    rows = [Row(row) for cell, row in row_of.items() if cell is row[0]]
    return sorted(rows, key=lambda row: (row.middle, row.cells[0].left))


def _neighbours(cells: Sequence[Cell]) -> list[tuple[Cell, Cell]]:
    band = statistics.median(cell.height for cell in cells)
    seen: defaultdict[int, list[Cell]] = defaultdict(list)
    pairs = []
    for cell in sorted(cells, key=lambda cell: -cell.left):
        levels = _bands(cell, band)
        for other in dict.fromkeys(other for level in levels for other in seen[level][-NEIGHBOURS:]):
            small, large = sorted((cell.height, other.height))
            offset = abs(cell.middle - other.middle) / min(large, 1.5 * small)
            if offset <= SAME_ROW:
                pairs.append((offset, cell, other))
        for level in levels:
            seen[level].append(cell)
    return [(left, right) for _, left, right in sorted(pairs, key=lambda pair: pair[0])]


def _is_stacked(cell: Cell, row: list[Cell]) -> bool:
    index = bisect.bisect(row, cell.left, key=lambda cell: cell.left)
    return any(
        min(cell.right, other.right) - max(cell.left, other.left) > 0.3 * min(cell.height, other.height)
        and abs(cell.middle - other.middle) > 0.2 * cell.height
        for other in row[max(index - 1, 0) : index + 1]
    )


def without_stretched_spaces(row: Row) -> Row:
    """A justified line's spaces can be as wide as the gap between cells, but they are all the same."""
    words = [word for cell in row.cells for word in cell.words]
    if len(row.cells) < 2 or len(words) < 4 or 3 * sum(cell.is_number for cell in row.cells) > len(row.cells):
        return row
    gaps = [right.left - left.right for left, right in pairwise(words)]
    is_prose = 2 * sum(word.word.text[0].islower() for word in words) >= len(words)
    return Row([Cell([words])]) if is_prose and max(gaps) < min(2.5 * row.height, 3 * min(gaps)) else row
