"""Other printed values that a model may have meant, and the labels that tell them apart."""

import re
from collections.abc import Mapping
from decimal import Decimal

from treadle.extraction.grounding import Grounded, Grounder
from treadle.extraction.sources import Span, one_line


def quotations_like(first: Grounded | None, quotations: Mapping[str, Grounded]) -> dict[str, Grounded]:
    """An amount with decimals competes with other such amounts, and not with counts and codes."""
    if first is None or not _has_decimals(first):
        return dict(quotations)
    return {quotation: other for quotation, other in quotations.items() if _has_decimals(other)}


def difference_of(first: Grounded, grounder: Grounder) -> Grounded | None:
    """The earlier amount that equals this one less the next, as a price equals the payment less the change."""
    if not isinstance(first.value, Decimal):
        return None
    numbers, span = grounder.printed("number"), first.spans[0]
    following = [it.value for it in numbers if it.start >= span.end and it.value != first.value][:2]
    differences = {abs(first.value) - abs(value) for value in following if value}
    earlier = [it for it in numbers if it.end <= span.start and it.value > 0 and it.value in differences]
    return (
        Grounded(earlier[-1].value, [Span(earlier[-1].start, earlier[-1].end)], earlier[-1].doubt) if earlier else None
    )


def label_of(grounded: Grounded, grounder: Grounder) -> str:
    """The words before a value on its line, without numbers. Empty if there are none."""
    span = grounded.spans[0]
    before = grounder.source_text.text[grounder.source_text.line_around(span).start : span.start][-80:]
    return " ".join(word for word in one_line(before).split() if re.search(r"[^\W\d]", word)).strip(" :")


def _has_decimals(grounded: Grounded) -> bool:
    return isinstance(grounded.value, Decimal) and grounded.value.as_tuple().exponent != 0
