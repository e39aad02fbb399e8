"""What the page must know of each field to give it a control: its types, its choices, and the fields inside it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

from treadle.extraction.schema.fields import Field, ListField, ObjectField, ScalarField, UnionField, field_tree

BOOLEANS = ["true", "false"]
SCALAR_TYPES = ["string", "number", "boolean"]
_TYPE_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", dict: "object", list: "array"}


class FieldShape(TypedDict, total=False):
    types: list[str]  # as in JSON Schema, where "number" also stands for "integer"
    description: str
    format: str
    choices: list[str]  # each as JSON text, which keeps a long number exact
    properties: list[tuple[str, "FieldShape"]]  # pairs, since JavaScript sorts keys that look like numbers
    required: list[str]
    values: "FieldShape"  # of the keys that `properties` does not name
    item: "FieldShape"


def record_shape(schema: Any, records_data: Iterable[Any]) -> FieldShape:
    """From the schema where that is known and is a tree, and otherwise from what the records hold."""
    field = None if schema is None else field_tree(schema)
    return _of_field(field) if field else _of_values(list(records_data))


def _of_field(field: Field) -> FieldShape:
    shape = FieldShape(types=SCALAR_TYPES)
    if isinstance(field, ScalarField):
        shape = _of_scalar(field)
    elif isinstance(field, ListField):
        shape = FieldShape(types=["array"], item=_of_field(field.item))
    elif isinstance(field, ObjectField):
        properties = [(key, _of_field(child)) for key, child in field.properties.items()]
        shape = FieldShape(types=["object"], properties=properties, required=sorted(field.required))
        if field.values:
            shape["values"] = _of_field(field.values)
    elif isinstance(field, UnionField):
        shape = _merged([_of_field(option) for option in field.options])
    takes_null = field.nullable or shape["types"] is SCALAR_TYPES
    shape.update({"types": shape["types"] + ["null"] * takes_null, "description": field.description})
    return shape


def _of_scalar(field: ScalarField) -> FieldShape:
    choices = [choice for form in field.forms for choice in form.get("enum", ())]
    named = [form["type"].replace("integer", "number") for form in field.forms if "type" in form]
    types = [*named, *(_TYPE_NAMES[type(choice)] for choice in choices if not isinstance(choice, dict | list))]
    shape = FieldShape(types=list(dict.fromkeys(types)), format=field.kind)
    if field.kind == "choice":
        shape["choices"] = [json.dumps(choice, ensure_ascii=False) for choice in choices] + BOOLEANS * bool(named)
    return shape


def _merged(options: Sequence[FieldShape]) -> FieldShape:
    """One shape that takes the values of all. Validation says whether the result is one of them."""
    merged = FieldShape(types=list(dict.fromkeys(name for option in options for name in option["types"])))
    if all("choices" in option for option in options):
        merged["choices"] = [choice for option in options for choice in option["choices"]]
    if items := [option["item"] for option in options if "item" in option]:
        merged["item"] = _merged(items)
    if values := [option["values"] for option in options if "values" in option]:
        merged["values"] = _merged(values)
    if objects := [option for option in options if "properties" in option]:
        by_key = _grouped(pair for option in objects for pair in option["properties"])
        merged["properties"] = [(key, _merged(shapes)) for key, shapes in by_key.items()]
        merged["required"] = [key for key in by_key if all(key in option["required"] for option in objects)]
    return merged


def _of_values(values: list[Any]) -> FieldShape:
    """With no schema to say otherwise, any field may be null."""
    types = list(dict.fromkeys(_TYPE_NAMES[type(value)] for value in values if value is not None))
    shape = FieldShape(types=[*(types or SCALAR_TYPES), "null"])
    if types == ["boolean"]:
        shape["choices"] = BOOLEANS
    if "array" in types:
        shape["item"] = _of_values([item for value in values if isinstance(value, list) for item in value])
    if objects := [value for value in values if isinstance(value, dict)]:
        by_key = _grouped(pair for value in objects for pair in value.items())
        shape["properties"] = [(key, _of_values(found)) for key, found in by_key.items()]
        shape["required"] = [key for key, found in by_key.items() if len(found) == len(objects)]
    return shape


def _grouped(pairs: Iterable[tuple[str, Any]]) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
