"""How `extract` lays out a record: as a JSON line, or as a table's rows."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple, NotRequired, TypedDict

from treadle.extraction.labels.tables import KEY_COLUMNS
from treadle.extraction.schema.pointers import KeyPath, join_pointer, split_pointer, value_at
from treadle.flags.errors import UsageError

UNCHECKED = "read by an earlier version of Treadle, which made no checks"
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class FileResult(TypedDict):
    """The JSON line of one record, which is a whole input file's unless `--each` says otherwise.

    It has `data` or `error`.
    """

    file: str
    attachment: NotRequired[str | None]
    pages: NotRequired[str | None]
    data: NotRequired[Any]
    sources: NotRequired[dict[str, list[dict[str, Any]]]]
    review: NotRequired[dict[str, str]]
    notices: NotRequired[list[str]]
    model: NotRequired[str]
    confidence: NotRequired[dict[str, float]]
    reviewed: NotRequired[bool]
    original: NotRequired[dict[str, Any]]
    error: NotRequired[str]


def record_identity(result: FileResult) -> tuple[str, str, str]:
    """What tells a record from the others of its job."""
    return result["file"], str(result.get("attachment")), str(result.get("pages"))


class JsonLinesLayout:
    """A line of JSON for each record."""

    header = ""

    def lines(self, result: FileResult) -> str:
        return json.dumps(result, ensure_ascii=False) + "\n"


class TableColumn(NamedTuple):
    """The column of one of the schema's fields."""

    name: str
    keys: KeyPath  # from the row's element if `in_element`, or else from the record's data
    in_element: bool
    types: frozenset[str]  # the schema's types and formats, such as "string" and "date"


class TableCell(NamedTuple):
    """One value of a row, with its column's types."""

    value: Any
    types: frozenset[str] = frozenset()
    flag: str = ""  # why a person should check it


class TableLayout:
    """A row for each element of one array, beside the fields that lie outside it.

    Columns come from the schema, so they are the same whatever the files hold. A file that failed or has
    no elements still gets one row: it would otherwise vanish from the sheet.
    """

    def __init__(
        self, schema: Any, pointer: str, confidence: bool, with_parts: bool = False, with_review: bool = True
    ) -> None:
        self._schema, self._confidence = schema, confidence
        self.array = split_pointer(pointer)
        self.key_columns = KEY_COLUMNS if with_parts else KEY_COLUMNS[:1]
        self._last_columns = ["error", "review", "notices"] if with_review else ["error"]
        inner = self._element_fields(pointer)
        self.has_elements = bool(inner)  # if not, the whole answer is the row
        outer = {keys: node for keys, node in self._fields(schema) if keys != self.array or not inner}
        self.columns = [self._column(keys, node, in_element=False) for keys, node in outer.items()]
        self.columns += [self._column(keys, node, in_element=True) for keys, node in inner.items()]
        names = [column.name for column in self.columns]
        if confidence:
            names += [f"confidence.{name}" for name in names]
        self.names = [*self.key_columns, *names, *self._last_columns]
        self.header = _csv([self.names])

    def without_review(self) -> "TableLayout":
        """The table as it was written before records had flags, so that such an output can be resumed."""
        return TableLayout(self._schema, join_pointer(self.array), self._confidence, with_review=False)

    def lines(self, result: FileResult) -> str:
        return _csv([cell.value for cell in row] for row in self.rows(result))

    def elements(self, data: Any) -> list[Any]:
        """The values in a record's data that each get a row."""
        found = value_at(data, self.array)
        return found if self.has_elements and isinstance(found, list) else []

    def rows(self, result: FileResult) -> Iterator[list[TableCell]]:
        """Yield a record's rows, with a cell for each of `names`."""
        data, confidence = result.get("data"), _lowest_confidences(result.get("confidence", {}))
        notices = "; ".join(result.get("notices", [UNCHECKED] if "data" in result else []))
        for paths, flags in zip(self._paths(data), self._flags(result), strict=False):
            row = [TableCell(result.get(name)) for name in self.key_columns]
            row[0] = TableCell(result["file"], flag=_listed(flag for flag in flags if not any(map(flag.covers, paths))))
            for column, path in zip(self.columns, paths, strict=True):
                covering = (found for found in flags if found.covers(path))
                flag = "; ".join(found.reason if found.keys == path else _listed([found]) for found in covering)
                row.append(TableCell(value_at(data, path), column.types, flag))
            if self._confidence:
                row += [TableCell(confidence.get(path)) for path in paths]
            last = {"error": result.get("error"), "review": _listed(flags), "notices": notices}
            yield row + [TableCell(last[name]) for name in self._last_columns]

    def left_out(self, data: Any) -> list[str]:
        """Describe the values that have no column, since the schema does not name them."""
        return list(_values_without_column(data, (), {path for paths in self._paths(data) for path in paths}))

    def _paths(self, data: Any) -> Iterator[list[KeyPath]]:
        """Yield for each row the paths of its values."""
        for index in range(max(len(self.elements(data)), 1)):
            element = (*self.array, str(index))
            yield [element + column.keys if column.in_element else column.keys for column in self.columns]

    def _flags(self, result: FileResult) -> Iterator[list["_Flag"]]:
        """Yield each row's flags: all but those of the array's other elements."""
        by_element, depth = defaultdict[str | None, list[_Flag]](list), len(self.array)
        for order, (pointer, reason) in enumerate(result.get("review", {}).items()):
            keys = split_pointer(pointer)
            is_inside = self.has_elements and keys[:depth] == self.array and len(keys) > depth
            by_element[keys[depth] if is_inside else None].append(_Flag(order, pointer, keys, reason))
        for index in count():
            yield sorted(by_element[None] + by_element[str(index)])

    def _element_fields(self, pointer: str) -> dict[KeyPath, Any]:
        node = self._schema
        for key in self.array:
            node = self._properties(node).get(key)
        arrays = [part for part in self._subschemas(node) if "items" in part or part.get("type") == "array"]
        if self.array and not arrays:
            raise UsageError(f"--rows {pointer} does not point at an array in the schema")
        return dict(self._fields({"anyOf": [subschema.get("items") for subschema in arrays]})) if arrays else {}

    def _column(self, keys: KeyPath, node: Any, in_element: bool) -> TableColumn:
        name = ".".join(self.array + keys) or "value" if in_element else ".".join(keys)
        types: set[str] = set()
        for subschema in self._subschemas(node):
            declared = subschema.get("type", [])
            types.update([declared] if isinstance(declared, str) else declared)
            if isinstance(format_name := subschema.get("format"), str):
                types.add(format_name.removesuffix("-local"))
        is_taken = name in (*self.key_columns, *self._last_columns)
        return TableColumn(f"data.{name}" if is_taken else name, keys, in_element, frozenset(types))

    def _subschemas(self, node: Any, followed: frozenset[str] = frozenset()) -> Iterator[Mapping[str, Any]]:
        """Yield a schema, and every schema that it refers to or combines."""
        if not isinstance(node, Mapping):
            return
        yield node
        if (target := node.get("$ref", "")).startswith("#") and target not in followed:
            yield from self._subschemas(value_at(self._schema, split_pointer(target[1:])), followed | {target})
        for keyword in ("allOf", "anyOf", "oneOf"):
            for branch in node.get(keyword, ()):
                yield from self._subschemas(branch, followed)

    def _properties(self, node: Any) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for subschema in self._subschemas(node):
            for name, child in subschema.get("properties", {}).items():
                merged[name] = {"anyOf": [merged[name], child]} if name in merged else child
        return merged

    def _fields(
        self, node: Any, keys: KeyPath = (), ancestors: frozenset[int] = frozenset()
    ) -> Iterator[tuple[KeyPath, Any]]:
        """Yield each column's key path and schema. An array, an open object or a recursive object is one column."""
        subschemas = {id(subschema) for subschema in self._subschemas(node) if "properties" in subschema}
        properties = self._properties(node)
        if not properties or subschemas & ancestors:
            yield keys, node
            return
        for name, child in properties.items():
            yield from self._fields(child, (*keys, name), ancestors | subschemas)


OutputLayout = JsonLinesLayout | TableLayout  # each has a `header`, and `lines` for a result


class _Flag(NamedTuple):
    order: int
    pointer: str
    keys: KeyPath
    reason: str

    def covers(self, path: KeyPath) -> bool:
        """Whether it is about this value, a part of it, or what holds it, short of the whole record."""
        return bool(self.keys) and self.keys[: len(path)] == path[: len(self.keys)]


def _listed(flags: Iterable[_Flag]) -> str:
    return "; ".join(f"{flag.pointer}: {flag.reason}" if flag.pointer else flag.reason for flag in flags)


def _lowest_confidences(confidence: Mapping[str, float]) -> dict[KeyPath, float]:
    """The confidence of each value. That of a list or an object is the lowest of the values in it."""
    lowest: dict[KeyPath, float] = {}
    for pointer, value in confidence.items():
        keys = split_pointer(pointer)
        for depth in range(len(keys) + 1):
            lowest[keys[:depth]] = min(value, lowest.get(keys[:depth], value))
    return lowest


def _values_without_column(value: Any, keys: KeyPath, shown: set[KeyPath]) -> Iterator[str]:
    if keys in shown or value is None:
        return
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _values_without_column(child, (*keys, str(key)), shown)
    else:
        yield f"{join_pointer(keys)} ({json.dumps(value, ensure_ascii=False)})"


def csv_cell(value: Any) -> str:
    """A value as a CSV file holds it: text as it is, and anything else as JSON."""
    if isinstance(value, str):
        # A spreadsheet would run such text as a formula; the apostrophe is its own mark for "this is text".
        return "'" + value if value.lstrip(" ").startswith(FORMULA_STARTS) else value
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(csv_cell, row) for row in rows)
    return text.getvalue()
