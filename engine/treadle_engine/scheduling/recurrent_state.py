"""Recurrent layers' part of the cache. A state cannot be cut short, so sequences resume and roll back by snapshot."""

from bisect import insort
from collections.abc import Sequence

from treadle_engine.scheduling.pages import SlotPool
from treadle_engine.scheduling.plan import PAGE_TOKENS
from treadle_engine.scheduling.sequence import TokenSequence

PROMPT_TAIL = 8  # tokens that open the answer, which a chat template may write otherwise once the turn is history


class States:
    """A snapshot is taken by leaving the slot as it is and going on in another, which the next step fills from it."""

    def __init__(self, pool: SlotPool) -> None:
        self.pool = pool

    def find(self, sequence: TokenSequence, parents: Sequence[bytes], length: int) -> tuple[int, int | None]:
        """The latest snapshot within a sequence's first `length` tokens: its position and slot."""
        for index in range(length // PAGE_TOKENS, -1, -1):
            start = index * PAGE_TOKENS
            if match := self.pool.find(parents[index], sequence.content(start, min(start + PAGE_TOKENS, length))):
                return start + match.length, match.page
        return 0, None

    def fits(self, snapshot: int | None) -> bool:
        return self.pool.available > (snapshot is not None and not self.pool.holders(snapshot))

    def place(self, sequence: TokenSequence, snapshot: int | None, known_to_cache: int) -> None:
        """Snapshots are planned where it parts from what others had, and where its next turn will part from it."""
        if snapshot is not None:
            self.pool.hold([snapshot])
        sequence.base, sequence.slot, sequence.stops = snapshot, self.pool.allocate(), []
        for wanted in (known_to_cache, len(sequence.tokens) - PROMPT_TAIL):
            stop = sequence.inputs.around(wanted)[0]
            if stop >= sequence.computed + PAGE_TOKENS and all(abs(stop - at) >= PAGE_TOKENS for at in sequence.stops):
                insort(sequence.stops, stop)

    def keep(self, sequence: TokenSequence) -> bool:
        """Make the present state outlast the next step, if there is a slot for that."""
        if sequence.base is None and self.pool.available:
            sequence.base, sequence.slot = sequence.slot, self.pool.allocate()
        return sequence.base is not None

    def advance(self, sequence: TokenSequence) -> None:
        """Once a whole chunk is computed and published."""
        if sequence.base is not None:
            self.pool.release([sequence.base])
        sequence.base, sequence.writing = None, 0
        if sequence.stops and sequence.stops[0] == sequence.computed:
            del sequence.stops[0]
            slot = sequence.slot
            if self.keep(sequence):
                self._publish(sequence, slot)

    def release(self, sequence: TokenSequence) -> None:
        if sequence.base is not None:
            self._publish(sequence, sequence.base)
            self.pool.release([sequence.base])
        elif not sequence.writing:
            self._publish(sequence, sequence.slot)
        self.pool.release([sequence.slot])
        sequence.base, sequence.writing, sequence.stops = None, 0, []

    def _publish(self, sequence: TokenSequence, slot: int) -> None:
        if end := sequence.computed:
            self.pool.publish(slot, sequence.parent, sequence.content(end - end % PAGE_TOKENS, end))
