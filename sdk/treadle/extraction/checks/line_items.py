"""Checks the totals of a bill's line items by the arithmetic that the bill itself prints."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import permutations
from typing import Any

from treadle.extraction.grounding.bill_table import CENT, Number, is_product, numbers_in_line, printed_sum
from treadle.extraction.grounding.grounder import Grounder
from treadle.extraction.schema.roles import is_line_total
from treadle.extraction.values import Branch, Leaf


def check_line_items(node: Any, grounder: Grounder) -> None:
    """Corrects a line's total where the model gave its quantity or price, and flags a list that does not add up."""
    if not isinstance(node, Branch):
        return
    for child in node.children.values() if isinstance(node.children, dict) else node.children:
        check_line_items(child, grounder)
    if not isinstance(node.children, list):
        return
    totals = [leaf for element in node.children for leaf in line_totals(element)]
    line_around = grounder.source_text.line_around
    rows = [numbers_in_line(grounder, line_around(leaf.spans[0])) if leaf.spans else [] for leaf in totals]
    for leaf, row in zip(totals, rows, strict=True):
        if product := _product_after(leaf, row):
            leaf.take(grounder.amount(product))
    is_bill = any(is_product(row, index) for row in rows for index in range(len(row)))  # and no list of payments
    if is_bill and len(totals) == len(node.children):
        if not adds_up(totals, grounder):
            total = sum(map(_amount, totals), Decimal(0))
            node.reasons.append(f"the rows add up to {total:f}, which is not printed; one may be wrong or missing")
        for leaf in totals:
            leaf.is_confirmed = not node.reasons


def adds_up(totals: Sequence[Leaf], grounder: Grounder) -> bool:
    """Whether the sum of the lines' totals is printed after them."""
    ends = [leaf.spans[0].end for leaf in totals if leaf.spans]
    return bool(ends and printed_sum(grounder, sum(map(_amount, totals), Decimal(0)), max(ends)))


def line_totals(element: Any) -> Iterator[Leaf]:
    """The leaves of a list's element that hold its line's total."""
    if isinstance(element, Branch) and isinstance(element.children, dict):
        for key, leaf in element.children.items():
            if isinstance(leaf, Leaf) and leaf.field.kind == "number" and is_line_total(key, leaf.field.description):
                yield leaf


def _amount(leaf: Leaf) -> Decimal:
    return leaf.grounded.value if leaf.grounded and isinstance(leaf.grounded.value, Decimal) else Decimal(0)


def _product_after(leaf: Leaf, row: Sequence[Number]) -> Number | None:
    """The row's total, if the leaf is one of its factors and is no total itself."""
    value = _amount(leaf)
    if any(number.value == value and is_product(row, index) for index, number in enumerate(row)):
        return None
    for index, product in enumerate(row):
        factors = (b.value for a, b in permutations(row[:index], 2) if a.value == value)
        if product.value and any(abs(value * factor - product.value) <= CENT for factor in factors):
            return product
    return None
