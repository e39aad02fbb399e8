"""Chooses a tax, a discount, a due date and the like by the label that is printed beside it.

Asked for one that a document lacks, a small model takes some other amount or date, and is sure of it. It is far better
at saying what one label means, in any language.
"""

from collections.abc import Generator, Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

from treadle.concurrency.flow import Wait, in_thread
from treadle.concurrency.gather import gather
from treadle.extraction.grounding.grounder import Grounded, Grounder
from treadle.extraction.grounding.printed_labels import Labelled, column_heading, labelled_values
from treadle.extraction.prompting.asking import Asker
from treadle.extraction.sources import one_line
from treadle.extraction.values import Leaf

MAX_LABELS = 48  # that the model is asked about, half from each end of a document
LABELS_AT_ONCE = 16
MAX_NAMED = 4  # values in a flag
MIN_PROBABILITY = 0.7  # of a label's meaning, for it to decide with no flag
KNOWN_LABELS = {"number": {"Sales tax": "tax", "Cash": "payment"}, "date": {"Due date": "due", "Issued": "issue"}}
AMOUNT_PURPOSES = {"tax", "discount", "shipping", "tip"}
# A value with such a label is surely not the field's, so it is dropped with no flag.
UNRELATED_MEANINGS = {"subtotal", "total", "payment", "change", "issue"}


class Meaning(NamedTuple):
    name: str
    is_sure: bool


class PurposeChecker:
    """For one document, or one part of it."""

    def __init__(self, asker: Asker, grounder: Grounder) -> None:
        self._asker, self._grounder = asker, grounder
        self._meanings: dict[tuple[str, str], Meaning] = {}  # by the kind of value and its label

    def settle(self, leaf: Leaf) -> Generator[Wait, None, bool]:
        """Keeps, replaces or drops a leaf's value. False if it has no purpose, or the model misreads plain labels."""
        kind = leaf.field.kind
        if not leaf.purpose:
            return False
        yield from self._ask(kind, KNOWN_LABELS[kind])
        if any(self._meanings[kind, label].name != meaning for label, meaning in KNOWN_LABELS[kind].items()):
            return False
        values = yield from in_thread(labelled_values, self._grounder, kind)
        own = self._places_of_answer(leaf, values)
        labels = list(dict.fromkeys(it.label for it in values if it.label))
        yield from self._ask(kind, [*(it.label for it in own), *labels[: MAX_LABELS // 2], *labels[-MAX_LABELS // 2 :]])
        kept = [it.grounded for it in own if self._meaning(kind, it).name == leaf.purpose][:1]
        fitting = [it for it in values if self._meaning(kind, it).name == leaf.purpose]
        sure = self._sure_values(leaf, values)
        meanings = [self._meaning(kind, it) for it in own if it.label]
        if kept or fitting:
            is_in_doubt = not kept and not (sure and all(meaning.is_sure for meaning in meanings))
            self._choose(leaf, kept, sure if kept or sure else [it.grounded for it in fitting], is_in_doubt)
        elif leaf.is_printed:
            # A bill's one date, with no words before it, is the day on which it was made.
            is_bare_date = kind == "date" and all(it in own and not it.label for it in values)
            self._doubt(leaf, meanings, is_bare_date)
        return True

    def _places_of_answer(self, leaf: Leaf, values: Sequence[Labelled]) -> list[Labelled]:
        """Where the model's value is printed, once with each place's label and once with its column's heading."""
        value = leaf.grounded.value if leaf.grounded and leaf.is_printed else None
        places = [it for it in values if it.grounded.value == value][:MAX_LABELS]
        return places + [it._replace(label=column_heading(self._grounder, it.grounded.spans[0])) for it in places]

    def _sure_values(self, leaf: Leaf, values: Sequence[Labelled]) -> list[Grounded]:
        """Those whose label surely fits. One amount seldom has two purposes, unless it is zero."""
        kind = leaf.field.kind
        sure = [(it.grounded, meaning.name) for it in values if (meaning := self._meaning(kind, it)).is_sure]
        taken = {it.value for it, name in sure if name != leaf.purpose and name in AMOUNT_PURPOSES and it.value}
        return [it for it, name in sure if name == leaf.purpose and it.value not in taken]

    def _ask(self, kind: str, labels: Iterable[str]) -> Generator[Wait, None, None]:
        new = [label for label in dict.fromkeys(labels) if label and (kind, label) not in self._meanings]
        answers = yield from gather((self._asker.meaning(kind, label) for label in new), LABELS_AT_ONCE, "label")
        for label, (name, probability) in zip(new, answers, strict=True):
            self._meanings[kind, label] = Meaning(name, probability >= MIN_PROBABILITY)

    def _meaning(self, kind: str, value: Labelled) -> Meaning:
        return self._meanings.get((kind, value.label), Meaning("other", False))

    def _choose(self, leaf: Leaf, kept: list[Grounded], others: list[Grounded], is_in_doubt: bool) -> None:
        """Takes one of the values with a fitting label. `kept` has the model's own, if it is among them."""
        rivals = list({_size(it): it for it in [*others, *kept]}.values())
        rivals = [it for it in rivals if it.value] or rivals  # a form prints 0.00 in the rows that do not apply
        sizes = [size for it in rivals if isinstance(size := _size(it), Decimal)]
        rivals = [it for it in rivals if len(sizes) > 2 and _size(it) == sum(sizes, Decimal()) / 2] or rivals  # a total
        chosen = next((it for it in rivals if it in kept), rivals[-1] if sizes else rivals[0])
        if len(rivals) > 1 and (sizes or chosen not in kept):  # terms of payment often have an earlier date too
            leaf.reasons.append("it may be " + " or ".join(map(self._quotation, rivals[-MAX_NAMED:])))
        elif is_in_doubt:
            leaf.reasons.append(f"the model was unsure whether {self._quotation(chosen)} gives this")
        leaf.take(chosen)
        leaf.answer, leaf.is_confirmed = leaf.answer or str(chosen.value), True

    def _doubt(self, leaf: Leaf, meanings: Sequence[Meaning], is_bare_date: bool) -> None:
        """For a value whose labels do not fit. A date with an unknown label stays, as prose words a deadline freely."""
        assert leaf.grounded
        if not (is_bare_date or any(it.is_sure and it.name in UNRELATED_MEANINGS for it in meanings)):
            leaf.reasons.append(f"the model gave {self._quotation(leaf.grounded)}, which seems to be something else")
            if leaf.field.kind == "date" and all(it.name == "other" for it in meanings):
                return
        leaf.answer = None
        leaf.take(None)

    def _quotation(self, grounded: Grounded) -> str:
        return f'"{one_line(self._grounder.quotation(grounded))}"'


def _size(grounded: Grounded) -> object:
    """A discount is printed with a minus in one place and without it in another."""
    return abs(grounded.value) if isinstance(grounded.value, Decimal) else grounded.value
