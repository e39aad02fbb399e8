"""What a tool returned, as the text and pictures that the model is shown."""

import dataclasses
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from treadle_types.media import Image, Media

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")  # how Python's default `repr` ends


def result_parts(value: Any) -> list[str | Media]:
    """A tool's result as one text or, if it has pictures or other media, as a part for each item."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    items = [Image(item) if hasattr(item, "getbands") else item for item in items]  # PIL's
    if not any(isinstance(item, Media) for item in items):
        return [result_text(value)]
    return [item if isinstance(item, Media) else result_text(item) for item in items]


def result_text(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    data = _jsonable(value)
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    return text.encode(errors="replace").decode()  # a file name can hold lone surrogates


def _jsonable(value: Any) -> Any:
    if isinstance(value, str):
        return value
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(_to_containers(value), fallback=_convert_unknown)


def _to_containers(value: Any) -> Any:
    """Rows and tables as dicts by column, where pydantic would drop their names or not know them."""
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return f"[{len(value)} bytes of binary data]"
    if isinstance(value, str | type) or hasattr(type(value), "__pydantic_serializer__"):
        return value
    if isinstance(value, datetime) and value != value:  # pandas' missing time
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: _to_containers(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, SimpleNamespace):
        return _to_containers(_public_attributes(value))
    if hasattr(type(value), "_asdict") and hasattr(value, "_fields"):  # a named tuple, or SQLAlchemy's row
        return _by_column(value._fields, value)
    for method in ("to_dicts", "to_pylist"):  # polars' and Arrow's tables
        if hasattr(type(value), method):
            return _to_containers(getattr(value, method)())
    if hasattr(type(value), "iterrows"):  # pandas' table, whose index is data unless it only counts the rows
        is_labelled = any(value.index.names) or value.index.dtype.kind != "i"
        return _to_containers((value.reset_index() if is_labelled else value).to_dict("records"))
    if isinstance(value, Mapping):
        return {key: _to_containers(item) for key, item in value.items()}
    if hasattr(type(value), "keys") and hasattr(type(value), "__getitem__"):
        return _row_as_dict(value)
    if isinstance(value, list | tuple | deque | Iterator):  # a cursor is an iterator
        return [_to_containers(item) for item in value]
    return value


def _row_as_dict(row: Any) -> dict[Any, Any]:
    """`sqlite3.Row` and its like."""
    names, cells = list(row.keys()), list(row)
    if cells == names or len(cells) != len(names):  # it iterates over its keys, as a dict does
        cells = [row[name] for name in names]
    return _by_column(names, cells)


def _by_column(names: Iterable[Any], cells: Iterable[Any]) -> dict[Any, Any]:
    """A join can repeat a column's name, and each repeat gets a number so that no cell is lost."""
    columns: dict[Any, Any] = {}
    for name, cell in zip(names, cells, strict=True):
        unique, count = name, 1
        while unique in columns:
            unique, count = f"{name}:{count}", count + 1
        columns[unique] = _to_containers(cell)
    return columns


def _convert_unknown(value: Any) -> Any:
    """An object of a type that pydantic does not know. Python's default `repr` would tell the model only an address."""
    kind: Any = type(value)
    if (converted := _to_containers(value)) is not value:
        return converted
    for method in ("tolist", "to_list"):  # arrays and columns, whose `str` leaves out the middle
        if hasattr(kind, method):
            return _to_containers(getattr(value, method)())
    has_str = kind.__str__ is not object.__str__
    if isinstance(value, Iterable) and not has_str:
        return _to_containers(list(value))
    if has_str or kind.__repr__ is not object.__repr__:
        text = str(value)
        # Attributes that the class leaves out of its text may be secrets, so they stay out.
        shown = _public_attributes(value).items() if _ADDRESS.search(text) else ()
        if not (attributes := {name: item for name, item in shown if repr(item) in text}):
            return text
    else:
        attributes = _public_attributes(value)
    # One level only: a record's links may lead to its whole database, or to a client and its keys.
    return {name: _convert_attribute(item) for name, item in attributes.items()} or f"<{kind.__name__}>"


def _public_attributes(value: Any) -> dict[str, Any]:
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return {name: getattr(value, name) for name in names if not name.startswith("_") and hasattr(value, name)}


def _convert_attribute(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(_to_containers(value), fallback=lambda other: f"<{type(other).__name__}>")
