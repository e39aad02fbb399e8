"""Chooses a tax, a discount, a due date and the like by the label that is printed beside it.

Asked for one that a document lacks, a small model takes some other amount or date, and is sure of it. It is far better
at saying what one label means, in any language.
"""

from collections.abc import Iterable, Sequence
from datetime import date
from decimal import Decimal
from typing import NamedTuple

from treadle.concurrency.flow import Task, in_thread
from treadle.extraction.checks.label_meanings import MAX_PLACES, LabelMeaning, LabelMeanings
from treadle.extraction.grounding.grounder import Grounded, Grounder
from treadle.extraction.grounding.printed_labels import LabelledRow, column_heading, labelled_rows, words_after
from treadle.extraction.schema.roles import PURPOSES
from treadle.extraction.values import Leaf

UNRELATED_MEANINGS = {"subtotal", "total", "payment", "change", "issue"}  # a value with such a label has no purpose


class AnswerPlace(NamedTuple):
    """Where the model's own value is printed."""

    grounded: Grounded
    row: LabelledRow
    words_after: str
    heading: str

    @classmethod
    def of(cls, value: Grounded, row: LabelledRow, grounder: Grounder) -> "AnswerPlace":
        return cls(value, row, words_after(grounder, value.spans[0]), column_heading(grounder, value.spans[0]))

    @property
    def labels(self) -> list[str]:
        """Those that speak of this value, and not of another in its row."""
        labels = [self.row.label if self.grounded == self.row.labelled else "", self.words_after, self.heading]
        return list(filter(None, labels))


class PurposeChecker:
    """Checks one document's amounts and dates whose field has a `Purpose`."""

    def __init__(self, grounder: Grounder, meanings: LabelMeanings) -> None:
        self._grounder, self._meanings = grounder, meanings

    def correct(self, leaf: Leaf) -> Task[bool]:
        """Keeps, replaces or drops a leaf's value. False, with no change, where labels cannot decide."""
        kind = leaf.field.kind
        if not (leaf.purpose and self._grounder.source_text.is_complete):
            return False
        if leaf.grounded and (isinstance(leaf.grounded.value, str) or not leaf.is_printed):  # a word, or a sum
            return False
        if not (yield from self._meanings.are_reliable(kind)):
            return False
        is_rate = "%" in str(leaf.answer) and not self._grounder.ground(kind, str(leaf.answer).partition("%")[2])
        answer = leaf.grounded.value if leaf.grounded and not is_rate else None
        rows = yield from in_thread(labelled_rows, self._grounder, kind, answer)
        places = self._places(answer, rows)
        own_labels = (label for place in places for label in (place.row.label, *place.labels))
        yield from self._meanings.ask(kind, own_labels, [row.label for row in rows])

        kept = [place.grounded for place in places if leaf.purpose in self._names(leaf, place.labels)][:1]
        fitting = [row.labelled for row in rows if self._meaning(leaf, row.label).name == leaf.purpose]
        sure = self._sure_values(leaf, rows)
        is_unrelated = self._is_unrelated(leaf, places, rows)
        if kept or fitting:
            chosen = self._choose(leaf, kept, sure if kept or sure else fitting, rows)
            if not (kept or sure or leaf.reasons):
                leaf.reasons.append(f"the model was unsure whether {self._grounder.quoted(chosen)} gives this")
            elif places and not (kept or is_unrelated or leaf.reasons):
                leaf.reasons.append(f"it may be {self._grounder.quoted(chosen, places[0].grounded)}")
        elif leaf.grounded:
            if not is_unrelated:
                leaf.reasons.append(
                    f"the model gave {self._grounder.quoted(leaf.grounded)}, which seems to be something else"
                )
            # Prose words a deadline freely, so a date with an unknown label stays.
            if is_unrelated or kind != "date" or any(self._names(leaf, place.labels) - {"other"} for place in places):
                leaf.drop()
        return True

    def _places(self, answer: object, rows: Sequence[LabelledRow]) -> list[AnswerPlace]:
        found = [(value, row) for row in rows for value in row.values if value.value == answer][-MAX_PLACES:]
        return [AnswerPlace.of(value, row, self._grounder) for value, row in found]

    def _meaning(self, leaf: Leaf, label: str) -> LabelMeaning:
        return self._meanings.of(leaf.field.kind, label)

    def _names(self, leaf: Leaf, labels: Iterable[str]) -> set[str]:
        return {self._meaning(leaf, label).name for label in labels}

    def _sure_values(self, leaf: Leaf, rows: Sequence[LabelledRow]) -> list[Grounded]:
        """Those whose label surely fits. One amount seldom has two purposes, unless it is zero."""
        sure = [(row.labelled, meaning.name) for row in rows if (meaning := self._meaning(leaf, row.label)).is_sure]
        other_purposes = PURPOSES["number"].keys() - {leaf.purpose}
        taken = {amount.value for amount, name in sure if name in other_purposes and amount.value}
        return [amount for amount, name in sure if name == leaf.purpose and amount.value not in taken]

    def _is_unrelated(self, leaf: Leaf, places: Sequence[AnswerPlace], rows: Sequence[LabelledRow]) -> bool:
        """Whether the model's value is surely a total, a payment or the document's own date."""
        is_only_date = leaf.field.kind == "date" and len(places) == len(rows) > 0
        if is_only_date and not any(place.row.label or place.words_after for place in places):  # as a till prints it
            return True
        meanings = [self._meaning(leaf, place.row.label) for place in places if len(place.row.values) == 1]
        return any(meaning.is_sure and meaning.name in UNRELATED_MEANINGS for meaning in meanings)

    def _choose(
        self, leaf: Leaf, kept: list[Grounded], others: list[Grounded], rows: Sequence[LabelledRow]
    ) -> Grounded:
        """Takes one of the values with a fitting label. `kept` has the model's own, if it is among them."""
        rivals = list({_size(rival): rival for rival in [*others, *kept]}.values())
        if leaf.field.kind == "date":  # terms of payment often have an earlier date too
            rivals = kept or rivals[::-1]
        else:
            # A form prints 0.00 in unused rows.
            rivals = [rival for rival in rivals if rival.value or rival in kept] or rivals
            half = sum(map(_size, rivals), Decimal()) / 2
            if leaf.purpose == "tax" and len(rivals) > 2:  # that of each rate, and their sum
                rivals = [rival for rival in rivals if _size(rival) == half] or rivals
        chosen = next((rival for rival in rivals if rival in kept), rivals[-1])
        leaf.take(chosen)
        leaf.answer, leaf.is_confirmed = leaf.answer or str(chosen.value), True
        if len(rivals) > 1:
            leaf.reasons.append(f"it may be {self._grounder.quoted(*rivals[-MAX_PLACES:])}")
        elif _is_added_twice(chosen, others, rows):
            leaf.reasons.append(f"{self._grounder.quoted(chosen)} may be one of two equal parts")
        return chosen


def _size(grounded: Grounded) -> Decimal:
    """An amount without its sign, which a discount has in one place and not in another. For a date, its ordinal."""
    value = grounded.value
    return Decimal(value.toordinal()) if isinstance(value, date) else abs(Decimal(str(value)))


def _is_added_twice(chosen: Grounded, fitting: Sequence[Grounded], rows: Sequence[LabelledRow]) -> bool:
    """Whether two printed sums differ by twice an amount that is printed twice, as a tax in two halves is."""
    is_repeated = sum(candidate.value == chosen.value for candidate in fitting) > 1
    if not (isinstance(chosen.value, Decimal) and chosen.value and is_repeated):
        return False
    sizes = {_size(number) for row in rows for number in row.values}
    return any(size and size + 2 * _size(chosen) in sizes for size in sizes)
