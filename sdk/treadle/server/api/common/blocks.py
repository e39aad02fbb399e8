"""A reply as a list of content blocks, which is how both Responses and Anthropic's Messages lay it out."""

import base64
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.cores import Update
from treadle.types.reply import Reply
from treadle_types.events import Event, ToolCall

_REASONING_PREFIX = "treadle1"  # ends in its version; with it the string is still base64, which some clients check


@dataclass(slots=True)
class ContentBlock:
    """Reasoning, text or one tool call, as far as it has been written."""

    kind: Literal["reasoning", "text", "call"]
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments as JSON
    id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def blocks_of(reply: Reply) -> list[ContentBlock]:
    prose = [ContentBlock("reasoning", [reply.reasoning]), ContentBlock("text", [reply.text])]
    written = zip(reply.tool_calls, reply.arguments_json, strict=True)
    calls = [ContentBlock("call", [arguments], call.id, call.name) for call, arguments in written]
    return [block for block in prose if block.text] + calls


class BlockWriter(ABC):
    """Turns a stream's events into a protocol's text, block by block.

    A block closes only when the next opens or the reply ends, so none closes on a call that is then refused.
    """

    def __init__(self) -> None:
        self.blocks: list[ContentBlock] = []
        self._open: ContentBlock | None = None
        self._calls: set[str] = set()

    @abstractmethod
    def on_open(self, block: ContentBlock) -> str:
        """The protocol's events for a block's start."""

    @abstractmethod
    def on_delta(self, block: ContentBlock, piece: str) -> str:
        """The protocol's events for a further piece of a block."""

    @abstractmethod
    def on_close(self, block: ContentBlock) -> str:
        """The protocol's events for a block's end."""

    def update(self, update: Update) -> str:
        return "".join([self._write_event(event) for event in update.events])

    def _write_event(self, event: Event) -> str:
        if event.type == "text" or event.type == "reasoning":
            return self.write(event.type, event.text)
        if event.type == "tool_call_delta":
            return self.write("call", event.text, event.id, event.name)
        if event.type == "tool_call" and event.call.id not in self._calls:
            return self.write("call", arguments_text(event.call), event.call.id, event.call.name)
        return ""

    def write(self, kind: Literal["reasoning", "text", "call"], piece: str, id: str = "", name: str = "") -> str:
        block, written = self._open, ""
        if block is None or block.kind != kind or block.id != id:
            written = self.close()
            block = self._open = ContentBlock(kind, [], id, name)
            self.blocks.append(block)
            self._calls.add(id)
            written += self.on_open(block)
        block.pieces.append(piece)
        return written + self.on_delta(block, piece) if piece else written

    def close(self) -> str:
        block, self._open = self._open, None
        return self.on_close(block) if block else ""


def encode_reasoning(reasoning: str) -> str:
    """Reasoning as the opaque string that clients send back, sometimes without the text. It is not encrypted."""
    return _REASONING_PREFIX + base64.b64encode(reasoning.encode(errors="replace")).decode()


def decode_reasoning(encoded: str | None) -> str:
    """The reasoning that `encode_reasoning` wrapped. Another service's string gives an empty one."""
    if not (encoded and encoded.startswith(_REASONING_PREFIX)):
        return ""
    try:
        return base64.b64decode(encoded.removeprefix(_REASONING_PREFIX), validate=True).decode()
    except ValueError:
        return ""


def assistant_turn(messages: list[dict[str, Any]], *, reasoning: bool = False) -> dict[str, Any]:
    """The message that the assistant's next block belongs to. Reasoning after anything else starts a new one."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (reasoning and (last["content"] or last["tool_calls"])):
        messages.append({"role": "assistant", "content": [], "reasoning": "", "tool_calls": []})
    return messages[-1]


def add_reasoning(messages: list[dict[str, Any]], reasoning: str) -> None:
    if reasoning:
        turn = assistant_turn(messages, reasoning=True)
        turn["reasoning"] += "\n\n" * bool(turn["reasoning"]) + reasoning
