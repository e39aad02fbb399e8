"""The validators of the user's own type. A record that breaks one is flagged and kept."""

import dataclasses
import json
import re
from contextlib import suppress
from itertools import repeat
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, RootModel, TypeAdapter, ValidationError
from typing_extensions import is_typeddict

from treadle.extraction.schema.pointers import join_pointer

_SHAPE_ERROR = re.compile(r"missing|extra_forbidden|literal_error|\w+_type")  # types of pydantic's errors


def complaints(error: ValidationError, data: Any) -> list[tuple[str, str]]:
    """Each of pydantic's complaints, with the JSON Pointer of the value that it is about."""
    errors = error.errors(include_url=False)
    # The data has the schema's shape, so a complaint about its shape is from a union's member that was not meant.
    value_errors = [detail for detail in errors if not _SHAPE_ERROR.fullmatch(detail["type"])]
    found = []
    for detail in value_errors or errors:
        path, value = [], data
        for step in detail["loc"]:  # it also has the names of a union's members, which are no part of the data
            if (isinstance(value, dict) and step in value) or (isinstance(value, list) and step in range(len(value))):
                path.append(str(step))
                value = value[step]  # type: ignore[index]
        found.append((join_pointer(path), detail["msg"].removeprefix("Value error, ")))
    return found


def without_validators(annotation: Any, data: Any) -> Any:
    """`data` as an instance of the type. Each part that is valid is validated, and the rest is only converted."""
    with suppress(ValidationError):
        return TypeAdapter(annotation).validate_json(json.dumps(data))
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return without_validators(arguments[0], data)
    if origin in (Union, UnionType):
        return without_validators(max(arguments, key=lambda option: _likeness(option, data)), data)
    if isinstance(annotation, type) and issubclass(annotation, RootModel):
        return annotation.model_construct(without_validators(annotation.model_fields["root"].annotation, data))
    if arguments and isinstance(data, list):
        is_fixed = origin is tuple and ... not in arguments
        items = list(map(without_validators, arguments if is_fixed else repeat(arguments[0]), data))
        return tuple(items) if origin is tuple else items
    if not isinstance(data, dict):
        return data
    if len(arguments) == 2:
        return {key: without_validators(arguments[1], item) for key, item in data.items()}
    fields = _fields(annotation)
    values = {fields[key][0]: without_validators(fields[key][1], data[key]) for key in data if key in fields}
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation.model_construct(**values)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        instance = object.__new__(annotation)  # `__post_init__` is a validator too
        for field in dataclasses.fields(annotation):
            if field.name not in values and field.default_factory is not dataclasses.MISSING:
                values[field.name] = field.default_factory()
            elif field.default is not dataclasses.MISSING:
                values.setdefault(field.name, field.default)
        for name, value in values.items():
            object.__setattr__(instance, name, value)
        return instance
    return data | values


def _fields(annotation: Any) -> dict[str, tuple[str, Any]]:
    """The name and type of each field of a class, by its key in the data."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {
            info.validation_alias if isinstance(info.validation_alias, str) else name: (name, info.annotation)
            for name, info in annotation.model_fields.items()
        }
    if dataclasses.is_dataclass(annotation) or is_typeddict(annotation):
        return {name: (name, hint) for name, hint in get_type_hints(annotation).items()}
    return {}


def _likeness(option: Any, data: Any) -> tuple[bool, int]:
    """Ranks the members of a union. The one that is meant fails only in validators, and knows the most keys."""
    try:
        TypeAdapter(option).validate_json(json.dumps(data))
        has_shape = True
    except ValidationError as error:
        has_shape = all(detail["type"] in ("value_error", "assertion_error") for detail in error.errors())
    known = len(_fields(option).keys() & data.keys()) if isinstance(data, dict) else 0
    return has_shape, -1 if option is type(None) else known
