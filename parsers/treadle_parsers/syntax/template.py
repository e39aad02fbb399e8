"""The template notation of formats, and its conversion to a regex, a grammar or text."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from treadle_parsers.syntax.nodes import optional, series
from treadle_types.grammar import Marker, Node

# Every field is bounded, so text that is held back as a possible marker is too.
_SPACE = r"\s{0,512}+"
_WORD = r"[\w./+-]"
_FIELDS = {
    "name": (r"""[^\s<>"'(){}\[\],;=`]""", "{1,256}"),
    "key": (r'[^<>"\n]', "{1,256}+"),
    "type": (r'[^<>"\n]', "{1,64}+"),
    "id": (r"[\w:.-]", "{1,128}+"),
    "index": (r"\d", "{1,9}+"),
    "ordinal": (r"\d", "{1,9}+"),
}
_SYNTAX = re.compile(r"\(\?(.*?)\?\)|\{(" + "|".join(_FIELDS) + r")\}|\{=([^}]*)\}", re.DOTALL)
# Whitespace may come where there is some, beside a tag, and beside the brackets of a list of calls.
_WHITESPACE_POINTS = re.compile(r"""\s+|(?<=>)(?=[<\w])|(?<=[\w`])(?=<)|(?<=")(?=[<>])|(?=\[\s*\Z)|(?<=\])(?=<[|/])""")


@dataclass(frozen=True, slots=True)
class Segment:
    """A piece of written text. Only a marker, which is the format's own text, may become special tokens."""

    text: str
    is_marker: bool = False


@dataclass(frozen=True, slots=True)
class _Field:
    name: str


@dataclass(frozen=True, slots=True)
class _Word:
    usual: str


@dataclass(frozen=True, slots=True)
class _Optional:
    template: str


@cache
def _parts(template: str) -> tuple[str | _Field | _Word | _Optional, ...]:
    parts: list[str | _Field | _Word | _Optional] = []
    position = 0
    for found in _SYNTAX.finditer(template):
        inner, field, word = found.groups()
        parts.append(template[position : found.start()])
        parts.append(_Field(field) if field else _Word(word) if word is not None else _Optional(inner))
        position = found.end()
    return tuple(part for part in (*parts, template[position:]) if part != "")


def split_at(template: str, hole: str) -> tuple[str, str]:
    """The templates before and after `{hole}`."""
    before, _, after = template.partition("{" + hole + "}")
    return before, after


def pieces(literal: str) -> list[str]:
    """Splits a literal at the points where whitespace is optional."""
    return [piece for piece in _WHITESPACE_POINTS.split(literal) if piece]


def is_blank(template: str) -> bool:
    """Whether the template may match no text at all."""
    return all(isinstance(part, _Optional) or (isinstance(part, str) and part.isspace()) for part in _parts(template))


def leading_literal(template: str) -> str:
    """Returns the literal text that a template starts with; empty if it starts with a field."""
    parts = _parts(template.strip())
    if not parts or not isinstance(parts[0], str):
        return ""
    first = pieces(parts[0])[0]
    return first if first.endswith((">", "]")) else parts[0].rstrip()


def write(template: str, **fields: object) -> list[Segment]:
    """Writes a template with its fields filled in."""
    segments = []
    for part in _parts(template):
        if isinstance(part, _Field):
            segments.append(Segment(str(fields[part.name])))
        elif not isinstance(part, _Optional):
            segments.append(Segment(part if isinstance(part, str) else part.usual, True))
    return segments


def fill(text: str, holes: Mapping[str, list[Segment]], **fields: object) -> list[Segment]:
    """Writes a template, with the given segments in place of each `{hole}`."""
    segments = []
    for index, part in enumerate(re.split(r"\{(" + "|".join(holes) + r")\}", text)):
        segments += holes[part] if index % 2 else write(part, **fields)
    return merge_segments(segments)


def merge_segments(segments: list[Segment]) -> list[Segment]:
    """Drops empty segments, and joins neighbours of the same kind."""
    runs = groupby((segment for segment in segments if segment.text), lambda segment: segment.is_marker)
    return [Segment("".join(segment.text for segment in run), is_marker) for is_marker, run in runs]


def plain_text(template: str) -> str:
    """The usual text of a template that has no fields."""
    return "".join(segment.text for segment in write(template))


def grammar(template: str, fields: Mapping[str, Node] | None = None) -> Node:
    """Converts a template to a grammar, with the given nodes for its fields."""
    nodes = []
    for part in _parts(template):
        if isinstance(part, _Field):
            nodes.append((fields or {})[part.name])
        elif isinstance(part, _Optional):
            nodes.append(optional(grammar(part.template, fields)))
        else:
            nodes.append(Marker(part if isinstance(part, str) else part.usual))
    return series(*nodes)


def regex(template: str, groups: Iterator[str], *, unfinished: bool) -> str:
    """A regex for the template, whose fields are groups named by the next of `groups`, "_" and the field.

    With `unfinished`, a regex for text that runs to the end of the input and that more input could make a match.
    """
    if is_blank(template):
        return "(?!)"  # a reader that matched nothing would never move on
    steps = _steps(template, groups, unfinished)
    if not unfinished:
        return "".join(steps)
    if isinstance(_parts(template.rstrip())[-1], str):
        steps.pop()  # with its last character, it would be finished
    return "".join(steps) + r"\Z"


def _steps(template: str, groups: Iterator[str], unfinished: bool) -> list[str]:
    """One regex for each character, field and gap. When `unfinished`, each also matches at the end of the input."""
    or_end = r"|\Z" if unfinished else ""
    units: list[list[str]] = []
    for part in _parts(template):
        if isinstance(part, str):
            units += [[f"(?:{re.escape(char)}{or_end})" for char in piece] for piece in pieces(part)]
        elif isinstance(part, _Word):
            units.append([f"(?:{_WORD}{{1,64}}+{or_end})"])
        elif isinstance(part, _Field):
            label = "?:" if unfinished else f"?P<{next(groups)}_{part.name}>"
            units.append([f"({label}{''.join(_FIELDS[part.name])}{or_end})"])
        elif inner := _steps(part.template, groups, unfinished):
            units.append([f"(?:{''.join(inner)})?"])
    return [step for unit in units for step in (_SPACE, *unit)][1:]
