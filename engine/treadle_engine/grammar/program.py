"""Compile one grammar for one vocabulary, with whichever matcher enforces it exactly and soonest."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from treadle_engine.grammar.constraint import Constraint, Matcher
from treadle_engine.grammar.limits import CompileClock, GrammarLimits, compiling
from treadle_engine.grammar.lower import Lowering
from treadle_engine.grammar.matchers import lark, lexing
from treadle_engine.grammar.matchers.memo import CachedConstraint, MaskCache
from treadle_engine.grammar.matchers.worker import WORKERS, matcher_module
from treadle_engine.grammar.vocabulary import Vocabulary
from treadle_types.errors import SchemaError
from treadle_types.grammar import Node

MatcherName = Literal["llguidance", "xgrammar"]

_TRUSTED_SIZE = 32_000  # characters of generated Lark that compile quickly enough to need no trial in a subprocess
_BYTES_PER_CHARACTER = 100  # roughly, once compiled


@dataclass(frozen=True, slots=True)
class Program:
    """A compiled grammar. `unenforced` lists the schema keywords that only validation checks."""

    matcher: MatcherName
    unenforced: tuple[str, ...]
    memo: MaskCache
    size: int

    def start(self) -> Constraint:
        return CachedConstraint(self.memo)

    def weight(self) -> int:
        """Roughly the bytes of memory that it holds."""
        return self.size * _BYTES_PER_CHARACTER + self.memo.weight()


def compile_grammar(
    node: Node, vocabulary: Vocabulary, limits: GrammarLimits, matcher: MatcherName | None = None
) -> Program:
    """Compiles with llguidance, or with xgrammar where llguidance would misread or refuses the grammar."""
    with compiling(limits) as clock:
        lowered = Lowering(node, vocabulary, limits)
        if matcher is not None:
            return _build(matcher, lowered, vocabulary, clock)
        if lowered.has_ebnf or lexing.is_ambiguous_for_lexer(lowered.expr):
            return _build("xgrammar", lowered, vocabulary, clock)
        try:
            return _build("llguidance", lowered, vocabulary, clock)
        except SchemaError as refusal:
            if lowered.has_lark or clock.left() <= 0:  # xgrammar is no fallback for a user's Lark
                raise
            try:
                return _build("xgrammar", lowered, vocabulary, clock)
            except SchemaError:
                raise refusal from None


def _build(matcher: MatcherName, lowered: Lowering, vocabulary: Vocabulary, clock: CompileClock) -> Program:
    written = lark.write(lexing.with_lexemes(lowered.expr), lexer=matcher == "llguidance")
    if matcher == "xgrammar" or lowered.has_lark or written.intersects or len(written.text) > _TRUSTED_SIZE:
        WORKERS[matcher].trial_compile(written, vocabulary, clock)
    start: Matcher = matcher_module(matcher).start(written, vocabulary)
    cached_expr = None if lowered.has_lark or lowered.has_ebnf else lowered.expr
    memo = MaskCache(start, cached_expr, vocabulary, strict_order=matcher == "xgrammar")
    mask = np.empty(vocabulary.words, np.int32)
    start.fill_mask(mask)  # often the slowest mask, and the one that shows a grammar to be impossible
    if not mask.any() and not start.is_finished():
        raise SchemaError("no text that the model can write satisfies the grammar")
    if memo.first is not None:
        memo.keep_mask(memo.first, mask)
    size = len(written.text) + sum(map(len, written.named.values()))
    return Program(matcher, tuple(sorted(lowered.unenforced)), memo, size)
