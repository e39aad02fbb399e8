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


@dataclass(slots=True)
class StepPlan:
    chunks: Sequence[Chunk]
    copies: Sequence[tuple[int, int]] = ()  # whole pages, (source, target), copied before the forward pass
