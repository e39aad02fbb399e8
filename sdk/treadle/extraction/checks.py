"""Weighs each value: reads doubtful ones again, fills what the schema demands, and says why a person should look."""

from collections import Counter
from collections.abc import Generator

from treadle.core.flow import Wait, aside
from treadle.extraction import prompts
from treadle.extraction.asking import Asker
from treadle.extraction.grounding import Grounded, Grounder
from treadle.extraction.rivals import difference_of, label_of, quotations_like
from treadle.extraction.sources import one_line
from treadle.extraction.values import ABSENT, Leaf, ground_leaf, placeholder

# These were chosen on the tuning halves of the labelled sets; see docs/accuracy.md.
MIN_CONFIDENCE = 0.55  # of the model in a value that had no second reading
SURE_CONFIDENCE = 0.9  # above which a second reading of a date was more often wrong than the first
MIN_READER_SCORE = 0.6  # of the least certain character in a date, an amount or a code
MAX_QUOTATIONS = 400  # past this many printed values, no grammar of them is built

NOT_FOUND = "no value was found in the document"


class Checker:
    """`can_ask` is false for a model that gives no probabilities, such as a scripted one: it is asked only once."""

    def __init__(self, asker: Asker, grounder: Grounder, judged: dict[str, bool], can_ask: bool) -> None:
        self._asker, self._grounder, self._judged, self._can_ask = asker, grounder, judged, can_ask

    def check(self, leaf: Leaf) -> Generator[Wait, None, None]:
        is_confirmed = False
        if leaf.field.kind != "choice":
            if leaf.answer is None and not leaf.may_be_absent and not leaf.is_in_list and self._can_ask:
                yield from self._ask_if_judged(leaf)
            if leaf.answer is not None and not leaf.is_printed and (yield from self._is_judged(leaf)):
                if leaf.value is ABSENT:
                    yield from self._ask_under_own_schema(leaf)
                return
            if leaf.answer is not None and leaf.field.kind in ("number", "date") and not leaf.is_in_list:
                is_confirmed = yield from self._read_again(leaf)
            yield from self._settle_missing(leaf)
        if leaf.value is ABSENT or leaf.reasons:
            return
        if leaf.grounded and leaf.grounded.doubt:
            leaf.reasons.append(leaf.grounded.doubt)
        elif self._is_hard_to_read(leaf):
            leaf.reasons.append(f"{self._printed_text(leaf)} is hard to make out, and may be misread")
        elif leaf.confidence < MIN_CONFIDENCE and not is_confirmed:
            leaf.reasons.append("the model was unsure of this; check that it is the right value, and all of it")

    def _is_judged(self, leaf: Leaf) -> Generator[Wait, None, bool]:
        if not self._can_ask or leaf.field.kind not in ("text", "number"):
            return False
        if leaf.described not in self._judged:
            self._judged[leaf.described] = yield from self._asker.is_judged(leaf.described)
        return self._judged[leaf.described]

    def _ask_if_judged(self, leaf: Leaf) -> Generator[Wait, None, None]:
        """A model that is told to copy may write null for a summary, which no document prints."""
        if (yield from self._is_judged(leaf)):
            yield from self._ask_under_own_schema(leaf)

    def _read_again(self, leaf: Leaf) -> Generator[Wait, None, bool]:
        """Has the model quote the value with its label, which it must choose first. True if both readings agree."""
        if not self._can_ask or not (leaf.is_printed or leaf.field.kind == "date"):
            return False
        if leaf.field.kind == "date" and leaf.is_printed and leaf.confidence >= SURE_CONFIDENCE:
            return True
        quotations = yield from aside(self._grounder.quotations, leaf.field.kind)
        first = leaf.grounded if leaf.is_printed else None
        quotations = quotations_like(first, quotations)
        if not 0 < len(quotations) <= MAX_QUOTATIONS or (leaf.may_be_absent and first is None):
            return False
        if first and all(other.value == first.value for other in quotations.values()):
            return not leaf.may_be_absent
        question = prompts.quotation_question(leaf.described)
        quoted = yield from self._asker.one_field(question, "line", {"enum": list(quotations)})
        if quoted is None:
            return False
        second = quotations[quoted[0]]
        if first is None:
            leaf.take(second)
            leaf.reasons.append(f"the model read {leaf.answer!r:.60}; the printed {self._printed_text(leaf)} stands in")
            return False
        if second.value == first.value:
            first = second  # of several equal values, this is the one with the field's label
            leaf.take(second)
        difference = yield from aside(difference_of, first, self._grounder)
        if second is first and difference is None:
            return True
        yield from self._compare(leaf, [first, second, *filter(None, [difference])])
        return True

    def _compare(self, leaf: Leaf, readings: list[Grounded]) -> Generator[Wait, None, None]:
        """Lets the labels alone decide, since a model that sees the amounts is drawn to the largest.

        The value is flagged unless the labels choose the first reading, or one that two readings gave.
        """
        labelled = {label: it for it in reversed(readings) if (label := label_of(it, self._grounder))}
        chosen, is_decided = readings[0], False
        if len({it.value for it in labelled.values()}) > 1 and label_of(chosen, self._grounder):
            votes: Counter[str] = Counter()
            for labels in (list(labelled), list(labelled)[::-1]):  # in both orders, as models favour the first
                label, confidence = yield from self._asker.choose(
                    prompts.label_question(leaf.described, labels), labels
                )
                votes[label] += confidence
            chosen = labelled[votes.most_common(1)[0][0]]
            is_decided = all(labelled[label].value == chosen.value for label in votes)
        leaf.take(chosen)
        agreeing = sum(it.value == chosen.value for it in readings)
        if not (is_decided and (agreeing > 1 or chosen.value == readings[0].value)):
            rivals = {it.value: one_line(self._grounder.quotation(it)) for it in (*readings, chosen)}
            leaf.reasons.append("it may be " + " or ".join(f'"{quotation}"' for quotation in rivals.values()))

    def _settle_missing(self, leaf: Leaf) -> Generator[Wait, None, None]:
        """For a value that is absent, is not printed, or does not fit its field."""
        if leaf.is_printed and leaf.value is not ABSENT:
            return
        if leaf.answer is not None and leaf.is_printed:
            leaf.reasons.append(f"the printed {self._printed_text(leaf)} is not a value that the schema allows here")
            leaf.grounded = None
        elif leaf.answer is not None:
            leaf.reasons.append(f"the model gave {leaf.answer!r:.80}, which was not found in the document")
            if leaf.may_be_absent and self._grounder.source_text.is_complete:
                leaf.take(None)
        if leaf.value is not ABSENT or leaf.may_be_absent:
            return
        if leaf.answer is not None and self._can_ask and leaf.field.kind in ("text", "number"):
            yield from self._ask_under_own_schema(leaf)
        if leaf.value is ABSENT:
            leaf.value = placeholder(leaf.field)
            if leaf.value is ABSENT and self._can_ask:
                yield from self._ask_under_own_schema(leaf)
            leaf.reasons.append(f"{NOT_FOUND}, so this is only a placeholder")

    def _ask_under_own_schema(self, leaf: Leaf) -> Generator[Wait, None, None]:
        described = leaf.described + (f" (you read {leaf.answer!r:.200})" if leaf.answer is not None else "")
        schema = {"anyOf": list(leaf.field.forms)}
        if given := (yield from self._asker.one_field(prompts.single_field_question(described), leaf.name, schema)):
            leaf.answer, leaf.confidence = given
            yield from aside(ground_leaf, leaf, self._grounder)
            if leaf.value is ABSENT:
                leaf.value, leaf.grounded = given[0], None

    def _is_hard_to_read(self, leaf: Leaf) -> bool:
        """One misread character spoils a date, an amount or a code, while a long text stays usable."""
        spans = leaf.grounded.spans if leaf.grounded and leaf.field.kind != "choice" else ()
        is_prose = leaf.field.kind == "text" and " " in str(leaf.value)
        return not is_prose and any(self._grounder.source_text.score(span) < MIN_READER_SCORE for span in spans)

    def _printed_text(self, leaf: Leaf) -> str:
        sources = self._grounder.source_text.sources(leaf.grounded.spans if leaf.grounded else ())
        return '"' + " ".join(source.text for source in sources)[:80] + '"'
