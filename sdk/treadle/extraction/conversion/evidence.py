"""Works out a document's conventions from the caller's locale and from what the document shows."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeVar

import pycld2
import regex
from babel import localedata
from babel.core import get_global

from treadle.extraction.conversion.currencies import find_currencies, find_mentions
from treadle.extraction.conversion.dates import DateCandidate, find_candidates, is_far_ahead, printed_weekday
from treadle.extraction.conversion.locales import cldr
from treadle.extraction.conversion.locales.characters import NO_BREAK_SPACE, simplify_spaces
from treadle.extraction.conversion.locales.conventions import Conventions, DateOrder, check_locale, split_locale
from treadle.extraction.conversion.locales.territories import find_territories, mentioned_territories
from treadle.extraction.conversion.numbers import has_three_decimals, hide_dates_and_times, shown_marks
from treadle.extraction.conversion.printed import Printed

T = TypeVar("T")

_LANGUAGE_SAMPLE = 20_000  # characters
_MIN_LANGUAGE_SAMPLE = 40
# Dishes and street names can pass for the language of a receipt whose labels are English.
_ENGLISH_LABELS = regex.compile(r"(?i)\b(?:thank|tax|cash|receipt|invoice|amount|due|qty|your|please|card)\b")
_AMOUNT = regex.compile(r"(?<![\d.,'])\d++(?:[.,']\d++)++")
# Surely one number with a space in it: the space is a no-break one, or the next group begins with a zero.
_SPACE_GROUP = regex.compile(rf"(?<![\d.,])\d{{1,3}}(?:{NO_BREAK_SPACE}\d{{3}}(?!\d)| 0\d\d[.,]\d\d(?!\d))")


@dataclass(frozen=True, slots=True)
class _Origin:
    """Where a document seems to come from."""

    given: str
    """The caller's locale, if it has a territory."""
    language: str
    """Empty unless it is given or reliably identified."""
    language_given: bool
    territories: frozenset[str]
    international_currencies: frozenset[str]
    possible_currencies: frozenset[str]
    """What shared symbols such as "Rs" and "kr" may stand for."""

    def given_convention(self, convention: Callable[[str], T]) -> T | None:
        if self.given:
            return convention(self.given)
        return self.of_language(convention) if self.language_given else None

    def of_language(self, convention: Callable[[str], T]) -> T | None:
        return cldr.language_convention(self.language, convention) if self.language else None

    def of_territories(self, convention: Callable[[str], T]) -> set[T]:
        return {convention(locale) for locale in map(cldr.main_locale, self.territories) if locale}

    def of_possible_currencies(self, convention: Callable[[str], T]) -> set[T]:
        return {convention(cldr.main_locale(code[:2])) for code in self.possible_currencies}

    def of_currencies(self, convention: Callable[[str], T]) -> set[T]:
        """Give what is usual where the dollar or the euro is at home. It settles nothing, but can raise a doubt."""
        found = set()
        for code in self.international_currencies:
            users = [code[:2]] if cldr.is_territory(code[:2]) else cldr.currency_territories()[code]
            found.add(Counter(convention(cldr.main_locale(user)) for user in users).most_common(1)[0][0])
        return found


def _identify_language(text: str) -> tuple[str, bool]:
    """Give a text's likeliest language, and whether that is reliable."""
    words = " ".join(regex.findall(r"\p{L}[\p{L}\p{M}]*", text[:_LANGUAGE_SAMPLE]))
    for best_effort in (False, True):
        reliable, _, languages = pycld2.detect(words, isPlainText=True, bestEffort=best_effort)
        code = languages[0][1].replace("-", "_")
        code = code if localedata.exists(code) else get_global("language_aliases").get(code, "")
        if code in cldr.official_languages():
            has_enough_text = len(words) >= _MIN_LANGUAGE_SAMPLE or not regex.search(r"\p{Latin}", words)
            mixed = code != "en" and len({label.lower() for label in _ENGLISH_LABELS.findall(words)}) > 1
            return code, reliable and has_enough_text and not best_effort and not mixed and languages[0][2] >= 60
    return "", False


def _given_locale(language: str, territory: str) -> str:
    """Give the CLDR locale to follow. A language that has none for the territory follows the territory's."""
    locale = f"{language}_{territory}"
    return "" if not territory else locale if localedata.exists(locale) else cldr.main_locale(territory) or language


def _decimal_mark(text: str, conventions: Conventions, origin: _Origin) -> Conventions:
    """Add how numbers are written."""
    visible = hide_dates_and_times(text, conventions)
    amounts = _AMOUNT.findall(visible)
    three_decimals = has_three_decimals(conventions.currencies, conventions.territories)
    shown = [shown_marks(amount, three_decimals) for amount in amounts]
    marks = Counter(mark for mark, _ in shown if mark).most_common()
    usual_marks = origin.of_territories(cldr.decimal_mark)
    if not usual_marks and (of_language := origin.of_language(cldr.decimal_mark_unless_apostrophes)):
        usual_marks = {of_language}
    usual_marks = usual_marks or origin.of_possible_currencies(cldr.decimal_mark)
    if origin.language in ("", "en") and not origin.possible_currencies and not origin.territories:
        usual_marks |= origin.of_currencies(cldr.decimal_mark)
        usual_marks = set() if usual_marks == {","} else usual_marks  # the euro is written in both ways

    usually_by_space = origin.given_convention(cldr.groups_by_space) or origin.of_language(cldr.groups_by_space)
    by_space: bool | None = usually_by_space or None
    if _SPACE_GROUP.search(visible):
        by_space = True
    elif any(group for _, group in shown):
        by_space = False
    conventions = replace(conventions, groups_by_space=by_space)

    if given := origin.given_convention(cldr.decimal_mark if origin.given else cldr.decimal_mark_unless_apostrophes):
        return replace(conventions, decimal_mark=given)
    if marks:
        (mark, count), others = marks[0], sum(count for _, count in marks[1:])
        if count < 3 * others:
            return conventions
        # One "14.05" may be a time, or a clause's number.
        weak = count == 1 and bool(usual_marks) and mark not in usual_marks
        return replace(conventions, decimal_mark=mark, decimal_mark_assumed=weak)
    # Several of 25.000 and 7.500, and no cents anywhere, are prices in a currency of large numbers.
    round_marks = Counter(a[-4] for a in set(amounts) if regex.fullmatch(r"[1-9]\d{0,2}[.,]\d00", a)).most_common()
    if len(round_marks) == 1 and round_marks[0][1] >= 3 and not three_decimals:
        usual_marks = {"," if round_marks[0][0] == "." else "."}
    mark = usual_marks.pop() if len(usual_marks) == 1 else ""
    return replace(conventions, decimal_mark=mark, decimal_mark_assumed=True)


def _proven_order(text: str, candidate: DateCandidate, known: set[object], language: str) -> cldr.Order | None:
    """Give the one order that a date can be in: by its digits, by the same day spelt elsewhere, or by its weekday."""
    readings = dict(candidate.by_order)
    year_last = {order: date for order, date in readings.items() if order != "YMD"}
    weekday = printed_weekday(text, candidate, language)
    for orders in (
        [order for order, date in readings.items() if date in known],
        [order for order, date in year_last.items() if date.weekday() == weekday],
        list(year_last),
    ):
        if len(orders) == 1:
            return orders[0]
    return None


@cache
def _order_where(convention: Callable[[str], str], value: str) -> cldr.Order | None:
    """Give the order of day and month that every national locale with some other convention has."""
    orders = {cldr.date_order(locale) for locale, _ in cldr.official_locales() if convention(locale) == value} - {"YMD"}
    return orders.pop() if len(orders) == 1 else None


def _usual_order(separator: str, conventions: Conventions, origin: _Origin) -> DateOrder:
    """Give the order that the notation, the language and the territories suggest."""
    of_territories = origin.of_territories(cldr.date_order)
    of_language = origin.of_language(cldr.date_order)
    if not of_territories and origin.language and cldr.date_order(origin.language) == "YMD":
        of_territories = {"YMD"}
    if of_language and of_language != "YMD" and (of_language in of_territories or not of_territories):
        return DateOrder(of_language, is_certain=True)
    hints = of_territories | origin.of_currencies(cldr.date_order)
    if not of_territories:
        hints |= origin.of_possible_currencies(cldr.date_order) & {"YMD"}
    of_notation = _order_where(cldr.date_separator, separator)
    if conventions.decimal_mark == "," and not conventions.decimal_mark_assumed:
        of_notation = of_notation or _order_where(cldr.decimal_mark, ",")
    if of_notation:
        agrees = of_notation in of_territories or hints <= {of_notation}
        return DateOrder(of_notation, is_certain=agrees, maybe_year_first=not agrees and "YMD" in hints)
    if len(hints) == 1 and of_territories and "YMD" not in hints and of_language in (None, *hints):
        return DateOrder(hints.pop(), is_certain=True)
    leaning = (of_territories - {"YMD"}) or hints
    month_first = "MDY" in leaning and ("DMY" not in leaning or "MDY" in origin.of_currencies(cldr.date_order))
    return DateOrder("MDY" if month_first or of_language == "YMD" else "DMY", maybe_year_first="YMD" in hints)


def _date_order(
    separator: str, proofs: Iterable[tuple[cldr.Order, bool]], default: DateOrder, origin: _Origin
) -> DateOrder:
    """Give the order of dates with a separator. Each proof is an order, and whether its date has a full year."""
    given = origin.given_convention(cldr.date_order)
    if not given and origin.language_given:  # a few small territories do not outweigh the caller; most of them do
        given = cldr.language_convention(origin.language, cldr.date_order, share=1 / 3)
    if given and given != "YMD":
        return DateOrder(given, is_certain=True, given=True)
    proofs = list(proofs)
    proven = Counter(order for order, _ in proofs)
    year_first = bool(proven.pop("YMD", 0)) or origin.of_language(cldr.date_order) == "YMD"
    if given:
        year_first = year_first or cldr.date_separator(origin.given or origin.language) == separator
        default = replace(default, maybe_year_first=True)
    if year_first or default.maybe_year_first:  # 24/03/05 then proves nothing
        proven = Counter(order for order, full_year in proofs if full_year)
    if not proven:
        return replace(default, year_first=year_first)
    order = max(proven, key=lambda name: (proven[name], name == default.likeliest))
    # Three pairs of digits may be a code, and do not outweigh the territory.
    outweighed = default.is_certain and default.likeliest != order and not any(full_year for _, full_year in proofs)
    return DateOrder(order, is_certain=len(proven) == 1 and not outweighed, year_first=year_first)


def _date_orders(simple: str, conventions: Conventions, origin: _Origin) -> dict[str, DateOrder]:
    candidates = find_candidates(simple, conventions)
    known: set[object] = {candidate.dates[0] for candidate in candidates if len(candidate.dates) == 1}
    proven = [(c, _proven_order(simple, c, known, conventions.language)) for c in candidates if c.by_order]
    # A date far ahead may be of another calendar, with an order of its own, so it settles nothing by itself.
    near = [(c, order) for c, order in proven if not all(is_far_ahead(date) for _, date in c.by_order)]
    orders = {}
    for separator in "./- ":
        default = _usual_order(separator, conventions, origin)
        by_all, by_near = (
            _date_order(
                separator, [(o, c.full_year) for c, o in dates if o and c.separator == separator], default, origin
            )
            for dates in (proven, near)
        )
        is_certain = by_all.is_certain and by_near.is_certain and by_all.likeliest == by_near.likeliest
        orders[separator] = replace(by_all, is_certain=is_certain)
    return orders


def _currencies(simple: str, conventions: Conventions) -> tuple[frozenset[str], list[Printed[str]]]:
    """Give the currencies that are printed unambiguously, and the readings of all that count as evidence."""
    strong = {mention.start: mention.codes for mention in find_mentions(simple, conventions) if mention.strong}
    unambiguous = frozenset(code for codes in strong.values() if len(codes) == 1 for code in codes)
    read = find_currencies(simple, replace(conventions, currencies=unambiguous))
    return unambiguous, [currency for currency in read if currency.start in strong]


def conventions_of(text: str, locale: str | None = None) -> Conventions:
    """Give the conventions of a document: those of `locale` if it is given, and otherwise those that the text shows."""
    simple = simplify_spaces(text)
    language, territory = split_locale(locale) if locale is not None else ("", "")
    given, reliable = _given_locale(language, territory), True
    if not language:
        language, reliable = _identify_language(simple)
    territories = {territory} if territory else find_territories(simple, language, reliable)
    conventions = Conventions(locale and check_locale(locale), language, reliable, frozenset(territories))

    unambiguous, read = _currencies(simple, conventions)
    currencies = {currency.value for currency in read if not currency.doubt}
    shared = [currency for currency in read if currency.doubt and not cldr.is_international(currency.value)]
    # An English document is not taken to be from where one of a symbol's less likely currencies is used.
    possible = frozenset(code for c in shared for code in (c.value, *(() if language == "en" else c.alternatives)))
    international = frozenset(filter(cldr.is_international, currencies))
    if not territory:
        for code in currencies - international:  # an ISO 4217 code begins with its issuer's, if there is just one
            territories.update([code[:2]] if cldr.is_territory(code[:2]) else cldr.currency_territories()[code])
    origin = _Origin(
        given, language if reliable else "", locale is not None, frozenset(territories), international, possible
    )
    conventions = replace(conventions, territories=origin.territories, currencies=unambiguous)
    conventions = _decimal_mark(text, conventions, origin)
    mentioned = frozenset(mentioned_territories(simple, language))
    return replace(conventions, date_orders=_date_orders(simple, conventions, origin), mentioned_territories=mentioned)
