"""Check a schema of any draft from 4 on, and rewrite it in the keywords of draft 2020-12, less its annotations."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import unquote, urldefrag, urljoin

from treadle_engine.grammar.expressions import patterns
from treadle_engine.grammar.limits import GrammarLimits, tick
from treadle_engine.grammar.schema.formats import FORMATS, VALIDATED_FORMATS
from treadle_types.errors import SchemaError

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_ONE = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_COUNTS = {edge + subject for edge in ("min", "max") for subject in ("Length", "Items", "Properties", "Contains")}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_REFS = ("$ref", "$dynamicRef", "$recursiveRef")
_DATA = {"enum", "const", "default", "examples"}
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]|[\ud800-\udfff]")


class Schema(dict[str, Any]):
    """Equal schemas of one document are one object, so identity serves as equality."""

    __slots__ = ()
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__


ANY = Schema()
NONE = Schema({"not": ANY})


def load_json(text: str, subject: str, limits: GrammarLimits) -> Any:
    """Parses JSON within the size limit, or raises a `SchemaError` that names `subject`."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number[:20]} is not a finite number")
        return value

    limits.check_size(text, subject)
    try:
        value = json.loads(text, parse_float=finite, parse_constant=finite)
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise SchemaError(f"the {subject} is nested deeper than the limit of {limits.depth} levels") from None
    except ValueError as error:
        raise SchemaError(f"the {subject} is not valid JSON: {error}") from None
    return value


class SchemaDocument:
    """`root`, and the `targets` of its references, each of which is now `#/$defs/<number>`."""

    def __init__(self, text: str, limits: GrammarLimits) -> None:
        self._limits = limits
        self._source = load_json(text, "schema", limits)
        draft = str(self._source.get("$schema")) if isinstance(self._source, dict) else ""
        if re.search("draft-0[0-3]", draft):
            raise SchemaError("schemas older than draft 4 are not supported")
        self._ref_hides_siblings = "draft-0" in draft
        self._id_keyword = "id" if "draft-04" in draft else "$id"
        self._shared: dict[object, Schema] = {(): ANY}
        self._named: dict[str, list[Any]] = {}  # by address and by anchor
        self._bases: dict[int, str] = {}
        self._numbers: dict[int, str] = {}
        self._wanted: list[tuple[str, Any, str]] = []
        self.root = self._read(self._source, "#", 1)
        self.targets: dict[str, Schema] = {}
        for name, target, where in self._wanted:  # grows as it is read
            self.targets[name] = self._read(target, where, 1)
        cleared: set[Schema] = set()
        for name, _, where in self._wanted:
            self._refuse_loop(self.targets[name], where, set(), cleared)

    def _read(self, raw: Any, where: str, depth: int) -> Schema:
        tick()
        if isinstance(raw, bool):
            return ANY if raw else NONE
        if not isinstance(raw, dict):
            _refuse(where, "must be an object or a boolean", raw)
        if depth > self._limits.depth:
            raise SchemaError(f"the schema is nested deeper than the limit of {self._limits.depth} levels")
        schema = Schema()
        is_only_ref = self._ref_hides_siblings and "$ref" in raw
        for written in ["$ref"] if is_only_ref else list(raw):
            self._read_keyword(raw, written, schema, where, depth)
        return self._shared.setdefault(_signature(schema.items()), schema)

    def _read_keyword(self, raw: dict[str, Any], written: str, schema: Schema, where: str, depth: int) -> None:
        for keyword, value in _as_draft_2020(raw, written, where):
            location = f"{where}/{keyword}"
            if keyword in _ONE:
                value = self._read(value, location, depth + 1)
            elif keyword in _LISTS:
                if not isinstance(value, list) or not (value or keyword == "prefixItems"):
                    _refuse(location, "must be a list of schemas", value)
                value = [self._read(item, f"{location}/{i}", depth + 1) for i, item in enumerate(value)]
            elif keyword in _MAPS:
                value = {key: self._read(item, f"{location}/{key}", depth + 1) for key, item in _items(value, location)}
                for pattern in value if keyword == "patternProperties" else ():
                    _check_pattern(pattern, location)
            elif keyword in _REFS:
                keyword, value = "$ref", self._refer(raw, keyword, location)
            elif (value := _plain(keyword, value, location)) is None:
                continue
            if keyword in schema:  # two old spellings of one keyword
                keyword, value = "allOf", [*schema.get("allOf", ()), *_conjuncts(keyword, value)]
            schema[keyword] = value

    def _refer(self, holder: dict[str, Any], keyword: str, where: str) -> str:
        ref = holder[keyword]
        if not isinstance(ref, str):
            _refuse(where, "must be a string", ref)
        try:
            if not self._named:
                self._named[""] = [self._source]
                self._index(self._source, "")
            base = self._bases.get(id(holder), "")
            address, fragment = (base, ref[1:]) if ref.startswith("#") else urldefrag(urljoin(base, ref))
        except ValueError as error:
            raise SchemaError(f"{where!r} cannot be resolved: {error}") from None
        if address not in self._named:
            raise SchemaError(f"$ref {ref[:120]!r} is outside the schema, and is never fetched")
        anchors = [name for name in self._named if name.endswith(f"#{fragment}")] if keyword != "$ref" else []
        if len(anchors) > 1 or (keyword == "$recursiveRef" and self._named[address][0] is not self._source):
            raise SchemaError(f"{keyword} across several schema resources is not supported")
        if fragment[:1] in ("", "/"):
            # Real schemas often carry inner ids that were not meant to move the base.
            roots = [*self._named[address], self._source] if ref.startswith("#") else self._named[address]
            found = [target for root in roots for target in _follow(root, unquote(fragment))]
        else:
            found = self._named.get(f"{address}#{fragment}", [])
        if not found:
            raise SchemaError(f"$ref {ref[:120]!r} points to nothing")
        if id(found[0]) not in self._numbers:
            name = self._numbers[id(found[0])] = f"#/$defs/{len(self._wanted)}"
            self._wanted.append((name, found[0], ref))
        return self._numbers[id(found[0])]

    def _index(self, raw: Any, base: str, is_map: bool = False) -> None:
        tick()
        if isinstance(raw, list):
            for item in raw:
                self._index(item, base)
        elif isinstance(raw, dict):
            if not is_map:
                identifier = raw.get(self._id_keyword, raw.get("$id", raw.get("id") if raw is self._source else None))
                anchors = [raw.get("$anchor"), raw.get("$dynamicAnchor")]
                if isinstance(identifier, str):
                    address, anchor = (
                        (base, identifier[1:]) if identifier.startswith("#") else urldefrag(urljoin(base, identifier))
                    )
                    anchors.append(anchor or None)
                    if address != base:
                        self._named.setdefault(base := address, []).append(raw)
                for name in anchors:
                    if isinstance(name, str):
                        self._named.setdefault(f"{base}#{name}", []).append(raw)
                self._bases[id(raw)] = base
            for key, item in raw.items():
                if isinstance(item, (dict, list)) and (is_map or key not in _DATA):
                    self._index(item, base, not is_map and (key in _MAPS or key in ("$defs", "definitions")))

    def _refuse_loop(self, schema: Schema, where: str, inside: set[Schema], cleared: set[Schema]) -> None:
        if schema in inside:
            raise SchemaError(f"$ref {where[:120]!r} leads in a circle without going into a property or an item")
        if schema not in cleared:
            inner = [schema[keyword] for keyword in ("not", "if", "then", "else") if keyword in schema]
            inner += [item for keyword in ("allOf", "anyOf", "oneOf") for item in schema.get(keyword, ())]
            inner += schema.get("dependentSchemas", {}).values()
            for item in [*inner, self.targets[schema["$ref"]]] if "$ref" in schema else inner:
                self._refuse_loop(item, where, inside | {schema}, cleared)
            cleared.add(schema)


def _as_draft_2020(raw: dict[str, Any], keyword: str, where: str) -> Iterator[tuple[str, Any]]:
    value = raw[keyword]
    if keyword == "items" and isinstance(value, list):
        yield "prefixItems", value
        yield "items", raw.get("additionalItems", True)
    elif keyword == "const":
        yield "enum", [value]
    elif keyword == "dependencies":
        pairs = _items(value, f"{where}/{keyword}")
        yield "dependentRequired", {key: item for key, item in pairs if isinstance(item, list)}
        yield "dependentSchemas", {key: item for key, item in pairs if not isinstance(item, list)}
    elif keyword in ("minimum", "maximum") and raw.get(strict := "exclusive" + keyword.title()) is True:
        yield strict, value
    elif not (keyword in ("exclusiveMinimum", "exclusiveMaximum") and isinstance(value, bool)):
        yield keyword, value


def _plain(keyword: str, value: Any, location: str) -> Any:
    """The checked value of a keyword that holds no schema, or None if it asserts nothing."""
    is_number = type(value) in (int, float) and abs(value) < 1.8e308
    if keyword == "type":
        names = value if isinstance(value, list) else [value]
        return names if names and all(n in _TYPES for n in names) else _refuse(location, "must name JSON types", value)
    if keyword == "required":
        return _names(value, location)
    if keyword == "dependentRequired":
        return {key: _names(names, f"{location}/{key}") for key, names in _items(value, location)}
    if keyword == "enum":
        return value if isinstance(value, list) else _refuse(location, "must be a list", value)
    if keyword in _COUNTS:
        return (
            int(value) if is_number and value >= 0 and value % 1 == 0 else _refuse(location, "must be a count", value)
        )
    if keyword in _NUMBERS:
        if keyword == "multipleOf" and is_number and value <= 0:
            _refuse(location, "must be above 0", value)
        return value if is_number else _refuse(location, "must be a number", value)
    if keyword == "uniqueItems":
        return (value or None) if isinstance(value, bool) else _refuse(location, "must be true or false", value)
    if keyword in ("pattern", "format") and not isinstance(value, str):
        _refuse(location, "must be a string", value)
    if keyword == "pattern":
        _check_pattern(value, location)
        return value
    return value if keyword == "format" and (value in FORMATS or value in VALIDATED_FORMATS) else None


def _check_pattern(pattern: str, location: str) -> None:
    try:
        patterns.anywhere(pattern)
    except patterns.NotRegularError:
        # Such a pattern is left to validation, by this package. Its parser, unlike `compile`, unrolls no counts.
        import regex

        try:
            regex.compile(re.sub(r"\{\d*,?\d+,?\}", "{1}", pattern))
        except regex.error as error:
            _refuse(location, f"must be a regular expression ({error})", pattern)


def _names(value: Any, location: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        _refuse(location, "must be a list of property names", value)
    return value


def _items(value: Any, location: str) -> list[tuple[str, Any]]:
    return list(value.items()) if isinstance(value, dict) else _refuse(location, "must be an object", value)


def _refuse(where: str, rule: str, value: Any) -> NoReturn:
    raise SchemaError(f"the schema's {where[-160:]!r} {rule}, not {json.dumps(value)[:60]}")


def _conjuncts(keyword: str, value: Any) -> list[Schema]:
    return value if keyword == "allOf" else [Schema({keyword: value})]


def _follow(node: Any, pointer: str) -> list[Any]:
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        members = {str(i): item for i, item in enumerate(node)} if isinstance(node, list) else node
        if not isinstance(members, dict) or key not in members:
            return []
        node = members[key]
    return [node]


def _signature(pairs: Any) -> tuple[object, ...]:
    def of(keyword: str, value: Any) -> object:
        if keyword in _ONE:
            return value
        return tuple(value) if keyword in _LISTS else tuple(value.items()) if keyword in _MAPS else repr(value)

    return tuple((keyword, of(keyword, value)) for keyword, value in pairs)
