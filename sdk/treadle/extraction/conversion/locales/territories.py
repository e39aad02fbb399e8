"""Finds the territories that a document shows: in phone numbers, domains, account numbers and addresses."""

from collections.abc import Iterator
from functools import cache
from itertools import islice

import phonenumbers
import regex
from babel.core import get_global

from treadle.extraction.conversion.locales import cldr
from treadle.extraction.conversion.locales.characters import fold

_MAX_PHONES = 12  # each is checked against numbering plans, which is slow, and the parties' numbers come first
# A number after a label such as "Tel:", or in a form that only telephone numbers have.
_PHONE = regex.compile(
    r"(?<![\w.,/-])(?:(?P<label>(?i:t[eé]l|phone|ph|fax|mob|call)\p{L}{0,6}(?i:\.? ?no)?[ .:|]{0,6})"
    r"|(?=\(?\+|\(\d{2,4}\) ?\d|\d{3}[.-]\d{3}[.-]\d{4}))"
    r"(?P<number>\(?\+? ?\d(?:[ ().-]{0,3}\d){6,14})"
)
_SIGNED_AMOUNT = regex.compile(r"\+ ?\d+\.\d\d(?![\d.])")  # + 12.50 has no country's prefix
_DOMAIN = regex.compile(r"(?i)(?:\w@|www\.|https?://)(?:[a-z0-9-]{1,63}\.){1,5}(?P<top>[a-z]{2})(?![\w-]|\.\w)")
_SOLD_WORLDWIDE = frozenset("ai cc co fm gg io ly me sh so to tv ws".split())  # domains that say nothing of a country
# The country's code at the start of a labelled IBAN or VAT number.
_ACCOUNT = regex.compile(
    r"(?:IBAN[ .:|]{0,5}(?P<code>[A-Z]{2}) ?\d\d"
    r"|\b(?i:VAT|TVA|USt|UID|IVA|BTW|MwSt|NIF|NIP)[^\n\d]{0,25}?\b(?P<code>(?!NO|ID|NR)[A-Z]{2})[UE]?[ -]?\d[\d .]{6})"
)
_BARE_IBAN = regex.compile(r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){2,7}(?: ?[A-Z\d]{1,3})?\b")
_POSTCODE = regex.compile(r"(?<![\d.,#/-])\d{4,6}(?:-\d{3,4})?(?![.,/-]?\d)")
_ADDRESS_PARTS = regex.compile(r"[,:·•]| - ")
_POSTCODE_FIRST = regex.compile(r" ?\d{4,6} \p{L}")
_WORDS = regex.compile(r"[\p{L}\p{M}.']+")
_AMOUNT = regex.compile(r"\d[.,]\d\d\b")
_ORIGIN_OF_GOODS = regex.compile(r"(?i)\b(?:made in|origin)")
_MAX_NAME_WORDS = 4


def _digit_groups(number: str) -> list[str]:
    return list(regex.findall(r"\d+", number))


def _parse_phone(number: str, territory: str | None) -> phonenumbers.PhoneNumber | None:
    try:
        return phonenumbers.parse(number, territory)
    except phonenumbers.NumberParseException:
        return None


def _as_national(number: str, territory: str) -> Iterator[str | None]:
    """Give a number's territory, if it is valid when dialled in this one and is written as is usual there."""
    phone = _parse_phone(number, territory)
    if phone and phonenumbers.is_valid_number(phone):
        standard = phonenumbers.format_number(phone, phonenumbers.PhoneNumberFormat.NATIONAL)
        groups = _digit_groups(standard)
        spellings = [standard, standard.replace(") ", ")"), "-".join(groups), ".".join(groups)]
        if len(groups) >= 3 and number.strip().removeprefix(f"{phone.country_code}-") in spellings:
            yield phonenumbers.region_code_for_number(phone)


def _as_international(number: str) -> Iterator[str | None]:
    """Give the territory of a number whose plus was left out, if it is valid and its area code stands apart."""
    phone = _parse_phone(f"+{number}", None)
    if phone and phonenumbers.is_valid_number(phone):
        standard = _digit_groups(phonenumbers.format_number(phone, phonenumbers.PhoneNumberFormat.INTERNATIONAL))
        if _digit_groups(number)[0] in (standard[0], standard[0] + standard[1]) and len(standard) > 2:
            yield phonenumbers.region_code_for_number(phone)


def _phones(text: str, language: str) -> Iterator[str | None]:
    for match in islice(_PHONE.finditer(text), _MAX_PHONES):
        number = regex.sub(r"^\(?00", "+", match["number"])
        if "+" not in number:
            national = list(_as_national(number, cldr.home_territory(language)))
            yield from national
            if match["label"] and not (national and "(" in number):
                yield from _as_international(number)
        elif not _SIGNED_AMOUNT.match(number):
            phone = _parse_phone(number, None)
            if phone and phone.country_code and phonenumbers.is_possible_number(phone):
                main_territory = phonenumbers.region_code_for_country_code(phone.country_code)
                yield phonenumbers.region_code_for_number(phone) or main_territory


def _domains(text: str) -> Iterator[str]:
    for match in _DOMAIN.finditer(text):
        if match["top"].lower() not in _SOLD_WORLDWIDE or ".com." in match[0].lower():
            code = match["top"].upper()
            yield code if cldr.is_territory(code) else get_global("territory_aliases").get(code, [""])[0]


def _accounts(text: str) -> Iterator[str]:
    yield from (match["code"] for match in _ACCOUNT.finditer(text))
    for printed in _BARE_IBAN.findall(text):
        iban = printed.replace(" ", "")
        if len(iban) >= 15 and int("".join(str(int(c, 36)) for c in iban[4:] + iban[:4])) % 97 == 1:
            yield iban[:2]


def _key(name: str) -> str:
    return " ".join(_WORDS.findall(fold(name).replace("&", "and")))


@cache
def _territory_names(language: str) -> dict[str, str]:
    """Give the territory of each name: in a language, in English, and in the territory's own languages."""
    tables = [cldr.own_data(official)["own_territories"] for official in cldr.official_languages()]
    tables += [cldr.names(language, "territories"), cldr.names("en", "territories")]
    return {_key(name): code for table in tables for code, name in table.items() if cldr.is_territory(code)}


@cache
def _abbreviations() -> dict[str, str]:
    """Give the territory of each code that is also the initials of its name, or begins with them: UK, US, USA."""
    codes = {alias: codes[0] for alias, codes in get_global("territory_aliases").items() if len(codes) == 1}
    codes |= {code: code for code in codes.values()}
    names = cldr.names("en", "territories")
    initials = {code: "".join(filter(str.isupper, name)) for code, name in names.items()}
    return {short: code for short, code in codes.items() if short.isalpha() and short[:2] == initials.get(code)}


@cache
def _cities() -> dict[str, str]:
    """Give the territory of each city that a time zone is named after."""
    zones = get_global("zone_territories").items()
    return {_key(zone.rpartition("/")[2].replace("_", " ")): code for zone, code in zones if "/" in zone}


def _named(line: str, names: dict[str, str]) -> Iterator[tuple[int, str]]:
    """Give the territory of each of the names in a line, with the number of words before it."""
    words = _key(line).split()
    for start in range(len(words)):
        if not start or words[start - 1] != "new":
            phrases = (" ".join(words[start : start + count]) for count in range(1, _MAX_NAME_WORDS + 1))
            yield from ((start, names[phrase]) for phrase in phrases if phrase in names)


def _after_own_city(line: str, language: str) -> Iterator[str]:
    """Give the territories that closely follow one of their cities, which is an address wherever it stands."""
    cities = set(_named(line, _cities()))
    for start, code in _named(line, _territory_names(language)) if cities else ():
        if any((start - distance, code) in cities for distance in range(1, _MAX_NAME_WORDS + 1)):
            yield code


def mentioned_territories(simple_text: str, language: str) -> set[str]:
    """Give the territories whose name or large city is printed anywhere, but as the origin of goods."""
    lines = [line for line in set(simple_text.splitlines()) if not _ORIGIN_OF_GOODS.search(line)]
    tables = (_territory_names(language), _cities())
    return {code for line in lines for names in tables for _, code in _named(line, names)}


def _addresses(text: str, language: str) -> Iterator[str | None]:
    """Give the territories that are named where an address has them, and not as goods are: "Turkey 5.99"."""
    names = _territory_names(language)
    for line in text.splitlines():
        if _ORIGIN_OF_GOODS.search(line):
            continue
        yield from _after_own_city(line, language)
        if _AMOUNT.search(line):
            continue
        for cell in line.split("|"):
            has_postcode = bool(_POSTCODE.search(cell))
            *_, last = parts = _ADDRESS_PARTS.split(cell)
            last_word = last.strip().rpartition(" ")[2].replace(".", "")
            ends_address = has_postcode and (len(last_word) == 3 or last.strip() == last_word)
            if ends_address or line.strip() == last.strip() == last_word:
                yield _abbreviations().get(last_word)
            for part in parts:
                words = _key(part).split()
                if not words or (not has_postcode and any(map(str.isdigit, part))):
                    continue
                if _POSTCODE_FIRST.match(part):
                    yield _cities().get(" ".join(words))
                # A name may end the part, after a town. But New Jersey is not in Jersey.
                starts = range(max(len(words) - _MAX_NAME_WORDS, 0), len(words)) if has_postcode else range(1)
                endings = (" ".join(words[i:]) for i in starts if not i or words[i - 1] != "new")
                yield next((names[ending] for ending in endings if ending in names), None)


def find_territories(simple_text: str, language: str, language_reliable: bool) -> set[str]:
    """Give the codes of the territories that a simplified text shows by other means than its currency."""
    found = [
        *_phones(simple_text, language if language_reliable else "en"),
        *_domains(simple_text),
        *_accounts(simple_text),
        *_addresses(simple_text, language),
    ]
    return {code for code in found if code and cldr.is_territory(code) and cldr.main_locale(code)}
