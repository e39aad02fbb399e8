"""The step plan: all that the scheduler tells a model. Plain and serializable, with no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

PAGE_TOKENS = 16


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A step's rows are its chunks' tokens, end to end."""

    tokens: Sequence[int]
    start: int  # position of the first token; all before it are cached, or written by this same step
    pages: Sequence[int]  # covers positions 0 to start + len(tokens)
    rope_positions: Sequence[Sequence[int]] | None = None  # three axes for each token, if they are not its position
    spans: Sequence[tuple[int, int]] = ()  # [start, end) ranges with bidirectional attention
    window_pages: Sequence[int] | None = None  # `pages` for windowed layers; those before the window are unread
    slot: int = 0  # holds the recurrent state after `start` tokens, and then that after this chunk
    adapter: int = 0  # from `Model.adapter`; 0 is none
    long: bool = False  # the sequence has more than `Model.short_context` tokens
    unread: int = 0  # nothing will ask for the logits or hidden states of this many first tokens


@dataclass(slots=True)
class StepPlan:
    """The chunks of tokens that one forward pass computes, and the cache copies that come before it."""

    chunks: Sequence[Chunk]
    copies: Sequence[tuple[int, int]] = ()  # (source, target) pages, copied before the forward pass
    window_copies: Sequence[tuple[int, int]] = ()  # the same, for windowed layers' pages
    state_copies: Sequence[tuple[int, int]] = ()  # the same, for recurrent-state slots; in order
