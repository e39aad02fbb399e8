"""Arguments as Gemma writes them: like JSON, with bare keys and unescaped strings between a quote marker."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from treadle_parsers.encodings import values
from treadle_parsers.encodings.base import Encoding, to_json
from treadle_parsers.syntax import literals
from treadle_parsers.syntax.nodes import series
from treadle_parsers.syntax.output import OpenCall
from treadle_parsers.syntax.scanner import Malformed, Reader, Scanner
from treadle_parsers.syntax.schema import Branch, SchemaView
from treadle_parsers.syntax.template import Segment
from treadle_types.grammar import Marker, Node, Text


@dataclass(frozen=True)
class BareKeys(Encoding):
    """`{key:<quote>text<quote>,other:[1,2]}`"""

    quote: str

    def read(self, source: Scanner, call: OpenCall, tail: str) -> Reader[None]:
        if (yield from source.after_space()) != "{":
            raise Malformed
        yield from literals.read_value(source, call.write, literals.Dialect(python=True, quote=self.quote))

    def grammar(self, name: str, schema: SchemaView, tail: str) -> Node:
        return _Grammar(self.quote).arguments(name, schema)

    def write_object(self, arguments: Mapping[str, Any]) -> list[Segment]:
        segments = []
        for key in _sorted(arguments):
            segments += [Segment(","), *_key(key, self.quote), *self._write(arguments[key])]
        return [Segment("{"), *segments[1:], Segment("}")]

    def _write(self, value: object) -> list[Segment]:
        if isinstance(value, str):
            return [Segment(self.quote, True), Segment(value), Segment(self.quote, True)]
        if isinstance(value, Mapping):
            return self.write_object(value)
        if isinstance(value, list | tuple):
            segments = [segment for item in value for segment in (Segment(","), *self._write(item))]
            return [Segment("["), *segments[1:], Segment("]")]
        return [Segment(to_json(value))]

    def templates(self) -> tuple[str, ...]:
        return (self.quote,)

    def last_closer(self) -> str:
        return "}"


def _sorted(keys: Iterable[str]) -> list[str]:
    """The order in which Gemma's templates put keys, and so the one that it has learned."""
    return sorted(keys, key=str.lower)


def _key(key: str, quote: str) -> list[Segment]:
    if key and key == key.strip() and not set(key) & set(":,{}[]<\"'"):
        return [Segment(key + ":")]
    return [Segment(quote, True), Segment(key), Segment(quote, True), Segment(":")]


class _Grammar(values.NestedGrammar):
    def __init__(self, quote: str) -> None:
        super().__init__()
        self._quote = quote

    def string(self, branch: Branch) -> Node:
        return series(Marker(self._quote), values.raw_string(branch, (self._quote,)), Marker(self._quote))

    def array(self, schema: SchemaView, branch: Branch) -> Node | None:
        items = self.items(schema, branch, lambda item: item, Text(","))
        return None if items is None else series(Text("["), items, Text("]"))

    def object(self, schema: SchemaView, branch: Branch) -> Node | None:
        members = values.object_members(schema, branch, self._member, Text(","), _sorted)
        return None if members is None else series(Text("{"), members, Text("}"))

    def _member(self, key: str | None, schema: SchemaView) -> Node | None:
        if (value := self.value(schema)) is None:
            return None
        if key is None:
            return series(values.ANY_KEY, Text(":"), value)
        return series(*((Marker if part.is_marker else Text)(part.text) for part in _key(key, self._quote)), value)
