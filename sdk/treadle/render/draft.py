"""The intermediate form of a conversation, which is adapted before a chat template renders it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.types.request import PastCall
from treadle_parsers import Segment

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Placeholder(str):
    """A picture, video or sound among a message's parts. Its text is what a template writes for it."""

    kind: str

    def __new__(cls, text: str, kind: str = "image") -> Placeholder:
        placeholder = super().__new__(cls, text)
        placeholder.kind = kind
        return placeholder

    def part(self) -> dict[str, str]:
        """Returns the content part for a template. Audio has two fields, since templates differ in which they test."""
        others = {"text": {"text": str(self)}, "audio": {"audio": "", "audio_url": ""}}
        return {"type": self.kind} | others.get(self.kind, {})


@dataclass(frozen=True, slots=True)
class DraftMessage:
    """One message, with its text already escaped by `ControlTokenEscaper`."""

    role: str
    parts: tuple[str, ...] = ()
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "\n".join(self.parts)


@dataclass(frozen=True, slots=True)
class PromptDraft:
    """Messages and tools, with the options that decide how a template receives them."""

    messages: tuple[DraftMessage, ...]
    tools: tuple[Mapping[str, Any], ...] = ()
    content_as: type | None = None  # str or list; by default, a list only for pictures and several parts
    always_reasoning: bool = False  # assistant messages have the field even when it is empty
    always_tools: bool = False  # no tools are an empty list, and not None
    reasoning_block: tuple[str, str] | None = None  # reasoning goes between these, at the start of the text

    def with_messages(self, messages: Iterable[DraftMessage]) -> PromptDraft:
        return replace(self, messages=tuple(messages))

    def message_dicts(self) -> list[dict[str, Any]]:
        return [self._message_dict(message) for message in self.messages]

    def _message_dict(self, message: DraftMessage) -> dict[str, Any]:
        if message.reasoning and self.reasoning_block:
            block = message.reasoning.join(self.reasoning_block)
            message = replace(message, parts=join_parts([block], message.parts, between=""), reasoning="")
        listed = len(message.parts) > 1 or any(isinstance(part, Placeholder) for part in message.parts)
        content: Any = message.text
        if self.content_as is list or (listed and self.content_as is not str):
            parts = message.parts or ("",)
            content = [p.part() if isinstance(p, Placeholder) else {"type": "text", "text": p} for p in parts]
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
        optional = {"tool_calls": calls, "tool_call_id": message.call_id, "name": message.name}
        fields = {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}
        if message.reasoning or (self.always_reasoning and message.role == "assistant"):
            fields |= dict.fromkeys(REASONING_FIELDS, message.reasoning)
        return fields


def segments_text(segments: Iterable[Segment]) -> str:
    """Joins a format's segments. Their text is already escaped, so only the markers can become control tokens."""
    return "".join(segment.text for segment in segments)


def join_parts(*pieces: Sequence[str], between: str = "\n\n") -> tuple[str, ...]:
    """Concatenates lists of parts, merging adjacent text with `between`."""
    parts: list[str] = []
    for piece in filter(None, pieces):
        if parts and not isinstance(parts[-1], Placeholder) and not isinstance(piece[0], Placeholder):
            parts[-1:] = [parts[-1] + between + piece[0], *piece[1:]]
        else:
            parts += piece
    return tuple(parts)
