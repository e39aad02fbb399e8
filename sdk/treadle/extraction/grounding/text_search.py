"""Finds the text that a model copied, although it may have changed its case, punctuation or spelling."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache, cached_property

from rapidfuzz import fuzz

from treadle.extraction.sources import Span

MIN_SIMILARITY = 85  # percent of letters; below it the answer is another text, and not a careless copy
MIN_FUZZY_LETTERS = 8  # a shorter text must match exactly
MAX_PARTS = 12  # of an answer that is looked for part by part
MAX_PREFIX = 40  # characters of a code before the part that the model gave
_CODE = r"(?=(?:[^\s()]*?\d){5})"  # at least five digits
LABELLED_LINE = re.compile(r"\W*[^\W\d][^\d:\n]{1,24}:[^\n]*")  # "Label: anything"
_TRAILING_CODE = re.compile(rf"(?<=\S)\s*\({_CODE}[^\s()]+\)$")  # the end of "Acme Ltd (123456-X)"
_DATE = r"\d\d?(?:\.\d\d?\.\d\d|[-/]\d\d?[-/]\d{4})"
_FURTHER_PARTS = re.compile(rf"(?:[-/](?!{_DATE})[0-9A-Z]+\b)+")  # the "/A-2" of 12345/A-2
# The "INV-23/" of INV-23/12345. A date or "NO-" before a code is no part of it.
_EARLIER_PARTS = re.compile(rf"(?<![\w/-])(?<!\d\.)(?!{_DATE}|N[OR]-)(?:(?:[A-Z]{{1,4}}\d*|\d+)[-/])+\Z")
_CONTACT = re.compile(r"@|www\.|https?:|(?:[-+ ()./]{0,2}\d){7}", re.I)  # a mail or web address, or seven digits
_POSTAL_LABEL = re.compile(r"[^:\n]*(?:post|\b(?:zip|cep|box)\b)[^:\n]*:", re.I)  # postcodes can be as long
_UNSPACED_SCRIPTS = ("THAI", "LAO", "KHMER", "MYANMAR", "HALFWIDTH")
_AMOUNT = re.compile(r"\d+(?:[.,']\d{2,3})*[.,]\d\d|\d{1,3}(?:,\d{3})+")
_DIGIT_GAP = re.compile(r"(?<=\d)[\W_]*(?=\d)")
MIN_SPACED_DIGITS, MIN_DOTTED_DIGITS = 5, 8  # of a code that is the same with and without such marks
_BRACKETS = {"(": ")", "[": "]"}


def letters(text: str) -> str:
    """Letters and digits alone, without case or accents, and with the digits of every script as 0 to 9."""
    folded = unicodedata.normalize("NFKD", text).casefold()
    return "".join(str(unicodedata.decimal(char, char)) for char in folded if char.isalnum())


def is_contact_line(line: str) -> bool:
    """Whether it has a label and then a telephone, tax or registration number, or an internet address."""
    return bool(LABELLED_LINE.fullmatch(line) and _CONTACT.search(line)) and not is_postal_line(line)


def is_postal_line(line: str) -> bool:
    return bool(_POSTAL_LABEL.match(line))


class TextSearch:
    """Searches one text by its letters and digits alone, and gives spans of the text as it is printed."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.best_places = cache(self._best_places)  # the rows of a list repeat their values

    @cached_property
    def _index(self) -> tuple[str, list[int]]:
        """The text's letters, and the offset in the text of each."""
        folded = {char: letters(char) for char in set(self._text)}
        offsets = [offset for offset, char in enumerate(self._text) for _ in folded[char]]
        return "".join(folded[char] for char in self._text), offsets

    def _best_places(self, answer: str) -> list[Span]:
        """The places that have the answer, in order. Those where it stands alone, and as spelt, displace others."""
        spans = self.exact(answer) or self.reordered(answer)
        spans = [span for span in spans if not self.is_other_number(span, answer)] or spans
        spans = [span for span in spans if self.whole_code(span) == span and not self._splits_number(span)] or spans
        return [span for span in spans if self._text[span.start : span.end] == answer.strip()] or spans

    def exact(self, answer: str) -> list[Span]:
        """Each place that has the answer's letters as whole words."""
        haystack, offsets = self._index
        needle, spans = letters(answer), []
        offset = haystack.find(needle) if needle else -1
        while offset >= 0:
            start, end = offsets[offset], offsets[offset + len(needle) - 1] + 1
            if not (self._splits_word(start) or self._splits_word(end)):
                spans.append(self._with_punctuation(Span(start, end), answer))
            offset = haystack.find(needle, offset + 1)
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
        covering = Span(min(span.start for span in nearest), max(span.end for span in nearest))
        has_same_letters = sorted(letters(self._text[covering.start : covering.end])) == sorted(letters(answer))
        return [covering] if has_same_letters else []

    def is_other_number(self, span: Span, answer: str) -> bool:
        """Whether the answer's characters are there only by chance, as those of 123 and of 23 are in 1.23."""
        printed = self._text[span.start : span.end]
        if printed.isdecimal() and self._splits_number(span):
            before = re.search(r"[\d.,]*\Z", self._text[max(span.start - MAX_PREFIX, 0) : span.start])
            after = re.match(r"[\d.,]*", self._text[span.end : span.end + MAX_PREFIX])
            if before and after and _AMOUNT.fullmatch((before[0] + printed + after[0]).strip(".,")):
                return True
        digits = sum(map(str.isdecimal, answer))
        if digits and answer.isascii() and answer.isalnum() and re.search(r"[|\n]", printed):
            return True
        gaps = zip(_DIGIT_GAP.findall(printed), _DIGIT_GAP.findall(answer), strict=False)
        marks = "".join(in_text + in_answer for in_text, in_answer in gaps if bool(in_text) != bool(in_answer))
        if not marks:
            return False
        if re.search("[.,:/]", marks) and (digits < MIN_DOTTED_DIGITS or _AMOUNT.fullmatch(printed)):
            return True
        return digits < MIN_SPACED_DIGITS

    def starts(self, answer: str) -> Iterator[int]:
        """The offset of each word that begins as the answer does."""
        haystack, offsets = self._index
        found = re.finditer(f"(?={re.escape(letters(answer)[:2])}).", haystack)
        return (offsets[match.start()] for match in found if not self._splits_word(offsets[match.start()]))

    def whole_code(self, span: Span) -> Span:
        """A code with the further parts that a slash or a hyphen joins to it, unless they are a date."""
        if not re.fullmatch(rf"{_CODE}\S+|[A-Z]+[-/]?\d\S+", self._text[span.start : span.end]):
            return span
        before = _EARLIER_PARTS.search(self._text, max(span.start - MAX_PREFIX, 0), span.start)
        after = _FURTHER_PARTS.match(self._text, span.end)
        return Span(before.start() if before else span.start, after.end() if after else span.end)

    def without_neighbours(self, span: Span) -> Span:
        """Without what small models copy along: last lines of contact details, and a code in brackets."""
        lines = self._text[span.start : span.end].split("\n")
        if not LABELLED_LINE.fullmatch(lines[0]):  # else the value is itself a block of labelled lines
            while len(lines) > 1 and (is_contact_line(lines[-1]) or not lines[-1].strip()):
                lines.pop()
        kept = "\n".join(lines)
        code = _TRAILING_CODE.search(kept)
        if code and len(re.findall(r"[^\W\d]{2,}", kept[: code.start()])) > 1:
            kept = kept[: code.start()]
        return Span(span.start, span.start + len(kept.rstrip(" |")))

    def _splits_word(self, offset: int) -> bool:
        """Whether letters, or digits, stand on both sides. Scripts without spaces have no such boundary."""
        pair = self._text[max(offset - 1, 0) : offset + 1]
        if offset == 0 or len(pair) < 2 or any(map(_is_unspaced, pair)):
            return False
        return pair.isalpha() or pair.isdigit()

    def _splits_number(self, span: Span) -> bool:
        edges = (self._text[max(span.start - 2, 0) : span.start + 1], self._text[span.end - 1 : span.end + 2])
        return any(re.fullmatch(r"\d[.,]\d", edge) for edge in edges)

    def _with_punctuation(self, span: Span, answer: str) -> Span:
        """With the marks that the answer has around its letters, and the bracket that closes one inside."""
        text, (start, end) = self._text, span
        while end < len(text) and unicodedata.category(unicodedata.normalize("NFKD", text[end])[0]).startswith("M"):
            end += 1  # an accent or a vowel sign belongs to the last letter
        before = re.match(r"\W*", answer.strip())
        after = re.search(r"\W{0,8}$", answer.strip())
        while before and start and not text[start - 1].isspace() and text[start - 1] in before[0]:
            start -= 1
        while after and end < len(text) and not text[end].isspace() and text[end] in after[0]:
            end += 1
        if before and _is_unit(before[0]) and text.endswith(before[0], 0, start):
            start -= len(before[0])
        if after and _is_unit(after[0]) and text.startswith(after[0], end):
            end += len(after[0])
        for opening, closing in _BRACKETS.items():
            if text.count(opening, start, end) > text.count(closing, start, end) and text.startswith(closing, end):
                end += 1
        return Span(start, end)


def _is_unit(marks: str) -> bool:
    """Whether it is a currency's symbol or a percent sign, with the space that parts it from its number."""
    symbol = marks.strip()
    return len(marks) == 2 and len(symbol) == 1 and (symbol == "%" or unicodedata.category(symbol) == "Sc")


def _is_unspaced(char: str) -> bool:
    if char.isdigit():
        return False
    return unicodedata.east_asian_width(char) == "W" or unicodedata.name(char, "").startswith(_UNSPACED_SCRIPTS)
