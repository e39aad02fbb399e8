"""Gives a table's cells their fields' types, and tells a person's edit from a spreadsheet's respelling."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import cached_property
from typing import Any

from treadle.cli.output.layouts import TableColumn
from treadle.extraction.conversion import Conventions, conventions_of, find_dates, find_numbers
from treadle.extraction.scoring.values import SPREADSHEET_EPOCH

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_SHORT_DATE = re.compile(r"(\d+)[-./](\d+)[-./](\d+)")
_SHORTEST_CUT = 16_000  # characters left of text that was too long for a workbook's cell
_CELLS_SAMPLED = 200  # to learn how a column writes numbers and dates
_DATE_FORMATS = ("%d %m %Y", "%m %d %Y", "%Y %m %d", "%d %m %y", "%m %d %y")


class ColumnReader:
    """Reads one column's cells.

    A spreadsheet saves a CSV file's dates in its own order of day and month. `pairs`, of a cell and the value that was
    written there, show which.
    """

    def __init__(self, column: TableColumn, pairs: Iterable[tuple[Any, Any]]) -> None:
        self._types, self._pairs = column.types, list(pairs)
        samples = self._pairs if "date" in self._types else []
        scores = {}  # how many cells each format can read, and how many of those are then unchanged
        for form in _DATE_FORMATS:
            is_unchanged = [day == value for cell, value in samples if (day := _date(cell, form))]
            scores[form] = len(is_unchanged), sum(is_unchanged)
        self._date_formats = [form for form, score in scores.items() if score == max(scores.values())]

    def is_same(self, cell: Any, value: Any) -> bool:
        """Whether the cell still holds the value that was written there."""
        if cell is None or value is None:
            return cell is None and not str("" if value is None else value).strip()
        if cell == value or _is_same_text(cell, value):
            return True
        if isinstance(value, bool):
            return str(cell).lower() == str(value).lower()
        if self._types & {"date", "time", "date-time"}:
            return value in self._dates(cell) if "date" in self._types else _clock(cell) == _clock(value)
        if (written := _number(value)) is None:
            return False
        if not isinstance(value, str):
            return any(math.isclose(number, written, rel_tol=1e-14) for number in self._numbers(cell))
        if (number := _number(cell)) is None:
            return False
        # A spreadsheet drops the zeros of 007, and rounds a long code to 4.00638E+12.
        is_rounded = "e" in str(cell).lower() and math.isclose(number, written, rel_tol=5e-3)
        return is_rounded or (number == written and not str(cell).startswith("0"))

    def value(self, cell: Any, written: Any) -> Any:
        """The value of an edited cell. Raises `ValueError`, with the reason, if it lacks its field's type."""
        types, text = self._types, str(cell)
        if cell is None or not types or isinstance(cell, dict | list):
            return cell
        if "boolean" in types and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if types & {"number", "integer"} and (numbers := self._numbers(cell)):
            if len(numbers) > 1:
                raise ValueError(f"{text} may be read as {' or '.join(map(str, numbers))}")
            number = numbers[0]
            return int(number) if "number" not in types and number == int(number) else number
        if "date" in types:
            if len(dates := self._dates(cell)) != 1:
                raise ValueError(f"{text} may be read as {' or '.join(sorted(dates)) or 'no date'}")
            return dates.pop()
        if types & {"time", "date-time"}:  # a sheet has no time zones
            text += "T00:00:00" if "date-time" in types and ":" not in text else ""
            zone = re.compile(r"(Z|[-+]\d\d:\d\d)$")
            return text + (found[0] if not zone.search(text) and (found := zone.search(str(written))) else "")
        if "string" in types:
            return text
        raise ValueError(f"{text} is not of the type {' or '.join(sorted(types))}")

    @cached_property
    def _conventions(self) -> Conventions:
        return conventions_of("\n".join(str(cell) for cell, _ in self._pairs[:_CELLS_SAMPLED] if cell is not None))

    def _numbers(self, cell: Any) -> list[int | float]:
        """Each way to read a cell as a number, such as 1.234,50 € or (2.50)."""
        if not isinstance(cell, str) or (_NUMBER.fullmatch(cell) and not _THOUSANDS_OR_DECIMALS.fullmatch(cell)):
            return [] if (number := _number(cell)) is None else [number]
        for found in find_numbers(cell, self._conventions)[:1]:
            if not re.search(r"\d", cell[: found.start] + cell[found.end :]):
                return [float(number) for number in (found.value, *(found.alternatives if found.doubt else ()))]
        return []

    def _dates(self, cell: Any) -> set[str]:
        """Each way to read a cell as a date."""
        if re.fullmatch(r"\d{5}", str(cell)):
            return {(SPREADSHEET_EPOCH + timedelta(int(cell))).isoformat()}
        with suppress(ValueError):
            return {date.fromisoformat(str(cell)).isoformat()}
        if _SHORT_DATE.fullmatch(str(cell)):
            return {day for form in self._date_formats if (day := _date(cell, form))}
        found = find_dates(str(cell), self._conventions)
        readings = ((printed.value, *(printed.alternatives if printed.doubt else ())) for printed in found)
        return {day.isoformat() for days in readings for day in days}


def _is_same_text(cell: Any, value: Any) -> bool:
    """Whether the cell has all of the value's text that a table keeps."""
    if isinstance(cell, dict | list) and isinstance(value, str):  # text that looks like JSON is read as JSON
        with suppress(ValueError, RecursionError):
            return bool(cell == json.loads(value))
    shown, text = (side if isinstance(side, str) else json.dumps(side, ensure_ascii=False) for side in (cell, value))
    unescaped = re.sub(r"_x([0-9A-F]{4})_", lambda match: chr(int(match[1], 16)), shown)  # as a workbook escapes
    if len(shown) > _SHORTEST_CUT and shown.endswith("…"):
        return text.strip().startswith(unescaped[: -len("_x0000…")])  # the cut may fall inside an escape
    return text.strip().splitlines() in (shown.strip().splitlines(), unescaped.strip().splitlines())


def _number(cell: Any) -> int | float | None:
    if isinstance(cell, bool) or len(text := str(cell)) > 300 or not (match := _NUMBER.fullmatch(text)):
        return None
    number = float(text.replace(",", ".")) if any(match.groups()) else int(text)
    return number if math.isfinite(number) else None


def _date(cell: Any, form: str) -> str | None:
    if match := _SHORT_DATE.fullmatch(str(cell)):
        with suppress(ValueError):
            return datetime.strptime(" ".join(match.groups()), form).date().isoformat()
    return None


def _clock(value: Any) -> Any:
    """What a sheet keeps of a time: no zone, and no fraction of a second."""
    for kind in (datetime, time):
        with suppress(ValueError):
            return kind.fromisoformat(str(value)).replace(tzinfo=None, microsecond=0)
    return value
