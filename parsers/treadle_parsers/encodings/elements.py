"""Arguments as nested elements, typed by the tool's schema."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle_parsers.encodings import values
from treadle_parsers.encodings.base import Encoding, to_json
from treadle_parsers.encodings.raw import RawValue
from treadle_parsers.syntax import literals, template
from treadle_parsers.syntax.nodes import NOTHING, optional, series
from treadle_parsers.syntax.output import OpenCall
from treadle_parsers.syntax.scanner import Malformed, Reader, Scanner, Sink, template_set
from treadle_parsers.syntax.schema import Branch, SchemaView, as_list
from treadle_parsers.syntax.template import Segment
from treadle_types.grammar import Marker, Node, Text

_ITEM = "item"


@dataclass(frozen=True)
class Elements(Encoding):
    """`<key>value</key>` at every depth, with `<item>` for a list's members and `prefix` before each tag.

    Members that are null are left out, so a required one that may be null and is missing is read as null.
    """

    prefix: str

    def read(self, source: Scanner, call: OpenCall, tail: str) -> Reader[None]:
        return self._read_children(source, call.write, call.schema, is_array=False, depth=0)

    def _read_children(
        self, source: Scanner, out: Sink, schema: SchemaView, is_array: bool, depth: int
    ) -> Reader[None]:
        """Read elements up to a closing tag."""
        if depth >= literals.MAX_DEPTH:
            raise Malformed
        out("[" if is_array else "{")
        keys: list[str] = []
        tags = template_set(self.prefix + "</", self.prefix + "<{key}>")
        while (found := (yield from source.expect_match(tags, consume=False))).which == 1:
            yield from source.match(tags)
            key = found.fields.get("key", "")
            out(", " * bool(keys) + ("" if is_array else to_json(key) + ": "))
            yield from self._read_value(source, out, schema.child(len(keys) if is_array else key), key, depth)
            keys.append(key)
        nulls = [] if is_array else [f"{to_json(key)}: null" for key in _missing_nullable_keys(schema, keys)]
        out(", " * bool(keys and nulls) + ", ".join(nulls) + ("]" if is_array else "}"))

    def _read_value(self, source: Scanner, out: Sink, schema: SchemaView, key: str, depth: int) -> Reader[None]:
        closer = f"{self.prefix}</{key}>"
        value = RawValue(schema, out)
        containers = [kind for kind in ("array", "object") if kind in schema.kinds]
        if containers:
            value.write((yield from source.space()))
            found = yield from source.match(template_set(self.prefix + "</", self.prefix + "<{key}>"), consume=False)
            if found and (found.which or "string" not in schema.kinds):
                is_array = "array" in containers and (found.fields.get("key", _ITEM) == _ITEM or len(containers) == 1)
                yield from self._read_children(source, out, schema, is_array, depth + 1)
                yield from source.expect(closer)
                return
        has_closer = False
        while (yield from source.until(template_set(self.prefix), value.write, consume=False)):
            if (yield from source.take(closer)):
                # It ends the value only where another tag comes next, which at the top cannot be the same one.
                space = yield from source.space()
                is_repeated, _ = yield from source.look_ahead(lambda scanner: scanner.take(closer))
                at_tag = yield from source.match(template_set(self.prefix), consume=False)
                if at_tag and (depth or not is_repeated):
                    value.close()
                    return
                has_closer = True
                value.write(closer + space)
            elif has_closer:  # two members with something between them, which must not pass for one
                break
            else:
                value.write(source.advance(1))
        raise Malformed

    def grammar(self, name: str, schema: SchemaView, tail: str) -> Node:
        return _Grammar(self.prefix).arguments(name, schema)

    def write_object(self, arguments: Mapping[str, Any]) -> list[Segment]:
        return [part for key, value in arguments.items() if value is not None for part in self._write(key, value)]

    def _write(self, key: str, value: object) -> list[Segment]:
        if isinstance(value, Mapping):
            inside = self.write_object(value)
        elif isinstance(value, list | tuple):
            inside = [segment for item in value for segment in self._write(_ITEM, item)]
        else:
            inside = [Segment(value if isinstance(value, str) else to_json(value))]
        opener, closer = (template.write(self.prefix + tag, key=key) for tag in ("<{key}>", "</{key}>"))
        return [*opener, *inside, *closer]

    def templates(self) -> tuple[str, ...]:
        return (self.prefix,)

    def last_closer(self) -> str:
        return self.prefix + "</{key}>"


def _missing_nullable_keys(schema: SchemaView, present: list[str]) -> list[str]:
    """Required members that are missing and may be null."""
    required = [as_list(branch.get("required")) for branch in schema.branches if branch["type"] == "object"]
    always = (
        [key for key in required[0] if isinstance(key, str) and all(key in r for r in required)] if required else []
    )
    missing = [key for key in dict.fromkeys(always) if key not in present]
    return [key for key in missing if "null" in schema.child(key).kinds and not schema.child(key).is_untyped]


class _Grammar(values.NestedGrammar):
    quotes_strings = False

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def string(self, branch: Branch) -> Node:
        return values.raw_string(branch, (self._prefix,))

    def array(self, schema: SchemaView, branch: Branch) -> Node | None:
        return self.items(schema, branch, lambda item: self._element(Text(_ITEM), item), NOTHING)

    def object(self, schema: SchemaView, branch: Branch) -> Node | None:
        return values.object_members(schema, branch, self._member, NOTHING)

    def _member(self, key: str | None, schema: SchemaView) -> Node | None:
        if (value := self.value(schema)) is None:
            return None
        element = self._element(values.ANY_KEY if key is None else Text(key), value)
        return optional(element) if key and "null" in schema.kinds and not schema.is_untyped else element

    def _element(self, key: Node, value: Node) -> Node:
        return series(
            Marker(self._prefix + "<"), key, Marker(">"), value, Marker(self._prefix + "</"), key, Marker(">")
        )
