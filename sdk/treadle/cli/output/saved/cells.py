"""Gives a table's cells their fields' types, and tells a person's edit from a spreadsheet's respelling."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time
from typing import Any

from treadle.cli.output.layouts import Column

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]?\d+)?", re.IGNORECASE)
_SHORT_DATE = re.compile(r"(\d+)[-./](\d+)[-./](\d+)")
_SHORTEST_CUT = 16_000  # characters left of text that was too long for a workbook's cell
_DATE_FORMATS = ("%d %m %Y", "%m %d %Y", "%Y %m %d", "%d %m %y", "%m %d %y")


class ColumnReader:
    """Reads one column's cells.

    A spreadsheet saves a CSV file's dates in its own order of day and month. `pairs`, of a cell and the value that was
    written there, show which.
    """

    def __init__(self, column: Column, pairs: Iterable[tuple[Any, Any]]) -> None:
        self._types = column.types
        samples = list(pairs) if "date" in self._types else []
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
            return value in self._dates(cell) or _clock(cell) == _clock(value)
        if (number := _number(cell)) is None or (written := _number(value)) is None:
            return False
        if isinstance(value, str):  # a spreadsheet drops the zeros of 007, and rounds a long code to 4.00638E+12
            is_rounded = "e" in str(cell).lower() and math.isclose(number, written, rel_tol=5e-3)
            return is_rounded or (number == written and not str(cell).startswith("0"))
        return math.isclose(number, written, rel_tol=1e-14)

    def value(self, cell: Any, written: Any) -> Any:
        """The value of an edited cell. Raises `ValueError`, with the reason, if it lacks its field's type."""
        types, text = self._types, str(cell)
        if cell is None or not types or isinstance(cell, dict | list):
            return cell
        if "boolean" in types and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if types & {"number", "integer"} and (number := _number(cell)) is not None:
            if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
                raise ValueError(f"the comma in {text} may mark thousands or decimals")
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

    def _dates(self, cell: Any) -> set[str]:
        with suppress(ValueError):
            return {date.fromisoformat(str(cell)).isoformat()}
        return {day for form in self._date_formats if (day := _date(cell, form))}


def _is_same_text(cell: Any, value: Any) -> bool:
    """Whether the cell has all of the value's text that a table keeps."""
    if isinstance(cell, dict | list) and isinstance(value, str):  # text that looks like JSON is read as JSON
        with suppress(ValueError, RecursionError):
            return bool(cell == json.loads(value))
    shown, text = (it if isinstance(it, str) else json.dumps(it, ensure_ascii=False) for it in (cell, value))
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
