"""Grammars for values in encodings that are not JSON, where a `Json` node cannot stand for the whole."""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from treadle_parsers.syntax.nodes import NOTHING, in_order, one_of, optional, separated, series
from treadle_parsers.syntax.schema import (
    Branch,
    SchemaView,
    as_list,
    as_mapping,
    json_type_of,
    other_items,
    tuple_items,
)
from treadle_types.errors import SchemaError
from treadle_types.grammar import Free, Json, Marker, Node, Regex, Text

ANY_KEY = Regex("[A-Za-z_][A-Za-z0-9_]{0,63}")
MAX_RECURSION = 3  # how often a recursive or untyped schema nests within itself; a tree cannot recurse
_MAX_VALUES = 20_000
_CONSTANTS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}
_STRING_KEYWORDS = {"enum", "pattern", "format", "minLength", "maxLength"}
_ANYTHING = r"[\s\S]*"
_REGEX_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_NON_REGULAR = re.compile(r"[$^]|\\[bB1-9k]|\(\?<?[=!]")

# Gives the grammar of one member from its key (None for any key) and schema, or None if there can be none.
Member = Callable[[str | None, SchemaView], Node | None]


def literal(schema: SchemaView, branches: list[Branch], *, python: bool) -> Node:
    """JSON under some of a schema's branches. With `python`, a lone constant may be spelled as in Python."""
    # Constants are plain text, which a matcher can follow beside an unescaped string that begins the same way.
    constants = [value for b in branches if b["type"] in _CONSTANTS for value in b.get("enum", _CONSTANTS[b["type"]])]
    spellings = [*map(json.dumps, constants), *map(repr, constants if python else ())]
    options: list[Node] = [Text(spelling) for spelling in dict.fromkeys(spellings)]
    if others := [branch for branch in branches if branch["type"] not in _CONSTANTS]:
        if len(others) < len(schema.branches):
            schema = schema.at(others[0] if len(others) == 1 else {"anyOf": others})
        options.append(Json(schema.text()))
    return one_of(*options)


def raw_string(branch: Branch, stops: tuple[str, ...], suffix: str = "", unless: str | None = None) -> Node:
    """An unescaped string, then `suffix`, which an unconstrained string may leave out."""
    if is_any_string(branch):
        return Free(stops, unless=unless)
    if "enum" in branch:
        return one_of(*(Text(value + suffix) for value in branch["enum"]))
    maximum = int(branch["maxLength"]) if "maxLength" in branch else ""
    patterns = [rf"[\s\S]{{{int(branch.get('minLength', 0))},{maximum}}}"]
    if "pattern" in branch and (anchored := _anchored(branch["pattern"])):
        patterns.append(anchored)
    return series(Free(stops, tuple(patterns), unless, branch.get("format")), Marker(suffix))


def is_any_string(branch: Branch) -> bool:
    return branch["type"] == "string" and not branch.keys() & _STRING_KEYWORDS


def members(schema: SchemaView, member: Member, separator: Node = NOTHING) -> Node:
    """A tool's arguments, a member at a time."""
    objects = [branch for branch in schema.branches if branch["type"] == "object"]
    options = [node for branch in objects if (node := object_members(schema, branch, member, separator)) is not None]
    if not options:
        raise SchemaError("a tool's parameters allow no arguments that its format can write")
    return one_of(*options)


def object_members(
    schema: SchemaView,
    branch: Branch,
    member: Member,
    separator: Node,
    order: Callable[[Iterable[str]], list[str]] = list,
) -> Node | None:
    """Declared members in order, then others where the schema declares none or asks for more."""
    branch = _const_branch(branch["enum"][0]) if "enum" in branch else branch
    declared, required = as_mapping(branch.get("properties")), as_list(branch.get("required"))
    others = branch.get("additionalProperties", "properties" not in branch)
    nodes = []
    for key in order(dict.fromkeys([*declared, *required])):
        body = declared.get(key, others or True)
        if body is not False and (node := member(key, schema.at(body))) is not None:
            nodes.append((node, key in required))
        elif key in required:
            return None
    if others is not False and (node := member(None, schema.at(others))) is not None:
        nodes.append((separated(node, separator), False))
    return in_order(nodes, separator)


class NestedGrammar(ABC):
    """Walks a schema for an encoding that has a notation of its own at every depth."""

    quotes_strings: ClassVar[bool] = True  # if not, text that may be anything already covers every scalar

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()
        self._values = 0

    @abstractmethod
    def string(self, branch: Branch) -> Node: ...

    @abstractmethod
    def array(self, schema: SchemaView, branch: Branch) -> Node | None: ...

    @abstractmethod
    def object(self, schema: SchemaView, branch: Branch) -> Node | None: ...

    def arguments(self, tool: str, schema: SchemaView) -> Node:
        if (node := self.value(schema)) is None:
            raise SchemaError(f"the parameters of tool {tool!r} allow no arguments that its format can write")
        return node

    def value(self, schema: SchemaView) -> Node | None:
        self._values += 1
        if self._values > _MAX_VALUES:
            raise SchemaError(f"a tool's parameters unroll to more than {_MAX_VALUES} values in this format")
        place = json.dumps(schema.body)
        self._open[place] += 1
        options = [self.string(branch) for branch in schema.branches if branch["type"] == "string"]
        scalars = [branch for branch in schema.branches if branch["type"] not in ("string", "array", "object")]
        if scalars and (self.quotes_strings or not any(map(is_any_string, schema.branches))):
            options.append(literal(schema, scalars, python=False))
        for branch in schema.branches if self._open[place] <= MAX_RECURSION else ():
            if branch["type"] in ("array", "object"):
                build = self.array if branch["type"] == "array" else self.object
                shapes = [_const_branch(value) for value in branch["enum"]] if "enum" in branch else [branch]
                options += [node for shape in shapes if (node := build(schema, shape)) is not None]
        self._open[place] -= 1
        return one_of(*options) if options else None

    def items(self, schema: SchemaView, branch: Branch, wrap: Callable[[Node], Node], separator: Node) -> Node | None:
        """An array's items, each wrapped, with `separator` between them."""
        minimum, maximum = int(branch.get("minItems", 0)), branch.get("maxItems")
        maximum = None if maximum is None else int(maximum)
        bodies = tuple_items(branch)[:maximum]
        other = self.value(schema.at(other_items(branch)))
        if other is None and minimum > len(bodies):
            return None
        if not bodies:
            return NOTHING if other is None else separated(wrap(other), separator, minimum, maximum)
        rest: Node = NOTHING
        if other is not None:
            counts = max(minimum - len(bodies), 0), None if maximum is None else maximum - len(bodies)
            rest = separated(series(separator, wrap(other)), NOTHING, *counts)
        for index in reversed(range(len(bodies))):
            if (item := self.value(schema.at(bodies[index]))) is None:
                return None
            rest = series(separator if index else NOTHING, wrap(item), rest)
            rest = rest if index < minimum else optional(rest)
        return rest


def _const_branch(value: Any) -> Branch:
    """The branch that allows only this array or object."""
    if json_type_of(value) == "array":
        return {"prefixItems": [{"const": item} for item in value], "minItems": len(value), "items": False}
    return {"properties": {key: {"const": item} for key, item in value.items()}, "required": list(value)}


def _anchored(pattern: str) -> str | None:
    """A schema's pattern, which may match anywhere, as a regex for the whole text. None if that is not regular."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in _REGEX_TOKEN.findall(pattern):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    whole = []
    for tokens in alternatives:
        starts, ends = tokens[:1] == ["^"], tokens[-1:] == ["$"]
        inner = tokens[starts : len(tokens) - ends]
        if any(_NON_REGULAR.fullmatch(token) for token in inner):
            return None
        whole.append(_ANYTHING * (not starts) + "".join(inner) + _ANYTHING * (not ends))
    return "|".join(whole)
