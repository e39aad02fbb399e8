"""Carries an example's labelled names, addresses and order of day and month over to a document that prints them alike.

A small model does not reliably follow an example, so without this a person would make the same correction on every
document of a firm.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from rapidfuzz import fuzz

from treadle.extraction.conversion import Conventions, conventions_of
from treadle.extraction.conversion.locales.cldr import Order
from treadle.extraction.conversion.locales.conventions import DateOrder
from treadle.extraction.examples.choice import ShownExample
from treadle.extraction.grounding.text_search import TextSearch, letters
from treadle.extraction.parts.merging import DIFFERENT_VALUES
from treadle.extraction.record import Record
from treadle.extraction.schema.fields import Field, ObjectField, ScalarField
from treadle.extraction.schema.pointers import KeyPath, join_pointer, value_at
from treadle.extraction.schema.roles import is_buyers, role_of
from treadle.extraction.sources import SourceText, Span
from treadle.extraction.values import is_valid

SURROUNDING_CHARACTERS = 120  # on each side of a value
MIN_SIMILARITY = 70  # percent of their letters, which allows for misreadings and a changed word or two
FEW_LETTERS = 20  # so few, such as a logo's above a name, say nothing about the layout
ADJOINING_LETTERS = 30  # on each side of a value: its caption, or the start of the next line
MIN_SIMILARITY_ELSEWHERE = 85  # percent, at which those letters count as printed in another place
MIN_GAIN = 12  # by which they must fit better there; a word of four letters in between is enough

_Surroundings = tuple[str, str]  # the letters before and after a value


class _Match(NamedTuple):
    """A labelled value that the document prints where the example does."""

    label: str
    span: Span  # in the document
    example: ShownExample
    is_issuers: bool


class KnownParties:
    """What the examples' labels say about one document."""

    def __init__(self, examples: Sequence[ShownExample], root: Field | None, source_text: SourceText) -> None:
        self._source_text, self._fields = source_text, dict(_scalar_fields(root))
        self._matches: dict[KeyPath, list[_Match]] = defaultdict(list)
        search = TextSearch(source_text.text)
        for path, field in self._fields.items():
            name = ".".join(path)
            if field.kind != "text" or role_of(name, field.description) not in ("party", "address"):
                continue
            for example in examples:
                label = value_at(example.label, path)
                is_usable = isinstance(label, str) and is_valid(field, label)
                if is_usable and (span := _same_place(label, example.text, search, source_text.text)):
                    self._matches[path].append(_Match(label, span, example, not is_buyers(name, field.description)))

    def conventions(self, locale: str | None) -> Conventions | str | None:
        """The document's conventions, with the order of day and month that its issuer's labelled dates show."""
        orders: dict[str, set[Order]] = defaultdict(set)
        dates = [path for path, field in self._fields.items() if field.kind == "date"]
        for example in (match.example for matches in self._matches.values() for match in matches if match.is_issuers):
            for path in dates:
                for separator, order in _printed_orders(value_at(example.label, path), example.text):
                    orders[separator].add(order)
        if not orders:
            return locale
        conventions = conventions_of(self._source_text.text, locale)
        learnt = {mark: DateOrder(found.pop(), is_certain=True) for mark, found in orders.items() if len(found) == 1}
        proven = {
            mark: order for mark, order in conventions.date_orders.items() if order.is_certain or order.year_first
        }
        return replace(conventions, date_orders={**conventions.date_orders, **learnt, **proven})

    def correct(self, record: Record, is_allowed: Callable[[Any], bool]) -> None:
        """Give each known name and address its label, which needs no review, if the schema then allows the data."""
        for path, (match, *others) in self._matches.items():
            parent = value_at(record.data, path[:-1])
            if not isinstance(parent, dict) or any(letters(other.label) != letters(match.label) for other in others):
                continue
            # A value that the example does not print is one that its label was not chosen against.
            given = parent.get(path[-1])
            is_rival = given and letters(str(given)) != letters(match.label)
            if is_rival and not TextSearch(match.example.text).exact(str(given)):
                continue
            pointer = join_pointer(path)
            if DIFFERENT_VALUES in record.review.get(pointer, ""):  # a later part may be another party's
                continue
            if not is_allowed(_with_value(record.data, path, match.label)):
                continue
            parent[path[-1]] = match.label
            record.sources[pointer] = self._source_text.sources([match.span])
            record.confidence[pointer] = 1.0
            record.review.pop(pointer, None)


def _with_value(data: Any, path: KeyPath, value: str) -> Any:
    return {**data, path[0]: _with_value(data.get(path[0]), path[1:], value)} if path else value


def _scalar_fields(field: Field | None, path: KeyPath = ()) -> Iterator[tuple[KeyPath, ScalarField]]:
    """Those outside lists, by their paths."""
    if isinstance(field, ScalarField) and path:
        yield path, field
    elif isinstance(field, ObjectField):
        for key, child in field.properties.items():
            yield from _scalar_fields(child, (*path, key))


def _same_place(label: str, example_text: str, search: TextSearch, text: str) -> Span | None:
    """Where the document prints a label's value among the same words as the example does."""
    in_example = TextSearch(example_text)
    if not (places := in_example.exact(label) or list(filter(None, [in_example.similar(label)]))):
        return None
    expected, found = [_surroundings(example_text, place) for place in places], dict[_Surroundings, Span]()
    for place in search.exact(label) or search.exact(example_text[places[0].start : places[0].end]):
        found.setdefault(_surroundings(text, place), place)
    alike = (span for wanted in expected for other, span in found.items() if all(map(_is_alike, wanted, other)))
    span = next(alike, None)
    return None if span is None or _has_moved(expected, found, text) else span


def _has_moved(expected: Collection[_Surroundings], found: Collection[_Surroundings], text: str) -> bool:
    """Whether words that adjoin the value in the example adjoin something else in the document.

    Its surroundings as a whole stay alike when two addresses change places, or when a list of all branches has it.
    """
    words = cache(partial(_words_only, text))
    for side, nearest in enumerate((slice(-ADJOINING_LETTERS, None), slice(ADJOINING_LETTERS))):
        for adjoining in {sides[side][nearest] for sides in expected if len(sides[side]) >= FEW_LETTERS}:
            beside_value = max(fuzz.ratio(adjoining, sides[side][nearest]) for sides in found)
            needed = max(beside_value + MIN_GAIN, MIN_SIMILARITY_ELSEWHERE)
            if needed <= 100 and fuzz.partial_ratio(adjoining, words(), score_cutoff=needed):
                return True
    return False


def _surroundings(text: str, span: Span) -> _Surroundings:
    before = text[max(span.start - SURROUNDING_CHARACTERS, 0) : span.start]
    return _words_only(before), _words_only(text[span.end : span.end + SURROUNDING_CHARACTERS])


def _words_only(text: str) -> str:
    """Its letters. Numbers differ from one document to the next."""
    return "".join(filter(str.isalpha, letters(text)))


def _is_alike(first: str, second: str) -> bool:
    is_edge = not (first and second) and max(len(first), len(second)) < FEW_LETTERS
    return is_edge or fuzz.ratio(first, second) >= MIN_SIMILARITY


def _printed_orders(label: Any, text: str) -> Iterator[tuple[str, Order]]:
    """The separator and the order of each all-digit spelling of a labelled date in the text."""
    if not (iso := re.fullmatch(r"(\d\d)(\d\d)-0?(\d\d?)-0?(\d\d?)", str(label))):
        return
    century, year, month, day = iso.groups()
    spellings: dict[Order, tuple[str, str]] = {"DMY": (day, month), "MDY": (month, day)}
    # 24/03/24 may as well begin with its year.
    printed_year = f"{century}{year}" if int(day) == int(year) else f"(?:{century})?{year}"
    for order, (first, second) in spellings.items() if day != month else ():
        for found in re.finditer(rf"(?<!\d)0?{first}([./-])0?{second}\1{printed_year}(?!\d)", text):
            yield found[1], order
