"""Remember a matcher's answers, so that a token usually costs a few dictionary look-ups.

The matchers cannot say when two sequences are at the same place. The derivative of the grammar can: it is the same
object wherever the same text may follow, for any sequence under that grammar. The matcher still gives every mask,
once, and catches up with the sequence only when there is a new question for it.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from treadle_engine.grammar.constraint import Matcher
from treadle_engine.grammar.expressions.derive import Deriver
from treadle_engine.grammar.expressions.expr import EMPTY, NOTHING, Expr, Rep, Seq, TokenSet, find, rep, seq
from treadle_engine.grammar.matchers.forcing import forced_tokens
from treadle_engine.grammar.vocabulary import SPECIAL, Vocabulary
from treadle_types.errors import SchemaError

_MOST_BYTES = 32 << 20  # for one grammar; past it, new places go straight to the matcher
_PLACE_BYTES, _LINK_BYTES, _DERIVATIVE_BYTES = 500, 60, 500


class Answers:
    """What is known at a place."""

    __slots__ = ("bits", "finished", "forced", "mask")

    def __init__(self) -> None:
        self.mask: NDArray[np.int32] | None = None
        self.bits = b""  # the same mask, quicker to test
        self.forced: Sequence[int] | None = None
        self.finished: bool | None = None


class CachedState:
    __slots__ = ("answers", "by_byte", "by_token", "expr", "partial")

    def __init__(self, expr: Expr, partial: bytes, answers: Answers) -> None:
        self.expr, self.partial, self.answers = expr, partial, answers  # `partial` is the start of a character
        self.by_byte: dict[int, CachedState] = {}
        self.by_token: dict[int, CachedState] = {}  # only tokens that the matcher allowed


class MaskCache:
    """What is known about one grammar. With no expression, nothing ever is."""

    def __init__(self, start: Matcher, expr: Expr | None, vocabulary: Vocabulary, strict_order: bool) -> None:
        self.start, self.vocabulary = start, vocabulary
        self._markers = {token for part in find(expr or NOTHING, TokenSet) for token in part.ids}
        self._deriver = Deriver(strict_order)
        self._places: dict[tuple[Expr, bytes], CachedState] = {}
        self._starts: dict[tuple[Expr, int, int], bytes] = {}
        self._masks: dict[bytes, bytes] = {}
        self._bytes = 0
        self.first = None if expr is None else self._place(expr, b"")

    def weight(self) -> int:
        return self._bytes + _DERIVATIVE_BYTES * len(self._deriver)

    def keep_mask(self, place: CachedState, mask: NDArray[np.int32]) -> None:
        bits = mask.tobytes()
        if bits not in self._masks:
            if self.weight() > _MOST_BYTES:
                return
            self._masks[bits] = bits
            self._bytes += len(bits)
        place.answers.bits = self._masks[bits]
        place.answers.mask = np.frombuffer(place.answers.bits, np.int32)

    def forced_tokens(self, place: CachedState) -> Sequence[int]:
        try:
            return () if place.partial else forced_tokens(place.expr, self._deriver, self._markers, self.vocabulary)
        except RecursionError:
            return ()

    def after(self, place: CachedState, token: int) -> CachedState | None:
        """Where a token that the matcher allows leads; None if that is not worth knowing, or not certain."""
        spelled = self.vocabulary.spellings[token]
        try:
            reached = None if spelled.startswith(SPECIAL) else self._after_bytes(place, spelled)
            if token in self._markers and (rest := self._deriver.after(place.expr, ~token)) is not NOTHING:
                as_text_too = reached is not None or self.weight() > _MOST_BYTES
                reached = None if as_text_too else self._place(rest, b"")
        except RecursionError:
            return None
        if reached is not None and self._bytes < _MOST_BYTES:
            place.by_token[token] = reached
            self._bytes += _LINK_BYTES
        return reached

    def _after_bytes(self, place: CachedState, spelled: bytes) -> CachedState | None:
        for byte in spelled:
            following = place.by_byte.get(byte) or self._step(place, byte)
            if following is None:
                return None
            place = following
        return place

    def _step(self, place: CachedState, byte: int) -> CachedState | None:
        expr, partial = place.expr, place.partial + bytes([byte])
        length = 1 if partial[0] < 0xC0 else 2 if partial[0] < 0xE0 else 3 if partial[0] < 0xF0 else 4
        if len(partial) < length:
            partial = self._first_alike(expr, partial, length - len(partial))
        else:
            expr, partial = self._deriver.after(expr, ord(partial.decode(errors="replace")[0])), b""
        if expr is NOTHING or self.weight() > _MOST_BYTES:
            return None
        self._bytes += _LINK_BYTES
        following = place.by_byte[byte] = self._place(expr, partial)
        return following

    def _first_alike(self, expr: Expr, partial: bytes, missing: int) -> bytes:
        """One start stands for all whose characters lead to the same rest, or free text would add a place for each."""
        try:
            low, high = (ord((partial + ending * missing).decode()) for ending in (b"\x80", b"\xbf"))
        except UnicodeDecodeError:  # not every ending fits this start
            return partial
        cuts = self._deriver.cuts(expr)
        between = bisect_right(cuts, low)
        if between != bisect_right(cuts, high):
            return partial
        return self._starts.setdefault((expr, between, missing), partial)

    def _place(self, expr: Expr, partial: bytes) -> CachedState:
        place = self._places.get((expr, partial))
        if place is None:
            answers, reach = Answers(), self.vocabulary.longest + 1
            head, tail = (expr.head, expr.tail) if isinstance(expr, Seq) else (expr, EMPTY)
            if isinstance(head, Rep) and head.least == 0 and (head.most or 0) > reach:
                # A length limit that no one token can reach makes no difference yet.
                answers = self._place(seq(rep(head.part, 0, reach), tail), partial).answers
            place = self._places[expr, partial] = CachedState(expr, partial, answers)
            self._bytes += _PLACE_BYTES
        return place


class MemoConstraint:
    def __init__(self, memo: MaskCache) -> None:
        self._memo = memo
        self._place = memo.first  # None once the memo has lost track
        self._matcher: Matcher | None = None
        self._behind: list[int] = []  # tokens that the matcher has yet to see

    def _caught_up(self) -> Matcher:
        matcher = self._matcher = self._matcher or self._memo.start.fork()
        behind, self._behind = self._behind, []
        if not all(map(matcher.accept, behind)):
            raise SchemaError("the grammar's matcher refused a token that it had allowed")
        return matcher

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        place = self._place
        if place is not None and place.answers.mask is not None:
            mask[:] = place.answers.mask
            return
        self._caught_up().fill_mask(mask)
        if place is not None:
            self._memo.keep_mask(place, mask)

    def accept(self, token: int) -> bool:
        place, memo = self._place, self._memo
        following = None if place is None else place.by_token.get(token)
        if following is not None:
            self._behind.append(token)
        else:
            if not 0 <= token < memo.vocabulary.size or token in memo.vocabulary.eos_ids:
                return False
            if place is not None and place.answers.bits and place.answers.bits[token >> 3] >> (token & 7) & 1:
                self._behind.append(token)
            elif not self._caught_up().accept(token):
                return False
            following = None if place is None else memo.after(place, token)
        self._place = following
        return True

    def forced_tokens(self) -> Sequence[int]:
        place = self._place
        if place is None:
            return ()
        if place.answers.forced is None:
            place.answers.forced = self._memo.forced_tokens(place)
        return place.answers.forced

    def is_finished(self) -> bool:
        place = self._place
        if place is None:
            return self._caught_up().is_finished()
        if place.answers.finished is None:
            place.answers.finished = place.expr.nullable and self._caught_up().is_finished()
        return place.answers.finished

    def fork(self) -> MemoConstraint:
        twin = MemoConstraint(self._memo)
        twin._place, twin._behind = self._place, self._behind[:]
        twin._matcher = self._matcher and self._matcher.fork()
        return twin
