"""Adjusts pydantic's JSON Schema where it would steer a model away from a type's valid values."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

_WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,19})$"


class PromptSchemaGenerator(GenerateJsonSchema):
    """Makes the JSON Schema of a type that the model is shown, and that its grammar is compiled from."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        """A title that repeats its field's name costs prompt tokens and tells the model nothing."""
        return False

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        return _time_format_schema("date-time", schema.get("tz_constraint"))

    def time_schema(self, schema: Any) -> dict[str, Any]:
        return _time_format_schema("time", schema.get("tz_constraint"))

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Restrict the string form to digits, or the model could write "$12", which fails validation."""
        described = super().decimal_schema(schema)
        for option in described.get("anyOf", ()):
            if option.get("type") == "string":
                option.setdefault("pattern", r"^-?\d{1,40}(\.\d{1,40})?([eE][+-]?\d{1,3})?$")
        return described

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        """Keys are strings in JSON, so an enum of numbers would allow none, and the answer would always be empty."""
        described = super().dict_schema(schema)
        names = self.resolve_ref_schema(described.get("propertyNames", {}))
        if names.get("type") == "integer" and "enum" in names:
            described["propertyNames"] = {"enum": [str(value) for value in names["enum"]]}
        elif schema.get("keys_schema", {}).get("type") == "int":
            described["propertyNames"] = {"pattern": _WHOLE_NUMBER}
        if "patternProperties" in described:
            described.setdefault("additionalProperties", False)
        return described


def _time_format_schema(name: str, tz_constraint: object) -> dict[str, Any]:
    """JSON Schema's formats demand a time zone, which a model would have to invent."""
    local, zoned = ({"type": "string", "format": form} for form in (f"{name}-local", name))
    return {"anyOf": [local, zoned]} if tz_constraint is None else local if tz_constraint == "naive" else zoned
