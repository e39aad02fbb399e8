"""A JSON Schema as a list of fields. Shown the schema itself, small models copy its words into their answers."""

import json
from typing import Any

from treadle.structured.format_spellings import spelled, spellings_in

_OMITTED_KEYWORDS = {"$schema", "$id", "$comment", "$defs", "definitions", "title", "required", "discriminator"}
_MAX_DEPTH = 12


class _CannotOutline(Exception):
    """The schema is recursive, or says something that a list cannot."""


def outline(schema: Any) -> str | None:
    """The schema as an instruction that lists its fields. None if a list cannot express it."""
    try:
        kind, description, fields = _Outliner(schema).describe(schema, 0)
    except (_CannotOutline, TypeError, AttributeError):  # older drafts give some keywords other forms
        return None
    opening = "Answer in JSON" if kind in ("object", "any") else f"Answer in JSON ({kind})"
    lines = [description, f"{opening} with these fields:" if fields else f"{opening}.", *fields]
    return "\n".join(filter(None, lines))


class _Outliner:
    """Describes a schema's values in words, within a budget."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._budget = len(json.dumps(root))  # references can multiply a schema's size without bound

    def describe(self, schema: Any, depth: int) -> tuple[str, str, list[str]]:
        """A value's kind and limits, its description, and the lines for its fields."""
        self._budget -= 1
        if schema is True:
            schema = {}
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._budget < 0:
            raise _CannotOutline
        if "$ref" in schema:
            return self.describe(self._resolve_ref(schema), depth + 1)
        rest = {key: value for key, value in schema.items() if key not in _OMITTED_KEYWORDS}
        descriptions, fields = [rest.pop("description", "")], []
        declared_type = rest.pop("type", "object" if "properties" in rest else "any")
        kinds = [declared_type] if isinstance(declared_type, str) else list(declared_type)

        if "enum" in rest or "const" in rest:
            kinds = [_json(value) for value in (rest.pop("enum") if "enum" in rest else [rest.pop("const")])]
        elif kinds == ["any"] and (key := next((key for key in ("anyOf", "oneOf") if key in rest), None)):
            options = [self.describe(option, depth + 1) for option in rest.pop(key)]
            if sum(bool(lines) for _, _, lines in options) > 1:
                raise _CannotOutline
            kinds = [kind for kind, _, _ in options]
            descriptions += [description for _, description, _ in options]
            fields += [line for _, _, lines in options for line in lines]
        if "string" in kinds and "format" in rest:
            kinds[kinds.index("string")] = spelled(rest.pop("format"))
        if "array" in kinds and isinstance(rest.get("items"), dict) and "prefixItems" not in rest:
            kind, description, lines = self.describe(rest.pop("items"), depth + 1)
            kinds[kinds.index("array")] = "list" if kind in ("object", "any") else f"list, each {kind}"
            descriptions.append(description)
            fields += lines
        for name, field in rest.pop("properties", {}).items():
            kind, description, lines = self.describe(field, depth + 1)
            optional = "" if name in schema.get("required", ()) else ", optional"
            fields.append(f"- {name} ({kind}{optional}){': ' + description if description else ''}")
            fields += [f"  {line}" for line in lines]
        self._budget -= sum(map(len, [*descriptions, *kinds])) // 8
        return ", ".join([" or ".join(kinds), *_limits(rest)]), " ".join(" ".join(descriptions).split()), fields

    def _resolve_ref(self, schema: dict[str, Any]) -> dict[str, Any]:
        siblings = {key: value for key, value in schema.items() if key != "$ref"}
        match schema["$ref"].split("/"):
            case ["#", "$defs" | "definitions" as section, name]:
                target = self._root.get(section, {}).get(name)
                if isinstance(target, dict) and not (target.keys() & siblings.keys()) - {"description", "title"}:
                    description = " ".join(filter(None, (siblings.get("description"), target.get("description"))))
                    return target | siblings | {"description": description}
        raise _CannotOutline


def _limits(keywords: dict[str, Any]) -> list[str]:
    """The other keywords, as they stand, and the spelling of any format among them."""
    omitted = [("additionalProperties", True), ("additionalProperties", False), ("default", None)]
    limits = [f"{key} {_json(value)}" for key, value in keywords.items() if (key, value) not in omitted]
    if any('"$ref"' in limit for limit in limits):
        raise _CannotOutline
    return limits + spellings_in(keywords)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
