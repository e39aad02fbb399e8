"""Keeps every digit of a number that a model wrote for a `Decimal`.

pydantic reads a JSON number as a float, even for a `Decimal` field, but reads a string exactly. So such numbers are
put in quotes before it sees them.
"""

import json
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

_MARK = "x-decimal"


class _Number(str):
    """A number with a fraction or an exponent, as it was written."""

    __slots__ = ()


class _MarkingDecimals(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return {_MARK: True}

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        """Marks it again where `WithJsonSchema` has replaced the description."""
        described = super().generate_inner(schema)
        return {**described, _MARK: True} if schema.get("type") == "decimal" else described


class DecimalFields:
    """Where the values of a type have decimals."""

    def __init__(self, adapter: TypeAdapter[Any]) -> None:
        self._schema = adapter.json_schema(schema_generator=_MarkingDecimals)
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
        options = [option for schema in schemas for option in self._options(schema) if _may_hold(option, value)]
        if isinstance(value, dict):
            members = (
                f"{json.dumps(key)}: {self._write(item, [_member(option, key) for option in options])}"
                for key, item in value.items()
            )
            return "{" + ", ".join(members) + "}"
        if isinstance(value, list):
            items = (self._write(item, [_element(each, index) for each in options]) for index, item in enumerate(value))
            return "[" + ", ".join(items) + "]"
        return value if isinstance(value, _Number) and not _is_decimal(value, options) else json.dumps(value)

    def _options(self, schema: Any) -> Iterator[Mapping[str, Any]]:
        """The members of a union, with references followed."""
        if not isinstance(schema, Mapping):
            return
        if _MARK in schema:
            yield schema
        elif "$ref" in schema:
            yield from self._options(self._schema.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]))
        elif members := schema.get("anyOf") or schema.get("oneOf"):
            for member in members:
                yield from self._options(member)
        else:
            yield schema


def _may_hold(schema: Mapping[str, Any], value: Any) -> bool:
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
    rivals = {str(option.get("type")) for option in options if _MARK not in option}
    if not any(_MARK in option for option in options) or rivals & {"number", "None"}:  # a float or `Any` takes it
        return False
    # A `str` in the union may take the quoted number, which is better only than losing digits.
    return "string" not in rivals or Decimal(repr(float(number))) != Decimal(number)
