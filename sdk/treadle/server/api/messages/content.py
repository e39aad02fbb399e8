"""From Anthropic's messages and content blocks to OpenAI-style messages."""

from collections.abc import Iterable, Sequence
from typing import Any

from treadle.concurrency.pacing import pace
from treadle.server.api.common.blocks import add_reasoning, assistant_turn, decode_reasoning
from treadle.server.api.common.prompts import UploadedFile, data_url
from treadle.server.api.messages.body import (
    AnthropicMessage,
    AssistantMessage,
    DataSource,
    FileSource,
    PartBlock,
    SystemContent,
    UrlSource,
    UserMessage,
)
from treadle_types.media import Image, Media

# Some clients open the system prompt with this line. It differs in every request, and would defeat the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header:"


def to_messages(system: SystemContent, given: Sequence[AnthropicMessage]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    if text := _system_text(system):
        messages.append({"role": "system", "content": text})
    last_user_index = max((index for index, message in enumerate(given) if message.role == "user"), default=0)
    for index, message in enumerate(given):
        pace()
        if message.role == "system":
            is_cleared = message.clear_at == "next_user_message" and index < last_user_index
            if (text := _system_text(message.content)) and not is_cleared:
                messages.append({"role": "system", "content": text})
        elif message.role == "assistant":
            _add_assistant(messages, message)
        else:
            _add_user(messages, message)
    return messages


def _add_assistant(messages: list[dict[str, Any]], message: AssistantMessage) -> None:
    """Redacted thinking is left out, since only the service that wrote it can read it."""
    for block in message.content:
        if block.type == "thinking":
            add_reasoning(messages, block.thinking or decode_reasoning(block.signature))
        elif block.type == "tool_use":
            function = {"name": block.name, "arguments": block.input}
            assistant_turn(messages)["tool_calls"].append({"id": block.id, "function": function})
        elif block.type == "text" and block.text:
            assistant_turn(messages)["content"].append(block.text)


def _add_user(messages: list[dict[str, Any]], message: UserMessage) -> None:
    for block in message.content:
        if block.type == "tool_result":
            parts = _parts(block.content)
            if block.is_error or block.status == "failed":  # templates have no other way to show it
                first = str(parts.pop(0)) if parts and isinstance(parts[0], str) else ""
                parts.insert(0, first if first.startswith("Error") else f"Error: {first}")
            messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": parts})
        else:
            if not messages or messages[-1]["role"] != "user":  # turns of one role in a row are one turn
                messages.append({"role": "user", "content": []})
            messages[-1]["content"] += _parts([block])


def _system_text(content: SystemContent) -> str:
    texts = (block.text for block in content if block.type == "text")
    kept = (text.partition("\n")[2].lstrip("\n") if text.startswith(BILLING_HEADER) else text for text in texts)
    return "\n\n".join(filter(None, kept))


def _parts(blocks: Iterable[PartBlock]) -> list[str | Media]:
    parts: list[str | Media] = []
    for block in blocks:
        pace()
        if block.type == "text":
            parts.append(block.text)
        elif block.type == "image":
            parts.append(Image(_source(block.source)))
        elif block.type == "tool_reference":
            parts.append(f"The tool {block.tool_name} is available.")
        elif block.type == "search_result":
            parts += _labels(Title=block.title, Source=block.source) + _parts(block.content)
        else:
            parts += _labels(Title=block.title, Context=block.context)
            source = block.source
            if source.type == "content":
                parts += _parts(source.content)
            else:
                parts.append(source.data if source.type == "text" else Media(_source(source)))
    return parts


def _labels(**texts: str) -> list[str | Media]:
    return [f"{label}: {text}" for label, text in texts.items() if text]


def _source(source: DataSource | UrlSource | FileSource) -> str | UploadedFile:
    if source.type == "file":
        return UploadedFile(source.file_id)
    return data_url(source.data) if source.type == "base64" else source.url
