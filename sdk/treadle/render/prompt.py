"""What rendering gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class PromptMedia:
    key: str  # SHA-256 of the content and of every option that changes the embedding
    positions: Sequence[int]  # of the tokens that the embedding's rows replace
    tensors: Callable[[], Mapping[str, Any]]  # decodes and preprocesses, so it may raise MediaError


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: list[int]
    media: Sequence[PromptMedia] = ()
    thinking: bool = False  # the model may reason in this turn
    starts_in_reasoning: bool = False  # the prompt has opened the reasoning block itself
