"""Finds the territories that a document shows: in phone numbers, domains, account numbers and addresses."""

from collections.abc import Iterator
from functools import cache
from itertools import islice

import phonenumbers
import regex
from babel.core import get_global

from treadle.extraction.conversion import cldr
from treadle.extraction.conversion.characters import fold

_MAX_PHONES = 12  # each is checked against numbering plans, which is slow, and the parties' numbers come first
_PHONE = regex.compile(
    r"(?<![\w.,/-])(?:(?P<label>(?i:tel|phone|ph|fax|mob|call)\p{L}{0,6}(?i:\.? ?no)?[ .:|]{0,5})|(?=\(?\+|\(\d{2,4}\) ?\d|\d{3}[.-]\d{3}[.-]\d{4}))"
    r"(?P<number>\(?\+? ?\d(?:[ ().-]{0,3}\d){6,14})"
)
_DOMAIN = regex.compile(r"(?i)(?:\w@|www\.|https?://)(?:[a-z0-9-]{1,63}\.){1,5}(?P<top>[a-z]{2})(?![\w-]|\.\w)")
_SOLD_WORLDWIDE = frozenset("ai cc co fm gg io ly me sh so to tv ws".split())
_ACCOUNT = regex.compile(
    r"(?:IBAN[ .:|]{0,5}(?P<code>[A-Z]{2}) ?\d\d"
    r"|\b(?i:VAT|TVA|USt|UID|IVA|BTW|MwSt|NIF|NIP)[^\n\d]{0,25}?\b(?P<code>(?!NO|ID|NR)[A-Z]{2})[UE]?[ -]?\d[\d .]{7})"
)
_BARE_IBAN = regex.compile(r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){2,7}(?: ?[A-Z\d]{1,3})?\b")
_POSTCODE = regex.compile(r"(?<![\d.,#/-])\d{4,6}(?![.,/-]?\d)")
_WORDS = regex.compile(r"[\p{L}\p{M}.']+")
_NOT_A_PLACE = regex.compile(r"\d[.,]\d\d\b|(?i:\b(?:made in|origin))")


def _digit_groups(number: str) -> list[str]:
    return list(regex.findall(r"\d+", number))


def _parse_phone(number: str, territory: str | None) -> phonenumbers.PhoneNumber | None:
    try:
        return phonenumbers.parse(number, territory)
    except phonenumbers.NumberParseException:
        return None


def _as_national(number: str, territory: str) -> str | None:
    """Give a number's territory, if it is valid when dialled in this one and is grouped as is usual there."""
    phone = _parse_phone(number, territory)
    if not phone or not phonenumbers.is_possible_number(phone):
        return None
    usual = _digit_groups(phonenumbers.format_number(phone, phonenumbers.PhoneNumberFormat.NATIONAL))
    printed = _digit_groups(number)
    if len(usual) < 3 or printed not in (usual, [str(phone.country_code), *usual]):
        return None
    return phonenumbers.region_code_for_number(phone) if phonenumbers.is_valid_number(phone) else None


def _phones(text: str, language: str) -> Iterator[str | None]:
    for match in islice(_PHONE.finditer(text), _MAX_PHONES):
        number = regex.sub(r"^\(?00", "+", match["number"])
        if "+" in number:
            phone = None if regex.match(r"\+ ?\d+\.\d\d(?![\d.])", number) else _parse_phone(number, None)
            if phone and phonenumbers.is_possible_number(phone):
                yield phonenumbers.region_code_for_number(phone) or phonenumbers.region_code_for_country_code(
                    phone.country_code or 0
                )
        elif territory := _as_national(number, cldr.home_territory(language or "en")):
            yield territory
        elif match["label"] and sum(map(str.isdigit, number)) > 10:  # international, but with no plus
            phone = _parse_phone(f"+{number}", None)
            if phone and phonenumbers.is_valid_number(phone):
                yield phonenumbers.region_code_for_number(phone)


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
    tables = [cldr.own_data(own)["own_territories"] for own in cldr.official_languages()]
    tables += [cldr.names(language, "territories"), cldr.names("en", "territories")]
    names = {_key(name): code for table in tables for code, name in table.items() if cldr.is_territory(code)}
    for alias, codes in get_global("territory_aliases").items():
        if alias.isalpha() and len(codes) == 1 and _key(alias) == _initials(codes[0], len(alias)):
            names[_key(alias)] = codes[0]
    return names


def _initials(territory: str, length: int) -> str:
    """Give the initials of a name of several words, completed from the three-letter code, as people write them."""
    words = _key(cldr.names("en", "territories").get(territory, "")).split()
    initials = "".join(word[0] for word in words)
    if len(words) == 2 and length == 3 and initials == territory.lower():
        aliases = get_global("territory_aliases").items()
        return next((a.lower() for a, codes in aliases if list(codes) == [territory] and a.startswith(territory)), "")
    return initials if len(words) > 1 else ""


@cache
def _cities() -> dict[str, str]:
    """Give the territory of each city that a time zone is named after."""
    zones = get_global("zone_territories").items()
    return {_key(zone.rpartition("/")[2].replace("_", " ")): code for zone, code in zones if "/" in zone}


def _addresses(text: str, language: str) -> Iterator[str | None]:
    """Give the territories that are named where an address has them, and not as goods are: "Turkey 5.99"."""
    names = _territory_names(language)
    for line in text.splitlines():
        if _NOT_A_PLACE.search(line):
            continue
        for cell in line.split("|"):
            has_postcode = bool(_POSTCODE.search(cell))
            for part in regex.split(r"[,:·•]| - ", cell):
                words = _key(part).split()
                if not words or (not has_postcode and any(map(str.isdigit, part))):
                    continue
                after_postcode = bool(regex.match(r" ?\d{4,6} \p{L}", part))
                if after_postcode:
                    yield _cities().get(" ".join(words))
                # In "Selangor Malaysia" the name ends the part. "New Jersey" and "New Mexico" are other places.
                starts = range(max(len(words) - 4, 0), len(words)) if has_postcode else [0]
                endings = (" ".join(words[i:]) for i in starts if not i or words[i - 1] != "new")
                yield next((names[ending] for ending in endings if ending in names), None)


def find_territories(simple_text: str, language: str) -> set[str]:
    """Give the codes of the territories that a simplified text shows by other means than its currency."""
    found = [
        *_phones(simple_text, language),
        *_domains(simple_text),
        *_accounts(simple_text),
        *_addresses(simple_text, language),
    ]
    return {code for code in found if code and cldr.is_territory(code) and cldr.main_locale(code)}
