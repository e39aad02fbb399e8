"""What the scheduler knows of a sequence."""

import sys
from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from threading import Event

from treadle_engine.scheduling.pages import Content

Span = tuple[int, int]


@dataclass(slots=True)
class SequenceInputs:
    """Everything besides the tokens that affects what a sequence computes. A request's sequences share one."""

    scope: str = ""  # sequences share cached work only within one scope
    media_hashes: Mapping[int, int] = field(default_factory=dict)  # by position: a media row's cache key
    unencoded: list[Sequence[int]] = field(default_factory=list)  # the positions of each item not yet encoded
    spans: Sequence[Span] = ()  # bidirectional ranges, in order; each must be computed in one step
    rope_positions: Sequence[Sequence[int]] = ()  # [prompt tokens, 3], if the model uses multimodal RoPE
    rope_shift: int = 0  # added to the positions after the prompt
    adapter: int = 0
    cache_until: Event | None = None  # see `Pool.keep_until`

    def chunk_bounds(self, position: int) -> Span:
        """Return the nearest positions at or around `position` where a chunk may end without splitting a span."""
        index = bisect_left(self.spans, (position,)) - 1
        return self.spans[index] if index >= 0 and position < self.spans[index][1] else (position, position)

    def encoded_until(self, start: int, end: int) -> int:
        """Return `end`, or the first position from `start` on whose embedding is not ready."""
        for positions in self.unencoded:
            if positions[-1] >= start:
                end = min(end, positions[bisect_left(positions, start)])
        return end

    def rope(self, start: int, end: int) -> list[Sequence[int]]:
        later = range(max(start, len(self.rope_positions)), end)
        return [*self.rope_positions[start:end], *[(position + self.rope_shift,) * 3 for position in later]]


class TokenSequence:
    """A sequence of tokens, with the scheduler's and the cache's state for it.

    Between steps its owner appends to `tokens`, and sets `draft_tokens`, `paused`, `logits_from` and `logits_at`. Only
    the scheduler and the cache write the rest.
    """

    # Past 30 attributes CPython gives each instance a whole dict, which slows every step over hundreds of them.
    __slots__ = (
        "__weakref__", "allocated_tokens", "arrival", "cached", "computed", "copy_source", "draft_tokens", "inputs",
        "logits_at", "logits_from", "long", "pages", "pages_only", "parent_hash", "paused", "priority", "published",
        "slot", "snapshot_at", "snapshot_slot", "tokens", "uncommitted", "width", "window_copy_source", "window_first",
        "window_pages",
    )  # fmt: skip

    def __init__(
        self,
        tokens: list[int],
        inputs: SequenceInputs | None = None,
        arrival: int = 0,
        priority: int = 0,
        width: int = 1,
    ) -> None:
        self.tokens = tokens
        # Computed after `tokens` in the next step only. `-1 - i` stands for the token being sampled in row i.
        self.draft_tokens: Sequence[int] = ()
        self.inputs = inputs or SequenceInputs()
        self.arrival = arrival
        self.priority = priority
        self.width = width  # how many sequences its request has at most; they share one `arrival`
        self.paused = False  # another thread is appending its next tokens
        self.logits_from = sys.maxsize  # logits are needed from this position on, so the prefix cache is not used
        self.logits_at: list[int] = []  # further positions whose logits are needed, in order
        self.computed = 0  # tokens whose keys and values are in the cache
        self.cached: int | None = None  # tokens that the prefix cache gave when it first ran

        self.pages = array("i")  # empty unless it is running; an array, since every step copies it
        self.allocated_tokens = 0  # tokens that fit in the pages already allocated
        self.pages_only = True  # its chunks need no field but tokens, start and pages
        self.long = False  # it has more than `CacheManager.short_context` tokens
        self.published = 0  # tokens registered in the prefix cache
        self.parent_hash = b""  # hash of the full pages among the published tokens
        self.copy_source: int | None = None  # a partly matching page, held until it is copied

        self.window_pages = array("i")
        self.window_first = 0  # the window pages before this index have been released
        self.window_copy_source: int | None = None

        self.slot = 0  # of its recurrent state
        self.snapshot_slot: int | None = None  # holds its state, until the next step copies it to `slot`
        self.uncommitted = 0  # tokens of the running chunk; `slot` is invalid until they are accepted
        self.snapshot_at: list[int] = []  # where to snapshot its recurrent state, in order

    @property
    def first_read(self) -> int:
        """The first position whose logits are needed."""
        return min(self.logits_from, *self.logits_at[:1], len(self.tokens) - 1)

    def content(self, start: int, end: int) -> Content:
        if media_hashes := self.inputs.media_hashes:
            return tuple(map(media_hashes.get, range(start, end), self.tokens[start:end]))
        return tuple(self.tokens[start:end])
