"""A Python type as a schema: pydantic describes it, and validates answers into it."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaError as CoreSchemaError

from treadle.structured.decimals import DecimalFields
from treadle.structured.described import PromptSchemaGenerator
from treadle.structured.validation import json_reader, schema_text
from treadle_engine import spell_checked
from treadle_types.errors import SchemaError

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf")
_MAX_ERRORS_SHOWN = 5


class TypeSchema:
    """A type's JSON Schema, and the validation of an answer into that type."""

    def __init__(self, annotation: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            schema = _rewrite(
                self._adapter.json_schema(schema_generator=PromptSchemaGenerator), _without_infinite_default
            )
        except (PydanticUserError, PydanticUndefinedAnnotation, CoreSchemaError, TypeError) as error:
            raise SchemaError(f"{annotation!r:.80} cannot be a schema: {str(error).splitlines()[0]}") from error
        self.schema = spell_checked(_rewrite(schema, _mark_pydantic_keys))
        self.closed = schema_text(self.closed_schema())
        # pydantic's own types decide what a date or a URL is; but it ignores `json_schema_extra`, and a set's repeats.
        self._schema_without_formats = schema_text(_rewrite(self.schema, _without_format))
        self._decimals = DecimalFields(self._adapter, annotation)

    def closed_schema(self) -> Any:
        """The schema with extra keys forbidden. pydantic discards them, so they would only waste tokens."""
        return _rewrite(self.schema, _forbid_extra_keys)

    def reader(self) -> Callable[[str], Any]:
        """A function from an answer's text to its value, which raises ValueError if the answer is invalid."""
        check = json_reader(self._schema_without_formats)

        def read(text: str) -> Any:
            try:
                value = self._adapter.validate_json(self._decimals.quoted(text))
            except ValidationError as error:
                raise ValueError(_error_message(error)) from error
            check(text)
            return value

        return read


def typed(annotation: Any) -> TypeSchema:
    """The schema of a type. Raises `SchemaError` if pydantic cannot describe it."""
    # Only classes are cached: Literal["a", "b"] equals Literal["b", "a"], and Annotated may not hash.
    return _cached(annotation) if isinstance(annotation, type) else TypeSchema(annotation)


_cached: Callable[[type], TypeSchema] = lru_cache(maxsize=256)(TypeSchema)


def _error_message(error: ValidationError) -> str:
    found = error.errors(include_url=False)[:_MAX_ERRORS_SHOWN]
    lines = (f"/{'/'.join(map(str, e['loc']))}: {e['msg']}" if e["loc"] else e["msg"] for e in found)
    return " ".join("; ".join(lines).split())


def _rewrite(schema: Any, change: Callable[[dict[str, Any]], None]) -> Any:
    """A copy of one of pydantic's schemas, with `change` applied to it and to each schema within."""
    if isinstance(schema, list):
        return [_rewrite(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key in copy.keys() & _MAPS_OF_SCHEMAS:
        copy[key] = {name: _rewrite(item, change) for name, item in copy[key].items()}
    for key in copy.keys() & _SCHEMAS:
        copy[key] = _rewrite(copy[key], change)
    change(copy)
    return copy


def _forbid_extra_keys(schema: dict[str, Any]) -> None:
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)


def _without_infinite_default(schema: dict[str, Any]) -> None:
    if isinstance(default := schema.get("default"), float) and not math.isfinite(default):  # JSON cannot write it
        del schema["default"]


def _mark_pydantic_keys(schema: dict[str, Any]) -> None:
    """Rename `multiple_of`, which pydantic writes after a validator, so that it is not taken for a misspelling."""
    if "multiple_of" in schema:
        schema["x-multiple-of"] = schema.pop("multiple_of")


def _without_format(schema: dict[str, Any]) -> None:
    schema.pop("format", None)
