"""The grammar tree: what a turn may look like, independent of any tokenizer or matcher.

Nodes are immutable and hashable, so a tree is its own cache key.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Text:
    """Exactly this text, in ordinary tokens."""

    text: str


@dataclass(frozen=True, slots=True)
class Marker:
    """A format's own text. Any part of it that the tokenizer has as an added or special token is that token."""

    text: str


@dataclass(frozen=True, slots=True)
class Regex:
    """Text that matches the whole pattern."""

    pattern: str


@dataclass(frozen=True, slots=True)
class Json:
    """A JSON value under a JSON Schema, which is held as JSON text in its author's key order."""

    schema: str


@dataclass(frozen=True, slots=True)
class Free:
    """Any text, perhaps empty, that contains none of the markers in `stops`. It does not consume a stop.

    The whole text also matches each regex in `patterns`, does not start with a match of the regex `unless`, and has
    the JSON Schema `format`, if that is one that a grammar can enforce.
    """

    stops: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    unless: str | None = None
    format: str | None = None


@dataclass(frozen=True, slots=True)
class GrammarText:
    """A grammar in a notation of its own. `structural_tag` is xgrammar's JSON form."""

    text: str
    syntax: Literal["ebnf", "lark", "structural_tag"]


@dataclass(frozen=True, slots=True)
class Series:
    """Each of the parts, in order."""

    parts: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class OneOf:
    """Exactly one of the options."""

    options: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    """The part, from `minimum` to `maximum` times. None is no upper limit."""

    part: Node
    minimum: int = 0
    maximum: int | None = None


Node = Text | Marker | Regex | Json | Free | GrammarText | Series | OneOf | Repeat
