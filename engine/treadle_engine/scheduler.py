"""Decides which tokens each step computes, and in which pages. No tensors and no phases.

A sequence has tokens known and tokens computed, and a step closes some of that gap. Prefill, decode, forced tokens and
resuming after preemption differ only in how wide the gap is.
"""

import sys
from bisect import insort
from collections.abc import Mapping
from operator import attrgetter
from typing import Generic, TypeVar

from treadle_engine.pages import Content, Match, PagePool, pages_for, scope_digest
from treadle_engine.plan import PAGE_TOKENS, Chunk, StepPlan

FAIR_SHARES = 4  # a sequence takes at most this part of a step until the others are served


class TokenSequence:
    """Its owner appends to `tokens` between steps and sets `logits_from`; the rest is the scheduler's."""

    def __init__(self, tokens: list[int], arrival: int = 0, scope: str = "", media: Mapping[int, int] = {}) -> None:
        self.tokens = tokens
        self.arrival = arrival
        self.scope = scope
        self.media = media  # by position, the number that stands for a media row in the prefix cache
        self.logits_from = sys.maxsize  # positions from here on are wanted for their logits, so no cache can serve them
        self.computed = 0
        self.pages: list[int] = []  # empty unless it is running
        self.cached: int | None = None  # tokens that the prefix cache gave when it first ran
        self.published = 0
        self.parent = b""  # digest of the whole pages among the published tokens

    def content(self, start: int, end: int) -> Content:
        if self.media:
            return tuple(map(self.media.get, range(start, end), self.tokens[start:end]))
        return tuple(self.tokens[start:end])


S = TypeVar("S", bound=TokenSequence)


class Scheduler(Generic[S]):
    """Every sequence must fit in the pool by itself; then every sequence gets its turn."""

    def __init__(self, pool: PagePool, step_tokens: int, max_sequences: int) -> None:
        self.pool = pool
        self.step_tokens = step_tokens
        self.max_sequences = min(max_sequences, step_tokens)
        self.running: list[S] = []  # in order of admission
        self.waiting: list[S] = []  # in order of arrival
        self.computed_tokens = 0
        self.preemptions = 0
        self._share = max(1, step_tokens // FAIR_SHARES)

    def add(self, sequence: S) -> None:
        insort(self.waiting, sequence, key=attrgetter("arrival"))

    def remove(self, sequence: S) -> None:
        """Drop a sequence. What it computed stays in the prefix cache."""
        if not sequence.pages:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._publish(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.computed = 0

    def schedule(self) -> tuple[list[S], StepPlan]:
        """The next step's plan, and the sequence of each of its chunks."""
        self._grow()
        counts: list[int] = []
        budget = self.step_tokens - len(self.running)  # one token is set aside for each
        streaming = False
        for sequence in self.running:
            gap = len(sequence.tokens) - sequence.computed
            counts.append(min(gap, self._share, budget + 1))
            budget -= counts[-1] - 1
            streaming = streaming or gap <= self._share
        copies: list[tuple[int, int]] = []
        if self.waiting:
            budget = self._admit(budget, counts, copies)
        chunks = []
        for sequence, count in zip(self.running, counts, strict=True):
            start = sequence.computed
            end = start + count
            if not streaming:  # no stream is kept waiting, so long prompts may fill the step
                extra = min(len(sequence.tokens) - end, budget)
                end += extra
                budget -= extra
            chunks.append(Chunk(sequence.tokens[start:end], start, sequence.pages[: pages_for(end)]))
        return self.running.copy(), StepPlan(chunks, copies)

    def advance(self, sequence: S, count: int) -> None:
        """Record that a chunk was computed. Only now can other sequences find it, so a failed step leaves no trace."""
        sequence.computed += count
        self.computed_tokens += count
        if count > 1 or sequence.computed % PAGE_TOKENS == 0:
            self._publish(sequence)

    def _grow(self) -> None:
        """Give each running sequence pages for its new tokens, at the cost of the youngest if need be."""
        for sequence in self.running:  # preemption only shortens the list from its end
            while 0 < len(sequence.pages) * PAGE_TOKENS < len(sequence.tokens):
                if self.pool.available:
                    sequence.pages.append(self.pool.allocate())
                else:
                    youngest = self.running[-1]
                    self.remove(youngest)
                    self.add(youngest)
                    self.preemptions += 1

    def _admit(self, budget: int, counts: list[int], copies: list[tuple[int, int]]) -> int:
        """Start waiting sequences, oldest first, adding to `counts` and `copies`. Returns the budget that is left."""
        for sequence in self.waiting[: self.max_sequences - len(self.running)]:
            if not budget:
                break
            reusable = min(sequence.logits_from, len(sequence.tokens) - 1)
            matches = self._look_up(sequence, reusable)
            found = sum(match.length for match in matches)
            if self._is_being_computed(sequence, found, min(found + PAGE_TOKENS, reusable)):
                continue
            if not self._place(sequence, matches, copies):
                break  # later, smaller ones must not starve it
            self.waiting.remove(sequence)
            self.running.append(sequence)
            counts.append(min(len(sequence.tokens) - sequence.computed, self._share, budget))
            budget -= counts[-1]
        self.pool.release([source for source, _ in copies])
        return budget

    def _look_up(self, sequence: S, limit: int) -> list[Match]:
        """The cached pages that hold the longest start of a sequence. Only the last may match in part."""
        matches = []
        parent = scope_digest(sequence.scope)
        for start in range(0, limit, PAGE_TOKENS):
            match = self.pool.find(parent, sequence.content(start, min(start + PAGE_TOKENS, limit)))
            if match is None:
                break
            matches.append(match)
            if match.length < PAGE_TOKENS:
                break
            parent = match.digest
        return matches

    def _is_being_computed(self, sequence: S, start: int, end: int) -> bool:
        """Whether a running sequence is about to cache this one's tokens up to `end`, so that it pays to wait."""
        wanted = sequence.content(start, end)
        return start < end and any(
            other.computed < end
            and other.scope == sequence.scope
            and other.content(start, end) == wanted
            and other.content(0, start) == sequence.content(0, start)
            for other in self.running
        )

    def _place(self, sequence: S, matches: list[Match], copies: list[tuple[int, int]]) -> bool:
        """Give a sequence pages for all its tokens, if there are enough: shared where they match whole."""
        pool = self.pool
        whole = [match for match in matches if match.length == PAGE_TOKENS]
        shared = [match.page for match in whole]
        needed = pages_for(len(sequence.tokens)) - len(shared)
        spare = pool.available - needed - sum(pool.holders(page) == 0 for page in shared)
        if spare < 0:
            return False
        pool.hold(shared)
        sources = [match.page for match in matches[len(whole) :] if spare or pool.holders(match.page)]
        pool.hold(sources)  # until the step is planned, so that no page is both a source and a target
        sequence.pages = shared + [pool.allocate() for _ in range(needed)]
        sequence.computed = len(shared) * PAGE_TOKENS
        for source in sources:
            copies.append((source, sequence.pages[len(shared)]))
            sequence.computed += matches[-1].length
        sequence.published = sequence.computed
        sequence.parent = whole[-1].digest if whole else scope_digest(sequence.scope)
        if sequence.cached is None:
            sequence.cached = sequence.computed
        return True

    def _publish(self, sequence: S) -> None:
        while sequence.published < sequence.computed:
            index = sequence.published // PAGE_TOKENS
            start = index * PAGE_TOKENS
            end = sequence.published = min(start + PAGE_TOKENS, sequence.computed)
            digest = self.pool.publish(sequence.pages[index], sequence.parent, sequence.content(start, end))
            if end - start == PAGE_TOKENS:
                sequence.parent = digest
