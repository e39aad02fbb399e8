"""The pieces that a media item becomes: text, and slots for embeddings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from treadle.render.draft import Placeholder
from treadle_multimodal import Plan


@dataclass(frozen=True)
class PromptSlot:
    """What stands in the prompt for one embedding."""

    placeholder: Placeholder
    plan: Plan
    identity: str  # of the content
    tensors: Callable[[], Mapping[str, Any]]
    embedding: Any = None

    @property
    def token(self) -> str:
        return self.plan.token or str(self.placeholder)

    @cached_property
    def rows(self) -> int:
        return self.plan.text.count(self.token)


Pieces: TypeAlias = list[str | PromptSlot]
Encode: TypeAlias = Callable[[str], Sequence[int]]


def count_rows(pieces: Sequence[str | PromptSlot]) -> int:
    return sum(piece.rows for piece in pieces if isinstance(piece, PromptSlot))
