"""Grammars that stand alone: no model is needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle_types.errors import SchemaError


def validator(schema: Any) -> Callable[[Any], str | None]:
    """The final validation: a function that gives a one-line complaint about a value, or None."""
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise SchemaError(error.message) from None
    checker = kind(schema, registry=referencing.Registry())
    return lambda value: next((f"{e.json_path}: {e.message}" for e in checker.iter_errors(value)), None)


class Grammar:
    """A JSON Schema as the matcher enforces it."""

    def __init__(self, schema: Any) -> None:
        import llguidance

        options: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        source = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=options)
        self._matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), source, log_level=0)
        if self._matcher.is_error():
            raise SchemaError(self._matcher.get_error().splitlines()[0])
        self.unenforced: list[str] = []

    @classmethod
    def from_schema(cls, schema: Any) -> Grammar:
        return cls(schema)

    def accepts(self, text: str) -> bool:
        matcher, tokens = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
