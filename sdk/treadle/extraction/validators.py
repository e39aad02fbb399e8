"""The validators of the user's own type. A record that breaks one is flagged and kept."""

import dataclasses
import json
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, TypeAdapter, ValidationError

from treadle.extraction.pointers import join_pointer


def complaints(error: ValidationError, data: Any) -> list[tuple[str, str]]:
    """Each of pydantic's complaints, with the JSON Pointer of the value that it is about."""
    found = []
    for each in error.errors(include_url=False):
        path, value = [], data
        for step in each["loc"]:  # it also has the names of a union's members, which are no part of the data
            if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
                path.append(str(step))
                value = value[step]  # type: ignore[index]
        found.append((join_pointer(path), each["msg"].removeprefix("Value error, ")))
    return found


def without_validators(annotation: Any, data: Any) -> Any:
    """`data` as an instance of the type. Each part that is valid is validated, and the rest is only converted."""
    with suppress(ValidationError):
        return TypeAdapter(annotation).validate_json(json.dumps(data))
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return without_validators(next(each for each in arguments if each is not type(None)), data)
    if arguments and isinstance(data, list):
        return [without_validators(arguments[0], item) for item in data]
    if not isinstance(data, dict):
        return data
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {info.alias or name: (name, info.annotation) for name, info in annotation.model_fields.items()}
        values = {fields[key][0]: without_validators(fields[key][1], data[key]) for key in data if key in fields}
        return annotation.model_construct(**values)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        hints, instance = get_type_hints(annotation), object.__new__(annotation)
        for key in data.keys() & hints.keys():
            object.__setattr__(instance, key, without_validators(hints[key], data[key]))
        return instance
    return data
