"""Finds where a bill's own arithmetic gives its total: the payment less the change."""

import re
from decimal import Decimal
from itertools import pairwise
from typing import NamedTuple

from treadle.extraction.conversion import Printed
from treadle.extraction.grounding.grounder import Grounded, Grounder
from treadle.extraction.sources import Span, one_line

MAX_ROUNDING = Decimal("0.05")  # by which a cash payment may differ from the printed total
MAX_LINES_ABOVE = 8  # between a total and its payment
MAX_PARTS = 3  # of a payment that is split, as between a card and cash
MAX_LABEL = 60


class Payment(NamedTuple):
    """Three printed amounts that add up. A net amount, a total and its tax do too, so a label must decide."""

    due: Grounded
    paid: Decimal
    change: Decimal
    change_label: str
    is_paid_printed_above: bool  # then a model that gives that amount may not mean the payment


def possible_payments(grounder: Grounder) -> list[Payment]:
    """Amounts that end two lines in a row, and whose difference ends a line above them. The likeliest come first."""
    text = grounder.source_text.text
    by_line = {text.rfind("\n", 0, number.start): number for number in grounder.printed("number")}
    amounts, found = list(by_line.values()), []
    for index, (paid, change) in enumerate(pairwise(amounts)):
        difference = abs(paid.value) - abs(change.value)
        if _is_split(difference, [amount.value for amount in amounts[max(index - MAX_PARTS, 0) : index]]):
            continue
        above = [amount for amount in reversed(amounts[max(index - MAX_LINES_ABOVE, 0) : index]) if amount.value > 0]
        due = min(above, key=lambda amount: abs(amount.value - difference), default=None)
        if due and abs(due.value - difference) <= MAX_ROUNDING and (label := _label(change, grounder)):
            is_above = any(amount.value == abs(paid.value) and amount.start < due.start for amount in above)
            found.append(Payment(grounder.amount(due), abs(paid.value), abs(change.value), label, is_above))
    # A total that is repeated around a discount of zero adds up too, and comes before the payment.
    found.reverse()
    return sorted(found, key=lambda payment: not payment.change)


def _is_split(last_part: Decimal, above: list[Decimal]) -> bool:
    """Whether the amounts just above are a total and the other parts of its payment."""
    return any(
        total == last_part + sum(parts) and min(last_part, *parts) > MAX_ROUNDING
        for index, total in enumerate(above)
        if (parts := above[index + 1 :])
    )


def _label(amount: Printed[Decimal], grounder: Grounder) -> str:
    """The words before an amount on its line, without numbers."""
    line = grounder.source_text.line_around(Span(amount.start, amount.end))
    before = grounder.source_text.text[max(line.start, amount.start - MAX_LABEL) : amount.start]
    return " ".join(word for word in one_line(before).split() if re.search(r"[^\W\d]", word)).strip(" :")
