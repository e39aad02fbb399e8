"""Arguments as a tag each, holding unescaped text."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any

from treadle_parsers.encodings import values
from treadle_parsers.encodings.base import Encoding, to_json
from treadle_parsers.encodings.raw import RawValue
from treadle_parsers.encodings.tag_text import TagText, tail_markers
from treadle_parsers.syntax import literals, template
from treadle_parsers.syntax.nodes import one_of, regex_literal, series
from treadle_parsers.syntax.output import OpenCall
from treadle_parsers.syntax.scanner import Malformed, Reader, Scanner, template_set
from treadle_parsers.syntax.schema import JSON_TYPES, Branch, SchemaView, as_list, as_mapping, json_type_of
from treadle_parsers.syntax.template import Segment
from treadle_types.grammar import Free, Marker, Node, Repeat, Text

_STRING = SchemaView({"type": "string"})
_NOT_STRING = SchemaView({"type": [kind for kind in JSON_TYPES if kind != "string"]})
_CDATA, _CDATA_END = "<![CDATA[", "]]>"


@dataclass(frozen=True)
class Tags(Encoding):
    """Each argument is `tag`, a template with `{key}` and `{value}`. The tool's schema types the value.

    With `string_type`, the tag's `{type}` does: it is that word for a string, and for JSON it is `json_type`,
    or else the JSON type's name.
    """

    tag: str
    _: KW_ONLY
    framed: bool = False  # a line break on each side of the value is not part of it
    string_type: str = ""
    json_type: str = ""
    cdata: bool = False  # a value may be a CDATA section

    @cached_property
    def _opener(self) -> str:
        return template.split_at(self.tag, "value")[0]

    @cached_property
    def _closer(self) -> str:
        return template.split_at(self.tag, "value")[1]

    @property
    def _frame(self) -> str:
        return "\n" * self.framed

    def read(self, source: Scanner, call: OpenCall, tail: str) -> Reader[None]:
        next_tag = template_set(self._opener, template.leading_literal(template.plain_text(tail)))
        awaited = _declared_keys(call.schema)
        text = TagText(self._opener, self._closer, tail, awaited)
        comma = ""
        while (found := (yield from source.expect_match(next_tag, consume=False))).which == 0:
            yield from source.match(next_tag)
            key = found.fields.get("key", "")
            call.write(f"{comma or '{'}{to_json(key)}: ")
            comma = ", "
            awaited.discard(key)
            schema = self._typed(call.schema.child(key), found.fields.get("type"))
            yield from self._read_value(source, call, schema, text)
        call.write("}" if comma else "{}")

    def _typed(self, schema: SchemaView, stated: str | None) -> SchemaView:
        if self.string_type:
            return _STRING if stated in (self.string_type, None) else _NOT_STRING
        if stated in JSON_TYPES and (stated in schema.kinds or schema.is_untyped):
            return _STRING if stated == "string" else _NOT_STRING
        return schema

    def _read_value(self, source: Scanner, call: OpenCall, schema: SchemaView, text: TagText) -> Reader[None]:
        yield from source.take(self._frame)
        value = RawValue(schema, call.write, self._frame)
        closer = template_set(self._closer)
        may_be_string = "string" in schema.kinds
        space = (yield from source.space()) if self.cdata or not may_be_string else ""
        if self.cdata and (yield from source.take(_CDATA)):
            ends = template_set(f"{_CDATA_END} {self._closer}", _CDATA_END + _CDATA)
            while (end := (yield from source.until(ends, value.write))) and end.which:
                pass
            if not end:
                raise Malformed
        elif not may_be_string and (yield from source.peek()) in ("[", "{"):
            # Read as a literal, so that it streams and so that a closer inside one of its strings is data.
            yield from literals.read_value(source, call.write, literals.PYTHON)
            yield from source.expect_match(closer)
            return
        else:
            value.write(space)
            if may_be_string:
                yield from text.read(source, value.write)
            elif not (yield from source.until(closer, value.write)):
                raise Malformed
        value.close()

    def grammar(self, name: str, schema: SchemaView, tail: str) -> Node:
        return values.members(schema, partial(self._member, partial(self._string, _closed_keys(schema), tail)))

    def _string(self, keys: list[str], tail: str, branch: Branch) -> Node:
        """Text that may hold the closer wherever `TagText` would not take it for the end. `keys` are all the tool's."""
        stop, opener = template.plain_text(self._closer).strip(), template.leading_literal(self._opener)
        if self.cdata or not opener:
            return values.raw_string(branch, (stop, _CDATA)[: 1 + self.cdata], self._frame)

        def call_goes_on(next_opener: str) -> str:
            return rf"\s*(?:{'|'.join([next_opener, *map(regex_literal, tail_markers(tail))])})"

        any_opener = regex_literal(opener)
        if not values.is_any_string(branch):
            unless = rf"[\s\S]*{regex_literal(stop)}{call_goes_on(any_opener)}"
            return values.raw_string(branch, (), self._frame, unless)
        # The closer is a marker here too, since a matcher takes a token that is one for nothing else.
        later = series(Marker(stop), Free((stop,), unless=call_goes_on(any_opener)))
        plain = series(Free((stop,)), Repeat(later, 0, None))
        before_key, after_key = template.split_at(self._opener, "key")
        if not keys or before_key != opener:
            return plain
        # As in an XML file: a tag that the text opened may be followed by another that is none of the tool's.
        own_opener = f"{any_opener}(?:{'|'.join(map(regex_literal, keys))}){regex_literal(after_key[:1])}"
        later = series(Marker(stop), Free((stop,), unless=call_goes_on(own_opener)))
        return one_of(plain, series(Free((stop,), (rf"[\s\S]*{any_opener}[\s\S]*",)), Repeat(later, 1, None)))

    def _member(self, string: Callable[[Branch], Node], key: str | None, schema: SchemaView) -> Node | None:
        by_label: dict[str, list[Branch]] = {}
        for branch in schema.branches:
            by_label.setdefault(self._label(branch["type"]) if self.string_type else "", []).append(branch)
        options = []
        for label, branches in by_label.items():
            types = Text(label) if label else one_of(*(Text(kind) for kind in JSON_TYPES if kind in schema.kinds))
            opener = template.grammar(
                self._opener, {"key": values.ANY_KEY if key is None else Text(key), "type": types}
            )
            options.append(series(opener, Marker(self._frame), self._value(schema, branches, string)))
        return one_of(*options) if options else None

    def _value(self, schema: SchemaView, branches: list[Branch], string: Callable[[Branch], Node]) -> Node:
        """A value and its closer."""
        closer = template.grammar(self._closer)
        # Text that may be anything already covers every literal.
        branches = [branch for branch in branches if values.is_any_string(branch)][:1] or branches
        options = []
        for branch in branches:
            if branch["type"] == "string":
                options.append(series(string(branch), closer))
                if self.cdata:
                    inside = values.raw_string(branch, (_CDATA_END,))
                    options.append(series(Marker(_CDATA), inside, Marker(_CDATA_END), closer))
        if others := [branch for branch in branches if branch["type"] != "string"]:
            value = values.literal(schema, others, python=not self.string_type)
            options.append(series(value, Marker(self._frame), closer))
        return one_of(*options)

    def _label(self, kind: str) -> str:
        return self.string_type if kind == "string" else self.json_type or kind.replace("integer", "number")

    def write_object(self, arguments: Mapping[str, Any]) -> list[Segment]:
        segments = []
        for key, value in arguments.items():
            text = [Segment(value if isinstance(value, str) else to_json(value))]
            if self.cdata and isinstance(value, str) and set(value) & set("<&\n"):
                split = value.replace(_CDATA_END, f"]]{_CDATA_END}{_CDATA}>")
                text = [Segment(_CDATA, True), Segment(split), Segment(_CDATA_END, True)]
            segments += template.write(self._opener + self._frame, key=key, type=self._label(json_type_of(value)))
            segments += text + template.write(self._frame + self._closer)
        return segments

    def templates(self) -> tuple[str, ...]:
        return (self.tag,)

    def last_closer(self) -> str:
        return template.plain_text(self._closer).strip()


def _declared_keys(schema: SchemaView) -> set[str]:
    names = ((*as_mapping(branch.get("properties")), *as_list(branch.get("required"))) for branch in schema.branches)
    return {key for keys in names for key in keys if isinstance(key, str)}


def _closed_keys(schema: SchemaView) -> list[str]:
    """The declared keys, if the grammar allows no others."""
    takes_others = (branch.get("additionalProperties", "properties" not in branch) for branch in schema.branches)
    return sorted(_declared_keys(schema)) if all(others is False for others in takes_others) else []
