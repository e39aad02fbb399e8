"""Grammars that stand alone: no model is needed."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from treadle_engine.grammar.limits import GrammarLimits
from treadle_engine.grammar.schema.spelling import spell_checked
from treadle_types.errors import SchemaError
from treadle_types.grammar import Json, Node


class Grammar:
    """What a model is held to while it samples. JSON is laid out as `json.dumps` does it by default."""

    def __init__(self, node: Node) -> None:
        from treadle_engine.grammar.program import build
        from treadle_engine.grammar.vocabulary import byte_vocabulary

        self._program = build(node, byte_vocabulary(), GrammarLimits())

    @classmethod
    def from_schema(cls, schema: Any) -> Grammar:
        """From a JSON Schema, or a type that pydantic knows. Raises `SchemaError` if it is unusable."""
        return cls(Json(_schema_text(spell_checked(schema))))

    @property
    def unenforced(self) -> list[str]:
        """The keywords that only the final validation checks."""
        return list(self._program.unenforced)

    def accepts(self, text: str) -> bool:
        """Whether the matcher lets a model write exactly this text and then stop. No validation is applied."""
        import numpy as np

        matcher, vocabulary = self._program.memo.start.fork(), self._program.memo.vocabulary
        if not all(map(matcher.accept, text.encode(errors="surrogatepass"))):
            return False
        mask = np.empty(vocabulary.words, np.int32)
        matcher.fill_mask(mask)
        return all(int(mask[token // 32]) >> token % 32 & 1 for token in vocabulary.eos_ids)


def validator(schema: Any) -> Callable[[Any], str | None]:
    """The final validation: a function that gives a one-line complaint about a value, or None if it is valid."""
    from treadle_engine.grammar.schema import validation

    return validation.validator(_schema_text(spell_checked(schema)), GrammarLimits())


def _schema_text(schema: Any) -> str:
    if isinstance(schema, str):
        return schema
    try:
        if not isinstance(schema, (dict, bool, list, int, float, type(None))):
            from treadle.structured.typed import typed  # loads pydantic

            return typed(schema).closed
        return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise SchemaError(f"the schema is nested deeper than the limit of {GrammarLimits().depth} levels") from None
    except (TypeError, ValueError, NameError, RuntimeError) as error:
        raise SchemaError("the schema cannot be read: " + str(error).partition("\n")[0]) from None
