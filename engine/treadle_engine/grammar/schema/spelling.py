"""Finds what the standard would read as an annotation, though its author meant a rule.

That is a misspelt keyword, or a map of names to types with no `properties` around it. Either would allow anything.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.parse import unquote

from treadle_types.errors import SchemaError

log = logging.getLogger("treadle")

# What other languages and dialects call JSON's types.
TYPE_NAMES = {
    **{name: name for name in ("null", "boolean", "integer", "number", "string", "array", "object")},
    **{"str": "string", "text": "string", "int": "integer", "float": "number", "double": "number"},
    **{"decimal": "number", "bool": "boolean", "list": "array", "tuple": "array", "dict": "object", "none": "null"},
}

_ONE = {"items", "additionalItems", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_DEFINITIONS = ("$defs", "definitions")
_NUMBERS = [edge + what for edge in ("min", "max") for what in ("imum", "Length", "Items", "Properties", "Contains")]
_NUMBERS += ["exclusiveMinimum", "exclusiveMaximum", "multipleOf"]
# The keywords that assert something, each with the kinds of value that it takes.
_RULES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(sorted(_ONE), (dict, bool)),
    **dict.fromkeys((*_LISTS, "enum", "required"), (list,)),
    **dict.fromkeys((*_MAPS, "dependentRequired"), (dict,)),
    **dict.fromkeys(_NUMBERS, (int, float)),
    **dict.fromkeys(("pattern", "format", "$ref", "$dynamicRef", "$recursiveRef"), (str,)),
    **{"type": (str, list), "items": (dict, list), "uniqueItems": (bool,), "const": (str, int, float, bool)},
}
_ANNOTATIONS = {"title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly", "id"}
_ANNOTATIONS |= {"nullable", "contentEncoding", "contentMediaType", "contentSchema", *_DEFINITIONS}
_SCALAR_KEYWORDS = {"title", "description", "id", "type", "format", "pattern", "deprecated", "readOnly", *_NUMBERS}
_GENERIC_TYPE = re.compile(r"(list|dict|tuple|set|optional|literal|union)\[.+\]|\w+ ?\| ?(none|null)", re.IGNORECASE)
_VENDOR_PREFIXES = ("x-", "_", "$", "@")
_TOO_SHORT = ("if", "not", "then", "else")  # ordinary words are a letter away from these
_LONG = 10  # letters, from which a keyword is known with two of them wrong


def spell_checked(schema: Any, *, published: bool = False) -> Any:
    """The schema, or a `SchemaError` that says what was probably meant.

    Published schemas have such slips too, and their users may not be free to edit them. So one that has a `$schema`, or
    a `title` and a sound top level, is not refused: a corrected copy is returned, and the corrections are logged.
    `published` says the same of any other, such as that of an MCP server's tool.
    """
    if not isinstance(schema, dict):
        return schema
    mistakes: list[str] = []
    try:
        corrected = _corrected(schema, "#", mistakes, frozenset(_references(schema)))
    except RecursionError:
        return schema  # the compiler names the limit on depth
    if not mistakes:
        return schema
    if not (published or "$schema" in schema or ("title" in schema and list(schema) == list(corrected))):
        raise SchemaError(mistakes[0])
    log.warning("%s Read that way (corrections in all: %d)", mistakes[0], len(mistakes))
    return corrected


def _references(value: Any) -> Iterator[str]:
    """The target of every `$ref`, with JSON Pointer's escapes undone."""
    if isinstance(value, dict) and isinstance(target := value.get("$ref"), str):
        yield unquote(target).replace("~1", "/").replace("~0", "~")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


def _corrected(schema: Any, where: str, mistakes: list[str], refs: frozenset[str], is_definition: bool = False) -> Any:
    """A copy of the schema as it was probably meant. Each correction is described in `mistakes`."""
    if isinstance(schema, list | tuple):
        return [_corrected(item, f"{where}/{index}", mistakes, refs) for index, item in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema
    fixed = {}
    for key, value in schema.items():
        if (keyword := _likely_keyword(key, value)) and keyword not in schema:
            mistakes.append(f"the schema's {where[-160:]!r} has the unknown key {key!r}; did you mean {keyword!r}?")
            key = keyword
            if _RULES.get(key) == (list,):
                value = [value] if isinstance(value, str) else list(value)
        fixed[key] = value
    # Among definitions, a map of names that no `$ref` points at is a group of them.
    if (where in refs or not is_definition) and (fields := _bare_fields(fixed, is_root=where == "#")):
        name = next(iter(fields))
        meant = json.dumps(
            {"type": "object", "properties": {str(name)[:60]: _outline(fields[name])}}, ensure_ascii=False
        )
        mistakes.append(f"the schema's {where[-160:]!r} is a map of names, not a JSON Schema; did you mean {meant}?")
        rest = {key: value for key, value in fixed.items() if key not in fields}
        fixed = {**rest, "type": "object", "properties": {key: _as_schema(value) for key, value in fields.items()}}
    for key, value in fixed.items():
        if key in _ONE or key in _LISTS:
            fixed[key] = _corrected(value, f"{where}/{key}", mistakes, refs)
        elif (key in _MAPS or key in _DEFINITIONS) and isinstance(value, dict):
            fixed[key] = {
                name: _corrected(item, f"{where}/{key}/{name}", mistakes, refs, key in _DEFINITIONS)
                for name, item in value.items()
            }
    return fixed


def _bare_fields(schema: dict[str, Any], is_root: bool) -> dict[str, Any]:
    """The members that are fields of an object, written where its keywords belong."""
    unknown = {key: value for key, value in schema.items() if _is_unknown(key) or _is_misused(key, value)}
    rules = {key for key, value in schema.items() if key in _RULES and key not in unknown and not _is_type_name(value)}
    if schema.get("type") in (None, "object") and any(map(_is_typed_field, unknown.values())):
        # Beside other fields, a keyword is one more field if it is a common name, or its value does not suit it.
        common = ("items", "format") if is_root else ("items",)
        named = {key for key in rules - {"type", "required"} if key in common or not _suits(key, schema[key])}
        unknown, rules = {key: value for key, value in schema.items() if key in unknown or key in named}, rules - named
    is_lone_annotation = len(schema) == 1 and not is_root  # such as {"description": "text"}
    if not is_lone_annotation and not schema.keys() & _RULES.keys() and _all_name_types(schema, is_root):
        return schema
    if not unknown or rules - {"type", "required", "additionalProperties"}:
        return {}
    typed = {key: value for key, value in unknown.items() if _describes_field(value) and not key.endswith("Type")}
    kind = None if "type" in unknown else schema.get("type")
    is_described = "description" in schema and "description" not in unknown and not _is_type_name(schema["description"])
    if kind == "object" or (kind is None and is_described and not is_root):
        return {key: value for key, value in typed.items() if kind or not isinstance(value, str)}
    is_example = is_root and "$schema" not in schema  # or a map of names to descriptions
    if kind is None and (typed or is_example):
        return {key: value for key, value in schema.items() if key in unknown or _suggests_type(value)}
    # A field may be named "type".
    return {**typed, "type": kind} if is_root and typed == unknown else {}


def _is_unknown(key: object) -> bool:
    return isinstance(key, str) and not (key in _RULES or key in _ANNOTATIONS or key.startswith(_VENDOR_PREFIXES))


def _is_misused(key: object, value: Any) -> bool:
    """Whether a keyword that takes a word or a number holds a schema, which makes it the name of a field."""
    return key in _SCALAR_KEYWORDS and isinstance(value, dict) and _is_typed_field(value)


def _is_typed_field(value: Any) -> bool:
    if isinstance(value, dict):
        kind = value.get("type")
        return "$ref" in value or "anyOf" in value or any(map(_is_type_name, kind if type(kind) is list else [kind]))
    return _suggests_type(value)


def _all_name_types(schema: dict[str, Any], is_root: bool) -> bool:
    is_data = not is_root and any(key not in _SCALAR_KEYWORDS and not _is_unknown(key) for key in schema)
    return not is_data and all(map(_suggests_type, schema.values()))


def _suits(keyword: str, value: Any) -> bool:
    """Whether the keyword takes this kind of value. A tuple or a set stands for a list."""
    return (list if isinstance(value, tuple | set | frozenset) else type(value)) in _RULES[keyword]


def _is_type_name(value: Any) -> bool:
    return isinstance(value, str) and value.lower() in TYPE_NAMES


def _suggests_type(value: Any) -> bool:
    is_generic = isinstance(value, str) and _GENERIC_TYPE.fullmatch(value) is not None
    return is_generic or _is_type_name(value) or value in ("date", "datetime", "time")


def _describes_field(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) == 1 and _describes_field(value[0])
    if isinstance(value, dict):
        return _is_typed_field(value) or _suggests_type(value.get("type")) or any(map(_describes_field, value.values()))
    return _suggests_type(value)


def _as_schema(field: Any) -> Any:
    if isinstance(field, list):
        return {"type": "array", "items": _as_schema(field[0]) if field else {}}
    return field if isinstance(field, dict) else _outline(field)


def _outline(field: Any) -> dict[str, str]:
    """A schema with only the type that a field seems to have."""
    name = field.get("type", "object") if isinstance(field, dict) else field
    return {"type": TYPE_NAMES.get(name.lower() if isinstance(name, str) else type(name).__name__, "string")}


def _likely_keyword(key: Any, value: Any) -> str | None:
    """The keyword that this unknown key is a slip away from, if the value suits it."""
    if key == "ref" and isinstance(value, str) and value.startswith("#"):
        return "$ref"
    if not _is_unknown(key) or not 3 < len(key) < 30:
        return None
    letters = key.lower().replace("_", "").replace("-", "").replace(" ", "")
    for spelling in (letters, *_with_a_letter_less(letters)):
        for keyword in _keywords_by_spelling().get(spelling, ()):
            suits = _suits(keyword, value) and (keyword != "type" or type(value) is not str or _suggests_type(value))
            suits = suits or (keyword == "required" and isinstance(value, str) and not _suggests_type(value))
            if suits and (keyword != "const" or letters.startswith("con")):
                return keyword
    return "const" if letters == "constant" else None


@cache
def _keywords_by_spelling() -> dict[str, list[str]]:
    """Two words that are a slip apart are the same once a letter is left out of one or both."""
    keywords = [keyword for keyword in _RULES if keyword not in _TOO_SHORT and not keyword.startswith("$")]
    found = {keyword.lower(): [keyword] for keyword in keywords}
    for keyword in keywords:
        spellings = _with_a_letter_less(keyword.lower())
        if len(keyword) >= _LONG:
            spellings += [shorter for spelling in spellings for shorter in _with_a_letter_less(spelling)]
        for spelling in dict.fromkeys(spellings):
            found.setdefault(spelling, []).append(keyword)
    return found


def _with_a_letter_less(word: str) -> list[str]:
    return [word[:at] + word[at + 1 :] for at in range(len(word))]
