"""xgrammar as a `Matcher`: slow to import and to mask, but it has no lexer, so it reads every grammar right."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import xgrammar
from numpy.typing import NDArray

from treadle_engine.grammar.matchers.lark import LarkGrammar
from treadle_engine.grammar.vocabulary import Vocabulary
from treadle_types.errors import SchemaError


def tokenizer(vocabulary: Vocabulary) -> Any:
    return xgrammar.TokenizerInfo(vocabulary.spellings, stop_token_ids=[vocabulary.size])


def start(grammar: LarkGrammar, vocabulary: Vocabulary) -> XgrammarMatcher:
    """Compiles the grammar, and returns a matcher at its start."""
    # Working out every state's mask ahead takes seconds, for states that are mostly never reached.
    compiler = xgrammar.GrammarCompiler(
        vocabulary.built(tokenizer), max_threads=1, cache_enabled=False, enable_dynamic_compilation=True
    )
    try:
        compiled = compiler.compile_lark(grammar.text, named_grammars=dict(grammar.named))
    except (RuntimeError, ValueError) as error:
        cause = re.sub(r"^\[.*?\] \S+: ", "", str(error)).partition("\n")[0]
        raise SchemaError(f"the grammar is unusable: {cause[:200]}") from None
    return XgrammarMatcher(xgrammar.GrammarMatcher(compiled), vocabulary)


class XgrammarMatcher:
    def __init__(self, matcher: Any, vocabulary: Vocabulary, bits: NDArray[np.int32] | None = None) -> None:
        self._matcher, self._vocabulary, self._known_bits = matcher, vocabulary, bits

    def _bits(self) -> NDArray[np.int32]:
        """Kept until the next token, so that a grammar's first mask is computed once for all who fork it."""
        if self._known_bits is None:
            bits = np.empty(self._vocabulary.size // 32 + 1, np.int32)
            self._matcher.fill_next_token_bitmask(bits)
            self._known_bits = bits
        return self._known_bits

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        mask[:] = self._vocabulary.finish_mask(self._bits(), self._matcher.is_completed())

    def accept(self, token: int) -> bool:
        self._known_bits = None
        return bool(self._vocabulary.spellings[token]) and bool(self._matcher.accept_token(token))

    def is_finished(self) -> bool:
        return bool(self._matcher.is_completed()) and not self._vocabulary.finish_mask(self._bits(), False).any()

    def fork(self) -> XgrammarMatcher:
        return XgrammarMatcher(self._matcher.fork(), self._vocabulary, self._known_bits)
