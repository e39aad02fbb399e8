"""Finds a bill's table by its arithmetic: rows with a quantity, a price and their product, whose sum is printed."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import combinations, pairwise, product
from typing import NamedTuple

from treadle.extraction.conversion import Printed
from treadle.extraction.grounding.grounder import Grounder
from treadle.extraction.sources import Span

MAX_NUMBERS_IN_ROW = 12
MAX_ROWS_AT_EDGE = 2  # before the first product or after the last, which a discount or a misread digit keeps from it
MAX_LINES_IN_ROW = 4
MAX_LINES_TO_HEADING = 4
CENT = Decimal("0.01")

Number = Printed[Decimal]


class BillTable(NamedTuple):
    """The total of each row of a bill, and their printed sum."""

    totals: list[Number]  # of each row, in order
    sum: Number


class _Line(NamedTuple):
    numbers: Sequence[Number]
    cells: list[int]  # of each number, counted from the right
    width: int  # in cells
    product: Number | None

    def in_cell(self, cell: int) -> Number | None:
        return dict(zip(self.cells, self.numbers, strict=True)).get(cell)


def find_bill_table(grounder: Grounder) -> BillTable | None:
    """The first set of rows whose totals add up to a number that is printed after them."""
    for totals in _possible_totals(list(_lines(grounder))):
        if printed := printed_sum(grounder, sum((total.value for total in totals), Decimal(0)), totals[-1].end):
            return BillTable(totals, printed)
    return None


def row_spans(text: str, table: BillTable, first_texts: Sequence[Span]) -> list[Span]:
    """The lines of each row. The texts of the first row show whether names stand above their numbers."""
    lines = [Span(*line.span()) for line in re.finditer(r"[^\n]+", text)]

    def line_of(offset: int) -> int:
        return bisect_right(lines, offset, key=lambda line: line.start) - 1

    places = [line_of(number.start) for number in table.totals]
    pitch = min((later - earlier for earlier, later in pairwise(places)), default=2)
    distances = (places[0] - line_of(span.start) for span in first_texts)
    above = max((distance for distance in distances if 0 < distance < pitch), default=0)
    starts = [place - above for place in places]
    end = max(min(starts[-1] + pitch, line_of(table.sum.start)), places[-1] + 1)
    return [
        Span(lines[start].start, lines[min(following, start + above + MAX_LINES_IN_ROW) - 1].end)
        for start, following in pairwise([*starts, end])
    ]


def heading_above(text: str, first_row: Span) -> str:
    """The line that names a table's columns, or nothing."""
    above = list(filter(None, text[: first_row.start].split("\n")))[-MAX_LINES_TO_HEADING:]
    return next((line for line in reversed(above) if "|" in line and not re.search(r"\d", line)), "")


def printed_sum(grounder: Grounder, total: Decimal, start: int) -> Number | None:
    """The first number from `start` on that is within a cent of the total."""
    after = [number for number in grounder.numbers_between(total - CENT, total + CENT) if number.start >= start]
    return min(after, key=lambda number: number.start, default=None)


def numbers_in_line(grounder: Grounder, line: Span) -> Sequence[Number]:
    """The last `MAX_NUMBERS_IN_ROW` numbers of a line."""
    numbers = grounder.printed("number")
    first, last = (bisect_left(numbers, edge, key=lambda number: number.start) for edge in line)
    return numbers[max(first, last - MAX_NUMBERS_IN_ROW) : last]


def is_product(row: Sequence[Number], index: int) -> bool:
    """Whether a number is that of two before it multiplied, as a line's total is of its quantity and price."""
    value = row[index].value
    return bool(value) and any(abs(a.value * b.value - value) <= CENT for a, b in combinations(row[:index], 2))


def _lines(grounder: Grounder) -> Iterator[_Line]:
    """Those with at least two numbers."""
    start = 0
    for text in grounder.source_text.text.split("\n"):
        if len(row := numbers_in_line(grounder, Span(start, start + len(text)))) > 1:
            cells = [text.count("|", number.end - start) for number in row]
            last = next((row[index] for index in reversed(range(len(row))) if is_product(row, index)), None)
            yield _Line(row, cells, text.count("|") + 1, last)
        start += len(text) + 1


def _possible_totals(lines: Sequence[_Line]) -> Iterator[list[Number]]:
    """The rows that have the products' usual shape, with and without products of other shapes. The fewest first."""
    products = [(line, line.product) for line in lines if line.product]
    if not products:
        return
    shapes = Counter((line.width, line.cells[line.numbers.index(total)]) for line, total in products)
    (width, cell), _ = shapes.most_common(1)[0]
    same_width = [(line, total) for line in lines if line.width == width and (total := line.in_cell(cell))]
    places = [index for index, (line, _) in enumerate(same_width) if line.product]
    others = [total for line, total in products if line.width != width]
    # The sums below a table have two cells too.
    edges = sorted(product(range(MAX_ROWS_AT_EDGE + 1), repeat=2), key=sum) if width > 2 else [(0, 0)]
    for before, after in edges:
        totals = [total for _, total in same_width[max(places[0] - before, 0) : places[-1] + after + 1]]
        yield sorted(totals + others, key=lambda number: number.start)
        yield totals
        if not before + after:
            yield [total for _, total in products]
