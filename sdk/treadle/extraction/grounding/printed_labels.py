"""Pairs each printed amount or date with the words that say what it is: those before it, or its column's heading."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from treadle.extraction.grounding.grounder import MAX_LABEL, Grounded, Grounder
from treadle.extraction.sources import Span, one_line

MAX_ROWS_TO_HEADING = 8
_WORD = re.compile(r"[^\W\d_]{2}")
_CODE = re.compile(r"\b[A-Z]*\d[A-Z\d]*\b")  # such as a till's number, or the 25PM of 08:25PM
_PERCENT = re.compile(" ?[%％]")
_CENTS = re.compile(r"\d?[.,]\d\d(?!\d)")


class Labelled(NamedTuple):
    grounded: Grounded
    label: str  # empty if there is none


def labelled_values(grounder: Grounder, kind: str) -> list[Labelled]:
    """The dates or amounts in order. Of a row's amounts only the last has its label, as the others lead up to it."""
    source_text, found = grounder.source_text, list[Labelled]()
    for grounded in _amounts(grounder) if kind == "number" else map(grounder.amount, grounder.printed(kind)):
        start = grounded.spans[0].start
        line_start = max(source_text.text.rfind("\n", max(start - 4 * MAX_LABEL, 0), start) + 1, start - 4 * MAX_LABEL)
        previous_end = found[-1].grounded.spans[0].end if found else -1
        before = source_text.text[max(line_start, previous_end) : start]
        label = _label(before) if kind == "number" or _WORD.search(_CODE.sub("", before)) else ""
        if previous_end > line_start and kind == "number" and (not label or re.search(r"\d", before)):
            found[-1], label = found[-1]._replace(label=""), found[-1].label
        found.append(Labelled(grounded, label))
    return found


def column_heading(grounder: Grounder, span: Span) -> str:
    """The cell above a value, in the nearest line that has no amounts. Rows often lack their first cells."""
    text, line = grounder.source_text.text, grounder.source_text.line_around(span)
    cells_after = text.count("|", span.end, line.end)
    for _ in range(MAX_ROWS_TO_HEADING if "|" in text[line.start : line.end] else 1):
        if line.start == 0:
            break
        line = grounder.source_text.line_around(Span(line.start - 1, line.start - 1))
        cells = text[line.start : line.end].split("|")
        if not any(map(_CENTS.search, cells)):
            return _label(cells[-1 - cells_after]) if cells_after < len(cells) else ""
    return ""


def _amounts(grounder: Grounder) -> Sequence[Grounded]:
    """Numbers other than rates. Where amounts have cents, one without them counts only beside a currency."""
    text = grounder.source_text.text
    numbers = [it for it in grounder.printed("number") if not _PERCENT.match(text, it.end)]
    has_cents = sum(bool(_CENTS.search(it.text)) for it in numbers) > 1
    amounts = [(it, grounder.amount(it)) for it in numbers]
    return [
        amount
        for it, amount in amounts
        if not has_cents or _CENTS.search(it.text) or amount.spans[0] != (it.start, it.end)
    ]


def _label(before: str) -> str:
    label = one_line(before.replace("|", " ")).strip(" :.,=-")[-MAX_LABEL:]
    return label if _WORD.search(label) else ""
