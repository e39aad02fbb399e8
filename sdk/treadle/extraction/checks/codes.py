"""Checks a VAT number, an order's number or a customer's number by the label that is printed with it.

Documents are full of codes, and a small model that is asked for one of them often gives another. Labels are misread
too, so every change comes with a flag.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice

from treadle.concurrency.flow import Task, in_thread
from treadle.extraction.checks.label_meanings import MAX_PLACES, LabelMeanings
from treadle.extraction.grounding.grounder import Grounded, Grounder
from treadle.extraction.grounding.printed_codes import LabelledCode, labelled_codes, own_and_others
from treadle.extraction.grounding.text_search import letters
from treadle.extraction.values import Leaf

MIN_VAT_LENGTH = 6  # letters and digits; the tax's amount has the same label
# For each purpose, the meanings that rule it out. A firm's number in a register is often its tax number too.
UNRELATED_MEANINGS = {
    "vat": {"order", "invoice", "bank", "phone"},
    "order": {"vat", "company", "customer", "invoice", "bank", "phone"},
    "customer": {"vat", "order", "invoice", "phone"},
}


class CodeChecker:
    """Checks one document's codes. One with no label is kept only if the model has `min_confidence` in it."""

    def __init__(self, grounder: Grounder, meanings: LabelMeanings, min_confidence: float) -> None:
        self._grounder, self._meanings, self._min_confidence = grounder, meanings, min_confidence

    @cached_property
    def _codes(self) -> list[LabelledCode]:
        return labelled_codes(self._grounder)

    def correct(self, leaf: Leaf) -> Task[bool]:
        """Flags, replaces or drops a value that the labels do not bear out. True if the value changed."""
        if not (leaf.purpose and self._grounder.source_text.is_complete) or (leaf.grounded and not leaf.is_printed):
            return False
        if not (yield from self._meanings.are_reliable("text")):
            return False
        own, others = yield from in_thread(lambda: own_and_others(self._grounder, self._codes, leaf.grounded))
        # With no digit it is likely a name, which "Customer" labels too.
        own = own[:MAX_PLACES] if any(map(str.isdigit, str(leaf.answer))) else []
        own_labels = [label for code in own for label in code.labels(self._grounder)]
        yield from self._meanings.ask("text", own_labels)
        fits = any(self._meanings.of("text", label).name == leaf.purpose for label in own_labels)
        is_buyers_vat = leaf.purpose == "vat" and leaf.is_buyers
        if fits and not is_buyers_vat:
            return False
        rivals = yield from self._rivals(leaf, others)
        if fits:
            if not rivals:
                leaf.reasons.append(
                    f"{self._grounder.quoted(own[0].grounded)} is the only one, and may be the seller's"
                )
            return False
        rivals = rivals[1:] if is_buyers_vat else rivals  # the seller's comes first, and is often alone
        if not leaf.grounded:
            if rivals:
                leaf.reasons.append(f"the model gave nothing, but it may be {self._grounder.quoted(*rivals)}")
            return False
        if rivals:
            leaf.reasons.append(f"it may be {self._grounder.quoted(*rivals, leaf.grounded)}")
            leaf.take(rivals[0])
            return True
        return self._drop_if_unrelated(leaf, leaf.grounded, own)

    def _rivals(self, leaf: Leaf, codes: Sequence[LabelledCode]) -> Task[list[Grounded]]:
        """The first few different codes whose label surely fits."""
        yield from self._meanings.ask("text", (), [code.label for code in codes])
        fitting = (code.grounded for code in codes if self._meanings.of("text", code.label) == (leaf.purpose, True))
        distinct = {letters(str(grounded.value)): grounded for grounded in fitting}
        keys = list(distinct)
        if leaf.purpose == "vat":  # beside another tax number, it is the one that begins with its country
            keys = sorted((key for key in keys if len(key) >= MIN_VAT_LENGTH), key=lambda key: not key[:2].isalpha())
        return list(islice(filter(leaf.allows, map(distinct.__getitem__, keys)), MAX_PLACES))

    def _drop_if_unrelated(self, leaf: Leaf, given: Grounded, own: Sequence[LabelledCode]) -> bool:
        """A value whose label is unknown stays as it is, and one with no label is flagged."""
        meanings = [self._meanings.of("text", code.label) for code in own if code.label]
        unrelated = UNRELATED_MEANINGS[str(leaf.purpose)]
        is_unrelated = any(meaning.is_sure and meaning.name in unrelated for meaning in meanings)
        if meanings and not is_unrelated:
            return False
        leaf.reasons.append(f"the model gave {self._grounder.quoted(given)}, which seems to be something else")
        if not is_unrelated and leaf.confidence >= self._min_confidence:
            return False
        leaf.drop()
        return True
