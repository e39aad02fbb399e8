"""Reads records back from a table that has the columns of `treadle extract`, as a spreadsheet saves it."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import date, datetime, time
from os.path import commonprefix
from pathlib import Path
from typing import Any, TypeAlias

from treadle.extraction.labels.text import read_text
from treadle.extraction.schema.pointers import KeyPath
from treadle_types.errors import RequestError

Row: TypeAlias = dict[str, Any]  # by the column's name; None for an empty cell

KEY_COLUMNS = ("file", "attachment", "pages")
OWN_COLUMNS = (*KEY_COLUMNS, "error", "review", "notices", "reviewed")
MAX_TITLE_ROWS = 20  # above the header
_ESCAPED_FORMULA = re.compile(r"^'(?= *[-=+@\t\r\n])")


def read_table(path: Path) -> list[dict[str, Any]]:
    """The records of a CSV or xlsx file, as the lines that `treadle extract` would write.

    A CSV has no types, so its values are text, apart from lists and objects. Several rows for one file are the
    elements of a list, whose columns are those that differ. Raises `RequestError`.
    """
    header, rows = read_rows(path)
    keys = header[header.index("file") :][: len(KEY_COLUMNS)]
    # A schema may have its own "pages". Ours come with "attachment", straight after "file".
    reserved = set(OWN_COLUMNS) - (set() if set(keys) == set(KEY_COLUMNS) else {"attachment", "pages"})
    columns = {
        name: _key_path(name) for name in header if name and name not in reserved and not _is_confidence(name, header)
    }
    groups: defaultdict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        groups[tuple(str(row[name] or "") for name in KEY_COLUMNS if name in reserved)].append(row)
    array = _array_path(groups.values(), columns)
    return [_record(key, group, columns, array) for key, group in groups.items()]


def read_rows(path: Path) -> tuple[list[str], list[Row]]:
    """A table's column names, and its rows that are not blank. Raises `RequestError`."""
    if path.suffix.lower() == ".xlsx":
        readings: Iterable[Iterable[Sequence[Any]]] = _sheets(path)
    else:
        text = read_text(path)
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # one cell may hold a long list
        readings = (csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True) for mark in ",;\t|")
    for reading in readings:
        with suppress(csv.Error):
            table = [[_value(cell) for cell in cells] for cells in reading]
            for index, cells in enumerate(table[:MAX_TITLE_ROWS]):
                header = [_column_name(cell) for cell in cells]
                if "file" in header and len(header) > 1:
                    return header, _rows(path, header, table, index + 1)
    raise RequestError(f'{path} has no row of column names with "file" among them')


def _rows(path: Path, header: list[str], table: list[list[Any]], start: int) -> list[Row]:
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise RequestError(f"{path} has two columns named {repeated[0]!r}")
    rows = []
    for number, cells in enumerate(table[start:], start + 1):
        filled = [index for index, cell in enumerate(cells) if cell is not None]
        if not filled or cells == table[start - 1]:
            continue
        if any(index >= len(header) or not header[index] for index in filled):
            raise RequestError(f"row {number} of {path} has a value in a column with no name")
        rows.append(dict.fromkeys(header) | dict(zip(header, cells, strict=False)))
        if rows[-1]["file"] is None:
            raise RequestError(f"row {number} of {path} names no file")
    return rows


def _sheets(path: Path) -> Iterator[list[Sequence[Any]]]:
    """The rows of each sheet that is not hidden."""
    from openpyxl import load_workbook

    try:
        with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
            sheets: list[Any] = workbook.worksheets
            for sheet in sheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # the size that a sheet states may leave out rows, or have a million more
                    yield list(sheet.iter_rows(values_only=True))
    except Exception as error:  # a damaged workbook raises whatever its zip or XML reader does
        raise RequestError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _value(cell: Any) -> Any:
    if isinstance(cell, datetime) and cell.time() == time():
        cell = cell.date()
    if isinstance(cell, date | time):
        return cell.isoformat()
    if not isinstance(cell, str):
        return cell
    if cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return _ESCAPED_FORMULA.sub("", cell.strip()) or None


def _column_name(cell: Any) -> str:
    name = "" if cell is None else str(cell)
    return name.lower() if name.lower() == "file" else name


def _is_confidence(name: str, header: Sequence[str]) -> bool:
    return name.startswith("confidence.") and name.removeprefix("confidence.") in header


def _key_path(name: str) -> KeyPath:
    """`extract` writes a field that has the name of one of its own columns as "data.file"."""
    return (name.removeprefix("data."),) if name.removeprefix("data.") in OWN_COLUMNS else tuple(name.split("."))


def _array_path(groups: Iterable[list[Row]], columns: dict[str, KeyPath]) -> KeyPath | None:
    """The list whose elements the rows are, or None if no file's rows differ."""
    paths = {
        path for rows in groups for name, path in columns.items() if any(row[name] != rows[0][name] for row in rows)
    }
    if not paths:
        return None
    if len(paths) == 1 and len(only_path := next(iter(paths))) == 1:
        return only_path  # a list of plain values
    return tuple(commonprefix([path[:-1] for path in paths]))  # noqa: RUF071 (these are tuples of keys)


def _record(key: Sequence[str], rows: list[Row], columns: dict[str, KeyPath], array: KeyPath | None) -> dict[str, Any]:
    record: dict[str, Any] = {name: value for name, value in zip(KEY_COLUMNS, key, strict=False) if value}
    if rows[0].get("error") and all(row[name] is None for row in rows for name in columns):
        return record | {"error": rows[0]["error"]}
    inner = {} if array is None else {name: path for name, path in columns.items() if path[: len(array)] == array}
    cells = [(path, rows[0][name]) for name, path in columns.items() if name not in inner]
    if array is not None:
        filled = [row for row in rows if any(row[name] is not None for name in inner)]
        cells.append(
            (array, [_nested((path[len(array) :], row[name]) for name, path in inner.items()) for row in filled])
        )
    review: dict[str, str] = {}
    for row in rows:
        parts = re.split(r"(?:^|; )(/[^:;]*): ", str(row.get("review") or ""))
        review |= {pointer: reason for pointer, reason in zip(["", *parts[1::2]], parts[::2], strict=True) if reason}
    return record | {"data": _nested(cells), "review": review}


def _nested(cells: Iterable[tuple[KeyPath, Any]]) -> Any:
    root: dict[str, Any] = {}
    for path, value in cells:
        if not path:
            return value
        node = root
        for key in path[:-1]:
            if not isinstance(node := node.setdefault(key, {}), dict):
                raise RequestError(f"the column {'.'.join(path)!r} lies inside another, {key!r}")
        node[path[-1]] = value
    return root
