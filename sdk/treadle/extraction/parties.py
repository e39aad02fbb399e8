"""Where a party's name and its address begin and end, and whether the two are printed together."""

import re

from treadle.extraction.sources import SourceText, Span, one_line
from treadle.extraction.text_search import LABELLED_LINE, letters

MAX_LINES_BETWEEN = 6  # of codes and labelled lines, between a name and its address
_WORD = re.compile(r"[^\W\d_]{2,}")
_CODE = re.compile(r"[ (|,-]+(?=(?:[^\s()]*?\d){5})")  # the gap before a word of at least five digits


def without_registration(text: str, span: Span) -> Span:
    """A name up to the registration number that follows it."""
    code = _CODE.search(text, span.start, span.end)
    return Span(span.start, code.start()) if code and _WORD.search(text, span.start, code.start()) else span


def without_labelled_lines(text: str, span: Span) -> Span:
    """An address's longest run of lines that have no label, such as that of a tax number, of their own."""
    runs, start = [], span.start
    for line in re.compile(r"(?<=\n).+").finditer(text, span.start, span.end):
        if LABELLED_LINE.fullmatch(line[0]):
            runs.append(Span(start, line.start() - 1))
            start = line.end() + 1
    is_form = len(runs) > 1  # "Street: ...", "Town: ..."
    return span if is_form else max([*runs, Span(start, span.end)], key=lambda run: run.end - run.start)


def other_name(source_text: SourceText, name: str, address: Span) -> str | None:
    """The line that heads an address, if it is not part of `name`. A shop and its owner may both be printed."""
    text = source_text.text
    start = source_text.line_around(address).start
    *above, beside = text[max(start - 1000, 0) : address.start].split("\n")
    wanted = letters(name)
    if wanted in letters(beside + text[address.start : address.end]):
        return None
    for line in map(one_line, reversed(above[-MAX_LINES_BETWEEN:])):
        if not line:
            return None  # the address is a block of its own
        printed = letters(line[: without_registration(line, Span(0, len(line))).end])
        if printed and (printed in wanted or wanted in letters(line)):
            return None
        if len(_WORD.findall(line)) > 1 and not re.search(r"\d|^\(", line) and not LABELLED_LINE.fullmatch(line):
            return line
    return None
