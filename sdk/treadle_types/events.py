"""What a stream yields. Events are told apart by `type`."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class ToolCall:
    """Two calls are equal when their names and arguments are, since ids are drawn at random."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class TextEvent:
    text: str
    type: Literal["text"] = "text"


@dataclass(frozen=True, slots=True)
class ReasoningEvent:
    text: str
    type: Literal["reasoning"] = "reasoning"


@dataclass(frozen=True, slots=True)
class ToolCallDeltaEvent:
    """A piece of a call's arguments. The pieces of one call join to a JSON object, whatever the model's format."""

    id: str
    name: str
    text: str
    type: Literal["tool_call_delta"] = "tool_call_delta"


@dataclass(frozen=True, slots=True)
class ToolCallEvent:
    call: ToolCall
    type: Literal["tool_call"] = "tool_call"


@dataclass(frozen=True, slots=True)
class ToolResultEvent:
    id: str
    content: Any
    is_error: bool = False
    type: Literal["tool_result"] = "tool_result"


Event = TextEvent | ReasoningEvent | ToolCallDeltaEvent | ToolCallEvent | ToolResultEvent
