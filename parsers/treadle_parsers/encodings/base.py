"""What every encoding of arguments provides."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from treadle_parsers.syntax.output import OpenCall
from treadle_parsers.syntax.scanner import Reader, Scanner
from treadle_parsers.syntax.schema import SchemaView
from treadle_parsers.syntax.template import Segment
from treadle_types.grammar import Node


class Encoding(ABC):
    """A way to write a call's arguments, with its parser, its grammar and its writer."""

    holds_name: ClassVar[bool] = False  # the tool's name is inside, and not in the call's template

    @abstractmethod
    def read(self, source: Scanner, call: OpenCall, tail: str) -> Reader[None]:
        """Read arguments into `call` as JSON text, up to the template `tail`. Raises Malformed."""

    @abstractmethod
    def grammar(self, name: str, schema: SchemaView, tail: str) -> Node:
        """The arguments that a tool's schema allows, up to the template `tail`."""

    @abstractmethod
    def write_object(self, arguments: Mapping[str, Any]) -> list[Segment]: ...

    def write(self, name: str, arguments: Mapping[str, Any] | str, index: int) -> list[Segment]:
        """Writes the arguments of call number `index`. A string is written unchanged."""
        return [Segment(arguments)] if isinstance(arguments, str) else self.write_object(arguments)

    def templates(self) -> tuple[str, ...]:
        """The encoding's own markers."""
        return ()

    def last_closer(self) -> str:
        """A template for the end of the last argument, if strings are unescaped and so may hold it. Otherwise empty."""
        return ""

    def first_keys(self) -> tuple[str, ...]:
        """The keys with which a call that is a JSON object may begin."""
        return ()


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
