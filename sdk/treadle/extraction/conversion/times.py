"""Finds times of day."""

import datetime
from collections.abc import Iterable
from functools import cache

import regex

from treadle.extraction.conversion.dates import find_dates
from treadle.extraction.conversion.locales import cldr
from treadle.extraction.conversion.locales.characters import HIDDEN, hide, simplify_spaces
from treadle.extraction.conversion.locales.conventions import Conventions
from treadle.extraction.conversion.printed import Printed

_AM_PM = r"(?i:[ap](?:\. ?m\b\.?|m\b))"
_O_CLOCK = r"(?:Uhr|uur|o'clock)\b"
_UNTIL = r" ?(?:-|to|bis) ?"
_ZONE = regex.compile(
    r" ?(?:UTC|GMT) ?(?P<sign>[+−-])(?P<hours>[01]?\d)(?::?(?P<minutes>[0-5]\d))?(?!\d)"  # UTC+1
    r"|(?:Z| ?UTC| ?GMT)\b"
    r"| ?(?P<bare>(?P<sign>[+−-])(?P<hours>0\d|1[0-4]):?(?P<minutes>00|30|45))(?![\d:]|[.,]\d)"  # +01:00
)
_RANGE_END = regex.compile(rf"{_UNTIL}(?P<hour>\d\d?)(?:[:.]\d\d){{0,2}} ?(?P<period>{_AM_PM})")  # - 4:00 PM


@cache
def _periods(language: str) -> dict[str, str]:
    """Give CLDR's key, such as "pm" or "evening1", for each of a language's words for a part of the day."""
    keys = ["am", "pm", *(part + n for part in ("morning", "afternoon", "evening", "night") for n in "12")]
    words = {cldr.inherited(language or "en", "day_periods", "format", "abbreviated", key): key for key in keys}
    return {simplify_spaces(word): key for word, key in words.items() if word}


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(regex.escape, sorted(words, key=len, reverse=True))) or "(?!)"


@cache
def _pattern(language: str) -> regex.Pattern:
    local = _any_of(_periods(language))
    leading = _any_of(word for word in _periods(language) if not regex.search(r"\p{Latin}", word))
    # "5 am" is a number and a preposition in some languages.
    after_hour = _AM_PM if language in ("", "en") else "[AP]M\\b"
    return regex.compile(
        rf"(?:(?P<period>{leading}) ?)?(?<![\d\p{{Sc}}]|\d[:.,])(?P<hour>[01]?\d|2[0-3])(?:"
        rf"(?:: ?|(?= : \d\d : ) : )(?P<minute>[0-5]\d)"  # 14:30, with or without seconds and their fraction
        rf"(?:(?: ?: ?|\.)(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d{{1,9}}))?)?(?!:?\d)"
        rf"|(?:[hH]| h )(?P<minute>[0-5]\d)(?![.,]?\w)(?: min(?: (?P<second>[0-5]\d) s)?\b)?"  # 14h30
        rf"|(?<={HIDDEN},? \d\d?)\.(?P<minute>[0-5]\d)\.(?P<second>[0-5]\d)(?!\.?\d)"  # 14.30.05 after a date
        rf"|(?<=\b(?i:klo?\.?|pukul) \d\d?)\.(?P<minute>[0-5]\d)(?:\.(?P<second>[0-5]\d))?(?!\.?\d)"  # klo 14.30
        # 14.30 Uhr
        rf"|\.(?P<minute>[0-5]\d)(?:\.(?P<second>[0-5]\d))?(?=(?:{_UNTIL}\d\d?\.\d\d)? ?(?:{after_hour}|{_O_CLOCK}))"
        rf"|[時时点시](?: ?(?P<minute>[0-5]?\d)[分분])(?: ?(?P<second>[0-5]?\d)[秒초])?"  # 14時30分
        rf"|(?= ?(?:{after_hour}|{_O_CLOCK}))"  # 2 pm
        rf")(?: ?(?P<period>{_AM_PM}|(?:{local})(?!\p{{L}}))|(?<=:\d\d)(?P<period>[apAP])\b)?"
    )


def _hour(text: str, match: regex.Match, language: str) -> int:
    hour, period = int(match["hour"]), match["period"]
    if not period and (until := _RANGE_END.match(text, match.end())) and hour % 12 <= int(until["hour"]) % 12:
        period = until["period"]  # 2:00-4:00 PM
    if not period or hour > 12:
        return hour
    period = _periods(language).get(period) or ("pm" if period[0] in "pP" else "am")
    after_noon = hour % 12 > 5 if period.startswith("night") else period.startswith(("pm", "afternoon", "evening"))
    return hour % 12 + 12 * after_noon


def _zone(text: str, match: regex.Match) -> tuple[datetime.timezone | None, int]:
    """Give the zone that is printed after a time, and where the two end."""
    zone = _ZONE.match(text, match.end())
    in_timestamp = text[max(match.start() - 2, 0) : match.start()] == f"{HIDDEN}T"
    if not zone or (zone["bare"] and zone["sign"] == "-" and not match["second"] and not in_timestamp):
        return None, match.end()  # 09:00-12:00 is a range
    offset = datetime.timedelta(hours=int(zone["hours"] or 0), minutes=int(zone["minutes"] or 0))
    return datetime.timezone(offset if zone["sign"] == "+" else -offset), zone.end()


def times_outside(text: str, dates: Iterable[tuple[int, int]], language: str) -> list[Printed[datetime.time]]:
    """Give the times in a text whose dates are at the given spans."""
    simple = hide(simplify_spaces(text), dates)
    found, position = [], 0
    while match := _pattern(language).search(simple, position):
        zone, position = _zone(simple, match)
        microsecond = int((match["fraction"] or "").ljust(6, "0")[:6])
        minute, second = int(match["minute"] or 0), int(match["second"] or 0)
        time = datetime.time(_hour(simple, match, language), minute, second, microsecond, zone)
        found.append(Printed(match.start(), position, text[match.start() : position], time))
    return found


def find_times(text: str, conventions: Conventions) -> list[Printed[datetime.time]]:
    """Give every time of day in the text, in order. It has a `tzinfo` where an offset or UTC is printed."""
    return times_outside(text, [(date.start, date.end) for date in find_dates(text, conventions)], conventions.language)
