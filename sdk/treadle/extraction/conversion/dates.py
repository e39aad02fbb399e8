"""Finds dates, and chooses among their readings."""

import calendar
import datetime
from collections.abc import Iterator
from dataclasses import dataclass

import regex

from treadle.extraction.conversion.locales import calendar_names, cldr, eras
from treadle.extraction.conversion.locales.characters import before, fold, simplify_spaces
from treadle.extraction.conversion.locales.cldr import Order
from treadle.extraction.conversion.locales.conventions import Conventions, DateOrder
from treadle.extraction.conversion.printed import Printed

_YEARS_AHEAD = 20  # a two-digit year further ahead than this is of the last century
_BUDDHIST_ERA = 543  # years
_NO_DATE = -2  # as the end of the previous date, an offset that no match can adjoin

_FULL_YEAR = r"(?:(?:19|2[01])\d\d|25[4-9]\d)"  # 1900 to 2199, or a year of the Buddhist era
_TIME = r"\d{1,2}:\d\d"
_END = rf"(?:(?!\d)|(?={_TIME}))"  # OCR may fuse the time with the date
_YEAR = rf"(?P<year>(?!19\d\d:\d\d){_FULL_YEAR}|\d\d){_END}"
_YEAR_LAST = regex.compile(
    # 5/3/23
    rf"(?<!\d)(?P<a>\d\d?) {{0,2}}(?P<mark>[./-]) ?(?P<b>\d\d?) {{0,2}}(?P<mark2>[./-]) ?{_YEAR}"
    # 05 03 2023
    rf"|(?<!\d ?)(?P<a>\d\d)(?P<mark> )(?P<b>\d\d)(?P<mark2> )(?P<year>{_FULL_YEAR})(?![.,]?\d| \d++(?!:))"
)
# 2023-03-05
_YEAR_FIRST = regex.compile(
    rf"(?<!\d)(?P<year>{_FULL_YEAR}) ?(?P<mark>[./-]) ?(?P<month>\d\d?) {{0,2}}(?P=mark) ?(?P<day>\d\d?){_END}"
)
# 23/3/5
_SHORT_YEAR_FIRST = regex.compile(
    r"(?<!\d)(?P<year>\d\d)(?P<mark>[./-]) ?(?P<month>\d\d?)(?P=mark) ?(?P<day>\d\d?)(?!\d)"
)
# 20230305, but not inside a code or an amount
_COMPACT = regex.compile(
    r"(?<![\w\p{Sc}+#]|\w[/-]|\d[.,])(?P<year>199\d|20\d\d)(?P<month>\d\d)(?P<day>\d\d)(?:(?=T\d\d)|(?!\w|[.,/-]\w))"
)
_WITH_UNITS = [  # each part is named, as in 2023年3月5日
    regex.compile(
        rf"(?<!\d)(?P<year>{_FULL_YEAR}) ?[年년] ?(?P<month>\d\d?) ?[月월] ?(?P<day>\d\d?)(?!\d)(?: ?[日일号])?"
    ),
    regex.compile(
        # 5 tháng 3 năm 2023, also with the English words in brackets
        r"(?i)(?<!\d)(?P<day>\d\d?) th(?:[áa]n)?g (?:\(month\) )?(?P<month>\d\d?),? "
        rf"(?:n[ăa]m )?(?:\(year\) )?(?P<year>{_FULL_YEAR})(?!\d)"
    ),
]

_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|ST|ND|RD|TH|[º°ª]|\.º|(?i:er|e|ste|de|-?го|:e)\b)?"  # 5, 5th, 1er
_NAME = r"(?P<name>\p{L}[\p{L}\p{M}']{0,20}\p{M}*+(?<!')(?:\.\p{Thai}[\p{L}\p{M}]?)?+)"  # a word that may name a month
_GAP = r"\.?(?: ?,)? {0,2}[/-]? ?"  # between the day, month and year
_OF = r"(?i:(?:day )?of |del? |d'|ta' |ב(?=\p{L})|[คพ]\.ศ\. )?"  # as in "5 de marzo de 2023"
_NAMED_YEAR = rf"(?P<year>(?!19\d\d:\d\d){_FULL_YEAR}|1[6-8]\d\d(?!:)|'?\d\d(?![.,:]\d| ?%)){_END}"  # 2023 or '23
_WORD_START = r"(?:(?<![\p{L}\p{M}])|(?<=\p{Ll})(?=\p{Lu}))"  # also where OCR fused two words, as in "DateMarch"
_WITH_NAME = [
    # 5. März 2023, or «05» марта 2023
    regex.compile(rf"(?<!\d|\d[.,:])(?:{_DAY}|[«\"“]{_DAY}[»\"”]){_GAP}{_OF}{_NAME}{_GAP}{_OF}\n?{_NAMED_YEAR}"),
    # March 5th, 2023, or Marzo 5 de 2023
    regex.compile(rf"{_WORD_START}{_NAME}{_GAP}\n?(?:the )?{_DAY}(?!\d){_GAP}(?:del? (?=\d{{4}}))?\n?{_NAMED_YEAR}"),
    # 2023 m. kovo 5
    regex.compile(rf"(?<!\d)(?P<year>{_FULL_YEAR})(?: m)?{_GAP}{_NAME}{_GAP}(?P<day>\d\d?)(?![.,:]?\d)"),
    # 2023. gada 5. marts
    regex.compile(rf"(?<!\d)(?P<year>{_FULL_YEAR})\. (?:gada|g\.) (?P<day>\d\d?)\. {_NAME}"),
]

# What stands around a match tells a date from a part of a longer number.
_DATE_LABEL = before(r"(?i)(?:dat[aeo]d?|datum|dt|fecha)[./-]?")  # "Date." is a label, and not the start of a code
_CODE_LABEL = before(r"(?i)(?:\b(?:v|ver|version|release|section|sort code|tel|fax|phone)|§)[.: ]{0,3}")
_IN_LONGER_NUMBER = before(r"\d[./-]")
_TIME_BEFORE = before(rf"{_TIME}[/-]")
_FULL_DATE_BEFORE = before(rf"\d[./-]{_FULL_YEAR},? (?:klo?\.? )?")  # what follows one is a time
_DAY_RANGE = before(r"(?<![\w./-])\d\d?(?:/\d\d?)?-")  # the "1-" of 1-15/03/2023
_NUMBER_GOES_ON = regex.compile(rf"[./-](?!{_TIME})\d|,\d\d?(?![\d.:/-])")
# A second date, joined to the first.
_RANGE_END = regex.compile(r"[/-](?:\d\d?([./-])\d\d?\1\d\d|\d{4}([./-])\d\d?\2\d)")
_REST_OF_YEAR = regex.compile(r" (\d\d)(?![\d.,:/h-])")  # the "23" of a year that OCR split into "20 23"
# These two may name the weekday.
_WORD_BEFORE = before(r"(?<!\p{L})(\p{L}[\p{L}\p{M}-]{0,15})\.?,? {0,2}(?:\| )?(?:(?:the|den|der|le) )?")
_WORD_AFTER = regex.compile(r",? ?\(?(\p{L}[\p{L}\p{M}-]{0,15})")


@dataclass(frozen=True, slots=True)
class DateCandidate:
    """A span that is a date, before the order of its parts is chosen."""

    start: int
    end: int
    full_year: bool
    dates: tuple[datetime.date, ...] = ()
    """The readings, likeliest first, if the order is not in question."""
    separator: str = ""
    by_order: tuple[tuple[Order, datetime.date], ...] = ()
    """The possible readings otherwise."""
    other_year: int | None = None
    """The year if the digits beside it are divided in another way."""
    is_era_assumed: bool = False


def _year(digits: str) -> int:
    year = int(digits.lstrip("'"))
    if year >= 100:
        return year - _BUDDHIST_ERA if year > 2500 else year
    return 2000 + year if 2000 + year <= eras.this_year() + _YEARS_AHEAD else 1900 + year


def is_far_ahead(date: datetime.date) -> bool:
    """Whether it is more likely of another calendar, such as Vikram Samvat, than a day of this one."""
    return date.year > eras.this_year() + _YEARS_AHEAD


def _date(year: int, month: int | str, day: int | str) -> datetime.date | None:
    try:
        return datetime.date(year, int(month), int(day))
    except ValueError:
        return None


def _is_part_of_code(text: str, match: regex.Match, previous_end: int = _NO_DATE) -> bool:
    """Tell whether digits that look like a date belong to a phone number, a version or a reference."""
    start, end, mark = match.start(), match.end(), match["mark"]
    full_year = len(match["year"]) == 4
    if _NUMBER_GOES_ON.match(text, end) and not _RANGE_END.match(text, end) and not (full_year and text[end] == ","):
        return True
    if not full_year and (regex.match(r"\p{L}++(?!\d\d:)", text, pos=end) or _CODE_LABEL.match(text, 0, start)):
        return True
    if _IN_LONGER_NUMBER.match(text, 0, start):
        in_range = previous_end == start - 1 or (mark != "-" and _DAY_RANGE.match(text, 0, start))
        return not (in_range or _TIME_BEFORE.match(text, 0, start))
    if _DATE_LABEL.match(text, 0, start):
        return False
    if start >= 2 and text[start - 1] == mark and mark in "/-" and text[start - 2].isalpha():
        return True
    return not full_year and text[start - 1 : start].isalpha()


def _other_year(text: str, match: regex.Match) -> int | None:
    year, end = match["year"], match.end()
    if len(year) == 4 and regex.match(r":[0-5]\d(?!:\d\d:)", text, pos=end) and int(year[2:]) < 24:
        return _year(year[:2])  # 14/03/2018:22 may be 14/03/20 at 18:22
    rest = _REST_OF_YEAR.match(text, end) if year == "20" else None
    return _year(year + rest[1]) if rest and 2000 + int(rest[1]) <= eras.this_year() else None


def _year_last(text: str) -> Iterator[DateCandidate]:
    previous_end = _NO_DATE
    for match in _YEAR_LAST.finditer(text, overlapped=True):
        a, b, year, mark = match.group("a", "b", "year", "mark")
        full_year, padded = len(year) == 4, len(a) == len(b) == 2
        if match.start() < previous_end or _is_part_of_code(text, match, previous_end):
            continue
        if mark != match["mark2"] and not (full_year and mark == "/"):
            continue
        if " " in match[0] and not full_year and not (padded and (mark != "." or match[0].count(". ") == 2)):
            continue
        readings: dict[Order, datetime.date | None] = {
            "DMY": _date(_year(year), b, a),
            "MDY": _date(_year(year), a, b),
            "YMD": _date(_year(a), b, year) if len(a) == 2 and not full_year else None,
        }
        if mark == "." and not full_year and _FULL_DATE_BEFORE.match(text, 0, match.start()) and int(a) < 24:
            continue  # the time in 25.12.2018 11.05.20
        if mark == "." and not full_year and not padded and not readings["DMY"]:
            continue  # 3.14.15 is a version
        if by_order := tuple((order, date) for order, date in readings.items() if date):
            previous_end = match.end()
            yield DateCandidate(match.start(), match.end(), full_year, (), mark, by_order, _other_year(text, match))


def _short_year_first(text: str) -> Iterator[DateCandidate]:
    """Give dates such as 24/3/5, which can be read in no other order."""
    for match in _SHORT_YEAR_FIRST.finditer(text):
        date = _date(_year(match["year"]), match["month"], match["day"])
        if date and not _is_part_of_code(text, match) and not _FULL_DATE_BEFORE.match(text, 0, match.start()):
            yield DateCandidate(match.start(), match.end(), False, (), match["mark"], (("YMD", date),))


def _year_first(text: str) -> Iterator[DateCandidate]:
    last_plausible = eras.this_year() + 5
    for pattern in (_YEAR_FIRST, _COMPACT, *_WITH_UNITS):
        previous_end = _NO_DATE
        for match in pattern.finditer(text):
            date = _date(_year(match["year"]), match["month"], match["day"])
            if not date or (pattern is _YEAR_FIRST and _is_part_of_code(text, match, previous_end)):
                continue
            if pattern is _COMPACT and (date.year > last_plausible or _CODE_LABEL.match(text, 0, match.start())):
                continue
            previous_end = match.end()
            yield DateCandidate(match.start(), match.end(), True, (date,))


def _short_year_stands_apart(text: str, match: regex.Match) -> bool:
    """Tell "05-MAR-23" from a piece of a code, or of "July 1 - July 31"."""
    touches_word = text[match.start() - 1 : match.start()].isalpha() or text[match.end() : match.end() + 1].isalpha()
    return not touches_word and "\n" not in match[0] and match[0].count("-") != 1


def _with_month_name(text: str, conventions: Conventions) -> Iterator[DateCandidate]:
    """Give dates such as 5 March 2023."""
    for pattern in _WITH_NAME:
        for match in pattern.finditer(text, overlapped=True):
            name, year = match.group("name", "year")
            full_year = len(year) == 4
            if not full_year and not _short_year_stands_apart(text, match):
                continue
            months = calendar_names.months_in(conventions.language, name)
            if months and not conventions.language_reliable and months != calendar_names.months_in("en", name):
                months = calendar_names.months_in("en", name) or calendar_names.months_in_any_language(name) or months
            # Short words between small numbers are seldom months of another language: "2 set 10".
            if not months and len(name) > 2 and (full_year or len(name) > 4 or " " not in match[0]):
                months = calendar_names.months_in_any_language(name)
            if dates := tuple(filter(None, (_date(_year(year), month, match["day"]) for month in months))):
                yield DateCandidate(match.start(), match.end(), full_year, dates)


def _with_era(text: str, language: str) -> Iterator[DateCandidate]:
    for start, end, date, is_assumed in eras.find_era_dates(text, language):
        if not _CODE_LABEL.match(text, 0, start):
            yield DateCandidate(start, end, True, (date,), is_era_assumed=is_assumed)


def find_candidates(simple_text: str, conventions: Conventions) -> list[DateCandidate]:
    """Give the dates of a simplified text in order. Of two that overlap, the one with a full year is kept."""
    found = [*_year_first(simple_text), *_year_last(simple_text), *_with_month_name(simple_text, conventions)]
    found += [*_short_year_first(simple_text), *_with_era(simple_text, conventions.language)]
    taken = bytearray(len(simple_text))
    kept = []
    for candidate in sorted(found, key=lambda c: (not c.full_year, c.start)):
        if not any(taken[candidate.start : candidate.end]):
            taken[candidate.start : candidate.end] = b"\1" * (candidate.end - candidate.start)
            kept.append(candidate)
    return sorted(kept, key=lambda c: c.start)


def printed_weekday(simple_text: str, candidate: DateCandidate, language: str) -> int | None:
    """Give the weekday that is printed next to a date."""
    names = calendar_names.weekdays(language)
    leading = _WORD_BEFORE.match(simple_text, 0, candidate.start)
    if leading and fold(leading[1]) in names:
        return names[fold(leading[1])]
    trailing = _WORD_AFTER.match(simple_text, candidate.end)
    return names.get(fold(trailing[1])) if trailing and (len(trailing[1]) > 2 or "(" in trailing[0]) else None


def _readings(candidate: DateCandidate, order: DateOrder, weekday: int | None) -> list[datetime.date]:
    """Give the readings of an all-digit date that the evidence leaves open, likeliest first."""
    by_order = dict(candidate.by_order)
    if order.year_first and "YMD" in by_order:
        return [by_order["YMD"]]
    orders: list[Order] = ["DMY", "MDY"] if order.likeliest == "DMY" else ["MDY", "DMY"]
    dates = [by_order[name] for name in orders if name in by_order]
    if order.is_certain:
        dates = dates[:1]
    if order.maybe_year_first and "YMD" in by_order:
        dates.append(by_order["YMD"])
    dates = list(dict.fromkeys(dates))
    return [date for date in dates if date.weekday() == weekday] or dates


def _with_unnamed_era(dates: list[datetime.date], conventions: Conventions) -> list[datetime.date]:
    """Add the reading of a two-digit year in the era that the document's language or territory counts by."""
    first = dates[0]
    locales = [conventions.language, *map(cldr.main_locale, conventions.territories)]
    languages = {locale.partition("_")[0] for locale in locales}
    readings: list[datetime.date | None] = [*dates]
    if "th" in languages and first.year < 2000:
        readings.insert(0, _date(_year(f"25{first:%y}"), first.month, first.day))  # 67 is mostly 2567
    elif first.year < 2000 and any(locale.startswith("zh_Hant") for locale in locales):
        readings.append(_date(eras.MINGUO.year(first.year % 100) or 0, first.month, first.day))
    elif "ja" in languages and (year := eras.REIWA.year(first.year % 100)):
        readings.append(_date(year, first.month, first.day))
    return list(dict.fromkeys(filter(None, readings)))


def _spell(dates: list[datetime.date]) -> str:
    with_year = len({date.year for date in dates}) > 1
    return " or ".join(f"{d.day} {calendar.month_name[d.month]}" + (f" {d.year}" if with_year else "") for d in dates)


def find_dates(text: str, conventions: Conventions) -> list[Printed[datetime.date]]:
    """Give every date in the text that has a day, a month and a year, in order."""
    simple = simplify_spaces(text)
    found = []
    for candidate in find_candidates(simple, conventions):
        printed, doubt, dates = text[candidate.start : candidate.end], "", list(candidate.dates)
        if candidate.by_order:
            order = conventions.date_orders.get(candidate.separator, DateOrder())
            dates = _readings(candidate, order, printed_weekday(simple, candidate, conventions.language))
            if not dates:
                continue
            if order.given and order.likeliest not in dict(candidate.by_order):
                first = "day" if order.likeliest == "DMY" else "month"
                doubt = f"{printed} is read as {_spell(dates)}, though {conventions.locale} puts the {first} first"
        other = candidate.other_year and _date(candidate.other_year, dates[0].month, dates[0].day)
        if other and other not in dates:
            dates.append(other)
        if not candidate.full_year:
            dates = _with_unnamed_era(dates, conventions)
        if candidate.is_era_assumed:
            doubt = f"{printed} may be a date of {dates[0].year} in the Minguo calendar, or no date"
        if len(dates) > 1:
            doubt = f"{printed} may be {_spell(dates)}"
        found.append(Printed(candidate.start, candidate.end, printed, dates[0], doubt, tuple(dates[1:])))
    return found
