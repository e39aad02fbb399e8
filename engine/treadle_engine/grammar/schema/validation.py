"""The final validation: `jsonschema`, made to read patterns, formats and decimals as the matcher does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from treadle_engine.grammar.expressions import patterns
from treadle_engine.grammar.expressions.derive import Derivatives
from treadle_engine.grammar.limits import GrammarLimits, compiling, tick
from treadle_engine.grammar.schema.document import NONE
from treadle_engine.grammar.schema.formats import FORMATS
from treadle_engine.grammar.schema.shapes.shape import exact
from treadle_engine.grammar.schema.values import analyse
from treadle_types.errors import SchemaError

_SEARCH_S = 1.0


def schema_validator(text: str, limits: GrammarLimits) -> Callable[[Any], str | None]:
    """A function that returns the reason why a value breaks the schema, or None if it is valid."""
    from jsonschema.exceptions import best_match
    from referencing import Registry

    document = analyse(text, limits).document
    targets = {name.rpartition("/")[2]: target for name, target in document.targets.items()}
    checker = _validator_class()({**document.root, "$defs": targets}, registry=Registry())

    def first_error(value: Any) -> str | None:
        try:
            with compiling(limits):
                error = best_match(checker.iter_errors(value))
        except (SchemaError, TimeoutError):
            return "the value is too deep or too slow to validate"
        if error is None:
            return None
        where = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in error.absolute_path)
        message = "no value is allowed here" if error.schema is NONE else " ".join(error.message.split("\n"))
        message = message if len(message) < 300 else f"{message[:140]} ... {message[-140:]}"
        return f"{' '.join(where.splitlines())}: {message}" if where else message

    return first_error


def _search(pattern: str, text: str) -> bool:
    try:
        return Derivatives().matches(patterns.anywhere(pattern), text)
    except patterns.NotRegularError:
        import regex

        return regex.search(pattern, text, regex.ASCII, timeout=_SEARCH_S) is not None


def _has_format(name: str, text: str) -> bool:
    if name in FORMATS:
        return Derivatives().matches(patterns.whole(FORMATS[name]), text)
    try:
        patterns.whole(text)
    except SchemaError as error:
        return isinstance(error, patterns.NotRegularError)
    return True


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def pattern(_: Any, wanted: str, value: Any, schema: Any) -> Iterator[Any]:
        if isinstance(value, str) and not _search(wanted, value):
            yield ValidationError(f"{value!r} does not match {wanted!r}")

    def format_(_: Any, name: str, value: Any, schema: Any) -> Iterator[Any]:
        if isinstance(value, str) and not _has_format(name, value):
            yield ValidationError(f"{value!r} is not a valid {name}")

    def multiple_of(_: Any, step: float, value: Any, schema: Any) -> Iterator[Any]:
        if type(value) in (int, float) and (not abs(value) < math.inf or exact(value) % exact(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")

    def pattern_properties(checker: Any, by_pattern: Any, value: Any, schema: Any) -> Iterator[Any]:
        for key in value if isinstance(value, dict) else ():
            for wanted, inner in by_pattern.items():
                if _search(wanted, key):
                    yield from checker.descend(value[key], inner, path=key)

    def additional_properties(checker: Any, inner: Any, value: Any, schema: Any) -> Iterator[Any]:
        for key in value if isinstance(value, dict) else ():
            if key in schema.get("properties", ()) or any(_search(p, key) for p in schema.get("patternProperties", ())):
                continue
            if inner is NONE:
                yield ValidationError(f"the property {key!r} is not allowed")
            else:
                yield from checker.descend(value[key], inner, path=key)

    def ref(checker: Any, target: str, value: Any, schema: Any) -> Iterator[Any]:
        tick()  # references can double the work at each level
        yield from Draft202012Validator.VALIDATORS["$ref"](checker, target, value, schema)

    own = {
        "$ref": ref,
        "pattern": pattern,
        "format": format_,
        "multipleOf": multiple_of,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }
    return validators.extend(Draft202012Validator, own)  # type: ignore[no-untyped-call]
