"""Dataclasses to JSON data and back. Reading follows the type hints, and builds nothing that they do not name."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

TAG = "$"  # the key that names a dataclass
# A class's tag is its name, except for these. Tags and field names are the protocol, so a test pins them.
_TAGS = {"ModelCard": "Card", "TranscriptUpdate": "Heard", "UpdateBatch": "Batch"}

_SCALARS = frozenset({str, int, float, bool, NoneType})


class Mismatch(ValueError):
    """The data is not of the type that was expected."""


def write(value: Any, put: Callable[[bytes], Any]) -> Any:
    """`put` gives what stands for some bytes. A field at its default is left out, so that older readers can go on."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        return [write(item, put) for item in value]
    kind: Any = type(value)
    if is_dataclass(value):
        members = ((name, getattr(value, name), default) for name, default in _defaults(kind).items())
        return {TAG: _tag(kind)} | {name: write(item, put) for name, item, default in members if item != default}
    if isinstance(value, Mapping):
        return {key: write(item, put) for key, item in value.items()}
    if isinstance(value, bytes):
        return put(value)
    return value.tolist() if hasattr(value, "tolist") else value


class WireReader:
    """`get` undoes `put`. `hints` replaces the types of fields by name. A `lenient` one passes over unknown fields."""

    def __init__(self, get: Callable[[Any], bytes], hints: Mapping[str, Any], lenient: bool = False) -> None:
        self._get, self._hints, self._lenient = get, hints, lenient

    def read(self, data: Any, hint: Any, where: str) -> Any:
        if hint is Any or (type(data) is hint and hint is not str):
            return data
        origin, arguments = _parts(hint)
        if hint is str and isinstance(data, str):
            if self._lenient or data.isascii() or _encodes(data):
                return data
        elif hint is float and type(data) is int and abs(data) < 2**64:
            return float(data)
        elif hint is bytes:
            return self._get(data)
        elif origin is Literal:
            if data in arguments:
                return data
        elif origin in (Union, UnionType):
            return self._one_of(data, arguments, where)
        elif origin in (Sequence, tuple, list) and isinstance(data, list):
            each = arguments if origin is tuple and ... not in arguments else arguments[:1] * len(data)
            if len(each) == len(data):
                return tuple(self.read(item, kind, where) for item, kind in zip(data, each, strict=True))
        elif origin in (Mapping, dict) and isinstance(data, dict):
            return {key: self.read(item, arguments[1], where) for key, item in data.items()}
        elif isinstance(data, dict) and isinstance(data.get(TAG), str) and (kind := _named(hint).get(data[TAG])):
            return self._instance(data, kind)
        raise Mismatch(f"{where} cannot be {data!r:.60}")

    def _one_of(self, data: Any, options: Sequence[Any], where: str) -> Any:
        tag = data.get(TAG) if isinstance(data, dict) else None
        for option in options:
            if isinstance(tag, str) and tag in _named(option):
                return self._instance(data, _named(option)[tag])
        for option in options:
            try:
                return self.read(data, option, where)
            except Mismatch:
                continue
        raise Mismatch(f"{where} cannot be {data!r:.60}")

    def _instance(self, data: Mapping[str, Any], kind: type) -> Any:
        defaults = _defaults(kind)
        if not self._lenient and (unknown := data.keys() - defaults.keys() - {TAG}):
            raise Mismatch(f"{kind.__name__} has no {min(unknown)!r:.60} in this version")
        for name, default in defaults.items():
            if default is MISSING and name not in data:
                raise Mismatch(f"{kind.__name__} lacks its {name}")
        given = data.keys() & defaults.keys()
        return kind(**{name: self.read(data[name], self._hints.get(name) or _hint(kind, name), name) for name in given})


def _tag(kind: type) -> str:
    return _TAGS.get(kind.__name__, kind.__name__)


def _encodes(text: str) -> bool:
    try:
        return bool(text.encode())
    except UnicodeEncodeError:
        return False


@cache
def _parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(hint), get_args(hint)


@cache
def _hint(kind: Any, name: str) -> Any:
    """One field's alone, as another's may name what is imported only for type checkers."""
    annotated = SimpleNamespace(__annotations__={name: kind.__dataclass_fields__[name].type})
    return get_type_hints(annotated, vars(sys.modules[kind.__module__]))[name]


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {
        each.name: each.default if each.default_factory is MISSING else each.default_factory() for each in fields(kind)
    }


@cache
def _named(hint: Any) -> dict[str, type]:
    """The dataclass and its subclasses, by name."""
    if not (isinstance(hint, type) and is_dataclass(hint)):
        return {}
    return {_tag(kind): kind for kind in (*hint.__subclasses__(), hint)}
