"""The user's JSON Schema as a tree of fields, each with the kind of value that it holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from treadle.extraction.schema.pointers import split_pointer, value_at

# "choice" is an enum or a boolean, which the model picks; the others are looked up in the document.
ScalarKind = Literal["text", "number", "date", "time", "date-time", "choice"]

MAX_FIELDS = 2000  # references can multiply a schema's size without bound
_FORMAT_KINDS: dict[str, ScalarKind] = {
    "date": "date",
    "time": "time",
    "time-local": "time",
    "date-time": "date-time",
    "date-time-local": "date-time",
}
_ANNOTATIONS = ("title", "description", "default", "examples", "$defs", "definitions", "$schema", "$id", "id")
_UNSUPPORTED = ("prefixItems", "patternProperties", "$dynamicRef", "$recursiveRef")


@dataclass(frozen=True, kw_only=True)
class _Described:
    description: str = ""
    nullable: bool = False


@dataclass(frozen=True)
class ScalarField(_Described):
    """A string, a number, a boolean or an enum."""

    kind: ScalarKind
    forms: Sequence[Mapping[str, Any]]  # the value is valid under at least one of these schemas


@dataclass(frozen=True)
class ObjectField(_Described):
    """An object with named properties, or a map."""

    properties: Mapping[str, Field]
    required: frozenset[str]
    values: Field | None = None  # of a map, whose keys the schema does not name
    key_schema: Any = True


@dataclass(frozen=True)
class ListField(_Described):
    """An array. `limits` has its `minItems` and `maxItems`."""

    item: Field
    limits: Mapping[str, Any] = field(default_factory=dict)
    is_unique: bool = False


@dataclass(frozen=True)
class UnionField(_Described):
    """A value of one of several shapes."""

    options: Sequence[Field]


@dataclass(frozen=True)
class UntypedField(_Described):
    """Any JSON. Its strings and numbers are looked up in the document, as what they appear to be."""


Field: TypeAlias = ScalarField | ObjectField | ListField | UnionField | UntypedField


class _NotATree(Exception):
    """The schema is recursive, or has a keyword that no field stands for."""


def field_tree(schema: Any) -> Field | None:
    """A schema's fields, or None if it is no tree. Conditions between fields are left to the final validation."""
    try:
        return _TreeBuilder(schema).build(schema, frozenset())
    except _NotATree:
        return None


def has_lists(field: Field) -> bool:
    """Whether its answer can grow with the document."""
    if isinstance(field, ObjectField):
        return field.values is not None or any(map(has_lists, field.properties.values()))
    return any(map(has_lists, field.options)) if isinstance(field, UnionField) else not isinstance(field, ScalarField)


def part_tree(field: Field) -> Field:
    """The fields for one part of a document, which may have no value for any of them, and no element for a list."""
    match field:
        case ScalarField():
            return replace(field, nullable=True)
        case ListField():
            return replace(field, limits={key: limit for key, limit in field.limits.items() if key != "minItems"})
        case ObjectField():
            return replace(field, properties={name: part_tree(child) for name, child in field.properties.items()})
    return field


class _TreeBuilder:
    """Follows a schema's references and combinations. `followed` has the references on the way to a subschema."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._count = 0

    def build(self, schema: Any, followed: frozenset[str]) -> Field:
        self._count += 1
        if self._count > MAX_FIELDS:
            raise _NotATree
        schema, followed = self._flattened(schema, followed)
        description = " ".join(str(schema.get("description") or schema.get("title") or "").split())
        options = [self._single(form, seen) for form, seen in self._forms(schema, followed)]
        nullable = None in options
        present = [option for option in options if option is not None]
        if not present:
            return ScalarField("choice", [{"const": None}], description=description, nullable=True)
        scalars = [option for option in present if isinstance(option, ScalarField)]
        others: list[Field] = [option for option in present if not isinstance(option, ScalarField)]
        merged = [*others, *([_merged_scalar(scalars)] if scalars else [])]
        if len(merged) > 1:
            return UnionField(merged, description=description, nullable=nullable)
        return replace(merged[0], description=description or merged[0].description, nullable=nullable)

    def _flattened(self, schema: Any, followed: frozenset[str]) -> tuple[dict[str, Any], frozenset[str]]:
        """The schema with its `$ref` and `allOf` merged into it, and the references followed on the way."""
        if schema is True:
            return {}, followed
        if not isinstance(schema, dict) or any(key in schema for key in _UNSUPPORTED):
            raise _NotATree
        parts = list(schema.get("allOf", ()))
        if (reference := schema.get("$ref")) is not None:
            self._count += 1
            if reference in followed or not reference.startswith("#/") or self._count > MAX_FIELDS:
                raise _NotATree
            parts.insert(0, value_at(self._root, split_pointer(reference[1:])))
            followed |= {reference}
        merged: dict[str, Any] = {}
        seen = followed
        for part in parts:
            flat, references = self._flattened(part, followed)
            merged, seen = _combined(merged, flat), seen | references
        return _combined(merged, {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}), seen

    def _forms(self, schema: dict[str, Any], followed: frozenset[str]) -> list[tuple[dict[str, Any], frozenset[str]]]:
        """A schema for each alternative of `anyOf`, `oneOf` and a list of types."""
        self._count += 1
        if self._count > MAX_FIELDS:
            raise _NotATree
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                rest = {key: value for key, value in schema.items() if key != keyword}
                branches = [self._flattened(branch, followed) for branch in schema[keyword]]
                if "properties" in rest and not any("properties" in branch for branch, _ in branches):
                    return self._forms(rest, followed)  # the branches only say which fields are required
                return [form for branch, seen in branches for form in self._forms(_combined(branch, rest), seen)]
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            present = [value for value in values if value is not None]
            forms: list[dict[str, Any]] = [{"enum": present}] if present else []
            return [(form, followed) for form in forms + ([{"type": "null"}] if None in values else [])]
        if isinstance(schema.get("type"), list):
            return [(schema | {"type": name}, followed) for name in schema["type"]]
        return [(schema, followed)]

    def _single(self, schema: dict[str, Any], followed: frozenset[str]) -> Field | None:
        """The field for a schema of one type, or None for null."""
        implied = "object" if "properties" in schema else "array" if "items" in schema else None
        type_name = schema.get("type") or implied or ("string" if schema.keys() & {"format", "pattern"} else None)
        if type_name == "null":
            return None
        if type_name == "object":
            return self._object(schema, followed)
        if type_name == "array":
            limits: dict[str, Any] = {key: schema[key] for key in ("minItems", "maxItems") if key in schema}
            return ListField(self.build(schema.get("items", True), followed), limits, schema.get("uniqueItems") is True)
        form = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        if "enum" in form or type_name == "boolean":
            return ScalarField("choice", [form])
        if type_name is None:
            return UntypedField()
        if schema.keys() & {"not", "if"}:  # these may hold references, which a form on its own could not follow
            raise _NotATree
        kind = _FORMAT_KINDS.get(form.get("format", ""), "text") if type_name == "string" else "number"
        return ScalarField(kind, [form | {"type": type_name}])

    def _object(self, schema: dict[str, Any], followed: frozenset[str]) -> ObjectField:
        named = {name: child for name, child in schema.get("properties", {}).items() if child is not False}
        required = schema.get("required", ())
        others = schema.get("additionalProperties", True)
        named |= {name: others for name in required if name not in named}
        properties = {name: self.build(child, followed) for name, child in named.items()}
        is_map = others is not False and (not properties or bool(others is not True and others))
        return ObjectField(
            properties,
            frozenset(required),
            self.build(others, followed) if is_map else None,
            self._flattened(schema.get("propertyNames", True), followed)[0] or True,
            description=" ".join(str(schema.get("description", "")).split()),
        )


def _combined(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """A schema with the keywords of both. Where they differ the second stands, and validation still checks both."""
    combined = first | second
    if "required" in first and "required" in second:
        combined["required"] = list(dict.fromkeys([*first["required"], *second["required"]]))
    if "properties" in first and "properties" in second:
        shared = first["properties"].keys() & second["properties"].keys()
        both = {name: {"allOf": [first["properties"][name], second["properties"][name]]} for name in shared}
        combined["properties"] = first["properties"] | second["properties"] | both
    return combined


def _merged_scalar(scalars: Sequence[ScalarField]) -> ScalarField:
    """One field for several types, as pydantic gives for a Decimal (a number or a string of digits)."""
    kinds = {scalar.kind for scalar in scalars} - {"choice"}
    forms = [form for scalar in scalars for form in scalar.forms]
    takes_any_text = any(form.get("type") == "string" and not form.keys() & {"pattern", "format"} for form in forms)
    if len(kinds) > 1 and not takes_any_text:
        kinds.discard("text")
    kind: ScalarKind = "choice" if not kinds else kinds.pop() if len(kinds) == 1 else "text"
    return ScalarField(kind, forms)
