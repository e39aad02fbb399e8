"""Checks a VAT number, an order's number or a customer's number by the label that is printed with it.

Documents are full of codes, and a small model that is asked for one of them often gives another.
"""

from collections.abc import Generator, Sequence
from itertools import islice

from treadle.concurrency.flow import Wait, in_thread
from treadle.extraction.checks.label_meanings import MAX_PLACES, LabelMeanings
from treadle.extraction.grounding.grounder import Grounded, Grounder
from treadle.extraction.grounding.printed_labels import Code, labelled_codes
from treadle.extraction.grounding.text_search import letters
from treadle.extraction.prompting import prompts
from treadle.extraction.prompting.asking import Asker
from treadle.extraction.values import Leaf

MIN_VAT_LENGTH = 6  # letters and digits
# For each purpose, the meanings that rule it out. A firm's number in a register is often its tax number too.
UNRELATED_MEANINGS = {
    "vat": {"order", "invoice", "bank", "phone"},
    "order": {"vat", "company", "customer", "invoice", "bank", "phone"},
    "customer": {"vat", "order", "invoice", "phone"},
}


class CodeChecker:
    """For one document."""

    def __init__(self, asker: Asker, grounder: Grounder, meanings: LabelMeanings) -> None:
        self._asker, self._grounder, self._meanings = asker, grounder, meanings

    def correct(self, leaf: Leaf) -> Generator[Wait, None, bool]:
        """Confirms, flags, replaces or drops a leaf's value. True if the value changed."""
        if not (leaf.purpose and self._grounder.source_text.is_complete) or (leaf.grounded and not leaf.is_printed):
            return False
        if not (yield from self._meanings.are_reliable("text")):
            return False
        own, others = yield from in_thread(labelled_codes, self._grounder, leaf.grounded)
        own = own[:MAX_PLACES]
        yield from self._meanings.ask("text", [it.label for it in own], [it.label for it in others])
        fitting = [it.grounded for it in others if self._surely_fits(leaf, it)]
        if leaf.purpose == "vat":  # the tax's amount has such a label too
            fitting = [it for it in fitting if len(letters(str(it.value))) >= MIN_VAT_LENGTH]
        distinct = {letters(str(it.value)): it for it in fitting}.values()
        rivals = list(islice((it for it in distinct if leaf.allows(it)), MAX_PLACES))
        if any(self._meanings.of("text", it.label).name == leaf.purpose for it in own):
            self._keep(leaf, own, rivals)
            return False
        # A document that prints one VAT number prints the seller's.
        if len(rivals) > (leaf.purpose == "vat" and leaf.is_buyers):
            yield from self._replace(leaf, rivals)
            return True
        return self._drop(leaf, own)

    def _surely_fits(self, leaf: Leaf, code: Code) -> bool:
        return self._meanings.of("text", code.label) == (leaf.purpose, True)

    def _keep(self, leaf: Leaf, own: Sequence[Code], rivals: Sequence[Grounded]) -> None:
        if leaf.purpose != "vat":  # whose label does not say which party's it is
            leaf.is_confirmed = not rivals and any(self._surely_fits(leaf, it) for it in own)
        elif leaf.is_buyers and not rivals:
            leaf.reasons.append(f"{self._grounder.quoted(own[0].grounded)} is the only one, and may be the seller's")

    def _replace(self, leaf: Leaf, rivals: Sequence[Grounded]) -> Generator[Wait, None, None]:
        chosen = rivals[0]
        if len(rivals) > 1:
            quotations = {self._grounder.quotation(it): it for it in rivals}
            question = prompts.quotation_question(leaf.described)
            if quoted := (yield from self._asker.one_field(question, "line", {"enum": list(quotations)})):
                chosen = quotations[quoted[0]]
        if len(readings := [*rivals, *filter(None, [leaf.grounded])]) > 1:
            leaf.reasons.append(f"it may be {self._grounder.quoted(*readings)}")
        else:
            leaf.reasons.append(f"the model was unsure whether {self._grounder.quoted(chosen)} gives this")
        leaf.take(chosen)
        leaf.answer = chosen.value

    def _drop(self, leaf: Leaf, own: Sequence[Code]) -> bool:
        """Drops a value that has no label, or an unrelated one. One whose label is unknown stays."""
        meanings = [self._meanings.of("text", it.label) for it in own if it.is_beside_label]
        is_unrelated = any(it.is_sure and it.name in UNRELATED_MEANINGS[str(leaf.purpose)] for it in meanings)
        if not own or (meanings and not is_unrelated):
            return False
        quoted = self._grounder.quoted(own[0].grounded)
        leaf.reasons.append(f"the model gave {quoted}, which seems to be something else")
        leaf.answer = None
        leaf.take(None)
        return True
