"""Shows a day's serial number as a date, a time or a duration, by the tokens of a number format."""

import locale
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cache

from babel import Locale, UnknownLocaleError
from babel.dates import get_day_names, get_month_names

DATE_CODE = re.compile(r"y+|m+|d+|h+|s+|\[(?:h+|m+|s+)\]|am/pm|a/p", re.IGNORECASE)
LOCALE_CODE = re.compile(r"\[\$[^-]*-(?:([0-9A-Fa-f]+)|([a-z]{2,3})\b.*)\]")
SECONDS = {"h": 3600, "m": 60, "s": 1}
DAY = 86400


def format_date(serial: float, tokens: tuple[str, ...], is_1904: bool, literal: Callable[[str], str]) -> str | None:
    """Returns None for a number that is no date. `literal` gives the text of a token that is not part of the date."""
    codes = [token.lower() for token in tokens]
    places = min(codes.count("0"), 3)
    seconds, fraction = divmod(round(min(abs(serial), 1e9) * DAY * 10**places), 10**places)
    is_duration = any(code.startswith("[") and DATE_CODE.fullmatch(code) for code in codes)
    # Excel counts a 29 February 1900, which there was not.
    start = datetime(1904, 1, 1) if is_1904 else datetime(1899, 12, 31 if serial < 60 else 30)
    is_too_early = not (is_duration or is_1904) and (serial < 0 or (not serial and any(c[0] in "yd" for c in codes)))
    if is_too_early or seconds > (datetime.max - start).total_seconds():
        return None
    moment = start + timedelta(seconds=seconds)
    language = _language(next(filter(None, map(LOCALE_CODE.fullmatch, tokens)), None))
    has_am_pm = "am/pm" in codes or "a/p" in codes
    decimals = iter(f"{fraction:0{places}}")
    pieces = ["-"] * (serial < 0)
    for index, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        if code == "0":
            pieces.append(next(decimals, "0"))
        elif code in ("am/pm", "a/p"):
            pieces.append((token.upper() if code == "am/pm" else token).split("/")[moment.hour >= 12])
        elif code[0] == "[" and DATE_CODE.fullmatch(code):
            pieces.append(f"{seconds // SECONDS[code[1]]:0{len(code) - 2}}")
        elif code[0] in "hs" or _is_minutes(codes, index):
            hour = (moment.hour - 1) % 12 + 1 if has_am_pm else moment.hour
            number = {"h": hour, "m": moment.minute, "s": moment.second}[code[0]]
            pieces.append(f"{number:0{min(len(code), 2)}}")
        elif code[0] in "ymdebg" or code.startswith("aaa"):
            pieces.append(_date_part(moment, code, language))
        elif code != "@":
            pieces.append(literal(token))
    return "".join(pieces)


def _is_minutes(codes: list[str], index: int) -> bool:
    """An "m" is minutes after hours or before seconds, and otherwise the month."""
    if codes[index] not in ("m", "mm"):
        return False
    before = next(filter(DATE_CODE.fullmatch, reversed(codes[:index])), "")
    after = next(filter(DATE_CODE.fullmatch, codes[index + 1 :]), "")
    return before.lstrip("[").startswith("h") or after.startswith("s")


def _date_part(moment: datetime, code: str, language: str) -> str:
    if code[0] == "g":  # the year of an era is shown as the common year
        return ""
    if code[0] in "yeb":
        return f"{moment.year % 100:02}" if code in ("y", "yy") else str(moment.year)
    if len(code) <= 2:
        return f"{moment.month if code[0] == 'm' else moment.day:0{len(code)}}"
    if code[0] == "m":
        name: str = get_month_names("abbreviated" if len(code) == 3 else "wide", locale=language)[moment.month]
        return name[0] if len(code) == 5 else name
    return str(get_day_names("abbreviated" if len(code) == 3 else "wide", locale=language)[moment.weekday()])


def _language(code: re.Match[str] | None) -> str:
    """The language of a code such as `[$-407]` or `[$-de-DE]`. Without one, names are in English."""
    name = code and (code[2] or locale.windows_locale.get(int(code[1], 16) & 0xFFFF))
    return _known_language(name.partition("_")[0]) if name else "en"


@cache
def _known_language(name: str) -> str:
    try:
        return Locale.parse(name).language
    except (UnknownLocaleError, ValueError):
        return "en"
