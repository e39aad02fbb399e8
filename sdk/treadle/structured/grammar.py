"""`Grammar`: checks a schema or a text without a model."""

from __future__ import annotations

import json
from typing import Any

from treadle_engine import GrammarLimits, spell_checked
from treadle_types.errors import SchemaError
from treadle_types.grammar import Json, Node


class Grammar:
    """The constraint that a model is held to while it samples. Make one with `from_schema`.

    JSON is laid out as `json.dumps` does it by default.
    """

    def __init__(self, node: Node) -> None:
        from treadle_engine import byte_vocabulary, compile_grammar

        self._program = compile_grammar(node, byte_vocabulary(), GrammarLimits())

    @classmethod
    def from_schema(cls, schema: Any) -> Grammar:
        """Compile a schema.

        Args:
            schema: A JSON Schema, or a type that pydantic knows.

        Returns:
            The grammar.

        Raises:
            SchemaError: The schema is unusable.
        """
        return cls(Json(_schema_text(spell_checked(schema))))

    @property
    def unenforced(self) -> list[str]:
        """The schema's keywords that the grammar cannot enforce, and that only the final validation checks."""
        return list(self._program.unenforced)

    def accepts(self, text: str) -> bool:
        """Check a text against the grammar alone, without the final validation.

        Args:
            text: A complete answer.

        Returns:
            Whether a model could write exactly this text and then stop.
        """
        import numpy as np

        matcher, vocabulary = self._program.memo.start.fork(), self._program.memo.vocabulary
        if not all(map(matcher.accept, text.encode(errors="surrogatepass"))):
            return False
        mask = np.empty(vocabulary.words, np.int32)
        matcher.fill_mask(mask)
        return all(int(mask[token // 32]) >> token % 32 & 1 for token in vocabulary.eos_ids)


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
