"""Finds dates whose year is counted from the start of an era. Babel has only CLDR's Gregorian calendar."""

import datetime
from collections.abc import Iterator
from typing import NamedTuple

import regex

_YEARS_AHEAD = 5  # that a date in a running era may be


def this_year() -> int:
    """The only use of the clock in reading dates: it decides which years are plausible."""
    return datetime.date.today().year


class Era(NamedTuple):
    """An era, by the Gregorian year before its first and, if it has ended, its last."""

    year_zero: int
    last_year: int | None = None

    def year(self, number: int) -> int | None:
        """Give the Gregorian year, if the era has one of that number."""
        last = self.last_year or this_year() + _YEARS_AHEAD
        return self.year_zero + number if 0 < number <= last - self.year_zero else None


REIWA, MINGUO = Era(2018), Era(1911)
_ERAS = {
    **dict.fromkeys(["令和", "令", "㋿", "R"], REIWA),
    **dict.fromkeys(["平成", "平", "㍻", "H"], Era(1988, 2030)),  # cards and contracts ran on past its end
    **dict.fromkeys(["昭和", "昭", "㍼", "S"], Era(1925, 1989)),
    "大正": Era(1911, 1926),
    "明治": Era(1867, 1912),
    **dict.fromkeys(["中華民國", "中华民国", "民國", "民国"], MINGUO),
}
# 令和5年3月5日, R5.3.5, or 112/03/05 with no era named.
_DATE = regex.compile(
    r"(?:(?<![A-Za-z\d]|\w[./-])(?P<era>[RHS])\.? ?|(?P<era>\L<names>) ?|(?<![\dA-Za-z\p{Sc}]|\w[.,/-])(?=1\d\d))"
    r"(?P<year>\d{1,3}|元)"
    r"(?: ?年 ?(?P<month>\d\d?) ?月 ?(?P<day>\d\d?)(?!\d)(?: ?日)?"
    r"|(?P<mark>[./-]) ?(?P<month>\d\d?)(?P=mark) ?(?P<day>\d\d?)(?![\dA-Za-z]|[./-]\d))",
    names=[name for name in _ERAS if not name.isascii()],
)


class EraDate(NamedTuple):
    """A date that was found, with its span in the text."""

    start: int
    end: int
    date: datetime.date
    is_era_assumed: bool


def find_era_dates(simple_text: str, language: str) -> Iterator[EraDate]:
    """Give dates such as 令和6年11月27日, R6.11.27 and 113/11/27. A year of three digits is of the Minguo era."""
    for match in _DATE.finditer(simple_text):
        name, mark, month, day = match.group("era", "mark", "month", "day")
        # Outside the era's language, references and sizes have such shapes too.
        if name and name.isascii() and mark in ("/", "-") and language != "ja":
            continue
        is_assumed = bool(mark) and not name and not language.startswith("zh")
        if is_assumed and len(month + day) < 4:
            continue
        year = _ERAS.get(name, MINGUO).year(1 if match["year"] == "元" else int(match["year"]))
        try:
            date = datetime.date(year or 0, int(month), int(day))
        except ValueError:
            continue
        yield EraDate(match.start(), match.end(), date, is_assumed)
