"""What Unicode's CLDR, as shipped with Babel, says of languages and territories."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, TypeVar

import regex
from babel import localedata
from babel.core import get_global

T = TypeVar("T")
Order = Literal["DMY", "MDY", "YMD"]

_SECTIONS = "months days day_periods date_formats number_symbols currency_symbols".split()
_AGREEMENT = 0.85  # the share of a language's use that makes a convention the language's own


def _read(locale: str) -> dict[str, Any]:
    """Read one of Babel's own files, without what it inherits.

    `babel.Locale` keeps all of every locale that it opens: over 100 MB for the locales that are searched here.
    """
    if not localedata.exists(locale):
        return {}
    with open(localedata.resolve_locale_filename(locale), "rb") as file:  # noqa: PTH123
        return dict(pickle.load(file))


@cache
def own_data(locale: str) -> dict[str, Any]:
    """Give the small sections of a locale's own data, and its names for its territories and their currencies."""
    data = _read(locale)
    territories = [territory for territory, _ in official_languages().get(locale, ())]
    names = data.get("territories", {})
    return {
        **{section: data.get(section, {}) for section in _SECTIONS},
        "own_territories": {territory: names[territory] for territory in territories if territory in names},
        "named_currencies": " ".join(data.get("currency_names", ())),
    }


def lineage(locale: str) -> Iterator[str]:
    """Give a locale, and then those that it inherits from."""
    while locale and locale != "root":
        yield locale
        locale = get_global("parent_exceptions").get(locale) or locale.rpartition("_")[0]


def inherited(locale: str, section: str, *path: str) -> Any:
    """Look a value up in a locale or its ancestors. Gives None if none of them has it."""
    for ancestor in lineage(locale):
        value = own_data(ancestor)[section]
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if value:
            return value
    return None


@cache
def names(language: str, section: str) -> dict[str, Any]:
    """Give a language's `territories`, `currency_names` or `currency_names_plural`, by code."""
    return {code: name for a in reversed(list(lineage(language))) for code, name in _read(a).get(section, {}).items()}


def calendar_names(locale: str, section: str) -> Iterator[tuple[str, int, str]]:
    """Give the width, number and name of each of a locale's `months` or `days`, in every grammatical form."""
    for ancestor in lineage(locale):
        for widths in own_data(ancestor)[section].values():
            for width, table in widths.items():
                if width != "narrow" and isinstance(table, dict):
                    yield from ((width, number, name) for number, name in table.items())


def is_territory(code: str) -> bool:
    return code in get_global("territory_languages") and code != "ZZ"


@cache
def official_languages() -> dict[str, list[tuple[str, float]]]:
    """Give each national language's territories, with the percentage of each that speaks it."""
    languages = defaultdict(list)
    for territory, spoken in get_global("territory_languages").items():
        for language, use in spoken.items():
            if use["official_status"] in ("official", "de_facto_official") and localedata.exists(language):
                languages[language].append((territory, use["population_percent"]))
    return dict(languages)


@cache
def official_locales() -> list[tuple[str, str]]:
    """Give every national language in each of its territories, as a locale and the territory."""
    return [(f"{language}_{t}", t) for language, territories in official_languages().items() for t, _ in territories]


def home_territory(language: str) -> str:
    """Give the territory where a language is likeliest to be written, or an empty string."""
    return str(get_global("likely_subtags").get(language, "").rpartition("_")[2])


@cache
def main_locale(territory: str) -> str:
    """Give the locale of a territory's most spoken national language, or an empty string."""
    spoken = [(p, lang) for lang, places in official_languages().items() for t, p in places if t == territory]
    locales = [f"{language}_{territory}" for _, language in sorted(spoken, reverse=True)]
    # A language with no short date of its own is spoken there, but business is written in another.
    return next((locale for locale in locales if inherited(locale, "date_formats", "short")), "")


def _short_date(locale: str) -> str:
    pattern = inherited(locale, "date_formats", "short")
    return str(regex.sub(r"'[^']*'", "", pattern.pattern)) if pattern else "y-MM-dd"


@cache
def date_order(locale: str) -> Order:
    """Give the order of a locale's all-digit dates."""
    first = regex.search("[dMy]", _short_date(locale))[0]
    return "DMY" if first == "d" else "MDY" if first == "M" else "YMD"


def date_separator(locale: str) -> str:
    return next((character for character in _short_date(locale) if character in "./-"), "")


def decimal_mark(locale: str) -> str:
    return str(inherited(locale, "number_symbols", "latn", "decimal") or ".")


def decimal_mark_unless_apostrophes(locale: str) -> str | None:
    """Give the decimal mark, unless thousands are marked by apostrophes: 1.234 is then seldom printed at all."""
    return None if inherited(locale, "number_symbols", "latn", "group") in ("'", "’") else decimal_mark(locale)


def groups_by_space(locale: str) -> bool:
    return str(inherited(locale, "number_symbols", "latn", "group")).isspace()


def language_convention(language: str, convention: Callable[[str], T], share: float = _AGREEMENT) -> T | None:
    """Give the convention that a language has at home, if that share of its territories has it too.

    Babel has no populations, so a territory weighs as much as the percentage of it that speaks the language.
    """
    at_home = convention(language)
    uses = [(percent, convention(f"{language}_{t}")) for t, percent in official_languages().get(language, ())]
    weights = [(percent, used == at_home) for percent, used in uses if used is not None]
    agreeing = sum(weight for weight, agrees in weights if agrees)
    return at_home if agreeing >= share * sum(weight for weight, _ in weights) else None


@cache
def currencies_of(territory: str) -> tuple[str, ...]:
    """Give a territory's legal tender, with any that was withdrawn lately enough to be in people's files."""
    history = get_global("territory_currencies").get(territory, ())
    return tuple(code for code, _, end, tender in history if tender and (end is None or end[0] >= 2021))


@cache
def currency_territories() -> dict[str, list[str]]:
    """Give the territories of each currency in use."""
    territories = defaultdict(list)
    for territory in filter(is_territory, get_global("territory_currencies")):
        for code in currencies_of(territory):
            territories[code].append(territory)
    return dict(territories)


def is_international(currency: str) -> bool:
    """Tell whether a currency is used so widely that it says little of where a document is from."""
    return len(currency_territories()[currency]) > 10


def currency_digits(currency: str) -> int:
    fractions = get_global("currency_fractions")
    return int(fractions.get(currency, fractions["DEFAULT"])[0])
