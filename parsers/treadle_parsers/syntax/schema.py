"""What the encodings need to know of a tool's JSON Schema. Nothing here raises on a schema that makes no sense."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from treadle_types.errors import RequestError

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_MAX_BRANCHES = 64
_MAX_STEPS = 2048
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")

Branch = dict[str, Any]


def json_type_of(value: object) -> str:
    if isinstance(value, bool):
        return "boolean"
    kinds = ((str, "string"), (int, "integer"), (float, "number"), (Mapping, "object"), (list | tuple, "array"))
    return next((kind for type_, kind in kinds if isinstance(value, type_)), "null")


def tool_schemas(tools: Iterable[Mapping[str, Any]] | None) -> dict[str, SchemaView]:
    """The schema of each tool's arguments, by name, from OpenAI function tools."""
    schemas = {}
    for tool in tools or ():
        function = as_mapping(as_mapping(tool).get("function", tool))
        parameters = function.get("parameters")
        if not isinstance(function.get("name"), str) or not isinstance(parameters, Mapping | None):
            raise RequestError("a tool must be a function with a name, and parameters that are a JSON Schema object")
        if parameters is None:
            parameters = {"properties": {}, "additionalProperties": False}
        schemas[function["name"]] = SchemaView({**parameters, "type": "object"})
    return schemas


class SchemaView:
    """A subschema, together with the root schema that its `$ref`s point into."""

    def __init__(self, body: Any = True, root: Any = None) -> None:
        self.body = body
        self.root = body if root is None else root
        self._children: dict[str | int, SchemaView] = {}

    @cached_property
    def branches(self) -> list[Branch]:
        """The alternatives that the schema allows, with no `$ref`, union or `allOf` at the top, and one `type` each."""
        branches = []
        for branch in self._expand(self.body, [_MAX_STEPS], 0):
            values = branch.get("enum")
            branch = {key: value for key, value in branch.items() if key != "enum"}
            for kind in _kinds(branch):
                if not isinstance(values, list):
                    branches.append({**branch, "type": kind})
                elif fitting := [value for value in values if _is_a(value, kind)]:
                    branches.append({**branch, "type": kind, "enum": fitting})
        return branches

    @cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset(branch["type"] for branch in self.branches)

    @property
    def is_untyped(self) -> bool:
        return len(self.kinds) in (0, len(JSON_TYPES))

    def child(self, key: str | int) -> SchemaView:
        """The schema of an object's member or an array's item, in whichever branches describe it."""
        if isinstance(key, int):
            key = min(key, max((len(tuple_items(branch)) for branch in self.branches), default=0))
        if key not in self._children:
            kind = "array" if isinstance(key, int) else "object"
            found = [_child(branch, key) for branch in self.branches if branch["type"] == kind]
            options = [option for option in found if isinstance(option, Mapping)]
            self._children[key] = self.at(options[0] if len(options) == 1 else {"anyOf": options} if options else True)
        return self._children[key]

    def at(self, body: Any) -> SchemaView:
        return SchemaView(body, self.root)

    def text(self) -> str:
        """Serializes the subschema as a standalone JSON Schema."""
        text = json.dumps(self.body if isinstance(self.body, Mapping) else {})
        if self.body is self.root or '"$ref"' not in text:
            return text
        root = {key: value for key, value in self.root.items() if key not in ("$id", "$schema")}
        return json.dumps({**_rebased(self.body), "$defs": {"root": _rebased(root)}})

    def _expand(self, body: Any, steps: list[int], depth: int) -> list[Branch]:
        steps[0] -= 1
        if not isinstance(body, Mapping) or steps[0] < 0 or depth > 32:
            return [] if body is False else [{}]
        keywords = {
            key: value for key, value in body.items() if key not in ("$ref", "allOf", "anyOf", "oneOf", "const")
        }
        if "const" in body:
            keywords["enum"] = [body["const"]]
        demands = [[part] for part in as_list(body.get("allOf"))]
        demands += [options for key in ("anyOf", "oneOf") if (options := as_list(body.get(key)))]
        if "$ref" in body:
            demands.append([self._follow(body["$ref"])])
        branches = [keywords]
        for options in demands:
            choices = [branch for option in options for branch in self._expand(option, steps, depth + 1)]
            branches = [_merge(branch, other) for branch in branches for other in choices][:_MAX_BRANCHES]
        return [*branches, {"type": "null"}] if body.get("nullable") is True else branches

    def _follow(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return True
        place = self.root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(place, list):
                place = {str(index): item for index, item in enumerate(place)}
            place = as_mapping(place).get(step.replace("~1", "/").replace("~0", "~"), True)
        return place


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def as_mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def tuple_items(branch: Branch) -> list[Any]:
    """The schemas of an array's first items, in either draft's keyword."""
    return as_list(branch.get("prefixItems")) or as_list(branch.get("items"))


def other_items(branch: Branch) -> Any:
    """The schema of the items after `tuple_items`."""
    return branch.get("additionalItems" if isinstance(branch.get("items"), list) else "items", True)


def _child(branch: Branch, key: str | int) -> Any:
    if isinstance(key, int):
        first = tuple_items(branch)
        return first[key] if key < len(first) else other_items(branch)
    if key in as_mapping(branch.get("properties")):
        return branch["properties"][key]
    # A caller's patterns are not run, since one could take for ever: any of them may be the one that applies.
    others = [*as_mapping(branch.get("patternProperties")).values(), branch.get("additionalProperties")]
    options = [option for option in others if isinstance(option, Mapping)]
    return {"anyOf": options} if options else True


def _is_a(value: object, kind: str) -> bool:
    return json_type_of(value) == kind or (kind == "number" and json_type_of(value) == "integer")


def _kinds(branch: Branch) -> list[str]:
    declared = branch.get("type")
    if declared is None:
        hint = "object" if "properties" in branch else "array" if "items" in branch else None
        return [hint] if hint else list(JSON_TYPES)
    names = as_list(declared) if not isinstance(declared, str) else [declared]
    if any(name not in JSON_TYPES for name in names):
        return list(JSON_TYPES)
    return [kind for kind in JSON_TYPES if kind in names]


def _merge(first: Branch, second: Branch) -> Branch:
    """Returns the intersection of two branches."""
    merged = {**first, **second}
    for key in first.keys() & second.keys():
        a, b = first[key], second[key]
        if key == "type":
            both = [
                {*kinds, "integer"} if "number" in kinds else set(kinds) for kinds in (_kinds(first), _kinds(second))
            ]
            merged[key] = sorted(both[0] & both[1])
        elif key == "required":
            merged[key] = as_list(a) + as_list(b)
        elif key == "enum":
            merged[key] = [value for value in as_list(a) if value in as_list(b)]
        elif key == "properties":
            a, b = as_mapping(a), as_mapping(b)
            merged[key] = {**a, **b, **{name: {"allOf": [a[name], b[name]]} for name in a if name in b}}
        elif key == "items" and isinstance(a, Mapping) and isinstance(b, Mapping):
            merged[key] = {"allOf": [a, b]}
        elif isinstance(a, int | float) and isinstance(b, int | float) and re.match("(?i)(exclusive)?m(in|ax)", key):
            merged[key] = max(a, b) if "min" in key.lower() else min(a, b)
    return merged


def _rebased(body: Any) -> Any:
    """The schema with its references pointing under `#/$defs/root`."""
    if isinstance(body, list):
        return [_rebased(item) for item in body]
    if not isinstance(body, Mapping):
        return body
    moved = {}
    for key, value in body.items():
        if key == "$ref" and isinstance(value, str) and (value == "#" or value.startswith("#/")):
            moved[key] = "#/$defs/root" + value[1:]
        elif key in _NAMED_SCHEMAS and isinstance(value, Mapping):
            moved[key] = {name: _rebased(item) for name, item in value.items()}  # type: ignore[assignment]
        else:
            moved[key] = value if key in _DATA_KEYWORDS else _rebased(value)
    return moved
