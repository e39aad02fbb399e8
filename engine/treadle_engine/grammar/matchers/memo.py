"""Caches a matcher's masks by grammar state, so that a token usually costs a few dictionary look-ups.

The matchers cannot tell when two sequences are in the same state. The grammar's derivative can: it is the same object
wherever the same text may follow. The matcher still computes each mask once, and is fed a sequence's tokens only on a
cache miss.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle_engine.grammar.constraint import Matcher
from treadle_engine.grammar.expressions.derive import Derivatives
from treadle_engine.grammar.expressions.expr import EMPTY, NOTHING, Expr, Rep, Seq, TokenSet, find, rep, seq
from treadle_engine.grammar.matchers.forcing import forced_tokens
from treadle_engine.grammar.vocabulary import SPECIAL, Vocabulary
from treadle_types.errors import SchemaError

_MAX_BYTES = 32 << 20  # for one grammar; past it, new states go straight to the matcher
_STATE_BYTES, _LINK_BYTES, _DERIVATIVE_BYTES = 500, 60, 500


@dataclass(eq=False, repr=False, slots=True)
class MatcherResults:
    """What the matcher has answered in one state."""

    mask: NDArray[np.int32] | None = None  # [ceil(vocabulary / 32)], a bit for each token
    bits: bytes = b""  # the same mask, quicker to test
    forced: Sequence[int] | None = None
    finished: bool | None = None


class CachedState:
    """A state of the grammar, with the transitions out of it that have been seen."""

    __slots__ = ("by_byte", "by_token", "expr", "partial", "results")

    def __init__(self, expr: Expr, partial: bytes, results: MatcherResults) -> None:
        self.expr, self.partial, self.results = expr, partial, results  # `partial` is the start of a character
        self.by_byte: dict[int, CachedState] = {}
        self.by_token: dict[int, CachedState] = {}  # only tokens that the matcher allowed


class MaskCache:
    """The states and masks of one grammar, shared by its sequences. With no expression, it caches nothing."""

    def __init__(self, start: Matcher, expr: Expr | None, vocabulary: Vocabulary, strict_order: bool) -> None:
        self.start, self.vocabulary = start, vocabulary
        self._markers = {token for part in find(expr or NOTHING, TokenSet) for token in part.ids}
        self._derivatives = Derivatives(strict_order)
        self._states: dict[tuple[Expr, bytes], CachedState] = {}
        self._starts: dict[tuple[Expr, int, int], bytes] = {}
        self._masks: dict[bytes, bytes] = {}
        self._bytes = 0
        self.first = None if expr is None else self._state(expr, b"")

    def weight(self) -> int:
        return self._bytes + _DERIVATIVE_BYTES * len(self._derivatives)

    def keep_mask(self, state: CachedState, mask: NDArray[np.int32]) -> None:
        bits = mask.tobytes()
        if bits not in self._masks:
            if self.weight() > _MAX_BYTES:
                return
            self._masks[bits] = bits
            self._bytes += len(bits)
        state.results.bits = self._masks[bits]
        state.results.mask = np.frombuffer(state.results.bits, np.int32)

    def forced_tokens(self, state: CachedState) -> Sequence[int]:
        try:
            return () if state.partial else forced_tokens(state.expr, self._derivatives, self._markers, self.vocabulary)
        except RecursionError:
            return ()

    def after(self, state: CachedState, token: int) -> CachedState | None:
        """The state after a token that the matcher allows. None if the cache is full, or the state is uncertain."""
        spelled = self.vocabulary.spellings[token]
        try:
            reached = None if spelled.startswith(SPECIAL) else self._after_bytes(state, spelled)
            if token in self._markers and (rest := self._derivatives.after(state.expr, ~token)) is not NOTHING:
                as_text_too = reached is not None or self.weight() > _MAX_BYTES
                reached = None if as_text_too else self._state(rest, b"")
        except RecursionError:
            return None
        if reached is not None and self._bytes < _MAX_BYTES:
            state.by_token[token] = reached
            self._bytes += _LINK_BYTES
        return reached

    def _after_bytes(self, state: CachedState, spelled: bytes) -> CachedState | None:
        for byte in spelled:
            following = state.by_byte.get(byte) or self._step(state, byte)
            if following is None:
                return None
            state = following
        return state

    def _step(self, state: CachedState, byte: int) -> CachedState | None:
        expr, partial = state.expr, state.partial + bytes([byte])
        length = 1 if partial[0] < 0xC0 else 2 if partial[0] < 0xE0 else 3 if partial[0] < 0xF0 else 4
        if len(partial) < length:
            partial = self._canonical_prefix(expr, partial, length - len(partial))
        else:
            expr, partial = self._derivatives.after(expr, ord(partial.decode(errors="replace")[0])), b""
        if expr is NOTHING or self.weight() > _MAX_BYTES:
            return None
        self._bytes += _LINK_BYTES
        following = state.by_byte[byte] = self._state(expr, partial)
        return following

    def _canonical_prefix(self, expr: Expr, partial: bytes, missing: int) -> bytes:
        """One representative for all partial UTF-8 characters that lead to the same state, to keep the states few."""
        try:
            low, high = (ord((partial + ending * missing).decode()) for ending in (b"\x80", b"\xbf"))
        except UnicodeDecodeError:  # not every ending fits this start
            return partial
        cuts = self._derivatives.cuts(expr)
        between = bisect_right(cuts, low)
        if between != bisect_right(cuts, high):
            return partial
        return self._starts.setdefault((expr, between, missing), partial)

    def _state(self, expr: Expr, partial: bytes) -> CachedState:
        state = self._states.get((expr, partial))
        if state is None:
            results, reach = MatcherResults(), self.vocabulary.longest + 1
            head, tail = (expr.head, expr.tail) if isinstance(expr, Seq) else (expr, EMPTY)
            if isinstance(head, Rep) and head.minimum == 0 and (head.maximum or 0) > reach:
                # A length limit that no one token can reach makes no difference yet.
                results = self._state(seq(rep(head.part, 0, reach), tail), partial).results
            state = self._states[expr, partial] = CachedState(expr, partial, results)
            self._bytes += _STATE_BYTES
        return state


class CachedConstraint:
    """A `Constraint` that answers from a `MaskCache`, and asks the matcher only on a miss."""

    def __init__(self, memo: MaskCache) -> None:
        self._memo = memo
        self._state = memo.first  # None once the memo has lost track
        self._matcher: Matcher | None = None
        self._unseen: list[int] = []  # tokens that the matcher has yet to see

    def _synced_matcher(self) -> Matcher:
        matcher = self._matcher = self._matcher or self._memo.start.fork()
        unseen, self._unseen = self._unseen, []
        if not all(map(matcher.accept, unseen)):
            raise SchemaError("the grammar's matcher refused a token that it had allowed")
        return matcher

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        state = self._state
        if state is not None and state.results.mask is not None:
            mask[:] = state.results.mask
            return
        self._synced_matcher().fill_mask(mask)
        if state is not None:
            self._memo.keep_mask(state, mask)

    def accept(self, token: int) -> bool:
        state, memo = self._state, self._memo
        following = None if state is None else state.by_token.get(token)
        if following is not None:
            self._unseen.append(token)
        else:
            if not 0 <= token < memo.vocabulary.size or token in memo.vocabulary.eos_ids:
                return False
            if state is not None and state.results.bits and state.results.bits[token >> 3] >> (token & 7) & 1:
                self._unseen.append(token)
            elif not self._synced_matcher().accept(token):
                return False
            following = None if state is None else memo.after(state, token)
        self._state = following
        return True

    def forced_tokens(self) -> Sequence[int]:
        state = self._state
        if state is None:
            return ()
        if state.results.forced is None:
            state.results.forced = self._memo.forced_tokens(state)
        return state.results.forced

    def is_finished(self) -> bool:
        state = self._state
        if state is None:
            return self._synced_matcher().is_finished()
        if state.results.finished is None:
            state.results.finished = state.expr.nullable and self._synced_matcher().is_finished()
        return state.results.finished

    def fork(self) -> CachedConstraint:
        copy = CachedConstraint(self._memo)
        copy._state, copy._unseen = self._state, self._unseen[:]
        copy._matcher = self._matcher and self._matcher.fork()
        return copy
