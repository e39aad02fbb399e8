"""The one request type. The SDK, the command and each HTTP protocol all build this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle_types.media import Media


@dataclass(frozen=True, slots=True)
class PastCall:
    """A call in the history. Arguments that were not a JSON object stay as the text they were."""

    id: str
    name: str
    arguments: Mapping[str, Any] | str


@dataclass(frozen=True, slots=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    parts: Sequence[str | Media] = ()
    reasoning: str = ""
    calls: Sequence[PastCall] = ()
    call_id: str | None = None  # the call that a tool turn answers
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Conversation:
    """Everything that decides the prompt."""

    turns: Sequence[Turn]
    tools: Sequence[Mapping[str, Any]] = ()  # OpenAI function tools
    thinking: bool | None = None  # None is the model's own default
    reasoning_effort: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
