"""What the scheduler knows of a sequence."""

import sys
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from treadle_engine.scheduling.pages import Content

Span = tuple[int, int]


@dataclass(slots=True)
class SequenceInputs:
    """All but the tokens that decides what a sequence computes. A request's sequences share one."""

    scope: str = ""  # sequences share cached work only within one scope
    marks: Mapping[int, int] = field(default_factory=dict)  # by position, what stands for a media row in the cache
    missing: list[Sequence[int]] = field(default_factory=list)  # the positions of each item that is not yet encoded
    spans: Sequence[Span] = ()  # runs of positions that see each other, and so are computed together; in order
    rope_positions: Sequence[Sequence[int]] = ()  # the prompt's, if they are not its positions
    rope_shift: int = 0  # added to the positions after those
    adapter: int = 0

    def around(self, position: int) -> Span:
        """The nearest places at or on either side of `position` where a chunk may end."""
        index = bisect_left(self.spans, (position,)) - 1
        return self.spans[index] if index >= 0 and position < self.spans[index][1] else (position, position)

    def encoded_until(self, start: int, end: int) -> int:
        """`end`, or the first position from `start` on that waits for its embedding."""
        for positions in self.missing:
            if positions[-1] >= start:
                end = min(end, positions[bisect_left(positions, start)])
        return end

    def rope(self, start: int, end: int) -> list[Sequence[int]]:
        later = range(max(start, len(self.rope_positions)), end)
        return [*self.rope_positions[start:end], *[(position + self.rope_shift,) * 3 for position in later]]


class TokenSequence:
    """Between steps its owner appends to `tokens`, and sets `ahead`, `paused`, `logits_from` and `logits_at`.

    The rest is the scheduler's.
    """

    def __init__(
        self,
        tokens: list[int],
        inputs: SequenceInputs | None = None,
        arrival: int = 0,
        priority: int = 0,
        width: int = 1,
    ) -> None:
        self.tokens = tokens
        # For the next step only, tokens to compute beyond the known ones: guesses, or `-1 - i` for row i's draw.
        self.ahead: Sequence[int] = ()
        self.inputs = inputs or SequenceInputs()
        self.arrival = arrival
        self.priority = priority
        self.width = width  # how many sequences its request has at most; they share one `arrival`
        self.paused = False  # another thread is appending its next tokens
        self.logits_from = sys.maxsize  # positions from here on are wanted for their logits, so no cache can serve them
        self.logits_at: list[int] = []  # and so are these; in order
        self.computed = 0
        self.cached: int | None = None  # tokens that the prefix cache gave when it first ran

        self.pages: list[int] = []  # empty unless it is running
        self.room = 0  # tokens that it can hold with no further thought
        self.plain = True  # its chunks are only tokens and pages
        self.long = False
        self.published = 0
        self.parent = b""  # digest of the whole pages among the published tokens
        self.source: int | None = None  # a page that matches in part, held until it is copied

        self.window_pages: list[int] = []
        self.window_first = 0  # those before this index have been given back
        self.window_source: int | None = None

        self.slot = 0
        self.base: int | None = None  # the slot that has its state, if its own has not
        self.writing = 0  # tokens in the chunk under way, which leaves its slot in doubt
        self.stops: list[int] = []  # positions at which to keep a snapshot of its state; in order

    def content(self, start: int, end: int) -> Content:
        if marks := self.inputs.marks:
            return tuple(map(marks.get, range(start, end), self.tokens[start:end]))
        return tuple(self.tokens[start:end])
