"""The part of a schema that a grammar can hold, for a tool that is not strict.

Leaving a keyword out must only ever allow more, so the keywords whose meaning rests on it go with it.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from treadle_engine.grammar.limits import GrammarLimits, tick
from treadle_engine.grammar.schema.document import Schema, SchemaDocument, load_json
from treadle_engine.grammar.schema.spelling import TYPE_NAMES
from treadle_engine.grammar.schema.values import analyse
from treadle_types.errors import SchemaError

_DEPENDENT_KEYWORDS = {
    "properties": ("additionalProperties",),
    "patternProperties": ("additionalProperties",),
    "prefixItems": ("items",),
}
_NEGATING = ("not", "if", "oneOf")  # allowing more inside these may allow less outside
_BOUNDS = {"enum", "const", "pattern", "format", "multipleOf", "minimum", "maximum", "exclusiveMinimum"}
_BOUNDS |= {"exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_COSTLY = {"pattern", "patternProperties", "propertyNames", "multipleOf", "uniqueItems", "contains", "allOf"}
_COSTLY |= {"dependencies", "dependentSchemas", "dependentRequired", *_NEGATING}


def enforceable_schema(text: str, limits: GrammarLimits, *, only_cheap: bool = False) -> tuple[str, list[str]]:
    """The schema less each keyword that is malformed or cannot be met, and the places of those.

    `only_cheap` is for a schema that is still unusable: it also loses the keywords that combine or take long.
    """
    schema = load_json(text, "schema", limits)
    if re.search("draft-0[0-3]", str(schema.get("$schema"))):
        del schema["$schema"]
    document = _LenientDocument(json.dumps(schema), limits, _COSTLY if only_cheap else ())
    return json.dumps(document.source, ensure_ascii=False), document.left_out


class _LenientDocument(SchemaDocument):
    """Edits its source as it reads it."""

    def __init__(self, text: str, limits: GrammarLimits, unwanted: Collection[str]) -> None:
        self.left_out: list[str] = []
        self._unwanted = unwanted
        self._references = 0
        self._negating_a_reference: list[tuple[dict[str, Any], str, str]] = []
        self._unevaluated: list[dict[str, Any]] = []
        super().__init__(text, limits)
        self.source = self._source
        if self.left_out:  # perhaps from a reference's target
            for raw, keyword, where in self._negating_a_reference:
                self._loosen(raw, keyword, where)
            for raw in self._unevaluated:
                raw.pop("unevaluatedProperties", None)
                raw.pop("unevaluatedItems", None)

    def _read(self, raw: Any, where: str, depth: int) -> Schema:
        if isinstance(raw, dict):
            if raw.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
                self._unevaluated.append(raw)
            _translate(raw)
        schema = super()._read(raw, where, depth)
        if isinstance(raw, dict) and raw.keys() & _BOUNDS:
            self._drop_contradictions(raw, where)
        return schema

    def _read_keyword(self, raw: dict[str, Any], written: str, schema: Schema, where: str, depth: int) -> None:
        if written not in raw:
            return
        left_out, references = len(self.left_out), self._references
        self._references += written == "$ref"
        try:
            if written in self._unwanted and written != "oneOf":
                raise SchemaError(written)
            super()._read_keyword(raw, written, schema, where, depth)
        except SchemaError:
            tick()  # running out of time is not this keyword's fault
            self._leave_out(raw, written, where)
            return
        if written in _NEGATING:
            if len(self.left_out) > left_out or written in self._unwanted:
                self._loosen(raw, written, where)
            elif self._references > references:
                self._negating_a_reference.append((raw, written, where))

    def _drop_contradictions(self, raw: dict[str, Any], where: str) -> None:
        """Keep each bound that some value can meet along with the type and the bounds before it."""
        kept = {key: raw[key] for key in ("type",) if key in raw}
        if self._is_usable(kept | {key: raw[key] for key in raw if key in _BOUNDS}):
            return
        for key in [key for key in raw if key in _BOUNDS]:
            if self._is_usable(kept | {key: raw[key]}):
                kept[key] = raw[key]
            else:
                self._leave_out(raw, key, where)

    def _is_usable(self, schema: dict[str, Any]) -> bool:
        try:
            analyse(json.dumps(schema), self._limits)
        except SchemaError:
            tick()
            return False
        return True

    def _loosen(self, raw: dict[str, Any], keyword: str, where: str) -> None:
        if keyword == "oneOf" and keyword in raw:
            raw.setdefault("anyOf", raw["oneOf"])
        self._leave_out(raw, keyword, where)

    def _leave_out(self, raw: dict[str, Any], keyword: str, where: str) -> None:
        for dependent in (keyword, *_DEPENDENT_KEYWORDS.get(keyword, ())):
            if dependent in raw:
                del raw[dependent]
                self.left_out.append(f"{where}/{dependent}")


def _translate(raw: dict[str, Any]) -> None:
    """Take other dialects' names for types, and keep one property that is no schema from spoiling the others."""
    if isinstance(name := raw.get("type"), str):
        raw["type"] = TYPE_NAMES.get(name.lower(), name)
    for key, item in raw["properties"].items() if isinstance(raw.get("properties"), dict) else ():
        if not isinstance(item, dict | bool):
            raw["properties"][key] = {"type": item}  # which is left out in its turn, unless it names one
