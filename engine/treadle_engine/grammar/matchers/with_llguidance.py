"""llguidance as a `Matcher`: it compiles in milliseconds, and serves wherever its lexer reads the grammar right."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

import llguidance
import numpy as np
from numpy.typing import NDArray

from treadle_engine.grammar.matchers.lark import LarkGrammar
from treadle_engine.grammar.vocabulary import SPECIAL, Vocabulary
from treadle_types.errors import SchemaError

# Its own limits on work, which keep a step short whatever the grammar. The defaults refuse large real schemas.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=4_000_000,
    step_max_items=1_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


@dataclass
class _Tokenizer:
    """In the shape that `llguidance.TokenizerWrapper` reads."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing would tokenize


def tokenizer(vocabulary: Vocabulary) -> llguidance.LLTokenizer:
    special = [token for token, spelled in enumerate(vocabulary.spellings) if spelled.startswith(SPECIAL)]
    wrapped = llguidance.TokenizerWrapper(_Tokenizer(vocabulary.spellings, special, vocabulary.size))
    return llguidance.LLTokenizer(wrapped)


def start(grammar: LarkGrammar, vocabulary: Vocabulary) -> LlguidanceMatcher:
    """Compiles the grammar, and returns a matcher at its start."""
    named = [{"name": name, "lark_grammar": text} for name, text in grammar.named.items()]
    # Its own forcing runs to the end of the forced text before any mask, and `a{999999999}` has a distant end.
    text = '%llguidance {"no_forcing": true}\n' + grammar.text
    source = json.dumps({"grammars": [{"lark_grammar": text}, *named]})
    matcher = llguidance.LLMatcher(vocabulary.built(tokenizer), source, log_level=0, limits=_LIMITS)
    constraint = LlguidanceMatcher(matcher, vocabulary)
    constraint.check()
    return constraint


class LlguidanceMatcher:
    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: Vocabulary, bits: bytes | None = None) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._known_bits = bits  # so that a grammar's first mask is computed once for all who fork it

    def check(self) -> None:
        if self._matcher.is_error():
            if "NoExtension" in self._matcher.get_error():
                raise SchemaError("no text that the model can write satisfies the grammar")
            raise SchemaError("the grammar is unusable: " + self._matcher.get_error().strip().partition("\n")[0][:200])

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        self._known_bits = self._known_bits or self._matcher.compute_bitmask()
        bits = np.frombuffer(self._known_bits, np.int32)
        self.check()
        mask[:] = self._vocabulary.finish_mask(bits, self._matcher.is_accepting())

    def accept(self, token: int) -> bool:
        self._known_bits = None
        if self._matcher.try_consume_tokens([token]):
            return True
        self.check()
        return False

    def is_finished(self) -> bool:
        self.check()
        return self._matcher.is_stopped()

    def fork(self) -> LlguidanceMatcher:
        return LlguidanceMatcher(self._matcher.deep_copy(), self._vocabulary, self._known_bits)
