"""Reads unescaped text as the type that a schema gives it."""

import re

from treadle_parsers.syntax import literals
from treadle_parsers.syntax.scanner import Sink
from treadle_parsers.syntax.schema import SchemaView

_SCALAR_SO_FAR = re.compile(r"[\w.+-]*")


class RawValue:
    """Takes a value's text in pieces and writes it as JSON, streaming as soon as it can only be a string.

    Text that is a literal of a type that the schema allows is that literal. Any other is a string, exactly.
    With a `frame`, one such character is dropped from the end.
    """

    def __init__(self, schema: SchemaView, out: Sink, frame: str = "") -> None:
        self._schema, self._out, self._frame = schema, out, frame
        self._may_be_string = "string" in schema.kinds
        self._held: list[str] = []
        self._frame_waits = False
        self._streaming = False
        self._length = 0

    def write(self, text: str) -> None:
        if self._frame and text:
            text = self._frame * self._frame_waits + text
            self._frame_waits = text.endswith(self._frame)
            text = text.removesuffix(self._frame)
        if self._streaming:
            self._out(literals.json_escape(text))
        elif text:
            self._held.append(text)
            self._length += len(text)
            if self._may_be_string and not self._may_be_literal():
                self._streaming = True
                self._out('"' + literals.json_escape("".join(self._held)))

    def close(self) -> None:
        text = "".join(self._held)
        self._out('"' if self._streaming else self._as_literal(text) or f'"{literals.json_escape(text)}"')

    def _may_be_literal(self) -> bool:
        if kind := {"[": "array", "{": "object"}.get(self._held[0][0]):
            return kind in self._schema.kinds
        if self._length > literals.MAX_SCALAR_LENGTH or not self._schema.kinds - {"string", "array", "object"}:
            return False
        return bool(_SCALAR_SO_FAR.fullmatch(self._held[-1]))

    def _as_literal(self, text: str) -> str | None:
        if not self._may_be_string:
            return literals.convert(text, literals.PYTHON)
        if any(text in branch.get("enum", ()) for branch in self._schema.branches):
            return None
        if text.startswith(("[", "{")):
            return literals.convert(text, literals.PYTHON)
        # Where a string is allowed too, only the usual spellings count: "007" and "none" stay text.
        word = literals.scalar(text, python=text in ("True", "False", "None"))
        if word is None:
            return None
        kind = {"true": "boolean", "false": "boolean", "null": "null"}.get(word, "number")
        allowed = kind in self._schema.kinds or (word.lstrip("-").isdigit() and "integer" in self._schema.kinds)
        return word if allowed else None
