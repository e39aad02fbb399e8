"""Finds what the standard would read as an annotation, though its author meant a rule.

That is a misspelt keyword, or a map of names to types with no `properties` around it. Either would allow anything.
"""

import json
import logging
import re
from collections.abc import Iterator
from copy import deepcopy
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
_NUMBERS = [edge + of for edge in ("min", "max") for of in ("imum", "Length", "Items", "Properties", "Contains")]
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

# What other validators call a keyword, in lower case. A bound's keyword depends on the type that it limits.
_OTHER_NAMES = {"regex": "pattern", "regexp": "pattern", "choices": "enum", "props": "properties", "constant": "const"}
_BOUND = re.compile(r"(min|max)(?:imum)?(len|length|chars|size|count|val|value|)")
_BOUNDED = {"string": "Length", "array": "Items", "object": "Properties"}


def spell_checked(schema: Any, *, published: bool = False) -> Any:
    """The schema, or a `SchemaError` that says what was probably meant.

    `published` is for a schema that its user cannot edit, such as that of an MCP server's tool. Its mistakes are
    logged, and get `x-` before their keys in the copy that is returned, which so allows what the original does.
    """
    if not isinstance(schema, dict):
        return schema
    try:
        schema = deepcopy(schema) if published else schema
        mistakes = list(_mistakes(schema, "#", frozenset(_references(schema))))
    except RecursionError:
        return schema  # the compiler names the limit on depth
    for part, keys, message in mistakes:
        if not published:
            raise SchemaError(message)
        log.warning("%s It is not enforced.", message)
        part.update({f"x-{key}": part.pop(key) for key in keys if key in part})
    return schema


def _references(value: Any) -> Iterator[str]:
    """The target of every `$ref`, with JSON Pointer's escapes undone."""
    if isinstance(value, dict) and isinstance(target := value.get("$ref"), str):
        yield unquote(target).replace("~1", "/").replace("~0", "~")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


def _mistakes(
    schema: Any, where: str, refs: frozenset[str], is_definition: bool = False
) -> Iterator[tuple[dict[str, Any], list[str], str]]:
    """For each mistake, the part of the schema that has it, the keys at fault and a message."""
    if isinstance(schema, list | tuple):
        for index, item in enumerate(schema):
            yield from _mistakes(item, f"{where}/{index}", refs)
    if not isinstance(schema, dict):
        return
    place = f"the schema's {where[-160:]!r}"
    for key in schema:
        if (keyword := _likely_keyword(key, schema)) and keyword not in schema:
            yield schema, [key], f"{place} has the unknown key {key!r}; did you mean {keyword!r}?"
    # Among definitions, a map of names that no `$ref` points at is a group of them.
    if (where in refs or not is_definition) and (names := _field_names(schema, is_root=where == "#")):
        fields = {names[0][:60]: _outline(schema[names[0]])}
        suggestion = json.dumps({"type": "object", "properties": fields}, ensure_ascii=False)
        yield schema, names, f"{place} is a map of names, not a JSON Schema; did you mean {suggestion}?"
    for key, value in schema.items():
        if key in _ONE or key in _LISTS:
            yield from _mistakes(value, f"{where}/{key}", refs)
        elif (key in _MAPS or key in _DEFINITIONS) and isinstance(value, dict):
            for name, item in value.items():
                yield from _mistakes(item, f"{where}/{key}/{name}", refs, key in _DEFINITIONS)


def _field_names(schema: dict[str, Any], is_root: bool) -> list[str]:
    """The keys that name fields of an object, though they stand where its keywords belong."""
    unknown = [key for key, value in schema.items() if _is_unknown(key) or _is_misused(key, value)]
    if not is_root or "type" in schema:
        unknown = [key for key in unknown if not key.endswith("Type")]  # as code generators write: "javaType"
    typed = [key for key in unknown if _describes_field(schema[key])]
    kind = None if "type" in unknown else schema.get("type")
    rules = (schema.keys() & _RULES.keys()) - {*unknown, "type", "required", "additionalProperties"}
    if kind in (None, "object"):  # beside fields, a keyword may be the name of one more
        rules = {key for key in rules if _suits(key, schema[key]) and not _suggests_type(schema[key])} - {"format"}
        rules -= {"items"} if typed else set()
    if rules:
        return []
    if kind is not None:  # at the root, a field may be named "type"
        return typed if kind == "object" or (is_root and typed == unknown) else []
    # The rest allows any value. A title such as "Date" is no type's name, nor is a description such as "text" alone.
    named = [key for key in ("id", "title", "description") if _suggests_type(schema.get(key)) and schema[key].islower()]
    if named and (is_root or unknown or "id" in named or len(named) > 1):
        return named + unknown
    unknown = [key for key in unknown if is_root or not isinstance(schema[key], bool)]  # a flag: "readonly"
    if len(unknown) == len(schema) or (is_root and "$schema" not in schema):
        return unknown
    # Beside annotations, one more key with a word in it is a vendor's, and so are several in camel case.
    plain = [key for key in unknown if key.islower() and isinstance(schema[key], str)]
    is_described = isinstance(schema.get("description"), str)
    return plain if len(plain) > 1 else [key for key in typed if not (is_described and isinstance(schema[key], str))]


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


def _outline(field: Any) -> dict[str, str]:
    """A schema with only the type that a field seems to have."""
    name = field.get("type", "object") if isinstance(field, dict) else field
    return {"type": TYPE_NAMES.get(name.lower() if isinstance(name, str) else type(name).__name__, "string")}


def _likely_keyword(key: Any, schema: dict[str, Any]) -> str | None:
    """The keyword that this unknown key is a slip away from or another name for, if its value suits that keyword."""
    if not isinstance(key, str) or len(key) >= 30 or key in _RULES or key in _ANNOTATIONS:
        return None
    value, letters = schema[key], re.sub(r"[-_ $]", "", key.lower())
    may_refer = isinstance(value, str) and (key.startswith("$") or value.startswith("#/"))
    if may_refer and {letters, *_with_a_letter_less(letters)} & {"ref", *_with_a_letter_less("ref")}:
        return "$ref"
    if not _is_unknown(key):
        return None
    candidates = [_OTHER_NAMES[letters]] if letters in _OTHER_NAMES else []
    if bound := _BOUND.fullmatch(letters):
        kinds = kind if isinstance(kind := schema.get("type"), list) else [kind]
        suffix = "Length" if bound[2] in ("len", "length", "chars") else "imum"
        candidates.append(bound[1] + next((_BOUNDED[kind] for kind in _BOUNDED if kind in kinds), suffix))
    for spelling in (letters, *_with_a_letter_less(letters)) if len(key) > 3 else ():
        candidates += _keywords_by_spelling().get(spelling, ())
    for keyword in candidates:
        is_suitable = _suits(keyword, value) and (keyword != "type" or type(value) is not str or _suggests_type(value))
        is_suitable = is_suitable or (keyword == "required" and isinstance(value, str) and not _suggests_type(value))
        if is_suitable and (keyword != "const" or letters.startswith("con")):
            return keyword
    return None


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
    return [word[:index] + word[index + 1 :] for index in range(len(word))]
