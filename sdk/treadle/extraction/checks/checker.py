"""Checks each value: reads doubtful ones again, fills what the schema demands, and says why a person should look."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from treadle.concurrency.flow import Task, in_thread
from treadle.extraction.checks.codes import CodeChecker
from treadle.extraction.checks.label_meanings import LabelMeanings
from treadle.extraction.checks.payments import possible_payments
from treadle.extraction.checks.purposes import PurposeChecker
from treadle.extraction.grounding.grounder import Grounded, Grounder
from treadle.extraction.grounding.parties import other_name
from treadle.extraction.prompting import prompts
from treadle.extraction.prompting.asking import Asker
from treadle.extraction.sources import one_line
from treadle.extraction.values import ABSENT, ONLY_PLACEHOLDER, Leaf, ground_leaf, is_valid, placeholder

# These were chosen on the labelled sets; see docs/accuracy.md.
MIN_CONFIDENCE = 0.55  # of the model in a value that had no second reading
MIN_CONFIDENCE_ONE_LINE = 0.85  # in a name or a code, which has one right spelling
MIN_CONFIDENCE_LINES = 0.35  # in a text of several lines, which a model may join with any punctuation
SURE_CONFIDENCE = 0.9  # above which a second reading was more often wrong than the first
MIN_READER_SCORE = 0.6  # of the least certain character in a date, an amount or a code
MAX_QUOTATIONS = 400  # past this many printed values, no grammar of them is built
MAX_PAYMENTS = 2  # that the model is asked about, since amounts in a long table add up by chance


class ValueChecker:
    """Checks the values of one document.

    `judged` remembers which fields take judgement, across documents. `can_ask` is false for a model that gives no
    probabilities, such as a scripted one: it is asked only once.
    """

    def __init__(self, asker: Asker, grounder: Grounder, judged: dict[str, bool], can_ask: bool) -> None:
        self._asker, self._grounder, self._judged, self.can_ask = asker, grounder, judged, can_ask
        meanings = LabelMeanings(asker)
        self._purposes = PurposeChecker(grounder, meanings)
        self._codes = CodeChecker(grounder, meanings, MIN_CONFIDENCE_ONE_LINE)

    def check(self, leaf: Leaf) -> Task[None]:
        """Asks the model again where that may help, and gives the leaf a value that its field allows."""
        leaf.is_checked = True
        needs_answer = leaf.answer is None and not leaf.may_be_absent and not leaf.is_in_list and self.can_ask
        # No part of a long document may have made a choice, and a model that is told to copy writes no summary.
        if needs_answer and (leaf.field.kind == "choice" or (yield from self.is_judged(leaf))):
            yield from self._ask_under_own_schema(leaf)
        if leaf.field.kind == "choice":
            return
        if leaf.answer is not None and not leaf.is_printed and (yield from self.is_judged(leaf)):
            leaf.is_judged = True
            if leaf.value is ABSENT:
                yield from self._ask_under_own_schema(leaf)
            return
        if leaf.answer is not None and leaf.field.kind in ("number", "date") and not leaf.is_in_list:
            leaf.is_confirmed = (yield from self._check_against_payment(leaf)) or (yield from self._read_again(leaf))
        yield from self._check_against_longer_code(leaf)
        yield from self._handle_missing(leaf)

    def check_by_label(self, leaf: Leaf) -> Task[bool]:
        """Decides a tax, a due date or a code by the labels of a whole document. False if it still needs `check`."""
        correct = self._codes.correct if leaf.field.kind == "text" else self._purposes.correct
        if not (self.can_ask and (yield from correct(leaf))):
            return False
        yield from self._handle_missing(leaf)
        return True

    def flag_doubts(self, leaves: Sequence[Leaf]) -> None:
        """Adds the review flags that need no model, once all the leaves of a record have been checked."""
        for leaf in leaves:
            self._flag_doubt(leaf)
        self._check_party(leaves)

    def _flag_doubt(self, leaf: Leaf) -> None:
        if leaf.value is ABSENT or leaf.reasons or leaf.is_judged:
            return
        if leaf.grounded and leaf.grounded.doubt:
            leaf.reasons.append(leaf.grounded.doubt)
        elif leaf.is_zone_assumed:
            leaf.reasons.append("no time zone is printed and the schema demands one, so UTC stands in")
        elif leaf.is_rounded:
            leaf.reasons.append(f"{self._printed_text(leaf)} has more digits than a float holds, and was rounded")
        elif leaf.role == "code" and self._is_date(leaf):
            leaf.reasons.append(f"{self._printed_text(leaf)} looks like a date, and not a number or a code")
        elif self._is_hard_to_read(leaf):
            leaf.reasons.append(f"{self._printed_text(leaf)} is hard to make out, and may be misread")
        elif leaf.confidence < self._min_confidence(leaf) and not leaf.is_confirmed:
            leaf.reasons.append("the model was unsure of this; check that it is the right value, and all of it")

    def _check_party(self, leaves: Sequence[Leaf]) -> None:
        """Where a record has one party and one address, the address should be printed under that party's name."""
        names = [leaf for leaf in leaves if leaf.role == "party"]
        addresses = [leaf for leaf in leaves if leaf.role == "address"]
        if not (len(names) == len(addresses) == 1 and isinstance(names[0].value, str)):
            return
        if names[0].is_buyers != addresses[0].is_buyers:
            return
        name, text = names[0], self._grounder.source_text.text
        if not (name.spans and addresses[0].spans and (span := other_name(text, name.value, addresses[0].spans[0]))):
            return
        other = Grounded(one_line(text[span.start : span.end]), [span])
        name.reasons.append(f'it may be "{name.value}" or "{other.value}", which is printed over the address')
        if name.spans[0].start > span.end and is_valid(name.field, other.value):  # a letterhead before small print
            name.take(other)

    def is_judged(self, leaf: Leaf) -> Task[bool]:
        """Whether the model must work the value out, as it does a summary, and cannot copy it."""
        if not self.can_ask or leaf.field.kind not in ("text", "number"):
            return False
        if leaf.prompt_line not in self._judged:
            self._judged[leaf.prompt_line] = yield from self._asker.is_judged(leaf.prompt_line)
        return self._judged[leaf.prompt_line]

    def _check_against_payment(self, leaf: Leaf) -> Task[bool]:
        """Models take the cash that was handed over for the total. True if the payment and change decide the value."""
        if not (self.can_ask and leaf.role == "total" and leaf.grounded and leaf.is_printed):
            return False
        first = leaf.grounded
        if not isinstance(first.value, Decimal) or first.value < 0:  # a refund has no change
            return False
        payments = yield from in_thread(possible_payments, self._grounder)
        for payment in payments[:MAX_PAYMENTS]:
            if (yield from self._asker.is_change(payment.change_label)):
                is_payment = first.value == payment.paid and not payment.is_paid_printed_above
                if is_payment or first.value in (payment.due.value, payment.change):
                    leaf.take(payment.due)
                else:
                    self._flag_rival(leaf, first, payment.due)
                return True
        return False

    def _check_against_longer_code(self, leaf: Leaf) -> Task[None]:
        """The model may have stopped early in a longer code. It chooses again, with the label of each."""
        first = leaf.grounded
        if not (leaf.role == "code" and first and first.spans and isinstance(first.value, str)):
            return
        longer = yield from in_thread(self._grounder.longer_code, first.value)
        if longer is None or not is_valid(leaf.field, longer.value):
            return
        self._flag_rival(leaf, first, longer)
        if self.can_ask:
            quotations = {self._grounder.quotation(code): code for code in (first, longer)}
            leaf.take((yield from self._quoted(leaf, quotations)) or first)

    def _quoted(self, leaf: Leaf, quotations: Mapping[str, Grounded]) -> Task[Grounded | None]:
        """The value whose quotation the model chooses for the leaf's field."""
        question = prompts.quotation_question(leaf.prompt_line)
        quoted = yield from self._asker.one_field(question, "line", {"enum": list(quotations)})
        return quotations[quoted[0]] if quoted else None

    def _read_again(self, leaf: Leaf) -> Task[bool]:
        """Has the model quote the value with its label, which it must choose first. True if both readings agree."""
        if not self.can_ask or not (leaf.is_printed or leaf.field.kind == "date"):
            return False
        if leaf.is_printed and leaf.confidence >= SURE_CONFIDENCE:
            return True
        first = leaf.grounded if leaf.is_printed else None
        quotations = yield from in_thread(self._grounder.quotations, leaf.field.kind, first)
        if not 0 < len(quotations) <= MAX_QUOTATIONS or (leaf.may_be_absent and first is None):
            return False
        if first and all(other.value == first.value for other in quotations.values()):
            return not leaf.may_be_absent
        second = yield from self._quoted(leaf, quotations)
        if second is None:
            return False
        if first is None:
            leaf.take(second)
            leaf.reasons.append(f"the model read {leaf.answer!r:.60}; the printed {self._printed_text(leaf)} stands in")
        elif second.value == first.value:
            leaf.take(second)  # of several equal values, this is the one with the field's label
        else:
            self._flag_rival(leaf, first, second)
        return not leaf.reasons

    def _flag_rival(self, leaf: Leaf, *readings: Grounded) -> None:
        leaf.reasons.append(f"it may be {self._grounder.quoted(*readings)}")

    def _handle_missing(self, leaf: Leaf) -> Task[None]:
        """Flags a value that is absent, not printed or invalid, and gives a required field a valid one."""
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
        if leaf.answer is not None and self.can_ask and leaf.field.kind in ("text", "number"):
            yield from self._ask_under_own_schema(leaf)
        if leaf.value is ABSENT:
            leaf.value = placeholder(leaf.field)
            if leaf.value is ABSENT and self.can_ask:
                yield from self._ask_under_own_schema(leaf)
            leaf.reasons.append(ONLY_PLACEHOLDER)

    def _ask_under_own_schema(self, leaf: Leaf) -> Task[None]:
        """Asks for one field again, under the user's schema for it, so that the answer is valid."""
        described = leaf.prompt_line + (f" (you read {leaf.answer!r:.200})" if leaf.answer is not None else "")
        schema = {"anyOf": list(leaf.field.forms)}
        if given := (yield from self._asker.one_field(prompts.single_field_question(described), leaf.name, schema)):
            leaf.answer, leaf.confidence = given
            yield from in_thread(ground_leaf, leaf, self._grounder)
            if leaf.value is ABSENT:
                leaf.value, leaf.grounded = given[0], None

    def _min_confidence(self, leaf: Leaf) -> float:
        if leaf.field.kind != "text" or not leaf.spans or leaf.names_currency:
            return MIN_CONFIDENCE
        if "\n" in self._grounder.source_text.text[leaf.spans[0].start : leaf.spans[-1].end]:
            return MIN_CONFIDENCE_LINES
        return MIN_CONFIDENCE if leaf.is_in_list else MIN_CONFIDENCE_ONE_LINE

    def _is_date(self, leaf: Leaf) -> bool:
        dates = self._grounder.printed("date") if leaf.field.kind == "text" else ()
        return any([(date.start, date.end)] == list(leaf.spans) for date in dates)

    def _is_hard_to_read(self, leaf: Leaf) -> bool:
        """One misread character spoils a date, an amount or a code, while a long text stays usable."""
        spans = leaf.spans if leaf.field.kind != "choice" else ()
        is_prose = leaf.field.kind == "text" and " " in str(leaf.value)
        return not is_prose and any(self._grounder.source_text.score(span) < MIN_READER_SCORE for span in spans)

    def _printed_text(self, leaf: Leaf) -> str:
        sources = self._grounder.source_text.sources(leaf.spans)
        return '"' + " ".join(source.text for source in sources)[:80] + '"'
