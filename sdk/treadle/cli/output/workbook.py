"""Writes a table's rows as an Excel workbook."""

import io
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time
from pathlib import Path
from typing import Any
from unicodedata import east_asian_width

from openpyxl import Workbook
from openpyxl.cell import Cell as SheetCell
from openpyxl.comments import Comment
from openpyxl.styles import Font, PatternFill
from openpyxl.utils import get_column_letter

from treadle.cli.output.layouts import FORMULA_STARTS, FileResult, TableCell, TableLayout
from treadle.flags.errors import UsageError

# Excel's limits
MAX_ROWS, MAX_COLUMNS = 1_048_576, 16_384
MAX_CHARACTERS = 32_767  # in a cell, as UTF-16 counts them
MAX_DIGITS = 15
FIRST_DATE = date(1900, 3, 1)  # it has no dates before 1900, and takes that for a leap year

MIN_WIDTH, MAX_WIDTH = 8, 60  # of a column, in characters
FLAG_FILL = PatternFill("solid", fgColor="FFFFEB9C")
TEXT_FORMAT = "@"  # so that 007 stays text when a person edits the cell
# What XML cannot hold, and the start of text that already looks like the format's escape for it.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def build_workbook(table: TableLayout, results: Iterable[FileResult], path: Path) -> bytes:
    """The file's content. Raises `UsageError` if a sheet cannot hold it."""
    rows = [[TableCell(name) for name in table.names], *(row for result in results for row in table.rows(result))]
    if len(rows) > MAX_ROWS or len(table.names) > MAX_COLUMNS:
        raise UsageError(
            f"cannot write {path}: a sheet holds {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns; to go on as CSV, "
            f"rename {path.name}.resume to {path.stem}.csv.resume and pass -o {path.stem}.csv"
        )
    workbook = Workbook(write_only=True)
    workbook.properties.creator = "Treadle"
    sheet = workbook.create_sheet("Records")
    sheet.freeze_panes = "B2"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(table.names))}{len(rows)}"
    for number, column in enumerate(zip(*rows, strict=True), 1):
        width = max(_width(cell.value) for cell in column) + 4  # with room for the filter's button
        sheet.column_dimensions[get_column_letter(number)].width = min(max(width, MIN_WIDTH), MAX_WIDTH)
    for row in rows:
        targets = [SheetCell(sheet, row=1, column=1) for _ in row]  # appending gives them their place
        for target, cell in zip(targets, row, strict=True):
            write_value(target, cell)
            if row is rows[0]:
                target.font = Font(name="Calibri", size=11, bold=True)
        sheet.append(targets)
    workbook.save(content := io.BytesIO())
    return content.getvalue()


def write_value(target: SheetCell, cell: TableCell) -> None:
    """Give a sheet's cell its value, its format and its flag. Text is never taken for a formula."""
    value, number_format = _typed(cell)
    flag = cell.flag
    if isinstance(value, str):
        if (text := _fitted(value)) != _escaped(value):
            cut = f"cut to fit a cell, from {len(value):,} characters; `treadle review` shows them all"
            flag = f"{flag}; {cut}" if flag else cut
        target.value = text
        target.data_type = "s"
        if text.startswith(FORMULA_STARTS):
            target.quotePrefix = True  # or editing the cell could make it a formula
    else:
        target.value = value
    if number_format:
        target.number_format = number_format
    if flag:
        target.fill = FLAG_FILL
        target.comment = Comment(_fitted(flag), "Treadle", height=120, width=320)


def clear_flag(target: SheetCell) -> None:
    """Remove the marks of a flag, but not a person's own fill or note."""
    if target.fill.fgColor.rgb == FLAG_FILL.fgColor.rgb:
        target.fill, target.comment = PatternFill(), None


def _typed(cell: TableCell) -> tuple[Any, str | None]:
    """The value as a sheet holds it, and its number format."""
    value = cell.value
    if value is None or value == "":
        return None, None
    if isinstance(value, bool):
        return value, None
    if isinstance(value, int | float) and abs(value) < 10**MAX_DIGITS:
        # The general format would show a long number with an exponent.
        return value, None if abs(value) < 1e9 else "0" if value == int(value) else "0.00####"
    if isinstance(value, float):
        return value, None
    if isinstance(value, str):
        with suppress(ValueError):
            return _moment(value, cell.types)
        return value, TEXT_FORMAT
    return json.dumps(value, ensure_ascii=False), TEXT_FORMAT


def _moment(text: str, types: frozenset[str]) -> tuple[date | time, str]:
    """A date or time, if the schema says that it is one and a sheet can hold it. Raises `ValueError` if not."""
    moment: datetime | time
    if "date" in types and len(text) == len("2000-01-01") and (day := date.fromisoformat(text)) >= FIRST_DATE:
        return day, "yyyy-mm-dd"
    if "date-time" in types and (moment := datetime.fromisoformat(text)).date() >= FIRST_DATE:
        number_format = "yyyy-mm-dd hh:mm:ss"
    elif "time" in types:
        moment, number_format = time.fromisoformat(text), "hh:mm:ss"
    else:
        raise ValueError(text)
    if offset := moment.strftime("%z"):  # a sheet has no time zones, so the format shows it
        number_format += f'" {offset[:3]}:{offset[3:5]}"'
    return moment.replace(tzinfo=None), number_format


def _escaped(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()  # a file's name need not be valid UTF-8
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _fitted(text: str) -> str:
    units = (text := _escaped(text)).encode("utf-16-le")
    if len(units) <= 2 * MAX_CHARACTERS:
        return text
    return units[: 2 * (MAX_CHARACTERS - 1)].decode("utf-16-le", errors="ignore") + "…"


def _width(value: Any) -> int:
    text = "" if value is None else str(value)[:MAX_WIDTH]
    return len(text) if text.isascii() else sum(1 + (east_asian_width(letter) in "WF") for letter in text)
