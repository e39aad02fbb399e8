"""Finds the text that a model copied, although it may have changed its case, punctuation or spelling."""

import re
import unicodedata
from functools import cached_property

from rapidfuzz import fuzz

from treadle.extraction.sources import Span

MIN_SIMILARITY = 85  # percent of letters; below it the answer is another text, and not a careless copy
MIN_FUZZY_LETTERS = 8  # a shorter text must match exactly
MAX_PARTS = 12  # of an answer that is looked for part by part
_CODE = r"(?=(?:[^\s()]*?\d){5})"  # at least five digits
LABELLED_LINE = re.compile(r"\W*[^\W\d][^\d:\n]{1,24}:[^\n]*")
_TRAILING_CODE = re.compile(rf"(?<=\S)\s*\({_CODE}[^\s()]+\)$")
_FURTHER_PARTS = re.compile(r"(?:[-/][0-9A-Z]+\b)+")
_BRACKETS = {"(": ")", "[": "]"}


def letters(text: str) -> str:
    """Letters and digits alone, without case or accents."""
    return "".join(char for char in unicodedata.normalize("NFKD", text).casefold() if char.isalnum())


class TextSearch:
    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def _index(self) -> tuple[str, list[int]]:
        """The text's letters, and the offset in the text of each."""
        folded = {char: letters(char) for char in set(self._text)}
        offsets = [offset for offset, char in enumerate(self._text) for _ in folded[char]]
        return "".join(folded[char] for char in self._text), offsets

    def exact(self, answer: str) -> list[Span]:
        """Each place that has the answer's letters as whole words."""
        haystack, offsets = self._index
        needle, spans = letters(answer), []
        at = haystack.find(needle) if needle else -1
        while at >= 0:
            start, end = offsets[at], offsets[at + len(needle) - 1] + 1
            if not (self._splits_word(start) or self._splits_word(end)):
                spans.append(self._with_punctuation(Span(start, end), answer))
            at = haystack.find(needle, at + 1)
        return spans

    def similar(self, answer: str) -> Span | None:
        """The whole words that are most like the answer, if they are like enough."""
        haystack, offsets = self._index
        needle = letters(answer)
        if len(needle) < MIN_FUZZY_LETTERS or not haystack:
            return None
        found = fuzz.partial_ratio_alignment(needle, haystack, score_cutoff=MIN_SIMILARITY - 10)
        if found is None or found.dest_end <= found.dest_start:
            return None
        reach = min(len(needle) // 5 + 3, 40)  # letters by which the copy may be longer or shorter
        starts = range(max(found.dest_start - reach, 0), min(found.dest_start + reach, len(offsets)))
        ends = range(max(found.dest_end - reach, 1), min(found.dest_end + reach, len(offsets)) + 1)
        ratios = [
            (fuzz.ratio(needle, haystack[start:end]), start, end)
            for start in starts
            if not self._splits_word(offsets[start])
            for end in ends
            if end > start and not self._splits_word(offsets[end - 1] + 1)
        ]
        ratio, start, end = max(ratios, default=(0, 0, 0))
        if ratio < MIN_SIMILARITY:
            return None
        return self._with_punctuation(Span(offsets[start], offsets[end - 1] + 1), answer)

    def reordered(self, answer: str) -> list[Span]:
        """The place that has the answer's parts, which commas divide, in another order and with nothing between."""
        places = [self.exact(part) for part in answer.split(",", MAX_PARTS) if letters(part)]
        if len(places) < 2 or not all(places):
            return []
        anchor = min(places, key=len)[0]
        nearest = [min(spans, key=lambda span: abs(span.start - anchor.start)) for spans in places]
        whole = Span(min(span.start for span in nearest), max(span.end for span in nearest))
        return [whole] if sorted(letters(self._text[whole.start : whole.end])) == sorted(letters(answer)) else []

    def whole_code(self, span: Span) -> Span:
        """A code with the further parts that a slash or a hyphen joins to its end."""
        is_code = re.fullmatch(rf"{_CODE}\S+", self._text[span.start : span.end])
        rest = _FURTHER_PARTS.match(self._text, span.end) if is_code else None
        return Span(span.start, rest.end()) if rest else span

    def without_neighbours(self, span: Span) -> Span:
        """Without what small models copy along: last lines with labels of their own, and a code in brackets."""
        lines = self._text[span.start : span.end].split("\n")
        if not LABELLED_LINE.fullmatch(lines[0]):  # else the value is itself a block of labelled lines
            while len(lines) > 1 and (LABELLED_LINE.fullmatch(lines[-1]) or not lines[-1].strip()):
                lines.pop()
        kept = "\n".join(lines)
        code = _TRAILING_CODE.search(kept)
        if code and len(re.findall(r"[^\W\d]{2,}", kept[: code.start()])) > 1:
            kept = kept[: code.start()]
        return Span(span.start, span.start + len(kept.rstrip(" |")))

    def _splits_word(self, offset: int) -> bool:
        """Whether letters, or digits, stand on both sides. Scripts without spaces have no such boundary."""
        pair = self._text[max(offset - 1, 0) : offset + 1]
        if offset == 0 or len(pair) < 2 or any(unicodedata.east_asian_width(char) == "W" for char in pair):
            return False
        return pair.isalpha() or pair.isdigit()

    def _with_punctuation(self, span: Span, answer: str) -> Span:
        """With the marks that the answer has around its letters, and the bracket that closes one inside."""
        text, (start, end) = self._text, span
        before = re.match(r"\W*", answer.strip())
        after = re.search(r"\W{0,8}$", answer.strip())
        while before and start and not text[start - 1].isspace() and text[start - 1] in before[0]:
            start -= 1
        while after and end < len(text) and not text[end].isspace() and text[end] in after[0]:
            end += 1
        for opening, closing in _BRACKETS.items():
            if text.count(opening, start, end) > text.count(closing, start, end) and text.startswith(closing, end):
                end += 1
        return Span(start, end)
