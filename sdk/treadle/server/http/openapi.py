"""OpenAPI for request bodies. Routes read their bodies themselves, under the limits, so FastAPI cannot infer them."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue


def json_body(body: Any) -> dict[str, Any]:
    """A route's `openapi_extra`, from a pydantic model or a union of them."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": _schema(body)}}}}


def form_body(body: Any) -> dict[str, Any]:
    """As `json_body`, for a multipart form, which spells a list `name[]`, and an object's members `name[member]`."""
    schema, fields = _schema(body), dict[str, Any]()
    for name, field in schema["properties"].items():
        members, key = field.get("properties", {}), f"{name}[]" if field.get("type") == "array" else name
        fields |= {f"{name}[{member}]": members[member] for member in members} or {key: field}
    content = {"multipart/form-data": {"schema": {**schema, "properties": fields}}}
    return {"requestBody": {"required": True, "content": content}}


class _PlainSchema(GenerateJsonSchema):
    """Leaves out titles, and nulls, which mean the same as absence."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        is_scalar = isinstance(schema.get("default"), str | int)
        return super().default_schema(schema) if is_scalar else self.generate_inner(schema["schema"])


def _schema(body: Any) -> Any:
    schema = TypeAdapter(body).json_schema(schema_generator=_PlainSchema)
    definitions = schema.pop("$defs", {})

    def inlined(node: Any, enclosing: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [inlined(item, enclosing) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" not in node:
            return {key: inlined(value, enclosing) for key, value in node.items()}
        name = node["$ref"].rpartition("/")[2]
        return {"type": "object"} if name in enclosing else inlined(definitions[name], (*enclosing, name))

    return inlined(schema, ())
