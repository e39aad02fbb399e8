"""How a document writes its dates and numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from babel import localedata
from babel.core import get_global, parse_locale

from treadle.extraction.conversion.locales import cldr
from treadle_types.errors import RequestError


@dataclass(frozen=True, slots=True)
class DateOrder:
    """How to read an all-digit date that does not begin with a four-digit year."""

    likeliest: cldr.Order = "DMY"
    """Day or month first."""
    is_certain: bool = False
    given: bool = False
    """The caller's locale settled it."""
    year_first: bool = False
    """A date such as 24/03/05 is known to begin with its year."""
    maybe_year_first: bool = False


@dataclass(frozen=True, slots=True)
class Conventions:
    """What the caller's locale says, or else what the document shows. `conventions_of` makes it."""

    locale: str | None = None
    language: str = ""
    """The document's likeliest language, or empty."""
    language_reliable: bool = False
    territories: frozenset[str] = frozenset()
    """The locale's territory, or else all that the document shows."""
    mentioned_territories: frozenset[str] = frozenset()
    """Those that are named anywhere, perhaps as goods are. They can only put a shared symbol in doubt."""
    currencies: frozenset[str] = frozenset()
    """Those that the document prints in a way that can mean no other."""
    date_orders: Mapping[str, DateOrder] = field(default_factory=dict)
    """By the separator of a date's parts."""
    decimal_mark: str = ""
    """A point or a comma, or empty if unknown."""
    decimal_mark_assumed: bool = False
    """The mark is that of the language or territory, and no number in the document confirms it."""
    groups_by_space: bool | None = None
    """Whether thousands are set apart by spaces, if that is known."""


def split_locale(locale: str) -> tuple[str, str]:
    """Give a locale's language, with its script if it names one, and its territory or an empty string."""
    try:
        language, territory, script = parse_locale(locale.replace("-", "_"))[:3]
    except (ValueError, AttributeError):
        language, territory, script = "", None, None
    if not localedata.exists(language):
        language = get_global("language_aliases").get(language, "")
    language = f"{language}_{script}" if script else language
    known_territory = not territory or cldr.is_territory(territory) or localedata.exists(f"{language}_{territory}")
    if language in ("", "root") or not localedata.exists(language) or not known_territory:
        raise RequestError(f"locale {locale!r:.40} is not known: give a language and a territory, such as 'de-DE'")
    return language, territory or ""


def check_locale(locale: str) -> str:
    """Give a locale in its standard spelling, such as "de-DE" for "de_de". Raises `RequestError` if it is unknown."""
    return "_".join(filter(None, split_locale(locale))).replace("_", "-")
