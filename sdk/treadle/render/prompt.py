"""The renderer's inputs and outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle_multimodal import Loaded
from treadle_multimodal.document.contents import Contents
from treadle_types.media import Media


@dataclass(frozen=True, eq=False)
class OpenedMedia(Media):
    """A media item, in `source`, together with what has been loaded from it."""

    name: str
    loaded: Loaded
    transcript: str | None = None  # of its sound, for a model that cannot hear
    contents: Contents | None = None  # of its pages, for a model that cannot see and has a reader


@dataclass(frozen=True, slots=True)
class PromptMedia:
    """One embedding in a prompt: its cache key, its positions, and how to make its tensors."""

    key: str  # SHA-256 of the content and of every option that changes the embedding
    positions: Sequence[int]  # of the tokens that the embedding's rows replace
    tensors: Callable[[], Mapping[str, Any]]  # decodes and preprocesses, so it may raise MediaError
    embedding: Any = None  # [rows, width], if the caller gave them
    is_sound: bool = False


@dataclass(frozen=True, slots=True)
class Prompt:
    """A rendered prompt, ready for the engine."""

    token_ids: list[int]
    media: Sequence[PromptMedia] = ()
    thinking: bool = False  # the model may reason in this turn
    starts_in_reasoning: bool = False  # the prompt has opened the reasoning block itself
    rope_positions: Any = None  # int32 [tokens, 3], for a model with several position axes
    # Describes what was left out of the prompt. It is complete only after the tensors are made.
    notices: Callable[[], Sequence[str]] = field(default=tuple, compare=False)
