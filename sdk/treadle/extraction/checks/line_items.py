"""Checks the totals of a bill's line items by the arithmetic that the bill itself prints."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import combinations, permutations
from typing import Any

from treadle.extraction.conversion import Printed
from treadle.extraction.grounding.grounder import Grounder
from treadle.extraction.schema.roles import is_line_total
from treadle.extraction.values import Branch, Leaf

MAX_NUMBERS_IN_ROW = 12
CENT = Decimal("0.01")

Number = Printed[Decimal]


def check_line_items(node: Any, grounder: Grounder) -> None:
    """Corrects a line's total where the model gave its quantity or price, and flags a list that does not add up."""
    if not isinstance(node, Branch):
        return
    for child in node.children.values() if isinstance(node.children, dict) else node.children:
        check_line_items(child, grounder)
    if not isinstance(node.children, list):
        return
    totals = [leaf for element in node.children for leaf in _line_totals(element)]
    rows = [_numbers_in_row(leaf, grounder) for leaf in totals]
    for leaf, row in zip(totals, rows, strict=True):
        if product := _product_after(leaf, row):
            leaf.take(grounder.amount(product))
    is_bill = any(_is_product(row, index) for row in rows for index in range(len(row)))  # and no list of payments
    if is_bill and len(totals) == len(node.children):
        total = sum((_amount(leaf) for leaf in totals), Decimal(0))
        end = max(leaf.spans[0].end for leaf in totals if leaf.spans)
        if not any(it.start >= end for it in grounder.numbers_between(total - CENT, total + CENT)):
            node.reasons.append(f"the rows add up to {total:f}, which is not printed; one may be wrong or missing")
        for leaf in totals:
            leaf.is_confirmed = not node.reasons


def _line_totals(element: Any) -> Iterator[Leaf]:
    if isinstance(element, Branch) and isinstance(element.children, dict):
        for key, leaf in element.children.items():
            if isinstance(leaf, Leaf) and leaf.field.kind == "number" and is_line_total(key, leaf.field.description):
                yield leaf


def _amount(leaf: Leaf) -> Decimal:
    return leaf.grounded.value if leaf.grounded and isinstance(leaf.grounded.value, Decimal) else Decimal(0)


def _numbers_in_row(leaf: Leaf, grounder: Grounder) -> Sequence[Number]:
    if not leaf.spans:
        return []
    numbers = grounder.printed("number")
    first, last = (
        bisect_left(numbers, edge, key=lambda it: it.start) for edge in grounder.source_text.line_around(leaf.spans[0])
    )
    return numbers[max(first, last - MAX_NUMBERS_IN_ROW) : last]


def _is_product(row: Sequence[Number], index: int) -> bool:
    """Whether a number is that of two before it multiplied, as a line's total is of its quantity and price."""
    value = row[index].value
    return bool(value) and any(abs(a.value * b.value - value) <= CENT for a, b in combinations(row[:index], 2))


def _product_after(leaf: Leaf, row: Sequence[Number]) -> Number | None:
    """The row's total, if the leaf is one of its factors and is no total itself."""
    value = _amount(leaf)
    if any(it.value == value and _is_product(row, index) for index, it in enumerate(row)):
        return None
    for index, product in enumerate(row):
        factors = (b.value for a, b in permutations(row[:index], 2) if a.value == value)
        if product.value and any(abs(value * factor - product.value) <= CENT for factor in factors):
            return product
    return None
