"""JSON Pointers, and the paths of keys that they stand for."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

KeyPath: TypeAlias = tuple[str, ...]  # from a value to one inside it; a list's index is written in digits


def split_pointer(pointer: str) -> KeyPath:
    return tuple(key.replace("~1", "/").replace("~0", "~") for key in pointer.removeprefix("/").split("/") if key)


def join_pointer(path: Iterable[str]) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in path)


def value_at(value: Any, path: Iterable[str]) -> Any:
    """The value at a path, or None if there is none."""
    for key in path:
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            value = value.get(key) if isinstance(value, Mapping) else None
    return value
