"""Corrects a list of line items that does not add up, by the rows that the bill prints.

In a whole table a small model skips rows, adds the sums below it, and pairs a name with the next row's amount.
"""

import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.concurrency.flow import Wait, in_thread
from treadle.concurrency.gather import gather
from treadle.extraction.checks.line_items import adds_up, line_totals
from treadle.extraction.checks.purposes import MIN_PROBABILITY
from treadle.extraction.grounding.bill_table import BillTable, Number, find_bill_table, heading_above, row_spans
from treadle.extraction.grounding.grounder import MAX_LABEL, Grounded, Grounder
from treadle.extraction.prompting import prompts
from treadle.extraction.prompting.asking import Asker
from treadle.extraction.rows import ground_leaves
from treadle.extraction.schema.fields import Field, ListField, ObjectField
from treadle.extraction.schema.pointers import KeyPath, join_pointer
from treadle.extraction.schema.roles import is_every_line_item, is_line_name
from treadle.extraction.sources import Span
from treadle.extraction.values import Branch, Leaf, is_valid, leaves_of, parse_answer

MAX_ROW_TOKENS = 512
ROWS_AT_ONCE = 16
MAX_SUMS = 8  # at a list's end that the model is asked about
SUM_MEANINGS = {"subtotal", "tax", "total", "payment", "change"}
KNOWN_PRODUCT = "Green apples"  # a model that calls this a sum cannot tell
_WORD = re.compile(r"\b[^\W\d_]{3,}\b|[^\W\d\x00-\u052f]")  # past Cyrillic, many scripts have shorter words
_CELL = re.compile(r"[^\s|](?:[^\n|]*[^\s|])?")


class _Items(NamedTuple):
    path: KeyPath
    field: ListField
    node: Branch

    @property
    def key(self) -> str:
        return self.path[-1] if self.path else "items"

    @property
    def totals(self) -> list[Leaf]:
        return [leaf for element in self.node.children for leaf in line_totals(element)]


class RowCorrector:
    """For one document. `prompt` is the caller's."""

    def __init__(self, asker: Asker, grounder: Grounder, prompt: str) -> None:
        self._asker, self._grounder, self._prompt = asker.limited_to(MAX_ROW_TOKENS), grounder, prompt
        self._text = grounder.source_text.text

    def correct(self, tree: Field, root: Any) -> Generator[Wait, None, None]:
        """For an answer that is grounded, and that `check_line_items` has seen."""
        for items in _lists_of_items(tree, root):
            is_whole = adds_up(items.totals, self._grounder) and all(
                it.is_printed or it.may_be_absent for it in items.totals
            )
            if is_whole and not _codes_for_names(items.node):
                continue
            table = yield from in_thread(find_bill_table, self._grounder)
            if table and self._may_replace(items, table, is_whole) and (yield from self._read_rows(items, table)):
                continue
            if not is_whole and self._wants_every_row(items):
                yield from self._drop_sums(items)
            for leaf in _codes_for_names(items.node):
                self._flag_code(leaf)

    def _wants_every_row(self, items: _Items) -> bool:
        """False if the caller may have asked for only some rows, or for more."""
        return not self._prompt and is_every_line_item(items.key, items.field.description, items.field.item.description)

    def _may_replace(self, items: _Items, table: BillTable, is_whole: bool) -> bool:
        count, limits = len(table.totals), items.field.limits
        if not limits.get("minItems", 0) <= count <= limits.get("maxItems", count):
            return False
        if is_whole:
            return [it.value for it in table.totals] == [it.grounded and it.grounded.value for it in items.totals]
        if not self._wants_every_row(items):
            return count == len(items.node.children)
        # The few rows with one rate of tax have a printed sum too.
        return 2 * count >= len({it.spans[0] for it in _before_sum(items, table)})

    def _read_rows(self, items: _Items, table: BillTable) -> Generator[Wait, None, bool]:
        """Gives the list an element for each row. False if the model gave none for one."""
        first, *_ = items.node.children
        texts = [it.spans[0] for it in leaves_of(first) if it.is_printed and it.field.kind == "text"]
        rows = row_spans(self._text, table, texts)
        heading = heading_above(self._text, rows[0])
        flows = (self._element(items, heading, row, total) for row, total in zip(rows, table.totals, strict=True))
        elements = yield from gather(flows, ROWS_AT_ONCE, "row")
        if not all(elements):
            return False
        left_out = [it for it in _before_sum(items, table) if not any(_is_in(it, row) for row in rows)]
        items.node.children, items.node.reasons = list(elements), []
        if left_out:
            quoted = self._grounder.quoted(left_out[0])
            items.node.reasons.append(f"the model also gave {quoted}, which the printed sum leaves out")
        return True

    def _element(self, items: _Items, heading: str, row: Span, number: Number) -> Generator[Wait, None, Branch | None]:
        """The model's own element for a row, if it has the row's total and nothing from another row."""
        total = self._grounder.amount(number)

        def is_right(element: Any) -> bool:
            has_total = any(leaf.grounded and leaf.grounded.value == total.value for leaf in line_totals(element))
            return has_total and all(_is_in(it.grounded, row) for it in leaves_of(element) if it.grounded and it.spans)

        element = next(filter(is_right, items.node.children), None) or (yield from self._ask(items, heading, row))
        for leaf in line_totals(element):
            leaf.take(total)
            leaf.answer, leaf.is_confirmed = leaf.answer or str(total.value), True
        for leaf in _codes_for_names(element):
            yield from self._choose_name(leaf, heading, row)
        return element if isinstance(element, Branch) else None

    def _about(self, heading: str, row: Span) -> Asker:
        lines = [heading, self._text[row.start : row.end].replace("\n", " | ")]
        return self._asker.about([prompts.tagged_document("\n".join(filter(None, lines)))])

    def _ask(self, items: _Items, heading: str, row: Span) -> Generator[Wait, None, Any]:
        one = replace(items.field, limits={"minItems": 1, "maxItems": 1}, nullable=False)
        form = ObjectField({items.key: one}, frozenset({items.key}))
        question = "\n\n".join(filter(None, [self._prompt, prompts.form_question(form)]))
        reply = yield from self._about(heading, row).fill_form(question, prompts.working_schema(form))
        if reply.error or not (answer := next(iter(reply.parsed[items.key]), None)):
            return None
        element = parse_answer(items.field.item, answer, (*items.path, "0"), in_list=True)
        for leaf in leaves_of(element):
            leaf.confidence = reply.confidence.get(join_pointer((items.key, *leaf.answer_path[len(items.path) :])), 1.0)
        yield from in_thread(ground_leaves, Branch([element]), self._grounder, row.start)
        return element

    def _choose_name(self, leaf: Leaf, heading: str, row: Span) -> Generator[Wait, None, None]:
        """Has the model choose among the row's cells that have words."""
        cells = {it[0]: Span(*it.span()) for it in _CELL.finditer(self._text, *row) if _WORD.search(it[0])}
        names = [name for name in cells if is_valid(leaf.field, name)]
        question = prompts.single_field_question(leaf.described)
        if names and (chosen := (yield from self._about(heading, row).one_field(question, leaf.name, {"enum": names}))):
            leaf.answer, leaf.confidence = chosen
            leaf.take(Grounded(leaf.answer, [cells[leaf.answer]]))
        else:
            self._flag_code(leaf)

    def _flag_code(self, leaf: Leaf) -> None:
        leaf.reasons.append(f"{leaf.answer!r:.80} looks like a code, and not a name")

    def _drop_sums(self, items: _Items) -> Generator[Wait, None, None]:
        """Removes the totals and payments that end a list if the rest adds up, and otherwise flags them."""
        names = [next((leaf.answer for leaf in _names(element)), "") for element in items.node.children]
        count, least = len(names), max(items.field.limits.get("minItems", 0), len(names) - MAX_SUMS, 1)
        while count > least and names[count - 1] and (yield from self._is_sum(names[count - 1])):
            count -= 1
        if count == len(names) or (yield from self._is_sum(KNOWN_PRODUCT)):
            return
        if adds_up(items.totals[:count], self._grounder):
            items.node.children, items.node.reasons = list(items.node.children)[:count], []
        else:
            items.node.reasons.append(f"the rows from {names[count]!r:.80} on seem to be sums or payments")

    def _is_sum(self, name: str) -> Generator[Wait, None, bool]:
        meaning, probability = yield from self._asker.meaning("number", name[:MAX_LABEL])
        return meaning in SUM_MEANINGS and probability >= MIN_PROBABILITY


def _lists_of_items(field: Field, node: Any, path: KeyPath = ()) -> Iterator[_Items]:
    """The lists whose every element has one line's total."""
    if isinstance(field, ListField) and isinstance(field.item, ObjectField):
        if len((items := _Items(path, field, node)).totals) == len(node.children) > 0:
            yield items
    elif isinstance(field, ObjectField):
        for key in filter(node.children.__contains__, field.properties):
            yield from _lists_of_items(field.properties[key], node.children[key], (*path, key))


def _names(node: Any) -> list[Leaf]:
    texts = (leaf for leaf in leaves_of(node) if leaf.field.kind == "text" and leaf.is_printed)
    return [leaf for leaf in texts if is_line_name(leaf.answer_path[-1], leaf.field.description)]


def _codes_for_names(node: Any) -> list[Leaf]:
    """Where a name has a line of its own, a model often gives the article's number for it."""
    return [leaf for leaf in _names(node) if re.fullmatch(r"[^\W\d_]{0,3}[\d./ -]{3,}", leaf.answer)]


def _before_sum(items: _Items, table: BillTable) -> Sequence[Grounded]:
    return [it.grounded for it in items.totals if it.grounded and it.spans and it.spans[0].end <= table.sum.start]


def _is_in(grounded: Grounded, row: Span) -> bool:
    return row.start <= grounded.spans[0].start <= row.end
