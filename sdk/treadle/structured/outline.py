"""A JSON Schema as a list of fields. Shown the schema itself, small models copy its words into their answers."""

import json
from typing import Any

from treadle.structured.format_spellings import spelled, spellings_in

_SILENT = {"$schema", "$id", "$comment", "$defs", "definitions", "title", "required", "discriminator"}
_DEEPEST = 12


class _Intricate(Exception):
    """The schema is recursive, or says something that a list cannot."""


def outline(schema: Any) -> str | None:
    """What kind of value it is, then its fields with all that the schema says of them. None if a list would not do."""
    try:
        kind, description, fields = _Outliner(schema).describe(schema, 0)
    except (_Intricate, TypeError, AttributeError):  # older drafts give some keywords other forms
        return None
    opening = "Answer in JSON" if kind in ("object", "any") else f"Answer in JSON ({kind})"
    lines = [description, f"{opening} with these fields:" if fields else f"{opening}.", *fields]
    return "\n".join(filter(None, lines))


class _Outliner:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._room = len(json.dumps(root))  # references can multiply a schema's size without bound

    def describe(self, schema: Any, depth: int) -> tuple[str, str, list[str]]:
        """A value's kind and limits, its description, and the lines for its fields."""
        self._room -= 1
        if schema is True:
            schema = {}
        if not isinstance(schema, dict) or depth > _DEEPEST or self._room < 0:
            raise _Intricate
        if "$ref" in schema:
            return self.describe(self._followed(schema), depth + 1)
        rest = {key: value for key, value in schema.items() if key not in _SILENT}
        descriptions, fields = [rest.pop("description", "")], []
        named = rest.pop("type", "object" if "properties" in rest else "any")
        kinds = [named] if isinstance(named, str) else list(named)

        if "enum" in rest or "const" in rest:
            kinds = [_json(value) for value in (rest.pop("enum") if "enum" in rest else [rest.pop("const")])]
        elif kinds == ["any"] and (key := next((key for key in ("anyOf", "oneOf") if key in rest), None)):
            options = [self.describe(option, depth + 1) for option in rest.pop(key)]
            if sum(bool(lines) for _, _, lines in options) > 1:
                raise _Intricate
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
        self._room -= sum(map(len, [*descriptions, *kinds])) // 8
        return ", ".join([" or ".join(kinds), *_limits(rest)]), " ".join(" ".join(descriptions).split()), fields

    def _followed(self, schema: dict[str, Any]) -> dict[str, Any]:
        beside = {key: value for key, value in schema.items() if key != "$ref"}
        match schema["$ref"].split("/"):
            case ["#", "$defs" | "definitions" as place, name]:
                target = self._root.get(place, {}).get(name)
                if isinstance(target, dict) and not (target.keys() & beside.keys()) - {"description", "title"}:
                    told = " ".join(filter(None, (beside.get("description"), target.get("description"))))
                    return target | beside | {"description": told}
        raise _Intricate


def _limits(keywords: dict[str, Any]) -> list[str]:
    """The other keywords, as they stand, and the spelling of any format among them."""
    quiet = [("additionalProperties", True), ("additionalProperties", False), ("default", None)]
    limits = [f"{key} {_json(value)}" for key, value in keywords.items() if (key, value) not in quiet]
    if any('"$ref"' in limit for limit in limits):
        raise _Intricate
    return limits + spellings_in(keywords)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
