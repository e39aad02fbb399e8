"""A CSV file or a workbook, as it stands. The journal, if there is one, adds what a table cannot hold."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, cast

from treadle.cli.console import notice
from treadle.cli.output.layouts import FileResult, TableCell, TableColumn, TableLayout
from treadle.cli.output.saved.cells import ColumnReader
from treadle.cli.output.saved.revisions import aligned, revised
from treadle.cli.output.saved.sheets import CsvSheet, WorkbookSheet, is_header
from treadle.extraction.labels.tables import KEY_COLUMNS, Row, read_rows, read_table
from treadle.extraction.schema.pointers import KeyPath, join_pointer, value_at


class SavedTable:
    """The records of the table. Saving changes only the cells of those that were replaced."""

    def __init__(
        self, path: Path, written: Sequence[FileResult] | None, schema: Any, settings: Mapping[str, Any]
    ) -> None:
        """The last three are the journal's. With none, `written` is None; with one of version 1, `schema` is."""
        self._path, (self._header, self._rows) = path, read_rows(path)
        records = cast(list[FileResult], read_table(path)) if written is None else written
        if schema is None:
            schema = {}
            for record in records:
                _describe(record.get("data"), schema)
        pointer, has_parts = settings.get("--rows") or "", bool(settings.get("--each"))
        if written is None:
            pointer = self._guess_array(schema)
            has_parts = set(self._header[self._header.index("file") :][: len(KEY_COLUMNS)]) == set(KEY_COLUMNS)
        self._table = TableLayout(schema, pointer, confidence=True, with_parts=has_parts)
        # Each record's rows, as indexes into `_rows`.
        self._groups = self._group_rows(written)
        self.origins = self._match(records)  # for each record, the index of the one in `written` that it came from
        if written is None:
            self.records = list(records)
            return
        pairs = [
            ([self._rows[index] for index in group], None if origin is None else written[origin])
            for group, origin in zip(self._groups, self.origins, strict=True)
        ]
        self._readers = {
            column: ColumnReader(column, self._samples(column, pairs))
            for column in self._table.columns
            if column.name in self._header
        }
        self.records = [self._record(rows, record) for rows, record in pairs]

    def replace(self, index: int, record: FileResult) -> None:
        """Write a record's changed cells, and add or delete rows as its list has grown or shrunk."""
        sheet, (columns, places) = self._sheet, self._places
        old, new = (list(self._table.rows(version)) for version in (self.records[index], record))
        record_places = places[index]
        elements = [self._table.elements(version.get("data")) or [None] for version in (self.records[index], record)]
        origins = aligned(*elements) if len(record_places) == len(old) != len(new) else range(len(new))
        origins = [None if origin is None or origin >= len(record_places) else origin for origin in origins]
        if len(new) != len(record_places) or None in origins:
            sheet.check_rows_can_move()
        kept: list[int] = []
        for cells, origin in zip(new, origins, strict=True):
            if origin is None:
                sheet.insert(row := kept[-1] + 1 if kept else record_places[0])
                _shift(places, row, 1)
            else:
                sheet.clear_flags(row := record_places[origin])
            before = (
                old[origin] if origin is not None and len(record_places) == len(old) else [TableCell(...)] * len(cells)
            )
            for name, cell, earlier in zip(self._table.names, cells, before, strict=True):
                is_stale = name == "review" or cell.value != earlier.value
                if name in columns and is_stale:
                    sheet.write(row, columns[name], cell)
            kept.append(row)
        places[index] = kept
        for row in sorted(set(record_places) - set(kept), reverse=True):
            sheet.delete(row)
            _shift(places, row, -1)
        self.records[index] = record

    def save(self) -> None:
        self._sheet.save()

    @cached_property
    def _sheet(self) -> CsvSheet | WorkbookSheet:
        return (WorkbookSheet if self._path.suffix.lower() == ".xlsx" else CsvSheet)(self._path)

    @cached_property
    def _places(self) -> tuple[dict[str, int], list[list[int]]]:
        """Where the sheet has each column, and each record's rows."""
        numbered = enumerate(self._sheet.rows())
        header = next(cells for _, cells in numbered if is_header(cells))
        rows = [
            number
            for number, cells in numbered
            if cells != header and any(str(cell).strip() for cell in cells if cell is not None)
        ]
        columns = {name: number for number, name in enumerate(self._header)}
        places = [[rows[index] for index in group] for group in self._groups]
        fields = [columns[column.name] for column in self._table.columns if column.name in columns]
        self._sheet.check_has_no_formulas(chain.from_iterable(places), fields)
        return columns, places

    def _key(self, row: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(str(row.get(name) or "").strip() for name in self._table.key_columns)

    def _group_rows(self, written: Sequence[FileResult] | None) -> list[list[int]]:
        """The rows of each record, as indexes into `_rows`."""
        groups, files = defaultdict[object, list[int]](list), {self._key(record)[0] for record in written or ()}
        for index, row in enumerate(self._rows):
            key = self._key(row)
            if written is not None and key[0] not in files and not Path(key[0]).suffix:  # such as a row of totals
                notice(f"the row {key[0]!r:.60} of {self._path} names no file, and was left out")
            else:
                groups[key if written is None or self._table.has_elements else index].append(index)
        return list(groups.values())

    def _match(self, records: Sequence[FileResult]) -> list[int | None]:
        """Pair rows with records. A spreadsheet may have taken the pages 1-2 for a date, so they are then left out."""
        origins: list[int | None] = [None] * len(self._groups)
        for length in (len(KEY_COLUMNS), len(KEY_COLUMNS) - 1):
            free = defaultdict[tuple[str, ...], list[int]](list)
            for origin in sorted(set(range(len(records))) - set(origins), reverse=True):
                free[self._key(records[origin])[:length]].append(origin)
            for index, group in enumerate(self._groups):
                if origins[index] is None and (found := free[self._key(self._rows[group[0]])[:length]]):
                    origins[index] = found.pop()
        return origins

    def _guess_array(self, schema: Any) -> str:
        """The pointer of the list that `read_table` made of several rows."""
        for column in TableLayout(schema, "", confidence=False).columns:
            if "array" in column.types and not any(isinstance(row.get(column.name), list) for row in self._rows):
                return join_pointer(column.keys)
        return ""

    def _samples(
        self, column: TableColumn, pairs: Iterable[tuple[list[Row], FileResult | None]]
    ) -> Iterable[tuple[Any, Any]]:
        for rows, record in pairs:
            data = record.get("data") if record else None
            for row, holder in zip(rows, self._table.elements(data) if column.in_element else [data], strict=False):
                yield row[column.name], value_at(holder, column.keys)

    def _record(self, rows: list[Row], written: FileResult | None) -> FileResult:
        """The written record, with the edits in its rows."""
        if written is None:
            keys = {name: str(rows[0][name]) for name in self._table.key_columns if rows[0].get(name) is not None}
            written = cast(FileResult, keys | {"error": str(rows[0].get("error") or "its row has no values")})
        data, flags = written.get("data"), dict[str, str]()
        edited = self._edited(data, rows, False, (), flags)
        if self._table.has_elements:
            inner = [column.name for column in self._readers if column.in_element]
            elements = self._table.elements(data)
            if (found := self._edited_elements(elements, rows, flags) if inner else elements) != elements:
                edited = _with_value(edited, self._table.array, found, can_be_null=True)
        record = written if edited == data else revised(written, edited)
        if record.get("review") and all(row.get("review", ...) is None for row in rows):
            record = record | {"review": {}}  # a person has emptied the cell
        return record | {"review": record.get("review", {}) | flags} if flags else record

    def _edited_elements(self, elements: list[Any], rows: list[Row], flags: dict[str, str]) -> list[Any]:
        """A record's list as its rows now have it."""
        inner = {column: reader for column, reader in self._readers.items() if column.in_element}
        rows = [row for row in rows if any(row[column.name] is not None for column in inner)]
        free, origins = list(range(len(elements))), list[int | None]()

        def is_same(row: Row, element: Any) -> bool:
            return all(inner[column].is_same(row[column.name], value_at(element, column.keys)) for column in inner)

        for row in rows:  # the unchanged ones first, since rows may have been sorted or deleted
            origins.append(origin := next((index for index in free if is_same(row, elements[index])), None))
            if origin is not None:
                free.remove(origin)
        starts = [
            elements[origin] if origin is not None else elements[free.pop(0)] if free else None for origin in origins
        ]
        return [
            self._edited(start, [row], True, (*self._table.array, str(index)), flags)
            for index, (start, row) in enumerate(zip(starts, rows, strict=True))
        ]

    def _edited(self, holder: Any, rows: list[Row], in_element: bool, path: KeyPath, flags: dict[str, str]) -> Any:
        """A record's data or one element, with the edits in these rows. A cell of the wrong type gets a flag."""
        for column, reader in self._readers.items():
            if column.in_element != in_element:
                continue
            written = value_at(holder, column.keys)
            if changed := [row[column.name] for row in rows if not reader.is_same(row[column.name], written)]:
                try:
                    value = reader.value(changed[0], written)
                except ValueError as error:
                    value, flags[join_pointer(path + column.keys)] = changed[0], f"edited in the table: {error}"
                holder = _with_value(holder, column.keys, value, "null" in column.types)
        return holder


def _with_value(holder: Any, keys: KeyPath, value: Any, can_be_null: bool) -> Any:
    """A copy with a value set. None removes a field that cannot be null."""
    if not keys:
        return value
    members = dict(holder) if isinstance(holder, dict) else {}
    members[keys[0]] = _with_value(members.get(keys[0]), keys[1:], value, can_be_null)
    if members[keys[0]] is None and not can_be_null:
        del members[keys[0]]
    return members


def _describe(value: Any, schema: dict[str, Any]) -> None:
    """Widen a schema so that it describes this value too."""
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
    if (name := names.get(type(value), "null")) not in schema.setdefault("type", []):
        schema["type"].append(name)
    if isinstance(value, dict):
        for key, child in value.items():
            _describe(child, schema.setdefault("properties", {}).setdefault(key, {}))
    elif isinstance(value, list):
        for child in value:
            _describe(child, schema.setdefault("items", {}))


def _shift(places: list[list[int]], start: int, step: int) -> None:
    for rows in places:
        rows[:] = [row + step if row >= start else row for row in rows]
