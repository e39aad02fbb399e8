"""What a stream yields. Events are told apart by `type`."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool.

    Two calls are equal when their names and arguments are, since ids are random.

    Args:
        name: The tool's name.
        arguments: Its arguments, as JSON data.
        id: Links the call to its result, and to a decision about it.
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class TextEvent:
    """A piece of the answer."""

    text: str
    type: Literal["text"] = "text"


@dataclass(frozen=True, slots=True)
class ReasoningEvent:
    """A piece of the model's reasoning."""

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
    """A complete tool call."""

    call: ToolCall
    type: Literal["tool_call"] = "tool_call"


@dataclass(frozen=True, slots=True)
class ToolResultEvent:
    """The result of the tool call `id`, in an agent loop. With `is_error`, `content` is the error's text."""

    id: str
    content: Any
    is_error: bool = False
    type: Literal["tool_result"] = "tool_result"


Event = TextEvent | ReasoningEvent | ToolCallDeltaEvent | ToolCallEvent | ToolResultEvent
