"""Where a party's name and its address begin and end, and whether the two are printed together."""

import re

from treadle.extraction.grounding.text_search import LABELLED_LINE, is_postal_line, letters
from treadle.extraction.sources import Span

MAX_LINES_BETWEEN = 6  # of codes and labelled lines, between a name and its address
_WORD = re.compile(r"[^\W\d_]{2,}")
_CODE = re.compile(r"[ (|,-]+(?=(?:[^\s()]*?\d){5})")  # the gap before a word of at least five digits
# A line with a short label and at least seven digits, such as "Tel: 03-1234 5678".
_LABELLED_NUMBER = re.compile(r"(?<=\n)[^\w\n]*[^\W\d][^:\n]{1,11}:[ |]*\w{0,3}(?:[- +()]{0,2}\d){7}.*")
_REST_OF_NAME = re.compile(r"[ ,-]+\S+(?: [^\d\s()|:]+)+")  # a number, and then only words
_HEADINGS = {"invoice", "receipt", "bill", "welcome", "thank"}


def without_registration(text: str, span: Span) -> Span:
    """A name up to the registration number or the labelled lines that follow it. A number inside it stays."""
    lines = text[span.start : span.end].split("\n")
    while len(lines) > 1 and LABELLED_LINE.fullmatch(lines[-1]):
        lines.pop()
    span = Span(span.start, span.start + len("\n".join(lines).rstrip(" |")))
    code = _CODE.search(text, span.start, span.end)
    if not code or not _WORD.search(text, span.start, code.start()):
        return span
    if _REST_OF_NAME.fullmatch(text, code.start(), span.end) and _WORD.search(text[code.end() : span.end].split()[-1]):
        return span
    name = re.sub(r"(?<=\S)\s*\([^()]*$", "", text[span.start : code.start()])  # the number's label, in its brackets
    return Span(span.start, span.start + len(name))


def without_labelled_numbers(text: str, span: Span) -> Span:
    """An address's longest run of lines between those that give a tax, registration or telephone number."""
    runs, start = [], span.start
    for line in _LABELLED_NUMBER.finditer(text, span.start, span.end):
        if not is_postal_line(line[0]):
            runs.append(Span(start, line.start() - 1))
            start = line.end() + 1
    return max([*runs, Span(start, span.end)], key=lambda run: run.end - run.start) if runs else span


def other_name(text: str, name: str, address: Span) -> Span | None:
    """The line that heads an address, if it is not part of `name`. A shop and its owner may both be printed."""
    wanted, end = letters(name), text.rfind("\n", 0, address.start)
    if wanted in letters(text[end + 1 : address.end]):
        return None
    for _ in range(MAX_LINES_BETWEEN):
        whole = Span(text.rfind("\n", 0, max(end, 0)) + 1, max(end, 0))
        line, end = text[whole.start : whole.end], whole.start - 1
        span = without_registration(text, whole)
        printed = text[span.start : span.end]
        if not line or wanted in letters(line) or (letters(printed) and letters(printed) in wanted):
            break  # an empty line makes the address a block of its own
        if _may_be_name(line):
            return span
    return None


def _may_be_name(line: str) -> bool:
    """Not a row of a table, a labelled line, the document's title, or a sentence such as a slogan."""
    words = _WORD.findall(line)
    if len(words) < 2 or re.search(r"\d|^\(|\S \| \S", line) or LABELLED_LINE.fullmatch(line):
        return False
    is_sentence = 2 * sum(word.islower() for word in words) >= len(words)
    return not is_sentence and _HEADINGS.isdisjoint(word.casefold() for word in words)
