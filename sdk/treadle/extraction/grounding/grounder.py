"""Looks a model's answer up in the document, and takes the value from what is printed there."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from decimal import Decimal, InvalidOperation
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, TypeVar

from treadle.extraction import conversion
from treadle.extraction.conversion import Conventions, Printed
from treadle.extraction.conversion.locales.cldr import is_international
from treadle.extraction.grounding.columns import find_in_column, without_contact_details, without_labelled_column
from treadle.extraction.grounding.parties import without_labelled_numbers, without_registration
from treadle.extraction.grounding.text_search import TextSearch, letters
from treadle.extraction.schema.fields import ScalarKind
from treadle.extraction.schema.roles import Role
from treadle.extraction.sources import SourceText, Span, one_line

MAX_LABEL = 60  # characters of a line that are quoted before a value
# A word or sign after a number that multiplies it, as in 5k, 3万 or 2 lakh.
_MULTIPLIER = re.compile(
    r"[万萬億亿만억]|[千천](?=[円元원])|(?:[kKM]|bn|rb|jt)\b"
    r"| ?(?i:thousand|[mb]ill?i[oóaõ]\w+|mio|mrd|lakhs?|crores?|ribu|juta)\b"
)
_LABEL_OF_CODE = re.compile(r"[^\d:：\n]{2,30}(?:: |：) *(?:\| )?(?=\S*\d\S*$)")  # the "No.: " of "No.: A-17"
_Placed = TypeVar("_Placed", Span, Printed[Any])
_FINDERS: dict[str, Callable[..., Sequence[Printed[Any]]]] = {
    "date": conversion.find_dates,
    "time": conversion.find_times,
    "number": conversion.find_numbers,
    "currency": conversion.find_currencies,
}


@dataclass(frozen=True)
class Grounded:
    """A value, and where it is printed. With no `spans`, it is the model's own and was not found."""

    value: str | Decimal | date | time | datetime
    spans: Sequence[Span] = ()
    doubt: str = ""


class Grounder:
    """Finds answers in one input's text.

    `printed(kind)` gives all of its dates, times, numbers or currencies. `near` is an offset: of several equal values,
    the one that is nearest after it is the source.
    """

    def __init__(self, source_text: SourceText, locale: str | Conventions | None) -> None:
        self.source_text, self._text = source_text, source_text.text
        self._search = TextSearch(self._text)
        self._conventions = locale if isinstance(locale, Conventions) else conversion.conventions_of(self._text, locale)
        self.printed = cache(lambda kind: _FINDERS[kind](self._text, self._conventions))
        self._in_column = cache(lambda answer: find_in_column(self._text, self._search, answer))
        self._index = cache(self._indexed)

    def for_excerpt(self, spans: Sequence[Span]) -> "Grounder":
        """A grounder for some of the text, which reads dates and numbers as the whole text shows that it must."""
        return Grounder(self.source_text.excerpt(spans), self._conventions)

    def numbers_between(self, low: Decimal, high: Decimal) -> Sequence[Printed[Any]]:
        numbers, value = self._numbers_by_value, attrgetter("value")
        return numbers[bisect_left(numbers, low, key=value) : bisect_right(numbers, high, key=value)]

    def ground(self, kind: ScalarKind, answer: str, near: int = 0) -> Grounded | None:
        """Find an answer in the document. None if it holds no value of that kind."""
        if kind in ("text", "choice"):
            return self._text_value(answer, near)
        return self._date_time(answer, near) if kind == "date-time" else self._converted(kind, answer, near)

    def currency(self, answer: str) -> Grounded | None:
        """The ISO code, if the whole answer is a currency's code, symbol or name."""
        beside_amount = f"{answer.strip()} 1.00"  # short symbols count only there
        found = [sign for sign in conversion.find_currencies(beside_amount, self._conventions) if sign.start == 0]
        if not found or found[0].end < len(answer.strip().rstrip(".")):
            return None
        printed = self.printed("currency")
        same = [currency for currency in printed if currency.value == found[0].value]
        same = same or [currency for currency in printed if found[0].value in currency.alternatives]
        if not same:
            return Grounded(found[0].value)
        grounded = _from_printed(min(same, key=lambda currency: bool(currency.doubt)))
        # The model may choose among a shared symbol's readings, though it says "USD" for any dollar.
        return grounded if is_international(found[0].value) else replace(grounded, value=found[0].value)

    def amount(self, printed: Printed[Any]) -> Grounded:
        """A printed number with the currency beside it, and with a doubt if a word such as "million" follows."""
        number = _from_printed(printed)
        if multiplier := _MULTIPLIER.match(self._text, printed.end):
            doubt = f'{printed.text} is followed by "{multiplier[0].strip()}", and was not multiplied'
            number = replace(number, doubt=doubt)
        return self._with_currency(number)

    def quotations(self, kind: ScalarKind, like: Grounded | None) -> dict[str, Grounded]:
        """Each printed value of a kind, by the words that lead up to it on its line.

        If `like` is an amount with decimals, then only such amounts compete with it, and no counts or codes.
        """
        quotations: dict[str, Grounded] = {}
        for grounded in map(self.amount, self.printed(kind)):
            if _has_decimals(grounded) or not (like and _has_decimals(like)):
                quotations.setdefault(self.quotation(grounded), grounded)
        return quotations

    def trimmed(self, text: Grounded, role: Role | None) -> Grounded:
        """A party's name or an address without the numbers that are printed around it, or a code without its label."""
        if len(text.spans) != 1 or role in (None, "total"):
            return text
        span = text.spans[0]
        if role == "address" and (parts := without_labelled_column(self._text, span)) != [span]:
            return replace(self._joined(parts), doubt=text.doubt)
        if role != "code":
            span = (without_registration if role == "party" else without_labelled_numbers)(self._text, span)
        elif label := _LABEL_OF_CODE.match(self._text, span.start, span.end):
            span = Span(label.end(), span.end)
        return replace(text, value=one_line(self._text[span.start : span.end]), spans=[span])

    def quotation(self, grounded: Grounded) -> str:
        """A value with the words that lead up to it on its line."""
        span = grounded.spans[0]
        start = self.source_text.line_around(span).start
        if span.start - start > MAX_LABEL:
            start = self._text.find(" ", span.start - MAX_LABEL, span.start) + 1 or span.start
        return self._text[start : span.end].strip(" |")

    def quoted(self, *readings: Grounded) -> str:
        """Their quotations as a flag shows them: `"Total 5.00" or "Cash 10.00"`."""
        return " or ".join(f'"{one_line(self.quotation(reading))}"' for reading in readings)

    def longer_code(self, code: str) -> Grounded | None:
        """A code that is printed elsewhere, and of which this one is a part."""
        for span in self._search.exact(code):
            if (whole := self._search.whole_code(span)) != span:
                return Grounded(self._text[whole.start : whole.end], [whole])
        return None

    def _text_value(self, answer: str, near: int) -> Grounded | None:
        if not answer.strip():
            return None
        exact = self._search.best_places(answer)
        if not exact and (places := self._in_column(answer)):
            return self._joined(next((parts for parts in places if parts[0].start >= near), places[-1]))
        span = _nearest(exact, near) if exact else self._search.similar(answer)
        if span is None:
            return Grounded(answer) if letters(answer) or answer not in self._text else self._symbol(answer)
        trimmed = self._search.without_neighbours(span)
        printed = one_line(self._text[trimmed.start : trimmed.end])
        doubt = ""
        if (code := self._search.whole_code(span)) != span:
            whole = self._text[code.start : code.end]
            return Grounded(whole, [code], f"the model read {answer!r:.80}, which is part of the printed {whole!r:.80}")
        has_other_digits = not exact and _digits(answer) != _digits(self._text[span.start : span.end])
        if has_other_digits or self._search.is_other_number(span, answer):
            doubt = f"the model read {answer!r:.80}, and the nearest printed text is {printed!r:.80}"
        return Grounded(printed, [trimmed], doubt)

    def _joined(self, parts: Sequence[Span]) -> Grounded:
        parts = without_contact_details(self._text, parts)
        return Grounded(one_line(" ".join(self._text[start:end] for start, end in parts)), parts)

    def _symbol(self, answer: str) -> Grounded:
        start = self._text.index(answer)
        return Grounded(answer, [Span(start, start + len(answer))])

    def _converted(self, kind: str, answer: str, near: int) -> Grounded | None:
        readings = list(_FINDERS[kind](answer, self._conventions))
        values = [reading.value for reading in readings[:1]]
        if kind == "number":  # a model may write 1234.5 for "1.234,50"
            with suppress(InvalidOperation):
                values += [number] if (number := Decimal(answer)).is_finite() and abs(number.adjusted()) < 30 else []
        if not values:
            return None
        keys = [("text", reading.text) for reading in readings[:1]]
        keys += [("value", values[0]), ("value", values[-1]), ("alternative", values[0])]
        if kind == "number":  # models drop a sign that stands apart
            keys.append(("value", -values[0]))
        same = next(filter(None, map(self._index(kind).get, keys)), None)
        if same is None:
            return Grounded(values[0])
        found = _nearest(same, near)
        if kind == "number":
            grounded = self.amount(self._on_nearest_row(found, near) if near else found)
        else:
            grounded = _from_printed(found)
        # The parts of a number with spaces are readings too, and they overlap it.
        if kind != "time" and any(later.start >= readings[0].end and later.value != values[0] for later in readings):
            return replace(grounded, doubt=f"the model read {answer!r:.80}, which has more than one {kind}")
        return grounded

    def _indexed(self, kind: str) -> dict[tuple[str, Any], list[Printed[Any]]]:
        """The printed values of a kind in order, by their text, their value and their other readings."""
        index = defaultdict(list)
        for printed in sorted(self.printed(kind), key=attrgetter("start")):
            alternatives = (("alternative", other) for other in printed.alternatives)
            for key in [("text", printed.text), ("value", printed.value), *alternatives]:
                index[key].append(printed)
        return index

    def _on_nearest_row(self, number: Printed[Any], near: int) -> Printed[Any]:
        """A nearer row may spell the same number otherwise, as 5.00 for 5."""
        nearest = _nearest(self._index("number")["value", number.value], near)
        line = self.source_text.line_around(Span(nearest.start, nearest.end))
        return number if nearest.start <= number.start < line.end else nearest

    def _date_time(self, answer: str, near: int) -> Grounded | None:
        answer = re.sub(r"(?<=\d)T(?=\d)", " ", answer)
        day = self._converted("date", answer, near)
        if day is None:
            return None
        assert isinstance(day.value, date)
        clock = self._converted("time", answer, day.spans[0].start if day.spans else near)
        if clock is None or not clock.spans:
            doubt = "no time of day was found, so midnight stands in"
            return Grounded(datetime.combine(day.value, time()), day.spans, day.doubt or doubt)
        assert isinstance(clock.value, time)
        spans = [*day.spans, *clock.spans] if day.spans else []
        return Grounded(datetime.combine(day.value, clock.value), spans, day.doubt or clock.doubt)

    def _with_currency(self, number: Grounded) -> Grounded:
        """An amount's source takes in the currency beside it."""
        start, end = number.spans[0]
        before, after = self._currency_edges
        if isinstance(number.value, Decimal):
            if (found := before.get(start) or before.get(start - 1)) and "\n" not in self._text[found.end : start]:
                start = found.start
            elif (found := after.get(end) or after.get(end + 1)) and "\n" not in self._text[end : found.start]:
                end = found.end
        return replace(number, spans=[Span(start, end)])

    @cached_property
    def _numbers_by_value(self) -> list[Printed[Any]]:
        return sorted(self.printed("number"), key=attrgetter("value"))

    @cached_property
    def _currency_edges(self) -> tuple[dict[int, Printed[Any]], dict[int, Printed[Any]]]:
        """The printed currencies by where they end, and by where they start."""
        printed = self.printed("currency")
        return {value.end: value for value in printed}, {value.start: value for value in printed}


def _from_printed(printed: Printed[Any]) -> Grounded:
    return Grounded(printed.value, [Span(printed.start, printed.end)], printed.doubt)


def _digits(text: str) -> list[str]:
    return re.findall(r"\d", letters(text))


def _has_decimals(grounded: Grounded) -> bool:
    return isinstance(grounded.value, Decimal) and grounded.value.as_tuple().exponent != 0


def _nearest(places: Sequence[_Placed], near: int) -> _Placed:
    """Of places that are in order, the first from `near` on, or else the last."""
    return places[min(bisect_left(places, near, key=lambda place: place.start), len(places) - 1)]
