"""The cache of recurrent layers. A state cannot be truncated, so sequences resume and roll back from snapshots."""

from bisect import insort
from collections.abc import Sequence

from treadle_engine.scheduling.pages import SlotPool
from treadle_engine.scheduling.plan import PAGE_TOKENS
from treadle_engine.scheduling.sequence import TokenSequence

PROMPT_TAIL = 8  # a prompt's last tokens, which a chat template may render differently in the next turn


class RecurrentStateCache:
    """Manages state slots. To snapshot, a sequence leaves its slot and moves to a new one, copied from the old."""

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
        """Allocate a slot, and plan snapshots where the prompt leaves the cached prefix and just before its end."""
        if snapshot is not None:
            self.pool.hold([snapshot])
        sequence.snapshot_slot, sequence.slot, sequence.snapshot_at = snapshot, self.pool.allocate(), []
        for wanted in (known_to_cache, len(sequence.tokens) - PROMPT_TAIL):
            stop = sequence.inputs.chunk_bounds(wanted)[0]
            if stop >= sequence.computed + PAGE_TOKENS and all(
                abs(stop - position) >= PAGE_TOKENS for position in sequence.snapshot_at
            ):
                insort(sequence.snapshot_at, stop)

    def keep(self, sequence: TokenSequence) -> bool:
        """Snapshot the current state before the next step. Returns False if no slot is free."""
        if sequence.snapshot_slot is None and self.pool.available:
            sequence.snapshot_slot, sequence.slot = sequence.slot, self.pool.allocate()
        return sequence.snapshot_slot is not None

    def advance(self, sequence: TokenSequence) -> None:
        """Release the old snapshot and take any planned one, after a whole chunk is computed and published."""
        if sequence.snapshot_slot is not None:
            self.pool.release([sequence.snapshot_slot])
        sequence.snapshot_slot, sequence.uncommitted = None, 0
        if sequence.snapshot_at and sequence.snapshot_at[0] == sequence.computed:
            del sequence.snapshot_at[0]
            slot = sequence.slot
            if self.keep(sequence):
                self._publish(sequence, slot)

    def release(self, sequence: TokenSequence) -> None:
        if sequence.snapshot_slot is not None:
            self._publish(sequence, sequence.snapshot_slot)
            self.pool.release([sequence.snapshot_slot])
        elif not sequence.uncommitted:
            self._publish(sequence, sequence.slot)
        self.pool.release([sequence.slot])
        sequence.snapshot_slot, sequence.uncommitted, sequence.snapshot_at = None, 0, []

    def _publish(self, sequence: TokenSequence, slot: int) -> None:
        if end := sequence.computed:
            self.pool.publish(slot, sequence.parent_hash, sequence.content(end - end % PAGE_TOKENS, end))
