"""Looks up the names of months and weekdays."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache

import regex

from treadle.extraction.conversion.locales import cldr
from treadle.extraction.conversion.locales.characters import fold, simplify_spaces

_ARTICLE = regex.compile(r"^(?:de |d')")
_UMLAUTS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue"})


def _shortenings(name: str) -> Iterator[str]:
    yield from (name[:length] for length in range(3, len(name)))  # Sept
    if len(name) == 4:
        yield name[0] + name[2:]  # Mrz


@cache
def _months(language: str) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
    """Give the months that a language's names may mean: the names in CLDR, and other ways to shorten them."""
    listed, shortened = defaultdict(set), defaultdict(set)
    locales = [language, *(f"{language}_{territory}" for territory, _ in cldr.official_languages().get(language, ()))]
    for width, month, name in {entry for locale in locales for entry in cldr.calendar_names(locale, "months")}:
        name = _ARTICLE.sub("", simplify_spaces(name).lower())
        for spelling in (fold(name), fold(name.translate(_UMLAUTS))):
            listed[spelling].add(month)
            for short in _shortenings(spelling) if width == "wide" else ():
                shortened[short].add(month)
    return dict(listed), dict(shortened)


@cache
def _months_of_all_languages() -> dict[str, Counter[int]]:
    """Count the languages in which a name means each month."""
    listed: dict[str, Counter[int]] = defaultdict(Counter)
    shortened: dict[str, Counter[int]] = defaultdict(Counter)
    for language in cldr.official_languages():
        for counts, table in zip((listed, shortened), _months(language), strict=True):
            for name, months in table.items():
                counts[name].update(sorted(months))
    return {name: counts for name, counts in shortened.items() if len(name) > 3 or name[1] not in "aeiou"} | listed


def months_in(language: str, word: str) -> list[int]:
    """Give the months that a word may name in a language, or else in English."""
    key = fold(word)
    tables = [table for pair in zip(_months(language), _months("en"), strict=True) for table in pair]
    return next((sorted(table[key]) for table in tables if key in table), [])


def months_in_any_language(word: str) -> list[int]:
    """Give the months that a word may name in the world's national languages, likeliest first."""
    counts = _months_of_all_languages().get(fold(word), Counter()).most_common()
    return [month for month, languages in counts if 4 * languages >= counts[0][1]]


@cache
def weekdays(language: str) -> dict[str, int]:
    """Give the weekday, from 0 for Monday, of each folded name in a language and in English."""
    english = {fold(name): day for width, day, name in cldr.calendar_names("en", "days") if width != "short"}
    if language == "en":
        return english
    return english | {fold(name): day for _, day, name in cldr.calendar_names(language, "days")}
