"""Decides which tokens each step computes: continuous batching with chunked prefill.

There are no separate phases. A sequence has known tokens and computed tokens, and a step closes some of the gap.
Prefill, decode, forced tokens, draft tokens and resuming after preemption differ only in the size of the gap.
"""

from bisect import bisect_right, insort
from collections import Counter
from heapq import nsmallest
from operator import attrgetter
from typing import Generic, TypeVar

from treadle_engine.scheduling.cache_manager import CacheManager, PrefixHit
from treadle_engine.scheduling.plan import PAGE_TOKENS, StepPlan
from treadle_engine.scheduling.sequence import TokenSequence

FAIR_SHARES = 4  # a sequence gets at most 1/4 of a step's tokens until the others are served
# A request advances at most this many times the sequences of the narrowest one. More rows would slow each step.
WIDTH_RATIO, WIDTH_RATIO_ON_ACCELERATOR = 4, 32
# On a CPU it advances at most this many, even alone. More add little speed, and a new request waits for the step's end.
MAX_WIDTH_ON_CPU = 16

_QUEUE_ORDER = attrgetter("priority", "arrival")

S = TypeVar("S", bound=TokenSequence)


class Scheduler(Generic[S]):
    """Schedules sequences by priority, and fairly within a priority.

    The caller ensures that each sequence fits in the cache by itself, and each bidirectional span in one step.
    """

    def __init__(
        self,
        cache: CacheManager,
        step_tokens: int,
        max_sequences: int,
        width_ratio: int = WIDTH_RATIO,
        max_width: int | None = None,
    ) -> None:
        self.cache = cache
        self.step_tokens = step_tokens
        self.max_sequences = min(max_sequences, step_tokens)
        self.running: list[S] = []  # by priority, and then in order of admission
        self.waiting: list[S] = []  # by priority, and then in order of arrival
        self.blocked = False  # whether the last plan met a media item that is not yet encoded
        self.preemptions = 0
        self._share = max(1, step_tokens // FAIR_SHARES)
        self._width_ratio, self._max_width = width_ratio, max_width
        self._requests: Counter[tuple[int, int, int]] = Counter()  # sequences, by priority, arrival and width
        self._wide_sequences = 0  # those whose request has several
        self._limits: dict[int, int] = {}  # by priority, the most sequences that one request may have in this step

    def add(self, sequence: S) -> None:
        insort(self.waiting, sequence, key=_QUEUE_ORDER)
        self._count(sequence, 1)

    def remove(self, sequence: S) -> None:
        if sequence.pages:
            self.running.remove(sequence)
            self.cache.release(sequence)
        else:
            self.waiting.remove(sequence)
        self._count(sequence, -1)

    def schedule(self) -> tuple[list[S], StepPlan]:
        """Return the next step's sequences, and a plan with a chunk for each. Call `cache.advance` after the step."""
        self.blocked = False
        self._limits = self._find_limits()
        self._grow()
        if self.waiting:
            self._admit()
        ends = self._chunk_ends()
        plan, chunk = StepPlan(()), self.cache.chunk
        plan.chunks = [chunk(sequence, end, plan) for sequence, end in ends.items()]
        for sequence in self.running:
            sequence.draft_tokens = ()
        return list(ends), plan

    def _count(self, sequence: S, change: int) -> None:
        request = sequence.priority, sequence.arrival, sequence.width
        self._requests[request] += change
        if not self._requests[request]:
            del self._requests[request]
        self._wide_sequences += change * (sequence.width > 1)

    def _find_limits(self) -> dict[int, int]:
        """Cap each request's sequences, so that many choices or beams cannot starve an equally urgent request."""
        limits: dict[int, int] = {}
        narrowest = self.max_sequences
        for count, (priority, _, width) in enumerate(sorted(self._requests) if self._wide_sequences else (), 1):
            narrowest = min(narrowest, width)
            if count > 1:
                limits[priority] = max(1, min(max(self._width_ratio * narrowest, count), self.max_sequences // 2))
            if self._max_width and (priority in limits or width > self._max_width):
                limits[priority] = min(limits.get(priority, width), self._max_width)
        return limits

    def _over_limit(self) -> list[S]:
        """The running sequences that are over their request's limit. They keep their pages until those are needed."""
        if not self._limits:
            return []
        requests: dict[int, list[S]] = {}
        for sequence in self.running:
            if sequence.width > self._limits.get(sequence.priority, sequence.width):
                requests.setdefault(sequence.arrival, []).append(sequence)
        # Keep those with the fewest computed tokens, so that a request's sequences take turns.
        kept = {
            sequence
            for sequences in requests.values()
            for sequence in nsmallest(
                self._limits[sequences[0].priority], sequences, key=attrgetter("paused", "computed")
            )
        }
        return [sequence for sequences in requests.values() for sequence in sequences if sequence not in kept]

    def _preemption_victim(self, priority: int) -> S | None:
        """Return the running sequence to preempt for one of this priority, if any."""
        if self.running and self.running[-1].priority > priority:
            return self.running[-1]
        return next((running for running in reversed(self._over_limit()) if running.priority == priority), None)

    def _admission_candidates(self) -> list[S]:
        """Return the first waiting sequences, skipping those that would exceed their request's limit."""
        if not self._limits:
            return self.waiting[: self.max_sequences]
        running_counts = Counter(sequence.arrival for sequence in self.running)
        found: list[S] = []
        start = 0
        while start < len(self.waiting) and len(found) < self.max_sequences:
            first = self.waiting[start]
            end = bisect_right(self.waiting, _QUEUE_ORDER(first), start, key=_QUEUE_ORDER)
            allowed = max(0, self._limits.get(first.priority, self.max_sequences) - running_counts[first.arrival])
            found += self.waiting[start : min(end, start + allowed)]
            start = end
        return found

    def _grow(self) -> None:
        """Allocate pages for running sequences' new tokens, preempting the least urgent if the cache is full."""
        growing = [
            running
            for running in self.running
            if len(running.tokens) + len(running.draft_tokens) > running.allocated_tokens and not running.paused
        ]
        for sequence in growing:
            if sequence.pages and not sequence.long and len(sequence.tokens) > self.cache.short_context:
                self._preempt(sequence)
            while sequence.pages and not self.cache.grow(sequence):
                self._preempt(self._preemption_victim(self.running[-1].priority) or self.running[-1])

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.preemptions += 1

    def _admit(self) -> None:
        """Start waiting sequences in order while the step has tokens left, preempting less urgent ones."""
        priority, budget = None, 0
        for sequence in self._admission_candidates():
            full = len(self.running) == self.max_sequences
            if full and not self._preemption_victim(sequence.priority):
                break
            if sequence.paused:
                continue
            if sequence.priority != priority:
                priority, over_limit = sequence.priority, set(self._over_limit())
                served_first = (
                    other for other in self.running if other.priority <= priority and other not in over_limit
                )
                budget = self.step_tokens - sum(map(self._tokens_wanted, served_first))
            if budget <= 0:
                break
            limit = sequence.first_read
            hit = self.cache.find(sequence, limit)
            if self._is_being_computed(sequence, hit, limit):
                continue
            while not (placed := not full and self.cache.place(sequence, hit)) and (
                victim := self._preemption_victim(sequence.priority)
            ):
                self._preempt(victim)
                full, hit = False, self.cache.find(sequence, limit)
            if not placed:
                if sequence.width > 1 and any(running.arrival == sequence.arrival for running in self.running):
                    continue
                return  # later, smaller ones must not starve it
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=attrgetter("priority"))
            budget -= self._tokens_wanted(sequence)

    def _tokens_wanted(self, sequence: S) -> int:
        return min(self._max_end(sequence) - sequence.computed, self._share)

    def _is_being_computed(self, sequence: S, hit: PrefixHit, limit: int) -> bool:
        """Whether a running sequence is about to cache more of this one's tokens, so that it pays to wait."""

        def shares(other: S, start: int, end: int) -> bool:
            return (
                other.computed < end
                and (other.inputs.scope, other.long) == (sequence.inputs.scope, sequence.long)
                and other.content(start, end) == sequence.content(start, end)
                and other.content(0, start) == sequence.content(0, start)
            )

        end = min(hit.known + PAGE_TOKENS, limit)
        return self.cache.reuses and any(
            (hit.known < end and shares(other, hit.known, end))
            or any(hit.length < stop <= hit.known and shares(other, hit.length, stop) for stop in other.snapshot_at)
            for other in self.running
            if other.priority <= sequence.priority and not other.paused
        )

    def _chunk_ends(self) -> dict[S, int]:
        """Return where each chunk ends. All first get their minimum, then a fair share, then what is left."""
        ends: dict[S, int] = {}
        longer: list[tuple[S, int]] = []
        budget, streaming = self.step_tokens, False
        over_limit = set(self._over_limit())
        for sequence in self.running:
            if sequence.paused or sequence in over_limit:
                continue
            start = sequence.computed
            total = len(sequence.tokens) + len(sequence.draft_tokens)
            if total == start + 1 and budget and not sequence.inputs.unencoded:
                ends[sequence], budget, streaming = start + 1, budget - 1, True  # fast path: decode
                continue
            min_end, max_end = sequence.inputs.chunk_bounds(start + 1)[1], self._max_end(sequence)
            if min_end <= max_end and min_end - start <= budget:
                ends[sequence] = min_end
                budget -= min_end - start
                streaming = streaming or max_end - start <= self._share
                if min_end < max_end:
                    longer.append((sequence, max_end))
        for share in (self._share,) if streaming else (self._share, self.step_tokens):
            for sequence, max_end in longer:
                end = sequence.inputs.chunk_bounds(min(max_end, sequence.computed + share, ends[sequence] + budget))[0]
                if end > ends[sequence]:
                    budget -= end - ends[sequence]
                    ends[sequence] = end
        return ends

    def _max_end(self, sequence: S) -> int:
        """Return the position that a sequence could reach in a step with unlimited tokens."""
        if sequence.paused:
            return sequence.computed
        total = len(sequence.tokens) + len(sequence.draft_tokens)
        end = sequence.inputs.encoded_until(sequence.computed, total)
        if end < total:
            self.blocked = True
            if not self.cache.reuses:  # such a model cannot prefill in chunks
                return sequence.computed
        return min(end, sequence.snapshot_at[0]) if sequence.snapshot_at else end
