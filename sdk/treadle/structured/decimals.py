"""Keeps every digit of a number that a model wrote for a `Decimal`.

pydantic reads a JSON number as a float, even for a `Decimal` field, but reads a string exactly. So such numbers are
put in quotes before it sees them.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from types import FunctionType
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel, PlainValidator, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

_MARK = "x-decimal"


class _Number(str):
    """A number with a fraction or an exponent, as it was written."""

    __slots__ = ()


class _MarkingDecimals(GenerateJsonSchema):
    """Describes what a type validates, with a mark on each decimal, whatever JSON Schema the type publishes."""

    def __init__(self, plain_types: Mapping[int, Any]) -> None:
        super().__init__()
        self._plain_types = plain_types

    def emit_warning(self, kind: Any, detail: str) -> None:
        """Warnings concern the published schema, and this one is not published."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return {_MARK: True}

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        """Drops the hooks by which `WithJsonSchema` and its like replace a description."""
        without_hooks: Any = {**schema, "metadata": {}}
        return super().generate_inner(without_hooks)

    def function_plain_schema(self, schema: Any) -> dict[str, Any]:
        """A plain validator replaces its type's schema, so the type is looked up, unless an input type is declared."""
        declared = schema.get("json_schema_input_schema", {"type": "any"})
        if declared["type"] != "any":
            return self.generate_inner(declared)
        if original := schema.get("serialization", {}).get("schema"):
            return self.generate_inner(original)
        annotation = self._plain_types.get(id(schema["function"]["function"]))
        return {_MARK: True} if annotation in (Decimal, Decimal | None) else {}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


def _plain_validated_types(annotation: Any) -> dict[int, Any]:
    """The type under each `PlainValidator`, by the id of its function. With a serializer, pydantic keeps no record."""
    found: dict[int, Any] = {}
    seen, pending = {}, [annotation]
    while pending:
        if id(part := pending.pop()) in seen:
            continue
        seen[id(part)] = part
        pending += (arguments := get_args(part))
        found |= {id(marker.func): arguments[0] for marker in arguments if isinstance(marker, PlainValidator)}
        if isinstance(part, type) and issubclass(part, BaseModel):
            pending += [field.rebuild_annotation() for field in part.model_fields.values()]
        elif type(part).__name__ == "TypeAliasType":
            pending.append(part.__value__)
        elif isinstance(part, type | FunctionType):  # a dataclass, a TypedDict, or a tool's parameters
            with suppress(NameError, TypeError):
                pending += get_type_hints(part, include_extras=True).values()
    return found


class DecimalFields:
    """Finds the places in a JSON answer that a type validates as a `Decimal`."""

    def __init__(self, adapter: TypeAdapter[Any], annotation: Any) -> None:
        generator = _MarkingDecimals(_plain_validated_types(annotation))
        self._schema = generator.generate(adapter.core_schema)
        self._has_any = _MARK in repr(self._schema)

    def quoted(self, text: str) -> str:
        """The same JSON, with a string for each number that is to be a `Decimal`."""
        if not self._has_any:
            return text
        try:
            return self._write(json.loads(text, parse_float=_Number), [self._schema])
        except (ValueError, RecursionError):  # validation says what is wrong with it
            return text

    def _write(self, value: Any, schemas: list[Any]) -> str:
        options = [option for schema in schemas for option in self._union_members(schema) if _may_match(option, value)]
        if isinstance(value, dict):
            members = (
                f"{json.dumps(key)}: {self._write(item, [_member(option, key) for option in options])}"
                for key, item in value.items()
            )
            return "{" + ", ".join(members) + "}"
        if isinstance(value, list):
            items = (self._write(item, [_element(option, i) for option in options]) for i, item in enumerate(value))
            return "[" + ", ".join(items) + "]"
        return value if isinstance(value, _Number) and not _is_decimal(value, options) else json.dumps(value)

    def _union_members(self, schema: Any) -> Iterator[Mapping[str, Any]]:
        """The members of a union, with references followed."""
        if not isinstance(schema, Mapping):
            return
        if _MARK in schema:
            yield schema
        elif "$ref" in schema:
            yield from self._union_members(self._schema.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]))
        elif members := schema.get("anyOf") or schema.get("oneOf"):
            for member in members:
                yield from self._union_members(member)
        else:
            yield schema


def _may_match(schema: Mapping[str, Any], value: Any) -> bool:
    """Tells the members of a union of objects apart, by their required keys and their tags."""
    if not isinstance(value, dict):
        return True
    for key, field in schema.get("properties", {}).items():
        tags = isinstance(field, Mapping) and ([field["const"]] if "const" in field else field.get("enum"))
        if tags and type(value.get(key)) is str and value[key] not in tags:
            return False
    return value.keys() >= set(schema.get("required", ()))


def _member(schema: Mapping[str, Any], key: str) -> Any:
    others = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
    return schema.get("properties", {}).get(key, others)


def _element(schema: Mapping[str, Any], index: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items")


def _is_decimal(number: _Number, options: list[Mapping[str, Any]]) -> bool:
    other_types = {str(option.get("type")) for option in options if _MARK not in option}
    if not any(_MARK in option for option in options) or other_types & {"number", "None"}:  # a float or `Any` takes it
        return False
    # A `str` in the union could take the quoted number, so quote it only if a float would lose digits.
    return "string" not in other_types or Decimal(repr(float(number))) != Decimal(number)
