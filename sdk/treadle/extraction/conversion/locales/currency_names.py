"""Tables of the symbols and names of currencies, made from CLDR."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import cache

import regex

from treadle.extraction.conversion.locales import cldr
from treadle.extraction.conversion.locales.characters import fold, simplify_spaces

_WORD = regex.compile(r"[\p{L}\p{M}]+")

# Common in trade, and not in CLDR.
OTHER_CODES = {"RMB": "CNY", "SFR": "CHF"}
_OTHER_SYMBOLS = {
    "$": "DOP HKD MOP",
    "元": "HKD MOP TWD",
    "CAN$": "CAD",
    "CDN$": "CAD",
    "E£": "EGP",
    "FCFA": "XOF",
    "GH¢": "GHS",
    "U$S": "USD",
    "VNĐ": "VND",
    "грн": "UAH",
    "руб": "BYN RUB",
}
# These mean other things abroad: DIN is a standard, and TL a total.
_LOCAL_ABBREVIATIONS = {
    "AED": "dh dhs",
    "BDT": "tk",
    "BHD": "bd",
    "DKK": "dkr",
    "EGP": "le",
    "ILS": "nis",
    "KES": "ksh kshs",
    "KRW": "원",
    "KWD": "kd",
    "KZT": "тг",
    "MAD": "dh dhs",
    "NGN": "n",
    "NOK": "nkr",
    "PHP": "p",
    "QAR": "qr",
    "RSD": "din дин",
    "RUB": "р",
    "SAR": "sr",
    "SEK": "skr",
    "TRY": "tl",
    "TWD": "ntd",
    "VND": "đ",
}
FRANC_SYMBOL, USUAL_FRANC = "Fr", "CHF"


def symbol_key(symbol: str) -> str:
    return simplify_spaces(symbol).replace(" ", "").replace("\u200b", "").rstrip(".")


def _spellings(language: str, code: str) -> list[list[str]]:
    """Give the words of each of a currency's names, singular and plural."""
    plurals = cldr.names(language, "currency_names_plural").get(code, {})
    names = [cldr.names(language, "currency_names").get(code, ""), *plurals.values()]
    return [_WORD.findall(fold(name)) for name in names if name and "(" not in name]


def _english_unit(code: str) -> str:
    return next((words[-1] for words in _spellings("en", code)), "")


@cache
def symbols() -> dict[str, frozenset[str]]:
    """Give the currencies that each symbol may stand for."""
    local, foreign = defaultdict(set), defaultdict(set)
    for locale, territory in cldr.official_locales():
        for code in cldr.currencies_of(territory):
            if symbol := symbol_key(cldr.inherited(locale, "currency_symbols", code) or ""):
                local[symbol].add(code)
    for language in cldr.official_languages():
        for code, symbol in cldr.own_data(language)["currency_symbols"].items():
            if code in cldr.currency_territories() and regex.search(r"[\p{Sc}\p{Han}]", symbol):
                foreign[symbol_key(symbol)].add(code)
    for symbol, codes in local.items():
        # Letters that stand for several rupees stand for the other rupees too.
        units = Counter(map(_english_unit, codes))
        if symbol.isalpha():
            codes.update(code for code in cldr.currency_territories() if units[_english_unit(code)] > 1)
    local[FRANC_SYMBOL] = {code for code in cldr.currency_territories() if _english_unit(code) == "franc"}
    table = foreign | local
    for symbol, others in _OTHER_SYMBOLS.items():
        table[symbol].update(others.split())
    return {symbol: frozenset(codes) for symbol, codes in table.items() if symbol not in cldr.currency_territories()}


def abbreviated(word: str, currencies: Iterable[str]) -> frozenset[str]:
    """Give those of the currencies that the word abbreviates where they are at home."""
    return frozenset(code for code in currencies if word.casefold() in _LOCAL_ABBREVIATIONS.get(code, "").split())


@cache
def home_currencies() -> frozenset[str]:
    """Give the currencies of the territories that are home to a national language."""
    homes = map(cldr.home_territory, cldr.official_languages())
    return frozenset(code for territory in homes for code in cldr.currencies_of(territory))


@cache
def names(language: str) -> dict[str, frozenset[str]]:
    """Give the currencies that each folded name ("swiss francs") or unit ("francs") may mean, there or in English."""
    table = defaultdict(set)
    for code in cldr.currency_territories():
        english = _english_unit(code)
        for words in _spellings("en", code):
            table[" ".join(words)].add(code)
            table[words[-1]].add(code)
        for words in _spellings(language, code) if language != "en" else ():
            table[" ".join(words)].add(code)
            # CLDR does not mark which word is the unit. It is mostly the one that is spelt like the English unit.
            likeness, unit = max((SequenceMatcher(None, word, english).ratio(), word) for word in words)
            if likeness >= 0.6:
                table[unit].add(code)
    return {name: frozenset(codes) for name, codes in table.items()}


@cache
def prominence(code: str) -> tuple[bool, bool, int, int]:
    """Rank a currency by how much the world's languages say of it, since CLDR has no measure of its use."""
    languages = [cldr.own_data(language) for language in cldr.official_languages()]
    return (
        cldr.own_data("en")["currency_symbols"].get(code, code) != code,
        code in home_currencies(),
        sum(code in data["named_currencies"] for data in languages),
        sum(data["currency_symbols"].get(code, code) != code for data in languages),
    )
