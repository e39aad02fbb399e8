"""How `extract` writes a file's result: as a JSON line, or as CSV rows."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NotRequired, Protocol, TypedDict

from treadle.cli.console import notice
from treadle.extraction.schema.pointers import KeyPath, join_pointer, split_pointer, value_at
from treadle.flags.errors import UsageError

UNCHECKED = "read by an earlier version of Treadle, which made no checks"
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class FileResult(TypedDict):
    """One input file's JSON line. It has `data` or `error`."""

    file: str
    data: NotRequired[Any]
    sources: NotRequired[dict[str, list[dict[str, Any]]]]
    review: NotRequired[dict[str, str]]
    notices: NotRequired[list[str]]
    model: NotRequired[str]
    confidence: NotRequired[dict[str, float]]
    error: NotRequired[str]


class OutputLayout(Protocol):
    """An output format: a header, then the lines for each result."""

    header: str

    def lines(self, result: FileResult) -> str: ...

    def without_review(self) -> "OutputLayout":
        """The layout of an output that was written before records had flags, so that it can be resumed."""


class JsonLines:
    header = ""

    def lines(self, result: FileResult) -> str:
        return json.dumps(result, ensure_ascii=False) + "\n"

    def without_review(self) -> OutputLayout:
        return self


class Table:
    """A row for each element of one array, beside the fields that lie outside it.

    Columns come from the schema, so they are the same whatever the files hold. A file that failed or has
    no elements still gets one row: it would otherwise vanish from the sheet.
    """

    def __init__(self, schema: Any, pointer: str, confidence: bool, with_review: bool = True) -> None:
        self._schema, self._pointer = schema, pointer
        self._last_columns = ["error", "review", "notices"] if with_review else ["error"]
        self._confidence = confidence
        self._array = split_pointer(pointer)
        self._outer = [keys for keys in self._fields(schema) if keys != self._array]
        self._inner = self._element_fields(pointer)
        names = [".".join(keys) for keys in self._outer]
        names += [".".join(self._array + keys) or "value" for keys in self._inner]
        names = [f"data.{name}" if name in ("file", *self._last_columns) else name for name in names]
        if confidence:
            names += [f"confidence.{name}" for name in names]
        self.header = _csv([["file", *names, *self._last_columns]])

    def without_review(self) -> OutputLayout:
        return Table(self._schema, self._pointer, self._confidence, with_review=False)

    def lines(self, result: FileResult) -> str:
        data = result.get("data")
        elements = value_at(data, self._array)
        count = len(elements) if isinstance(elements, list) else 0
        rows, shown = [], set()
        for index in range(max(count, 1)):
            fields = [*self._outer, *((*self._array, str(index), *keys) for keys in self._inner)]
            row = [value_at(data, keys) for keys in fields]
            if self._confidence:
                row += [_min_confidence(result.get("confidence", {}), keys) for keys in fields]
            notices = result.get("notices", [UNCHECKED] if "data" in result else [])
            last = {"error": result.get("error"), "review": self._review(result, index), "notices": "; ".join(notices)}
            rows.append([result["file"], *row, *(last[column] for column in self._last_columns)])
            shown.update(fields)
        if left_out := ", ".join(_values_without_column(data, (), shown)):
            notice(f"{result['file']}: the schema does not name {left_out}, so the table has no column for it")
        return _csv(rows)

    def _review(self, result: FileResult, index: int) -> str:
        """The flags of one row: all but those of the array's other elements."""
        flags = []
        for pointer, reason in result.get("review", {}).items():
            keys = split_pointer(pointer)
            depth = len(self._array)
            if not (self._inner and keys[:depth] == self._array and len(keys) > depth and keys[depth] != str(index)):
                flags.append(f"{pointer}: {reason}" if pointer else reason)
        return "; ".join(flags)

    def _element_fields(self, pointer: str) -> list[KeyPath]:
        node = self._schema
        for key in self._array:
            node = self._properties(node).get(key)
        arrays = [
            subschema
            for subschema in self._subschemas(node)
            if "items" in subschema or subschema.get("type") == "array"
        ]
        if arrays:
            return list(self._fields({"anyOf": [subschema.get("items") for subschema in arrays]}))
        if self._array:
            raise UsageError(f"--rows {pointer} does not point at an array in the schema")
        self._outer = list(self._fields(self._schema))  # the whole answer is the row
        return []

    def _subschemas(self, node: Any, followed: frozenset[str] = frozenset()) -> Iterator[Mapping[str, Any]]:
        """A schema, and every schema that it refers to or combines."""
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

    def _fields(self, node: Any, keys: KeyPath = (), ancestors: frozenset[int] = frozenset()) -> Iterator[KeyPath]:
        """Yield each column's key path. An array, an open object or a recursive object is one column."""
        subschemas = {id(subschema) for subschema in self._subschemas(node) if "properties" in subschema}
        properties = self._properties(node)
        if not properties or subschemas & ancestors:
            yield keys
            return
        for name, child in properties.items():
            yield from self._fields(child, (*keys, name), ancestors | subschemas)


def _min_confidence(confidence: Mapping[str, float], keys: KeyPath) -> float | None:
    """The confidence of a cell, which is the lowest of the values in it."""
    pointer = join_pointer(keys)
    if pointer in confidence:
        return confidence[pointer]
    return min((value for leaf, value in confidence.items() if leaf.startswith(pointer + "/")), default=None)


def _values_without_column(value: Any, keys: KeyPath, shown: set[KeyPath]) -> Iterator[str]:
    if keys in shown or value is None:
        return
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _values_without_column(child, (*keys, str(key)), shown)
    else:
        yield f"{join_pointer(keys)} ({json.dumps(value, ensure_ascii=False)})"


def _cell(value: Any) -> str:
    if isinstance(value, str):
        # A spreadsheet would run such text as a formula; the apostrophe is its own mark for "this is text".
        return "'" + value if value.lstrip(" ").startswith(FORMULA_STARTS) else value
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()
