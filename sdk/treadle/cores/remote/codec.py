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


class DecodeError(ValueError):
    """The data is not of the type that was expected."""


def write(value: Any, encode_bytes: Callable[[bytes], Any]) -> Any:
    """A value as JSON data. Fields at their defaults are left out, so that older readers still accept it."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        return [write(item, encode_bytes) for item in value]
    kind: Any = type(value)
    if is_dataclass(value):
        members = ((name, getattr(value, name), default) for name, default in _defaults(kind).items())
        return {TAG: _tag(kind)} | {
            name: write(item, encode_bytes) for name, item, default in members if item != default
        }
    if isinstance(value, Mapping):
        return {key: write(item, encode_bytes) for key, item in value.items()}
    if isinstance(value, bytes):
        return encode_bytes(value)
    return value.tolist() if hasattr(value, "tolist") else value


class WireReader:
    """Builds dataclasses from JSON data.

    `decode_bytes` reverses `write`'s `encode_bytes`. `hints` overrides the types of fields by name. A `lenient` reader
    ignores unknown fields.
    """

    def __init__(self, decode_bytes: Callable[[Any], bytes], hints: Mapping[str, Any], lenient: bool = False) -> None:
        self._decode_bytes, self._hints, self._lenient = decode_bytes, hints, lenient

    def read(self, data: Any, hint: Any, where: str) -> Any:
        if hint is Any or (type(data) is hint and hint is not str):
            return data
        origin, arguments = _origin_and_args(hint)
        if hint is str and isinstance(data, str):
            if self._lenient or data.isascii() or _is_valid_utf8(data):
                return data
        elif hint is float and type(data) is int and abs(data) < 2**64:
            return float(data)
        elif hint is bytes:
            return self._decode_bytes(data)
        elif origin is Literal:
            if data in arguments:
                return data
        elif origin in (Union, UnionType):
            return self._read_union(data, arguments, where)
        elif origin in (Sequence, tuple, list) and isinstance(data, list):
            item_types = arguments if origin is tuple and ... not in arguments else arguments[:1] * len(data)
            if len(item_types) == len(data):
                return tuple(self.read(item, kind, where) for item, kind in zip(data, item_types, strict=True))
        elif origin in (Mapping, dict) and isinstance(data, dict):
            return {key: self.read(item, arguments[1], where) for key, item in data.items()}
        elif (
            isinstance(data, dict) and isinstance(data.get(TAG), str) and (kind := _classes_by_tag(hint).get(data[TAG]))
        ):
            return self._instance(data, kind)
        raise DecodeError(f"{where} cannot be {data!r:.60}")

    def _read_union(self, data: Any, options: Sequence[Any], where: str) -> Any:
        tag = data.get(TAG) if isinstance(data, dict) else None
        for option in options:
            if isinstance(tag, str) and tag in _classes_by_tag(option):
                return self._instance(data, _classes_by_tag(option)[tag])
        for option in options:
            try:
                return self.read(data, option, where)
            except DecodeError:
                continue
        raise DecodeError(f"{where} cannot be {data!r:.60}")

    def _instance(self, data: Mapping[str, Any], kind: type) -> Any:
        defaults = _defaults(kind)
        if not self._lenient and (unknown := data.keys() - defaults.keys() - {TAG}):
            raise DecodeError(f"{kind.__name__} has no {min(unknown)!r:.60} in this version")
        for name, default in defaults.items():
            if default is MISSING and name not in data:
                raise DecodeError(f"{kind.__name__} lacks its {name}")
        given = data.keys() & defaults.keys()
        return kind(**{name: self.read(data[name], self._hints.get(name) or _hint(kind, name), name) for name in given})


def _tag(kind: type) -> str:
    return _TAGS.get(kind.__name__, kind.__name__)


def _is_valid_utf8(text: str) -> bool:
    try:
        return bool(text.encode())
    except UnicodeEncodeError:
        return False


@cache
def _origin_and_args(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(hint), get_args(hint)


@cache
def _hint(kind: Any, name: str) -> Any:
    """One field's type. It is resolved alone, as other fields may name types imported only for type checkers."""
    annotated = SimpleNamespace(__annotations__={name: kind.__dataclass_fields__[name].type})
    return get_type_hints(annotated, vars(sys.modules[kind.__module__]))[name]


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(kind)
    }


@cache
def _classes_by_tag(hint: Any) -> dict[str, type]:
    """The dataclass and its subclasses, by tag."""
    if not (isinstance(hint, type) and is_dataclass(hint)):
        return {}
    return {_tag(kind): kind for kind in (*hint.__subclasses__(), hint)}
