"""Whether an extracted value equals its label."""

import json
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, timedelta
from functools import cache, cached_property
from typing import Any

from treadle.extraction.conversion import Conventions, Printed, conventions_of, find_dates, find_numbers
from treadle_types.errors import RequestError

SPREADSHEET_EPOCH = date(1899, 12, 30)  # a date in a cell with no format shows as the days since then

_DAY_NUMBER = re.compile(r"\d{5}")  # a date in a cell that lost its format
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_WORD = re.compile(r"[^\W\d_]{4}")  # longer than a currency's code


class ValueMatcher:
    """Compares values with labels, which may spell numbers and dates as a spreadsheet saved them.

    Args:
        texts: All the labels' strings, which show how they write numbers and dates.
        locale: How they write them, where that is known.
    """

    def __init__(self, texts: Iterable[str], locale: str | None = None) -> None:
        self._texts, self._locale = texts, locale
        self._read = cache(self._whole_reading)

    def matches(self, value: Any, label: Any) -> bool:
        """Raises `RequestError` if the answer depends on how an ambiguous label is read."""
        if is_choice(label):
            return any(self.matches(value, option) for option in label["any_of"])
        if is_absent(value) or is_absent(label) or isinstance(value, dict | list):
            return is_absent(value) and is_absent(label)
        if isinstance(value, bool) or isinstance(label, bool):
            return normalized(value) == normalized(label)
        if isinstance(value, str) and _ISO_DATE.fullmatch(value) and _DAY_NUMBER.fullmatch(str(label)):
            return value == (SPREADSHEET_EPOCH + timedelta(int(label))).isoformat()
        if isinstance(value, str) and not isinstance(label, str):  # a Decimal field is written as text
            return bool(_JSON_NUMBER.fullmatch(value)) and _is_same_number(json.loads(value), label)
        if not isinstance(label, str):
            return _is_same_number(value, label)
        if not isinstance(value, str) or ("." in value and _JSON_NUMBER.fullmatch(value) and value != label):
            return self._matches_number(json.loads(value) if isinstance(value, str) else value, label)
        if _ISO_DATE.fullmatch(value) and not _ISO_DATE.fullmatch(label) and (day := self._read(find_dates, label)):
            return _is_among_readings(day, lambda reading: date.isoformat(reading) == value)
        return normalized(value) == normalized(label)

    def _matches_number(self, value: float, label: str) -> bool:
        number = None if _WORD.search(label) else self._read(find_numbers, label)
        if _JSON_NUMBER.fullmatch(label) and (number is None or number.doubt):  # as `treadle extract` writes it
            return _is_same_number(value, json.loads(label))
        return number is not None and _is_among_readings(number, lambda reading: _is_same_number(value, reading))

    def _whole_reading(self, find: Callable[..., Sequence[Printed[Any]]], label: str) -> Printed[Any] | None:
        """The date or number that holds all of a label's digits."""
        found = next(iter(find(label, self._conventions)), None)
        return found if found and not re.search(r"\d", label[: found.start] + label[found.end :]) else None

    @cached_property
    def _conventions(self) -> Conventions:
        return conventions_of("\n".join(self._texts), self._locale)


def is_choice(label: Any) -> bool:
    """Whether a label is `{"any_of": [...]}`, which allows each of several values."""
    return isinstance(label, Mapping) and label.keys() == {"any_of"} and isinstance(label["any_of"], list)


def is_absent(value: Any) -> bool:
    return value is None or value in ("", [], {})


def normalized(value: Any) -> str:
    """Text without its letter case and spacing."""
    return "".join(unicodedata.normalize("NFKC", str(value)).casefold().split())


def _is_same_number(first: Any, second: Any) -> bool:
    if isinstance(first, int):
        return bool(first == second)
    # A spreadsheet keeps 15 digits of a fraction. Whole numbers may be codes, and must be exact.
    return abs(second) <= sys.float_info.max and math.isclose(first, second, rel_tol=1e-14)


def _is_among_readings(printed: Printed[Any], is_same: Callable[[Any], bool]) -> bool:
    if printed.alternatives and printed.doubt and any(map(is_same, (printed.value, *printed.alternatives))):
        raise RequestError(f"{printed.doubt}; give the labels' --locale")
    return is_same(printed.value)
