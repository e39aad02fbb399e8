"""Corrects a list of line items that does not add up, by the rows that the bill prints.

In a whole table a small model skips rows, adds the sums below it, and pairs a name with the next row's amount.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle.concurrency.flow import Task, in_thread
from treadle.concurrency.gather import gather
from treadle.extraction.checks.item_lists import ItemList, code_for_name, item_lists, name_of, place_of
from treadle.extraction.checks.label_meanings import LabelMeanings
from treadle.extraction.checks.line_items import adds_up, line_totals
from treadle.extraction.grounding.bill_table import (
    MAX_LINES_IN_ROW,
    BillTable,
    Number,
    find_bill_table,
    heading_above,
    row_spans,
)
from treadle.extraction.grounding.columns import CELL
from treadle.extraction.grounding.grounder import MAX_LABEL, Grounded, Grounder
from treadle.extraction.prompting import prompts
from treadle.extraction.prompting.asking import Asker
from treadle.extraction.rows import ground_leaves
from treadle.extraction.schema.fields import Field, ObjectField
from treadle.extraction.schema.pointers import join_pointer
from treadle.extraction.schema.roles import is_every_line_item
from treadle.extraction.sources import Span
from treadle.extraction.values import Branch, Leaf, is_valid, leaves_of, parse_answer

MAX_ROW_TOKENS = 512
ROWS_AT_ONCE = 16
MAX_SUMS = 12  # elements of a list whose names the model is asked about
SUMS = {"subtotal", "tax", "total", "payment", "change"}  # of `prompts.LABEL_MEANINGS`
BELOW_SUBTOTAL = SUMS | {"discount", "shipping", "tip"}
KNOWN_PRODUCT = "Green apples"  # a model that calls this a sum cannot tell
_LETTER = re.compile(r"[^\W\d_]")


class RowCorrector:
    """Corrects the line items of one document. `prompt` is the caller's."""

    def __init__(self, asker: Asker, grounder: Grounder, prompt: str) -> None:
        self._asker, self._grounder, self._prompt = asker.limited_to(MAX_ROW_TOKENS), grounder, prompt
        self._text, self._line_around = grounder.source_text.text, grounder.source_text.line_around
        self._meanings = LabelMeanings(asker)

    def correct(self, tree: Field, root: Any) -> Task[None]:
        """For an answer that is grounded, and that `check_line_items` has seen."""
        for items in item_lists(tree, root):
            is_whole = all(total.is_printed or total.may_be_absent for total in items.totals)
            is_whole = is_whole and adds_up(items.totals, self._grounder)
            if is_whole and not any(map(code_for_name, items.elements)):
                continue
            table = yield from in_thread(find_bill_table, self._grounder)
            is_read = table and self._is_list_of(table, items, is_whole) and (yield from self._read_rows(items, table))
            if not (is_read or is_whole) and self._wants_every_row(items):
                yield from self._drop_sums(items)
            for leaf in filter(None, map(code_for_name, items.elements)):
                leaf.reasons.append(f"{leaf.answer!r:.80} looks like a code, and not a name")

    def _wants_every_row(self, items: ItemList) -> bool:
        """False if the caller may have asked for only some rows, or for others."""
        return not self._prompt and is_every_line_item(items.key, items.field.description, items.field.item.description)

    def _is_list_of(self, table: BillTable, items: ItemList, is_whole: bool) -> bool:
        """Whether the table's rows are what the list is meant to hold. `is_whole` says that it adds up."""
        amounts, limits = [total.value for total in table.totals], items.field.limits
        if is_whole:
            return amounts == [total.grounded and total.grounded.value for total in items.totals]
        if len(amounts) < limits.get("minItems", 0) or (items.field.is_unique and len(set(amounts)) < len(amounts)):
            return False
        given = [total.spans[0] for total in items.totals if total.is_printed]
        ends = [Span(total.end, self._line_around(Span(total.start, total.end)).end) for total in table.totals]
        if 2 * sum(_is_in(span, ends) for span in given) > len(given):  # a later column, such as that with tax
            return False
        if self._wants_every_row(items):
            return True
        table_span = self._line_around(Span(table.totals[0].start, table.totals[-1].end))
        return len(amounts) == len(items.elements) and all(_is_in(span, [table_span]) for span in given)

    def _read_rows(self, items: ItemList, table: BillTable) -> Task[bool]:
        """Gives the list an element for each row, and keeps those from elsewhere. False if it cannot."""
        texts = [
            leaf.spans[0] for leaf in leaves_of(items.elements[0]) if leaf.is_printed and leaf.field.kind == "text"
        ]
        rows = row_spans(self._text, table, texts)
        heading = heading_above(self._text, rows[0])
        flows = (self._element(items, heading, rows, row, total) for row, total in zip(rows, table.totals, strict=True))
        elements = yield from gather(flows, ROWS_AT_ONCE, "row")
        others = yield from self._other_elements(items, table, rows, elements)
        if not all(elements) or len(elements) + len(others) > items.field.limits.get("maxItems", len(self._text)):
            return False
        ordered = [*zip(rows, elements, strict=True), *others.items()]
        items.node.children = [element for _, element in sorted(ordered, key=lambda entry: entry[0])]
        items.node.reasons = []
        if others and not adds_up(items.totals, self._grounder):
            first = min(others)
            items.node.reasons.append(f"{self._text[first.start : first.end]!r:.80} is no row of the printed sum")
        return True

    def _other_elements(
        self, items: ItemList, table: BillTable, rows: Sequence[Span], elements: Sequence[Any]
    ) -> Task[dict[Span, Any]]:
        """Those with a total of their own that are no row of the table, and no sum or charge below it, by place."""
        others, taken = {}, set(map(place_of, elements))
        lines = [self._line_around(Span(total.start, total.end)) for total in table.totals]
        for element, total in zip(items.elements, items.totals, strict=True):
            if not (place := place_of(element)) or place in taken or _is_in(place, lines):
                continue
            start, end = sorted([place.start, total.spans[0].start if total.spans else place.start])
            lines_apart, has_total = self._text.count("\n", start, end), total.is_printed or total.may_be_absent
            if (has_total and not lines_apart) or (lines_apart < MAX_LINES_IN_ROW and not _is_in(place, rows)):
                others[place] = element
        start = self._line_around(Span(table.sum.start, table.sum.end)).start
        below = [place for place in others if place.start >= start][:MAX_SUMS]
        meanings = yield from gather((self._meaning(others[place]) for place in below), ROWS_AT_ONCE, "label")
        sums = {place for place, meaning in zip(below, meanings, strict=True) if meaning in BELOW_SUBTOTAL}
        return {place: element for place, element in others.items() if place not in sums}

    def _element(self, items: ItemList, heading: str, rows: Sequence[Span], row: Span, number: Number) -> Task[Any]:
        """A row's element: the model's own if it has the row's total and no value of another row. Or None."""
        total = self._grounder.amount(number)

        def is_right(element: Any) -> bool:
            if not any(leaf.grounded and leaf.grounded.value == total.value for leaf in line_totals(element)):
                return False
            spans = [leaf.spans[0] for leaf in leaves_of(element) if leaf.is_printed and _is_in(leaf.spans[0], rows)]
            return _is_in(place_of(element), [row]) and all(_is_in(span, [row]) for span in spans)

        element = next(filter(is_right, items.elements), None) or (yield from self._ask(items, heading, row))
        for leaf in line_totals(element):
            leaf.take(total)
            leaf.answer, leaf.is_confirmed = leaf.answer or str(total.value), True
            if name := code_for_name(element):
                yield from self._choose_name(name, heading, row)
            return element
        return None

    def _about(self, heading: str, row: Span) -> Asker:
        """An asker whose document is one row, under the table's heading."""
        lines = [heading, self._text[row.start : row.end].replace("\n", " | ")]
        return self._asker.about([prompts.tagged_document("\n".join(filter(None, lines)))])

    def _ask(self, items: ItemList, heading: str, row: Span) -> Task[Any]:
        """Has the model fill in one element from one row. None if it gives none."""
        single_row = replace(items.field, limits={"minItems": 1, "maxItems": 1}, nullable=False)
        form = ObjectField({items.key: single_row}, frozenset({items.key}))
        question = "\n\n".join(filter(None, [self._prompt, prompts.form_question(form)]))
        reply = yield from self._about(heading, row).fill_form(question, prompts.working_schema(form))
        if reply.error or not (answer := next(iter(reply.parsed[items.key]), None)):
            return None
        element = parse_answer(items.field.item, answer, (*items.path, "0"), in_list=True)
        yield from in_thread(ground_leaves, Branch([element]), self._grounder, row.start)
        absent = {leaf.name for leaf in leaves_of(items.node) if leaf.answer is None}
        for leaf in leaves_of(element):
            leaf.confidence = reply.confidence.get(join_pointer((items.key, *leaf.answer_path[len(items.path) :])), 1.0)
            is_total = any(leaf is total for total in line_totals(element))
            if leaf.answer is None and leaf.name not in absent and not is_total:
                leaf.reasons.append("its row does not give this, though the other items have it")
        return element

    def _choose_name(self, leaf: Leaf, heading: str, row: Span) -> Task[None]:
        """Has the model choose among the cells on the row's other lines."""
        found = (Span(*cell.span()) for cell in CELL.finditer(self._text, *row) if _LETTER.search(cell[0]))
        cells = {
            self._text[slice(*span)]: span for span in found if not _is_in(span, [self._line_around(leaf.spans[0])])
        }
        names = [name for name in cells if is_valid(leaf.field, name)]
        question = prompts.single_field_question(leaf.prompt_line)
        if names and (chosen := (yield from self._about(heading, row).one_field(question, leaf.name, {"enum": names}))):
            leaf.answer, leaf.confidence = chosen
            leaf.take(Grounded(leaf.answer, [cells[leaf.answer]]))

    def _drop_sums(self, items: ItemList) -> Task[None]:
        """Removes the totals and payments that end a list if the rest adds up, and otherwise flags them."""
        elements, first_meaning = items.elements, ""
        count, min_rows = len(elements), max(items.field.limits.get("minItems", 0), len(elements) - MAX_SUMS, 1)
        while count > min_rows and (meaning := (yield from self._meaning(elements[count - 1]))) in SUMS:
            count, first_meaning = count - 1, meaning
        # A statement of account lists its payments, and one may equal the charges before it.
        if first_meaning not in ("", "payment") and adds_up(items.totals[:count], self._grounder):
            items.node.children, items.node.reasons = elements[:count], []
        elif first_meaning:
            items.node.reasons.append(f"the rows from {name_of(elements[count])!r:.80} on seem to be sums or payments")

    def _meaning(self, element: Any) -> Task[str]:
        """What an element's name surely stands for, or "other"."""
        if not (name := name_of(element)[:MAX_LABEL]):
            return "other"
        yield from self._meanings.ask("number", [name])
        if (meaning := self._meanings.of("number", name)).name == "other" or not meaning.is_sure:
            return "other"
        yield from self._meanings.ask("number", [KNOWN_PRODUCT])
        return meaning.name if self._meanings.of("number", KNOWN_PRODUCT).name == "other" else "other"


def _is_in(span: Span | None, ranges: Sequence[Span]) -> bool:
    return span is not None and any(covered.start <= span.start <= covered.end for covered in ranges)
