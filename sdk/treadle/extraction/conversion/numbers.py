"""Finds numbers and amounts, with their signs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal

import regex

from treadle.extraction.conversion.currencies import find_mentions
from treadle.extraction.conversion.dates import find_dates
from treadle.extraction.conversion.locales import cldr
from treadle.extraction.conversion.locales.characters import HIDDEN, NO_BREAK_SPACE, before, hide, simplify
from treadle.extraction.conversion.locales.conventions import Conventions
from treadle.extraction.conversion.printed import Printed
from treadle.extraction.conversion.times import times_outside

_ARABIC_DECIMAL_MARK = "\u066b"
_FRACTION = rf"[.,{_ARABIC_DECIMAL_MARK}]\d++"
_DIGITS = rf"\d++(?:[.,'{_ARABIC_DECIMAL_MARK}]\d++)*+"
_NUMBER = regex.compile(
    # 1 234,56 with a no-break space, which is surely one number
    rf"(?P<no_break>[1-9]\d{{0,2}}(?:{NO_BREAK_SPACE}\d{{3}}){{1,6}}(?:{_FRACTION})?+(?![.,]?\d))"
    # the same with a plain space, which may be two numbers
    rf"|(?P<spaced>(?<![\d][/-])(?P<head>[1-9]\d{{0,2}})(?: \d{{3}}){{1,5}}(?:{_FRACTION})?+(?![.,/-]?\d))"
    rf"|(?P<sign_as_mark>(?P<head>\d{{1,9}})\p{{Sc}}(?P<tail>\d\d)(?![.,]?\d))"  # 12€50
    rf"|(?P<stray>(?P<head>\d{{1,9}}(?:[.,]\d{{3}}){{0,4}})(?:[.,] | [.,])"  # "12. 50", with a space that OCR added
    rf"(?P<tail>\d\d|\d{{3}}[.,]\d\d)(?![.,:/-]?\d| ?%))"
    rf"|{_DIGITS}|(?<![\p{{L}}\d.,)])\.\d++(?![.,]\d)"  # 1.234,56 or .5
)
# 1,234.56, 1'234.56 or India's 1,23,456.78
_GROUPED = regex.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<group>[.,'])\d{3}(?:(?P=group)\d{3})*|[1-9]\d?(?:(?P<group>,)\d\d)+,\d{3})"
    rf"(?:(?P<mark>[.,{_ARABIC_DECIMAL_MARK}])(?P<fraction>\d+))?"
)
_UNGROUPED = regex.compile(rf"\d*(?:{_FRACTION})?")
_THREE_DIGITS_AFTER_MARK = regex.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1.234, whose mark may be of either kind
_NO_CENTS = regex.compile(r"[.,]-{1,2}(?!\d)")  # 12,- or 12.--
_MINUS_BEFORE = before(r"(?P<minus>[−-])(?P<gap> {0,2})")
_TRIANGLE_BEFORE = before(r"[▲△] ?")  # a minus in Japanese accounts
_CREDIT_OR_DEBIT = regex.compile(r" ?(?:\| )?\(?(?:(?i:cr|dr)|DB)\b(?!\.? ?\p{L}{2})")  # 12.50 CR
_MINUS_AFTER = regex.compile(r"[−-](?![\d-]|\p{L}{2}|\p{Sc}| \p{Sc}?\d++(?![.,]\d))")  # 12.50-, but not 10-12
_DASH_AT_END = regex.compile(r" [−-] ?(?:[\n|]|\Z)")  # "12.50 -" at the end of a cell
_CELL_END = regex.compile(r" ?(?:[A-Z*]{1,2} ?)?(?:[\n|]|\Z)")  # a till prints the tax class after the amount
_PREVIOUS_CHARACTER = before(r"([^ ]) {0,3}")
_LATIN_WORD_BEFORE = before(r"\p{Latin}(?<!(?<!\p{L})[xX])")  # A12 is a code, while x12 is a quantity
_OPENING = before(r"\( {0,2}")  # (12.50) is negative in accounts
_CLOSING = regex.compile(r"\.? {0,2}\)")
_WORD_BEFORE = before(r"\p{L} ?")
_WORD_AFTER = regex.compile(r"[,.]? \p{L}{3}")


@dataclass(frozen=True, slots=True)
class _Unsigned:
    """A reading of some digits, before any sign around them is looked at."""

    start: int
    end: int
    values: tuple[Decimal, ...]
    doubt: str = ""


def _decimal(whole: str, fraction: str | None = None) -> Decimal:
    digits = "".join(filter(str.isdigit, whole)) or "0"
    return Decimal(f"{digits}.{fraction}" if fraction else digits)


def _ungrouped(digits: str) -> Decimal:
    return _decimal(*regex.split(rf"[.,{_ARABIC_DECIMAL_MARK}]", digits))


def has_three_decimals(currencies: Iterable[str], territories: Iterable[str] = ()) -> bool:
    """Tell whether one of the currencies, or with none of them a territory's own, is divided into thousandths."""
    codes = list(currencies) or [code for territory in territories for code in cldr.currencies_of(territory)]
    return any(cldr.currency_digits(code) == 3 for code in codes)


def shown_marks(digits: str, three_decimals: bool) -> tuple[str, str]:
    """Give the decimal mark and the group mark that an amount proves, each empty if it proves none."""
    grouped = None if _THREE_DIGITS_AFTER_MARK.fullmatch(digits) else _GROUPED.fullmatch(digits)
    if grouped and grouped["mark"] != grouped["group"]:
        return grouped["mark"] or {".": ",", ",": "."}.get(grouped["group"], ""), grouped["group"]
    cents = regex.fullmatch(r"\d+([.,])\d\d", digits)
    if three_decimals and not cents:
        cents = regex.fullmatch(r"(?:0|[1-9]\d{3,})([.,])\d{3}", digits)
    return cents[1] if cents else "", ""


def hide_dates_and_times(text: str, conventions: Conventions) -> str:
    """Simplify a text, and overwrite its dates and times. Eight digits in a row may be a number too, and stay."""
    dates = [(date.start, date.end) for date in find_dates(text, conventions)]
    times = [(time.start, time.end) for time in times_outside(text, dates, conventions.language)]
    spans = times + [(start, end) for start, end in dates if not text[start:end].isdecimal()]
    return hide(simplify(text), sorted(spans))


class _NumberReader:
    """Reads the numbers of one text."""

    def __init__(self, text: str, conventions: Conventions) -> None:
        self.original = text
        self.conventions = conventions
        self.with_no_break_spaces = hide_dates_and_times(text, conventions)
        self.text = self.with_no_break_spaces.replace(NO_BREAK_SPACE, " ")
        mentions = find_mentions(self.text, conventions)
        self.currency_starts = {mention.end: mention.start for mention in mentions}
        self.currency_ends = {mention.start: mention.end for mention in mentions}
        codes = {code for mention in mentions if mention.strong for code in mention.codes} | conventions.currencies
        self.has_mills = has_three_decimals(codes, conventions.territories)
        self.codes_by_edge = {edge: mention.codes for mention in mentions for edge in (mention.start, mention.end)}

    def with_currency_before(self, start: int) -> int:
        """Give where the currency that leads up to a position starts, or else the position."""
        gaps = (gap for gap in ("", " ", ".", ". ", "  ") if self.text.endswith(gap, 0, start))
        return next(
            (self.currency_starts[start - len(g)] for g in gaps if start - len(g) in self.currency_starts), start
        )

    def with_currency_after(self, end: int) -> int:
        return self.currency_ends.get(end + self.text.startswith(" ", end), end)

    def has_currency(self, start: int, end: int) -> bool:
        return self.with_currency_before(start) < start or self.with_currency_after(end) > end

    def ends_cell(self, end: int) -> bool:
        return bool(_CELL_END.match(self.text, self.with_currency_after(end)))

    def three_digits_after_mark(self, start: int, end: int) -> tuple[Decimal, ...]:
        """Read 1.234 or 1,234."""
        digits = self.text[start:end]
        thousands, fraction = _decimal(digits), _ungrouped(digits)
        edges = {self.with_currency_before(start), self.with_currency_after(end)} - {start, end}
        beside = [code for edge in edges for code in self.codes_by_edge[edge]]
        has_mills = has_three_decimals(beside) if beside else self.has_mills
        if not self.conventions.decimal_mark:
            return (fraction, thousands) if has_mills else (thousands, fraction)
        if digits[-4] != self.conventions.decimal_mark:
            return (fraction, thousands) if self.conventions.decimal_mark_assumed and has_mills else (thousands,)
        looks_whole = not has_mills and (digits.endswith("00") or self.has_currency(start, end))
        return (thousands, fraction) if self.conventions.decimal_mark_assumed and looks_whole else (fraction,)

    def unspaced(self, start: int, end: int) -> Iterator[_Unsigned]:
        """Read digits with points, commas or apostrophes among them."""
        digits = self.text[start:end]
        grouped = _GROUPED.fullmatch(digits)
        if _THREE_DIGITS_AFTER_MARK.fullmatch(digits):
            yield _Unsigned(start, end, self.three_digits_after_mark(start, end))
        elif _UNGROUPED.fullmatch(digits):
            yield _Unsigned(start, end, (_ungrouped(digits),))
        elif grouped and grouped["mark"] != grouped["group"]:
            yield _Unsigned(start, end, (_decimal(grouped["whole"], grouped["fraction"]),))
        elif grouped and len(grouped["fraction"]) == 2:
            value = _decimal(grouped["whole"], grouped["fraction"])
            yield _Unsigned(
                start, end, (value,), f"{digits} has one mark for thousands and decimals; it may be {value}"
            )
        elif "," in digits:  # a list, or a row of CSV
            for piece in regex.finditer("[^,]+", self.text, pos=start, endpos=end):
                yield from self.unspaced(*piece.span())

    def joined_or_apart(self, match: regex.Match, value: Decimal, joined_first: bool) -> Iterator[_Unsigned]:
        """Give both readings of digits with a space among them. The less likely one carries a doubt."""
        tail_start = self.text.index(" ", match.end("head")) + 1
        separate_spans = [*self.unspaced(*match.span("head")), *self.between(tail_start, match.end())]
        doubt = f"{self.original[match.start() : match.end()]} may be one number or two"
        if joined_first:
            yield _Unsigned(match.start(), match.end(), (value,))
            yield from (_Unsigned(piece.start, piece.end, piece.values, doubt) for piece in separate_spans)
        else:
            yield from separate_spans
            yield _Unsigned(match.start(), match.end(), (value,), doubt)

    def between(self, start: int, end: int) -> Iterator[_Unsigned]:
        for match in _NUMBER.finditer(self.with_no_break_spaces, start, end):
            digits, start = match[0], match.start()
            after_currency = self.with_currency_before(start) < start
            in_code = not after_currency and _LATIN_WORD_BEFORE.match(self.text, 0, start)
            if match["spaced"] and in_code:
                yield from self.between(match.end("head"), match.end())
            elif match["no_break"] or (match["spaced"] and self.text[match.end("head") + 1] == "0"):
                yield _Unsigned(start, match.end(), (_ungrouped(digits),))
            elif match["spaced"]:
                by_space = self.conventions.groups_by_space
                if by_space is None:
                    by_space = "." not in digits or self.with_currency_after(match.end()) > match.end()
                is_bare = len(digits) == len(self.text) and "." not in digits
                yield from self.joined_or_apart(match, _ungrouped(digits), by_space or after_currency or is_bare)
            elif match["sign_as_mark"]:
                yield _Unsigned(start, match.end(), (_decimal(match["head"], match["tail"]),))
            elif match["stray"]:
                value = _decimal((match["head"] + match["tail"])[:-2], digits[-2:])
                in_list = ", " in digits and len(match["tail"]) == 2 and self.conventions.decimal_mark != ","
                likely = self.has_currency(*match.span()) or (self.ends_cell(match.end()) and not in_list)
                yield from self.joined_or_apart(match, value, likely)
            elif not (in_code and digits.isdigit()):
                yield from self.unspaced(*match.span())

    def minus_before(self, number: _Unsigned, is_amount: bool) -> tuple[int, bool] | None:
        """Give the position of a minus in front of a number or its currency, and whether it surely is one."""
        match = _MINUS_BEFORE.match(self.text, 0, self.with_currency_before(number.start))
        if not match:
            return None
        position = match.start()
        previous = _PREVIOUS_CHARACTER.match(self.text, 0, position)
        character, touches = (previous[1], len(previous[0]) == 1) if previous else ("\n", False)
        if (currency := self.with_currency_before(position)) < position:
            in_range = regex.search(r"\d ?\Z", self.text[max(currency - 2, 0) : currency])
            return None if in_range and (touches or match["gap"]) else (position, True)  # 5 € - 10 €
        if character.isdigit() or character in (HIDDEN, "%"):
            return None if touches or match["gap"] else (position, True)
        if match["minus"] == "−":
            return position, True
        if touches and (character in "-/.)" or (character in ":," and match["gap"])):
            return None
        if not match["gap"] and not (touches and character.isalpha()):
            return position, True
        if not self.ends_cell(number.end):
            return None  # an item of a list, or a dash in a sentence
        if character in "\n|:=":
            return (position, True) if is_amount or character != "\n" or len(self.text) == number.end else None
        return (position, False) if is_amount else None

    def signed(self, number: _Unsigned) -> Printed[Decimal]:
        start, end, values = number.start, number.end, number.values
        is_amount = not self.text[start:end].isdigit() or self.has_currency(start, end)
        if no_cents := _NO_CENTS.match(self.text, end):
            end, is_amount = no_cents.end(), True
        outer_start, outer_end = self.with_currency_before(start), self.with_currency_after(end)
        opening, closing = _OPENING.match(self.text, 0, outer_start), _CLOSING.match(self.text, outer_end)
        negated = tuple(value.copy_negate() if value else value for value in values)
        if minus := self.minus_before(_Unsigned(start, end, values), is_amount):
            if not minus[1] and self.text[minus[0] + 1] == " ":
                values += negated  # a dash that stands apart mostly parts a label from its amount
            else:
                start, values = minus[0], negated if minus[1] else negated + values
        elif triangle := _TRIANGLE_BEFORE.match(self.text, 0, outer_start):
            is_minus = self.conventions.language == "ja"  # in other languages it may mark a rise
            start, values = triangle.start(), negated if is_minus else negated + values
        elif _MINUS_AFTER.match(self.text, outer_end) and (is_amount or self.stands_alone(start, outer_end + 1)):
            # Japanese bills also close a whole amount with a dash, so that no digit can be added: ¥1,200-
            in_yen = "JPY" in self.codes_by_edge.get(outer_start, ()) and "." not in self.text[start:end]
            end = outer_end + 1
            values = values + negated if self.conventions.language == "ja" else negated + (values if in_yen else ())
        elif _MINUS_AFTER.match(self.text, end) and is_amount:
            end, values = end + 1, negated
        elif is_amount and _DASH_AT_END.match(self.text, outer_end):
            values += negated
        elif _CREDIT_OR_DEBIT.match(self.text, outer_end):
            values += negated  # which of the two is negative depends on whose account it is
        elif is_amount and opening and closing:
            if _WORD_AFTER.match(self.text, closing.end()):
                values += negated  # brackets in a sentence are more often an aside
            else:
                plain = self.text[start:end].isdigit() or outer_end > end
                maybe_aside = plain and _WORD_BEFORE.match(self.text, 0, opening.start())
                start, end, values = opening.start(), closing.end(), negated + values if maybe_aside else negated
        values = tuple(dict.fromkeys(values))
        printed = self.original[start:end]
        doubt = f"{printed} may be {' or '.join(map(str, values))}" if len(values) > 1 else number.doubt
        return Printed(start, end, printed, values[0], doubt, values[1:])

    def stands_alone(self, start: int, end: int) -> bool:
        return (
            self.text[start - 1 : start] in ("", " ", "\n")
            and self.ends_cell(end)
            and not self.text[end : end + 1].isalpha()
        )


def find_numbers(text: str, conventions: Conventions) -> list[Printed[Decimal]]:
    """Give every number in the text that is not part of a date or a time, in order.

    Where digits with a space among them may be one number or two, the entries for both overlap, likeliest first.
    """
    reader = _NumberReader(text, conventions)
    return [reader.signed(number) for number in reader.between(0, len(text))]
