"""Finds the words that say what a printed amount or date is: those beside it, or its column's heading."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from treadle.extraction.grounding.grounder import MAX_LABEL, Grounded, Grounder
from treadle.extraction.sources import Span, one_line

MAX_ROWS_TO_HEADING = 8
MAX_ROW = 4 * MAX_LABEL  # characters that are looked at on each side of a value
_WORD = re.compile(r"[^\W\d_]{2}")
_CODE = re.compile(r"\b[A-Z]*\d[A-Z\d]*\b(?!%)")  # such as a till's number, or the 25PM of 08:25PM
_PERCENT = re.compile(" ?[%％]")
_NUMBER = re.compile(r"\d++(?:[.,]\d++)*+(?! ?[%％])")
_CENTS = re.compile(r"[.,]\d\d(?!\d)")
_NO_AMOUNT = re.compile(r"0\d+|\d{7,}")


class LabelledRow(NamedTuple):
    """A date, or amounts that stand side by side, with the words before them."""

    label: str  # empty if there is none
    values: list[Grounded]

    @property
    def labelled(self) -> Grounded:
        """The value that the label names. A tax or a discount is less than the sums that stand beside it."""
        return min(self.values, key=lambda value: abs(value.value) if isinstance(value.value, Decimal) else 0)


def labelled_rows(grounder: Grounder, kind: str, answer: object) -> list[LabelledRow]:
    """The rows of a "number" or a "date", in order. `answer` is the model's value, which may be a bare whole number."""
    text, rows, previous_end = grounder.source_text.text, list[LabelledRow](), -1
    for grounded in _amounts(grounder, answer) if kind == "number" else map(grounder.amount, grounder.printed(kind)):
        start, line_start = grounded.spans[0].start, line_near(text, grounded.spans[0]).start
        before = text[max(line_start, previous_end) : start]
        if previous_end > line_start and kind == "number" and (not as_label(before) or re.search(r"\d", before)):
            rows[-1].values.append(grounded)
        else:
            rows.append(LabelledRow(as_label(before), [grounded]))
        previous_end = grounded.spans[0].end
    return rows


def words_after(grounder: Grounder, span: Span) -> str:
    """Those that follow a value in its cell, as in "20.00 VAT"."""
    text = grounder.source_text.text
    rest = text[span.end : line_near(text, span).end].partition("|")[0]
    return "" if _CENTS.search(rest) else as_label(rest[:MAX_LABEL])  # words before another amount are its label


def column_heading(grounder: Grounder, span: Span) -> str:
    """The cell above a value, in the nearest line that has no amounts. Rows often lack their first cells."""
    text = grounder.source_text.text
    line = line_near(text, span)
    cells_after = text.count("|", span.end, line.end)
    above = [row for row in text[max(line.start - MAX_ROWS_TO_HEADING * MAX_ROW, 0) : line.start].split("\n") if row]
    for row in reversed(above[-MAX_ROWS_TO_HEADING if "|" in text[line.start : line.end] else -1 :]):
        if not _CENTS.search(row):
            cells = row.split("|")
            return as_label(cells[-1 - cells_after]) if cells_after < len(cells) else ""
    return ""


def _amounts(grounder: Grounder, answer: object) -> Iterator[Grounded]:
    """Numbers other than rates and codes. Where amounts have cents, a whole number is seldom one."""
    text = grounder.source_text.text
    numbers = [number for number in grounder.printed("number") if not _PERCENT.match(text, number.end)]
    has_cents = sum(bool(_CENTS.search(number.text)) for number in numbers) > 1
    for number in numbers:
        amount = grounder.amount(number)
        has_currency = amount.spans[0] != (number.start, number.end)
        is_lone_answer = number.value == answer and len(_NUMBER.findall(text, *line_near(text, amount.spans[0]))) == 1
        is_usual = _CENTS.search(number.text) or not (has_cents or _NO_AMOUNT.fullmatch(number.text))
        if is_usual or has_currency or is_lone_answer:
            yield amount


def line_near(text: str, span: Span) -> Span:
    """A value's line, or the part of a long line that is near it."""
    start, end = max(span.start - MAX_ROW, 0), min(span.end + MAX_ROW, len(text))
    line_end = text.find("\n", span.end, end)
    return Span(max(text.rfind("\n", start, span.start) + 1, start), end if line_end < 0 else line_end)


def as_label(words: str) -> str:
    """The end of a text, tidied to ask about. Empty if it has no word."""
    label = one_line(words.replace("|", " ")).strip(" :.,=-")[-MAX_LABEL:]
    return label if _WORD.search(_CODE.sub("", label)) else ""
