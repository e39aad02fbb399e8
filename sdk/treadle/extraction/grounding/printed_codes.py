"""Finds the codes that a document prints, such as an order's number, each with the words that may say what it is."""

import re
from typing import NamedTuple

from treadle.extraction.grounding.grounder import Grounded, Grounder
from treadle.extraction.grounding.printed_labels import as_label, column_heading, line_near, words_after
from treadle.extraction.grounding.text_search import letters
from treadle.extraction.sources import Span

MIN_DIGITS = 3
_CODE = re.compile(
    r"(?<![A-Za-z\d])(?:(?!NO|NR|ID|PO)[A-Z]{2} |[a-z]{1,8}[-_])?"  # a VAT number's country, or a prefix
    r"(?=[A-Z/_-]{0,8}\d)[A-Z\d]++"
    r"(?:[./_-][A-Za-z\d]++| [A-Z]{0,2}\d++(?![^\W_]|[.,:/-]\d))*+[a-z\d]*+"  # its further groups
)
_AMOUNT = re.compile(r".*[.,]\d\d|\d{1,3}(?:[.,]\d{3})+")


class LabelledCode(NamedTuple):
    """A printed code, with its label."""

    grounded: Grounded
    label: str  # the words before it on its line, or empty

    def labels(self, grounder: Grounder) -> list[str]:
        """All words that may name it: its label, its column's heading, those after it, and its own, as in "PO-17"."""
        span, prefix = self.grounded.spans[0], as_label(re.split(r"\d", str(self.grounded.value))[0])
        around = [column_heading(grounder, span), words_after(grounder, span)]
        around = [words for words in around if not re.search(r"\d", words)]  # else they name a code of their own
        return list(filter(None, [self.label, *around, prefix]))


def labelled_codes(grounder: Grounder) -> list[LabelledCode]:
    """Runs of capitals and digits, other than dates and amounts."""
    amounts = [number for number in grounder.printed("number") if _AMOUNT.fullmatch(number.text)]
    taken = {offset for value in [*amounts, *grounder.printed("date")] for offset in range(value.start, value.end)}
    return [
        _labelled(grounder, Grounded(match[0], [Span(*match.span())]))
        for match in _CODE.finditer(grounder.source_text.text)
        if sum(map(str.isdigit, match[0])) >= MIN_DIGITS and not taken.issuperset(range(*match.span()))
    ]


def own_and_others(
    grounder: Grounder, codes: list[LabelledCode], given: Grounded | None
) -> tuple[list[LabelledCode], list[LabelledCode]]:
    """Each place of the code that the model gave, and each place of another of the `codes`."""
    if given is None:
        return [], codes
    own, others, place, key = (
        [_labelled(grounder, given)],
        list[LabelledCode](),
        given.spans[0],
        letters(str(given.value)),
    )
    for code in codes:
        start, end = code.grounded.spans[0]
        if end <= place.start or place.end <= start:
            (own if letters(str(code.grounded.value)) == key else others).append(code)
    return own, others


def _labelled(grounder: Grounder, code: Grounded) -> LabelledCode:
    """The label is the nearest cell's words, since the last long number."""
    text, span = grounder.source_text.text, code.spans[0]
    before = re.split(r"\d{4,}\S*", text[line_near(text, span).start : span.start])[-1]
    return LabelledCode(code, as_label(before.rstrip(" |:#").rpartition("|")[2]))
