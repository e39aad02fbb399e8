"""Where each running sequence's computed tokens are kept, and how a new one finds them again."""

import sys
from typing import NamedTuple

from treadle_engine.scheduling.pages import PagePool, pages_for, scope_digest
from treadle_engine.scheduling.plan import PAGE_TOKENS, Chunk, StepPlan
from treadle_engine.scheduling.recurrent_state import States
from treadle_engine.scheduling.sequence import TokenSequence
from treadle_engine.scheduling.sliding_window import Windows


class Hit(NamedTuple):
    """The start of a sequence that need not be computed. The last of each list of pages may match only in part."""

    length: int
    known: int  # tokens that the full layers have, which may be more
    parent: bytes
    pages: list[int]
    window_pages: list[int]
    snapshot: int | None


class Cache:
    """`short_context` is the length past which a sequence turns by other frequencies, and so starts again."""

    def __init__(
        self,
        pool: PagePool,
        windows: Windows | None = None,
        states: States | None = None,
        short_context: int = 0,
        reuses: bool = True,
    ) -> None:
        self.pool, self.windows, self.states, self.reuses = pool, windows, states, reuses
        self.short_context = short_context or sys.maxsize
        self._paged_alone = windows is None and states is None

    def find(self, sequence: TokenSequence, limit: int) -> Hit:
        sequence.long = len(sequence.tokens) > self.short_context
        parents, pages, known = [scope_digest(f"{sequence.long} {sequence.inputs.scope}")], [], 0
        while self.reuses and known < limit and known % PAGE_TOKENS == 0:
            match = self.pool.find(parents[-1], sequence.content(known, min(known + PAGE_TOKENS, limit)))
            if match is None:
                break
            parents.append(match.digest)
            pages.append(match.page)
            known += match.length
        window_pages: list[int] = []
        length, tried, snapshot = known, -1, None
        while length != tried:  # until every kind of layer can go on from there
            tried, length = length, sequence.inputs.around(length)[0]
            if self.windows:
                length, window_pages = self.windows.find(sequence, parents, length)
            if self.states:
                length, snapshot = self.states.find(sequence, parents, length)
        return Hit(length, known, parents[length // PAGE_TOKENS], pages[: pages_for(length)], window_pages, snapshot)

    def place(self, sequence: TokenSequence, hit: Hit) -> bool:
        """Give a sequence room for its tokens, if there is enough: whole pages of the hit are shared."""
        windows, total, (whole, part) = self.windows, len(sequence.tokens), divmod(hit.length, PAGE_TOKENS)
        fresh = pages_for(total) - whole
        window_fresh = windows.pages_wanted(hit.length, total) - whole if windows else 0
        if self.states and not self.states.fits(hit.snapshot):
            return False
        if not _fits(self.pool, hit.pages, fresh) or (
            windows and not _fits(windows.pool, hit.window_pages, window_fresh)
        ):
            return bool(part) and self.place(sequence, self.find(sequence, hit.length - part))  # a copy needs a page
        sequence.pages, sequence.source = _take(self.pool, hit.pages, part, fresh)
        sequence.computed = sequence.published = hit.length
        sequence.parent, sequence.room, sequence.plain = hit.parent, 0, False
        if windows:
            held, sequence.window_source = _take(windows.pool, hit.window_pages, part, window_fresh)
            sequence.window_first = windows.first_seen(hit.length)
            sequence.window_pages = held[:1] * sequence.window_first + held
        if self.states:
            self.states.place(sequence, hit.snapshot, hit.known)
        if sequence.cached is None:
            sequence.cached = hit.length
        return True

    def grow(self, sequence: TokenSequence) -> bool:
        """Make room for a sequence's tokens. Those ahead of the known ones are dropped if they do not fit."""
        known = len(sequence.tokens)
        if sequence.ahead:
            total = known + len(sequence.ahead)
            sure = self.states is None or sequence.ahead[0] < 0 or self.states.keep(sequence)
            if sure and (sequence.long or total <= self.short_context) and self._reserve(sequence, total):
                return True
            sequence.ahead = ()
        return self._reserve(sequence, known)

    def chunk(self, sequence: TokenSequence, end: int, plan: StepPlan) -> Chunk:
        """A sequence's part of a step, whose copies are added to the plan."""
        start, tokens = sequence.computed, sequence.tokens
        chunk = Chunk(tokens[start:end], start, sequence.pages[: -(-end // PAGE_TOKENS)])
        if end > len(tokens):
            chunk.tokens = [*chunk.tokens, *sequence.ahead[: end - len(tokens)]]
        if sequence.plain:
            return chunk
        inputs = sequence.inputs
        chunk.adapter, chunk.long = inputs.adapter, sequence.long
        if inputs.rope_positions:
            chunk.rope_positions = inputs.rope(start, end)
        if inputs.spans and start < inputs.spans[-1][1]:
            chunk.spans = [span for span in inputs.spans if start <= span[0] < end]
        if sequence.source is not None:
            plan.copies = [*plan.copies, (sequence.source, sequence.pages[start // PAGE_TOKENS])]
            self.pool.release([sequence.source])
            sequence.source = None
        if self.windows:
            chunk.window_pages = sequence.window_pages[: pages_for(end)]
            if sequence.window_source is not None:
                copy = (sequence.window_source, sequence.window_pages[start // PAGE_TOKENS])
                plan.window_copies = [*plan.window_copies, copy]
                self.windows.pool.release([sequence.window_source])
                sequence.window_source = None
        if self.states:
            chunk.slot, sequence.writing = sequence.slot, end - start
            if sequence.base is not None:
                plan.state_copies = [*plan.state_copies, (sequence.base, sequence.slot)]
        sequence.plain = self._paged_alone and not (
            inputs.adapter or sequence.long or inputs.rope_positions or (inputs.spans and end < inputs.spans[-1][1])
        )
        return chunk

    def advance(self, sequence: TokenSequence, count: int) -> None:
        """Keep the first `count` tokens of a chunk. Only now can others find them, so a failed step leaves no trace."""
        if count < sequence.writing:  # the state has read wrong guesses too, so the sequence stays at its snapshot
            return
        sequence.computed += count
        if count > 1 or sequence.computed % PAGE_TOKENS == 0 or sequence.stops:
            self._publish(sequence)
        if self.windows:
            self.windows.advance(sequence)
        if self.states:
            self.states.advance(sequence)

    def release(self, sequence: TokenSequence) -> None:
        """Take back all that a sequence holds. What it computed stays in the prefix cache."""
        self._publish(sequence)
        self.pool.release(sequence.pages if sequence.source is None else [*sequence.pages, sequence.source])
        if self.windows:
            self.windows.release(sequence)
        if self.states:
            self.states.release(sequence)
        sequence.pages, sequence.source, sequence.computed, sequence.ahead = [], None, 0, ()

    def _reserve(self, sequence: TokenSequence, total: int) -> bool:
        while len(sequence.pages) * PAGE_TOKENS < total:
            if not self.pool.available:
                return False
            sequence.pages.append(self.pool.allocate())
        if self._paged_alone:
            room = len(sequence.pages) * PAGE_TOKENS
            sequence.room = room if sequence.long else min(room, self.short_context)
        return self.windows is None or self.windows.grow(sequence, total)

    def _publish(self, sequence: TokenSequence) -> None:
        while self.reuses and sequence.published < sequence.computed:
            index = sequence.published // PAGE_TOKENS
            start = index * PAGE_TOKENS
            end = sequence.published = min(start + PAGE_TOKENS, sequence.computed)
            content = sequence.content(start, end)
            digest = self.pool.publish(sequence.pages[index], sequence.parent, content)
            if self.windows:
                self.windows.pool.publish(sequence.window_pages[index], sequence.parent, content)
            if end - start == PAGE_TOKENS:
                sequence.parent = digest


def _fits(pool: PagePool, found: list[int], fresh: int) -> bool:
    return pool.available >= fresh + sum(pool.holders(page) == 0 for page in found)


def _take(pool: PagePool, found: list[int], part: int, fresh: int) -> tuple[list[int], int | None]:
    """A sequence's pages, and the one to copy into the first that is its own."""
    pool.hold(found)
    shared, source = (found[:-1], found[-1]) if part else (found, None)
    return shared + [pool.allocate() for _ in range(fresh)], source
