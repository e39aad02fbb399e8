"""Finds currencies by their codes, symbols and names."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

import regex

from treadle.extraction.conversion.locales import cldr, currency_names
from treadle.extraction.conversion.locales.characters import before, fold, simplify_spaces
from treadle.extraction.conversion.locales.conventions import Conventions
from treadle.extraction.conversion.printed import Printed

Strength = Literal["strong", "weak"]  # of the signs that a word stands for a currency; see `CurrencyMention.strong`

# Codes and symbols that are more often a word or a unit of measure, even beside a number.
_COMMON_WORDS = frozenset("ALL BAM BOB CUP GEL KGS MAD MOP PEN RON RUB SOS TOP TRY KM FT DEN".split())

# What may stand for a currency: US$, €, F CFA, S/., a CJK unit after digits, an Arabic abbreviation, or any word.
_TOKEN = regex.compile(
    r"U\$S\b|(?<!\p{L})[A-Z]{1,3}\p{Sc}|\p{Sc}(?:[A-Z]{2}\b)?|F CFA|(?<!\p{L})[SB]/\.?(?= ?\d)"
    r"|(?<=\d ?)[\p{Han}\p{Hangul}]|\p{Arabic}\.\p{Arabic}\b|[\p{L}\p{M}]++"
)
_MORE_WORDS = regex.compile(r"(?:[ -]([\p{L}\p{M}]++)){1,3}")  # the rest of a name such as "Swiss francs"
_AMOUNT = r"\d(?:[\d.,']{0,20}\d)?"
_AMOUNT_AFTER = regex.compile(
    rf"\.? {{0,2}}(?P<apart>[:|] ?(?:\| )?)?[(−-]? ?\p{{Sc}}?(?P<amount>(?>\.?{_AMOUNT}))"
    r"(?! ?%|[/:]\d|(?<=\p{L}\d{1,3})\p{Latin})"  # not a rate, a date or a code
)
_AMOUNT_BEFORE = before(rf"(?<![\p{{L}}\d])(?P<amount>{_AMOUNT})(?:[.,]-{{1,2}}|-)? {{0,2}}")
_OPENING = before(r"[(\[] ?(?:in |en )?")  # "Price (in EUR)"
_CLOSING = regex.compile(r"\.? ?[)\]]")
_CURRENCY_LABEL = before(
    r"(?i)(?:currency|w[äa]hrung|devise|mon[en]da|monnaie|moeda|divisa|[vw]aluta)(?: code)?[ :|]{1,5}"
)
_PREPOSITION = before(r"(?i)\b(?:in|en|em) ")
_TOTAL_LABEL = before(r"(?i)(?:total|amount|due|:)[ |]{0,3}")
_CELL_START = before(r"(?:\A|[\n|:]) ?")
_CELL_END = regex.compile(r"\.? ?(?:[\n|]|\Z)")
_WORD_AFTER = regex.compile(r"[ -]\p{L}")
_RANGE_START = before(r"(?<!\p{L})\p{L}{2}\.? ?- ?")  # "Mo-Fr" has no francs
_PRICE_MARK = regex.compile(r"[.,']\d\d")  # a price has such a mark, and a count has none


@dataclass(frozen=True, slots=True)
class CurrencyMention:
    """A span that stands for a currency, before one of those that it may mean is chosen."""

    start: int
    end: int
    codes: frozenset[str]
    strong: bool
    """It is unlikely to be anything but a currency, so it counts as evidence about the document."""


class _Surroundings:
    """What is printed around a span."""

    def __init__(self, text: str, start: int, end: int) -> None:
        after, leading = _AMOUNT_AFTER.match(text, end), _AMOUNT_BEFORE.match(text, 0, start)
        self.leads_price = bool(after and _PRICE_MARK.search(after["amount"]))
        self.leads_in_cell = self.leads_price and not after["apart"]
        self.follows_price = bool(leading and _PRICE_MARK.search(leading["amount"]))
        self.leads_number = bool(after and not after["apart"])
        self.follows_number = bool(leading)
        self.beside_price = self.leads_price or self.follows_price
        self.beside_number = self.follows_number or self.leads_number or self.leads_price
        self.whole_text = len(text) <= end - start + 2 and not any(map(str.isalnum, text[:start] + text[end:]))
        self.named = self.whole_text or bool(_CURRENCY_LABEL.match(text, 0, start))
        self.bracketed = bool(_OPENING.match(text, 0, start) and _CLOSING.match(text, end))
        self.ends_cell = bool(_CELL_END.match(text, end))
        self.whole_cell = self.ends_cell and bool(_CELL_START.match(text, 0, start))
        self.after_preposition = bool(_PREPOSITION.match(text, 0, start))
        self.after_total = bool(_TOTAL_LABEL.match(text, 0, start))
        self.is_total = self.leads_in_cell and (self.after_total or (start == 0 and after.end() == len(text)))
        self.leads_count = bool(after and after["amount"].isdigit() and _WORD_AFTER.match(text, after.end()))
        self.ends_range = bool(_RANGE_START.match(text, 0, start))
        self.before_word = bool(_WORD_AFTER.match(text, end))

    def is_by_price(self) -> bool:
        """Whether the number beside it is surely an amount, and no code or size such as SR-1042 or P30."""
        return self.named or self.leads_in_cell or self.follows_price or (self.follows_number and self.ends_cell)

    def is_sign_of_amount(self) -> bool:
        return self.bracketed or self.named or (self.beside_number and not self.leads_count)


def _currencies_of(territories: Iterable[str]) -> set[str]:
    return {code for territory in territories for code in cldr.currencies_of(territory)}


def _home_currencies(language: str) -> set[str]:
    return _currencies_of([cldr.home_territory(language)])


def _sign_codes(token: str) -> frozenset[str]:
    """Give the currencies of a sign such as "$", narrowed by any letters that begin their codes, as in "AU$"."""
    symbols = currency_names.symbols()
    letters, sign = regex.sub(r"\p{Sc}", "", token), regex.sub(r"\p{L}", "", token)
    by_letters = frozenset(code for code in symbols.get(sign, ()) if letters and code.startswith(letters))
    listed = symbols.get(token, frozenset())
    if listed and token in cldr.own_data("en")["currency_symbols"].values():
        return listed
    return listed | by_letters


@cache
def _letter_symbols() -> dict[str, frozenset[str]]:
    """Give the symbols that are made of letters, also in capitals and without accents, as tills and OCR have them."""
    listed = {s: codes for s, codes in currency_names.symbols().items() if not regex.search(r"\p{Sc}", s)}
    variants = {
        variant: codes
        for symbol, codes in listed.items()
        for variant in (symbol.upper(), symbol.capitalize(), fold(symbol).upper(), fold(symbol).capitalize())
        if len(symbol) > 1
    }
    return variants | {fold(symbol): codes for symbol, codes in listed.items() if symbol.islower()} | listed


def _strong_if(condition: bool) -> Strength:
    return "strong" if condition else "weak"


def _code_strength(token: str, around: _Surroundings, expected: bool) -> Strength | None:
    """None if an ISO code is no currency here. It is `expected` if the document's origin suggests it."""
    if token.upper() in _COMMON_WORDS:
        clear = around.named or around.is_total or (around.follows_price and around.ends_cell and token != "KGS")
        likely = expected and (around.beside_number or around.bracketed or around.whole_cell)
        return "strong" if token.isupper() and (clear or likely) else None
    if around.named or around.beside_price:
        return "strong"
    known = expected or cldr.is_international(token.upper())
    if not token.isupper():
        return "strong" if known and around.beside_number else None
    if known or around.bracketed or (not around.before_word and (around.after_preposition or around.after_total)):
        return "strong"
    if around.beside_number:
        return "weak"
    return "weak" if token in currency_names.home_currencies() and not around.before_word else None


def _letter_symbol_strength(
    token: str, codes: frozenset[str], around: _Surroundings, expected: bool
) -> Strength | None:
    """As `_code_strength`, for a symbol such as "RM" or "kr"."""
    if token.capitalize() == currency_names.FRANC_SYMBOL:  # also a weekday, and the start of an account number
        is_price = around.beside_price or around.named or (around.beside_number and not token.isupper())
        return _strong_if(expected) if is_price and not around.ends_range else None
    single = len(token) == 1 and token.isascii()
    if single:  # also a tax class, a size or a unit
        if expected and (around.leads_number or around.named):
            return "strong"
        return "weak" if around.leads_in_cell else None
    if not (around.beside_number or around.bracketed or around.named):
        return None
    if expected:
        return "strong"
    obscure = token.upper() in _COMMON_WORDS or (len(token) == 2 and not codes & currency_names.home_currencies())
    if obscure:
        return "weak" if around.leads_in_cell or around.named else None
    return _strong_if(around.beside_price or around.bracketed or not token.isascii())


def _name_strength(token: str, around: _Surroundings, expected: bool) -> Strength | None:
    """As `_code_strength`, for a name. Units such as "real", "won" and "mark" are common words too."""
    if around.named or " " in token:
        return "strong"
    if around.follows_number and (not around.before_word or len(token) > 5 or expected):
        return _strong_if(expected or not token.isascii() or (around.follows_price and len(token) > 5))
    if expected and (around.leads_price or around.bracketed or around.after_preposition or around.whole_cell):
        return "strong"
    spoken = token.islower() and (expected or len(token) > 5)  # "twenty dollars"
    return "weak" if len(token) > 4 and (spoken or around.leads_in_cell) else None


@cache
def _first_words(language: str) -> frozenset[str]:
    return frozenset(name.partition(" ")[0] for name in currency_names.names(language))


def _longest_name(text: str, match: regex.Match, language: str) -> tuple[str, int]:
    """Give the longest name that begins with a word, and its end."""
    names, first = currency_names.names(language), fold(match[0])
    if first not in _first_words(language):
        return "", 0
    rest = _MORE_WORDS.match(text, match.end())
    words = [first, *map(fold, rest.captures(1) if rest else ())]
    ends = [match.end(), *(rest.ends(1) if rest else ())]
    phrases = [(" ".join(words[: count + 1]), end) for count, end in enumerate(ends)]
    return next(((phrase, end) for phrase, end in reversed(phrases) if phrase in names), ("", 0))


def _scan(text: str, language: str, expected: set[str]) -> Iterator[CurrencyMention]:
    iso_codes, letter_symbols, position = cldr.currency_territories(), _letter_symbols(), 0
    for match in _TOKEN.finditer(text):
        token, (start, end) = match[0], match.span()
        if start < position:
            continue
        key = token.replace(" ", "").rstrip(".")
        strength: Strength | None = None
        if not token.isalpha() and (sign := regex.search(r"\p{Sc}", token)):
            if not (codes := _sign_codes(token)):
                codes, start, end = _sign_codes(sign[0]), start + sign.start(), start + sign.end()
            around = _Surroundings(text, start, end)
            # OCR and text layers give "$" for "§" and "S".
            strength = _strong_if(token != "$" or around.is_sign_of_amount()) if codes else None
        elif token.upper() in iso_codes:
            codes = frozenset([token.upper()])
            strength = _code_strength(token, _Surroundings(text, start, end), bool(codes & expected))
        elif code := currency_names.OTHER_CODES.get(token.upper()):
            codes = frozenset([code])
            strength = _code_strength(code, _Surroundings(text, start, end), code in expected)
        elif (codes := currency_names.abbreviated(key, expected)) and _Surroundings(text, start, end).is_by_price():
            strength = "strong"
        elif codes := letter_symbols.get(key, frozenset()):
            strength = _letter_symbol_strength(key, codes, _Surroundings(text, start, end), bool(codes & expected))
        if strength is None:
            name, end = _longest_name(text, match, language)
            if name:
                codes = currency_names.names(language)[name]
                is_expected = bool(codes & expected) or any(map(cldr.is_international, codes))
                strength = _name_strength(name if " " in name else token, _Surroundings(text, start, end), is_expected)
        if strength is not None:
            position = end
            yield CurrencyMention(start, end, codes, strength == "strong")


def find_mentions(simple_text: str, conventions: Conventions) -> list[CurrencyMention]:
    """Give the spans of a simplified text that stand for currencies, in order."""
    expected = _currencies_of(conventions.territories) | _home_currencies(conventions.language) | conventions.currencies
    return list(_scan(simple_text, conventions.language, expected))


def _choose(codes: frozenset[str], printed: str, conventions: Conventions) -> list[str]:
    """Give the currencies that a shared symbol or name may mean in this document, likeliest first."""
    if len(codes) == 1:
        return list(codes)
    ranked = sorted(sorted(codes), key=currency_names.prominence, reverse=True)
    english = cldr.own_data("en")["currency_symbols"]
    ranked.sort(key=lambda code: (english.get(code) != printed, not cldr.is_international(code)))
    language = conventions.language or "en"
    named, local, mentioned, at_home = (
        [code for code in ranked if code in evidence]
        for evidence in (
            conventions.currencies,
            _currencies_of(conventions.territories),
            _currencies_of(conventions.mentioned_territories),
            _home_currencies(language),
        )
    )
    if named:  # a word such as "kr" may still be the language's own, beside a sum that was converted
        return list(dict.fromkeys(named + (at_home if printed.isalpha() and not conventions.locale else [])))
    if local:  # a bill for export is often in the buyer's dollars
        abroad = [] if conventions.locale else list(filter(cldr.is_international, mentioned))
        return list(dict.fromkeys(local + abroad))
    if at_home:
        return list(dict.fromkeys(at_home + mentioned))
    spoken = _currencies_of(territory for territory, _ in cldr.official_languages().get(language, ()))
    if printed.capitalize() == currency_names.FRANC_SYMBOL:
        rivals = [code for code in ranked if code in spoken and language != "en"]
        return list(dict.fromkeys([currency_names.USUAL_FRANC, *mentioned, *rivals]))
    if cldr.is_international(ranked[0]):  # it is that one, unless the language has dollars of its own
        local_rivals = [code for code in mentioned + ranked if code in spoken and code != ranked[0]]
        return list(dict.fromkeys(local_rivals + ranked[:1] + mentioned))
    if english.get(ranked[0]) == printed:  # the pounds of small territories do not put "£" in doubt
        return ranked[:1] + [code for code in ranked[1:] if code in currency_names.home_currencies()]
    return ranked


def find_currencies(text: str, conventions: Conventions) -> list[Printed[str]]:
    """Give the ISO 4217 code of every currency in the text, in order."""
    simple = simplify_spaces(text)
    mentions = find_mentions(simple, conventions)
    counts = Counter(mention.codes for mention in mentions if mention.strong)
    choices: dict[tuple[frozenset[str], str], list[str]] = {}
    found = []
    for mention in mentions:
        printed, key = text[mention.start : mention.end], (mention.codes, simple[mention.start : mention.end])
        if key not in choices:
            choices[key] = _choose(*key, conventions)
        codes = choices[key]
        doubt = f"{printed} may be {' or '.join(codes[:4])}" if len(codes) > 1 else ""
        if not mention.strong and not counts[mention.codes] and len(printed) <= 3:
            if counts or (conventions.currencies and printed.isalpha()):
                continue  # a tax class or an abbreviation, in a document whose currency is another
            if printed.isalpha() and (len(printed) == 1 or not mention.codes & currency_names.home_currencies()):
                doubt = doubt or f"{printed} may be {codes[0]}, or no currency"
        found.append(Printed(mention.start, mention.end, printed, codes[0], doubt, tuple(codes[1:])))
    return found
