"""Arguments as Python keyword arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle_parsers.encodings import values
from treadle_parsers.encodings.base import Encoding, to_json
from treadle_parsers.syntax import literals
from treadle_parsers.syntax.nodes import series
from treadle_parsers.syntax.output import OpenCall
from treadle_parsers.syntax.scanner import Malformed, Reader, Scanner
from treadle_parsers.syntax.schema import SchemaView
from treadle_parsers.syntax.template import Segment
from treadle_types.grammar import Node, Text

_KEY = re.compile(r"""[^\s=,()\[\]{}"']*""")


@dataclass(frozen=True)
class Keywords(Encoding):
    """`key=value, ...`, up to a closing parenthesis.

    Python and JSON literals are both read. Lists and objects are written and constrained as JSON, which models of
    this kind also produce, so that a schema holds inside them exactly.
    """

    def read(self, source: Scanner, call: OpenCall, tail: str) -> Reader[None]:
        call.write("{")
        comma = ""
        while (yield from source.after_space()) != ")":
            key = yield from source.run(_KEY)
            if not key:
                raise Malformed
            yield from source.expect("=")
            call.write(f"{comma}{to_json(key)}: ")
            yield from literals.read_value(source, call.write, literals.PYTHON)
            comma = ", "
            if (yield from source.after_space()) != ")":
                yield from source.expect(",")
        call.write("}")

    def grammar(self, name: str, schema: SchemaView, tail: str) -> Node:
        def member(key: str | None, value: SchemaView) -> Node | None:
            if not value.branches:
                return None
            label = values.ANY_KEY if key is None else Text(key)
            return series(label, Text("="), values.literal(value, value.branches, python=True))

        return values.members(schema, member, Text(", "))

    def write_object(self, arguments: Mapping[str, Any]) -> list[Segment]:
        def spell(value: object) -> str:
            return repr(value) if value is None or isinstance(value, bool) else to_json(value)

        return [Segment(", ".join(f"{key}={spell(value)}" for key, value in arguments.items()))]
