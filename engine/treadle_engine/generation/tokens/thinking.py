"""Closes a reasoning block that has used up its budget."""

from collections.abc import Sequence

from treadle_engine.grammar.constraint import Constraint
from treadle_engine.request import ThinkingBudget
from treadle_engine.tokenizer import Tokenizer

MAX_CONTINUATION_BYTES = 3


class ThinkingTracker:
    """Tracks one choice's reasoning markers in its bytes, so that a marker is found however it is tokenized."""

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self._budget = budget
        self._tokenizer = tokenizer
        self._awaited = tuple(marker.encode() for marker in (budget.opener, budget.closer) if marker)
        self._tail = b""
        self._recorded = 0
        self._forced = False

    @property
    def reasoning_tokens(self) -> int:
        """The number of tokens up to the closing marker, or all so far if the block is still open."""
        return self._recorded if len(self._awaited) < 2 else 0

    def record(self, token: int) -> None:
        if not self._awaited:
            return
        self._recorded += 1
        self._tail += self._tokenizer.token_bytes(token)
        while self._awaited and self._awaited[0] in self._tail:
            self._tail, self._awaited = self._tail.partition(self._awaited[0])[2], self._awaited[1:]
        if self._awaited:
            self._tail = self._tail[-len(self._awaited[0]) :]

    def forced_tokens(self, generated: int, mid_character: bool, constraint: Constraint | None) -> Sequence[int]:
        """Return the tokens that close the block, once the budget is spent and the grammar allows them."""
        limit = self._budget.tokens + (MAX_CONTINUATION_BYTES if mid_character else 0)
        if len(self._awaited) != 1 or self._forced or generated < limit:
            return ()
        closing = list(self._budget.closing_ids)
        if constraint is not None:
            # The grammar may not allow the whitespace that usually follows the closer, or a closer just here.
            trial = constraint.fork()
            closing = closing[: next((index for index, token in enumerate(closing) if not trial.accept(token)), None)]
            if self._budget.closer not in self._tokenizer.decode(closing):
                return ()
        self._forced = True
        return closing
