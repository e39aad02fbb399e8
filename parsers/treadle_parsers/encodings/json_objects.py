"""Arguments as JSON: alone, or in an object that also names the tool."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from treadle_parsers.encodings.base import Encoding, to_json
from treadle_parsers.syntax import literals
from treadle_parsers.syntax.literals import JSON
from treadle_parsers.syntax.nodes import series
from treadle_parsers.syntax.output import OpenCall
from treadle_parsers.syntax.scanner import Malformed, Reader, Scanner
from treadle_parsers.syntax.schema import SchemaView
from treadle_parsers.syntax.template import Segment
from treadle_types.grammar import Json, Node, Regex, Text

_METADATA_KEYS = ("type", "id")  # members that say nothing of the call


@dataclass(frozen=True)
class JsonObject(Encoding):
    """`{"key": value}`"""

    def read(self, source: Scanner, call: OpenCall, tail: str) -> Reader[None]:
        if (yield from source.after_space()) != "{":
            raise Malformed
        yield from literals.read_value(source, call.write, JSON)

    def grammar(self, name: str, schema: SchemaView, tail: str) -> Node:
        return Json(schema.text())

    def write_object(self, arguments: Mapping[str, Any]) -> list[Segment]:
        return [Segment(to_json(dict(arguments)))]


@dataclass(frozen=True)
class JsonCall(JsonObject):
    """`{"name": name, "arguments": {...}}` in any order. With no `name_key`, `{name: {...}}`."""

    holds_name: ClassVar[bool] = True

    name_key: str | None = "name"
    arguments_keys: tuple[str, ...] = ("arguments", "parameters")  # the first is written
    index_key: str | None = None  # a first member, which numbers the turn's calls

    def read(self, source: Scanner, call: OpenCall, tail: str) -> Reader[None]:
        yield from source.expect("{")
        first, has_arguments = True, False
        while (yield from literals.next_member(source, "}", first=first, trailing_comma=False)):
            first = False
            key = yield from literals.read_key(source, JSON)
            if self.name_key is None:
                call.set_name(key)
            if self.name_key is None or key in self.arguments_keys:
                if has_arguments:
                    raise Malformed
                has_arguments = True
                yield from self._read_arguments(source, call)
            elif key == self.name_key:
                call.set_name((yield from _read_json(source)))
            elif call.bare and key not in _METADATA_KEYS:
                raise Malformed
            else:
                yield from _read_json(source)
        if not call.name or (call.bare and not has_arguments):
            raise Malformed
        call.write("" if has_arguments else "{}")

    def _read_arguments(self, source: Scanner, call: OpenCall) -> Reader[None]:
        if (yield from source.after_space()) == "{" or call.bare:
            yield from super().read(source, call, "")
            return
        # Models also write null, or the object inside a string as OpenAI's API does.
        value = yield from _read_json(source)
        text = "{}" if value is None else literals.convert(value, JSON) if isinstance(value, str) else None
        if not text or not text.startswith("{"):
            raise Malformed
        call.write(text)

    def grammar(self, name: str, schema: SchemaView, tail: str) -> Node:
        numbered = [Text(f'{{"{self.index_key}": "'), Regex("[0-9]{1,4}"), Text('", ')]
        start = numbered if self.index_key else [Text("{")]
        return series(*start, Text(self._before_arguments(name)), Json(schema.text()), Text("}"))

    def whole_grammar(self, name: str, schema: SchemaView, tail: str) -> Node:
        """The call as one JSON value, which a matcher can follow beside a JSON answer that begins the same way."""
        members = {self.name_key: {"const": name}, self.arguments_keys[0]: {"$ref": "#"}}
        call = {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}
        return Json(schema.at(call).text())

    def write(self, name: str, arguments: Mapping[str, Any] | str, index: int) -> list[Segment]:
        start = f'{{"{self.index_key}": "{index}", ' if self.index_key else "{"
        return [Segment(start + self._before_arguments(name)), *super().write(name, arguments, index), Segment("}")]

    def first_keys(self) -> tuple[str, ...]:
        return (self.name_key, *self.arguments_keys, *_METADATA_KEYS) if self.name_key else ()

    def _before_arguments(self, name: str) -> str:
        members = {self.name_key: name, self.arguments_keys[0]: 0} if self.name_key else {name: 0}
        return to_json(members).removeprefix("{").removesuffix("0}")


def _read_json(source: Scanner) -> Reader[Any]:
    parts: list[str] = []
    yield from literals.read_value(source, parts.append, JSON)
    return json.loads("".join(parts))
