"""Allocates sequences' KV pages and recurrent-state slots, and finds their prefixes in the cache."""

import sys
from array import array
from typing import NamedTuple

from treadle_engine.scheduling.pages import PagePool, pages_for, scope_digest
from treadle_engine.scheduling.plan import PAGE_TOKENS, Chunk, StepPlan
from treadle_engine.scheduling.recurrent_state import RecurrentStateCache
from treadle_engine.scheduling.sequence import TokenSequence
from treadle_engine.scheduling.sliding_window import SlidingWindowCache


class PrefixHit(NamedTuple):
    """A sequence's cached prefix. The last page of each list may match only in part."""

    length: int
    known: int  # tokens cached in the full-attention layers, which may exceed `length`
    parent: bytes
    pages: list[int]
    window_pages: list[int]
    snapshot: int | None


class CacheManager:
    """Manages the caches of full-attention, sliding-window and recurrent layers together.

    Past `short_context` tokens a model uses other RoPE frequencies (LongRoPE), so the sequence is computed again.
    Without `reuses` there is no prefix caching.
    """

    def __init__(
        self,
        pool: PagePool,
        windows: SlidingWindowCache | None = None,
        states: RecurrentStateCache | None = None,
        short_context: int = 0,
        reuses: bool = True,
    ) -> None:
        self.pool, self.windows, self.states, self.reuses = pool, windows, states, reuses
        self.short_context = short_context or sys.maxsize
        self._paged_alone = windows is None and states is None

    def find(self, sequence: TokenSequence, limit: int) -> PrefixHit:
        """Return the longest cached prefix of a sequence, of at most `limit` tokens."""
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
        while length != tried:  # shorten it until every kind of layer can resume there
            tried, length = length, sequence.inputs.chunk_bounds(length)[0]
            if self.windows:
                length, window_pages = self.windows.find(sequence, parents, length)
            if self.states:
                length, snapshot = self.states.find(sequence, parents, length)
        return PrefixHit(
            length, known, parents[length // PAGE_TOKENS], pages[: pages_for(length)], window_pages, snapshot
        )

    def place(self, sequence: TokenSequence, hit: PrefixHit) -> bool:
        """Allocate a waiting sequence's pages, sharing the hit's full ones. Returns False if they do not fit."""
        windows, total, (full_pages, part) = self.windows, len(sequence.tokens), divmod(hit.length, PAGE_TOKENS)
        fresh = pages_for(total) - full_pages
        window_fresh = windows.pages_wanted(hit.length, total) - full_pages if windows else 0
        if self.states and not self.states.fits(hit.snapshot):
            return False
        if not _fits(self.pool, hit.pages, fresh) or (
            windows and not _fits(windows.pool, hit.window_pages, window_fresh)
        ):
            return bool(part) and self.place(sequence, self.find(sequence, hit.length - part))  # a copy needs a page
        pages, sequence.copy_source = _take(self.pool, hit.pages, part, fresh)
        sequence.pages = array("i", pages)
        sequence.computed = sequence.published = hit.length
        sequence.parent_hash, sequence.allocated_tokens, sequence.pages_only = hit.parent, 0, False
        if windows:
            pages, sequence.window_copy_source = _take(windows.pool, hit.window_pages, part, window_fresh)
            sequence.window_first = windows.first_seen(hit.length)
            sequence.window_pages = array("i", pages[:1] * sequence.window_first + pages)
        if self.states:
            self.states.place(sequence, hit.snapshot, hit.known)
        if sequence.cached is None:
            sequence.cached = hit.length
        return True

    def grow(self, sequence: TokenSequence) -> bool:
        """Allocate pages for new tokens, dropping draft tokens that do not fit. False if the known ones do not."""
        known = len(sequence.tokens)
        if sequence.draft_tokens:
            total = known + len(sequence.draft_tokens)
            can_roll_back = self.states is None or sequence.draft_tokens[0] < 0 or self.states.keep(sequence)
            if can_roll_back and (sequence.long or total <= self.short_context) and self._reserve(sequence, total):
                return True
            sequence.draft_tokens = ()
        return self._reserve(sequence, known)

    def chunk(self, sequence: TokenSequence, end: int, plan: StepPlan) -> Chunk:
        """Build a sequence's chunk up to `end`, and add the copies that it needs to the plan."""
        start, tokens = sequence.computed, sequence.tokens
        if start == len(tokens):  # the usual step on an accelerator, whose one token is still being drawn
            new = sequence.draft_tokens[: end - start]
        else:
            new = (
                tokens[start:end]
                if end <= len(tokens)
                else [*tokens[start:], *sequence.draft_tokens[: end - len(tokens)]]
            )
        pages, used = sequence.pages, -(-end // PAGE_TOKENS)
        chunk = Chunk(new, start, pages if len(pages) == used else pages[:used])  # a table only grows, so it is shared
        if start < len(tokens) - 1:
            chunk.unread = max(0, min(sequence.first_read, end) - start)
        if sequence.pages_only:
            return chunk
        inputs = sequence.inputs
        chunk.adapter, chunk.long = inputs.adapter, sequence.long
        if inputs.rope_positions:
            chunk.rope_positions = inputs.rope(start, end)
        if inputs.spans and start < inputs.spans[-1][1]:
            chunk.spans = [span for span in inputs.spans if start <= span[0] < end]
        if sequence.copy_source is not None:
            plan.copies = [*plan.copies, (sequence.copy_source, sequence.pages[start // PAGE_TOKENS])]
            self.pool.release([sequence.copy_source])
            sequence.copy_source = None
        if self.windows:
            chunk.window_pages = sequence.window_pages[: pages_for(end)]
            if sequence.window_copy_source is not None:
                copy = (sequence.window_copy_source, sequence.window_pages[start // PAGE_TOKENS])
                plan.window_copies = [*plan.window_copies, copy]
                self.windows.pool.release([sequence.window_copy_source])
                sequence.window_copy_source = None
        if self.states:
            chunk.slot, sequence.uncommitted = sequence.slot, end - start
            if sequence.snapshot_slot is not None:
                plan.state_copies = [*plan.state_copies, (sequence.snapshot_slot, sequence.slot)]
        sequence.pages_only = self._paged_alone and not (
            inputs.adapter or sequence.long or inputs.rope_positions or (inputs.spans and end < inputs.spans[-1][1])
        )
        return chunk

    def advance(self, sequence: TokenSequence, count: int) -> None:
        """Commit a chunk's first `count` tokens. Only then are they published, so a failed step caches nothing."""
        if count < sequence.uncommitted:  # the state includes rejected draft tokens, so roll back to the snapshot
            return
        sequence.computed += count
        if count > 1 or sequence.computed % PAGE_TOKENS == 0 or sequence.snapshot_at:
            self._publish(sequence)
        if self.windows:
            self.windows.advance(sequence)
        if self.states:
            self.states.advance(sequence)

    def release(self, sequence: TokenSequence) -> None:
        """Free a sequence's pages and slots. What it computed stays in the prefix cache."""
        self._publish(sequence)
        self.pool.keep_until(sequence.pages, sequence.inputs.cache_until)
        self.pool.release(sequence.pages if sequence.copy_source is None else [*sequence.pages, sequence.copy_source])
        if self.windows:
            self.windows.release(sequence)
        if self.states:
            self.states.release(sequence)
        sequence.pages, sequence.copy_source, sequence.computed, sequence.draft_tokens = array("i"), None, 0, ()

    def _reserve(self, sequence: TokenSequence, total: int) -> bool:
        while len(sequence.pages) * PAGE_TOKENS < total:
            if not self.pool.available:
                return False
            sequence.pages.append(self.pool.allocate())
        if self._paged_alone:
            allocated = len(sequence.pages) * PAGE_TOKENS
            sequence.allocated_tokens = allocated if sequence.long else min(allocated, self.short_context)
        return self.windows is None or self.windows.grow(sequence, total)

    def _publish(self, sequence: TokenSequence) -> None:
        while self.reuses and sequence.published < sequence.computed:
            index = sequence.published // PAGE_TOKENS
            start = index * PAGE_TOKENS
            end = sequence.published = min(start + PAGE_TOKENS, sequence.computed)
            content = sequence.content(start, end)
            digest = self.pool.publish(sequence.pages[index], sequence.parent_hash, content)
            if self.windows:
                self.windows.pool.publish(sequence.window_pages[index], sequence.parent_hash, content)
            if end - start == PAGE_TOKENS:
                sequence.parent_hash = digest


def _fits(pool: PagePool, found: list[int], fresh: int) -> bool:
    return pool.available >= fresh + sum(pool.holders(page) == 0 for page in found)


def _take(pool: PagePool, found: list[int], part: int, fresh: int) -> tuple[list[int], int | None]:
    """Return a sequence's page table, and the partly matching page to copy into its first new page."""
    pool.hold(found)
    shared, source = (found[:-1], found[-1]) if part else (found, None)
    return shared + [pool.allocate() for _ in range(fresh)], source
