"""Finds the words that say what a printed amount, date or code is: those beside it, or its column's heading."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from treadle.extraction.grounding.grounder import MAX_LABEL, Grounded, Grounder
from treadle.extraction.grounding.text_search import letters
from treadle.extraction.sources import Span, one_line

MAX_ROWS_TO_HEADING = 8
MIN_CODE_DIGITS = 3
MAX_ROW = 4 * MAX_LABEL  # characters that are looked at on each side of a value
_WORD = re.compile(r"[^\W\d_]{2}")
_CODE = re.compile(r"\b[A-Z]*\d[A-Z\d]*\b(?!%)")  # such as a till's number, or the 25PM of 08:25PM
_PERCENT = re.compile(" ?[%％]")
_NUMBER = re.compile(r"\d++(?:[.,]\d++)*+(?! ?[%％])")
_CENTS = re.compile(r"[.,]\d\d(?!\d)")
_NO_AMOUNT = re.compile(r"0\d+|\d{7,}")
_WHOLE_CODE = re.compile(
    r"(?<![^\W_])(?:(?!NO|NR|ID|PO)[A-Z]{2} )?"  # the country of a VAT number
    r"(?=[A-Z/-]{0,8}\d)[A-Z\d]++(?:[./-][A-Z\d]++| \d++(?![^\W_]|[.,:/-]\d))*+(?![^\W_]|,\d)"
)


class Row(NamedTuple):
    """A date, or amounts that stand side by side, with the words before them."""

    label: str  # empty if there is none
    values: list[Grounded]

    @property
    def labelled(self) -> Grounded:
        """The value that the label names. A tax or a discount is less than the sums that stand beside it."""
        return min(self.values, key=lambda it: abs(it.value) if isinstance(it.value, Decimal) else 0)


class Code(NamedTuple):
    grounded: Grounded
    label: str  # empty if there is none
    is_beside_label: bool  # and not under it, where any line might stand


def labelled_codes(grounder: Grounder, given: Grounded | None) -> tuple[list[Code], list[Code]]:
    """Each place of the code that the model gave, and each place of another code."""
    own, others = [_labelled_code(grounder, given)] if given else [], list[Code]()
    for code in _codes(grounder):
        start, end = code.spans[0]
        if not (given and start < given.spans[0].end and given.spans[0].start < end):
            is_own = given and letters(str(code.value)) == letters(str(given.value))
            (own if is_own else others).append(_labelled_code(grounder, code))
    return own, others


def _codes(grounder: Grounder) -> Iterator[Grounded]:
    """Runs of capitals and digits, other than dates and amounts."""
    text = grounder.source_text.text
    amounts = [it for it in grounder.printed("number") if _CENTS.search(it.text[-3:])]
    taken = {offset for it in [*amounts, *grounder.printed("date")] for offset in range(it.start, it.end)}
    for match in _WHOLE_CODE.finditer(text):
        if sum(map(str.isdigit, match[0])) >= MIN_CODE_DIGITS and not taken.issuperset(range(*match.span())):
            yield Grounded(match[0], [Span(*match.span())])


def _labelled_code(grounder: Grounder, code: Grounded) -> Code:
    """Its label is the nearest cell's words since the last long number, or else its column's heading."""
    text, span = grounder.source_text.text, code.spans[0]
    before = re.split(r"\d{4,}\S*", text[_near(text, span).start : span.start])[-1]
    label = _label(before.rstrip(" |:#").rpartition("|")[2])
    return Code(code, label or column_heading(grounder, span), bool(label))


def labelled_rows(grounder: Grounder, kind: str, answer: object) -> list[Row]:
    """The rows of a "number" or a "date", in order. `answer` is the model's value, which may be a bare whole number."""
    text, rows, previous_end = grounder.source_text.text, list[Row](), -1
    for grounded in _amounts(grounder, answer) if kind == "number" else map(grounder.amount, grounder.printed(kind)):
        start, line_start = grounded.spans[0].start, _near(text, grounded.spans[0]).start
        before = text[max(line_start, previous_end) : start]
        if previous_end > line_start and kind == "number" and (not _label(before) or re.search(r"\d", before)):
            rows[-1].values.append(grounded)
        else:
            rows.append(Row(_label(before), [grounded]))
        previous_end = grounded.spans[0].end
    return rows


def words_after(grounder: Grounder, span: Span) -> str:
    """Those that follow a value in its cell, as in "20.00 VAT"."""
    text = grounder.source_text.text
    rest = text[span.end : _near(text, span).end].partition("|")[0]
    return "" if _CENTS.search(rest) else _label(rest[:MAX_LABEL])  # words before another amount are its label


def column_heading(grounder: Grounder, span: Span) -> str:
    """The cell above a value, in the nearest line that has no amounts. Rows often lack their first cells."""
    text = grounder.source_text.text
    line = _near(text, span)
    cells_after = text.count("|", span.end, line.end)
    above = [it for it in text[max(line.start - MAX_ROWS_TO_HEADING * MAX_ROW, 0) : line.start].split("\n") if it]
    for row in reversed(above[-MAX_ROWS_TO_HEADING if "|" in text[line.start : line.end] else -1 :]):
        if not _CENTS.search(row):
            cells = row.split("|")
            return _label(cells[-1 - cells_after]) if cells_after < len(cells) else ""
    return ""


def _amounts(grounder: Grounder, answer: object) -> Iterator[Grounded]:
    """Numbers other than rates and codes. Where amounts have cents, a whole number is seldom one."""
    text = grounder.source_text.text
    numbers = [it for it in grounder.printed("number") if not _PERCENT.match(text, it.end)]
    has_cents = sum(bool(_CENTS.search(it.text)) for it in numbers) > 1
    for number in numbers:
        amount = grounder.amount(number)
        has_currency = amount.spans[0] != (number.start, number.end)
        is_lone_answer = number.value == answer and len(_NUMBER.findall(text, *_near(text, amount.spans[0]))) == 1
        is_usual = _CENTS.search(number.text) or not (has_cents or _NO_AMOUNT.fullmatch(number.text))
        if is_usual or has_currency or is_lone_answer:
            yield amount


def _near(text: str, span: Span) -> Span:
    """A value's line, or the part of a long line that is near it."""
    start, end = max(span.start - MAX_ROW, 0), min(span.end + MAX_ROW, len(text))
    line_end = text.find("\n", span.end, end)
    return Span(max(text.rfind("\n", start, span.start) + 1, start), end if line_end < 0 else line_end)


def _label(words: str) -> str:
    label = one_line(words.replace("|", " ")).strip(" :.,=-")[-MAX_LABEL:]
    return label if _WORD.search(_CODE.sub("", label)) else ""
