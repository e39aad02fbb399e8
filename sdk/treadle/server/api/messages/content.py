"""From Anthropic's messages and content blocks to OpenAI-style messages."""

from typing import Any

from treadle.server.api.common.blocks import add_reasoning, assistant_turn, unsealed
from treadle.server.api.common.fields import Fields
from treadle.server.api.common.prompts import Uploaded, data_url
from treadle_types.media import Image, Media

# Some clients open the system prompt with this line. It differs in every request, and would defeat the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header:"

_PARTS = ("text", "image", "document", "search_result", "tool_reference")
_BLOCKS = {
    "user": (*_PARTS, "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text", "tool_addition", "tool_removal"),
}


def to_messages(fields: Fields) -> list[dict[str, Any]]:
    """Blocks come back with whatever members a client has added to them, so those that are not read are let be."""
    messages: list[dict[str, Any]] = []
    if system := _system_text(fields, "system"):
        messages.append({"role": "system", "content": system})
    if not (given := list(fields.each("messages"))):
        raise fields.wrong("messages", "must have at least one message")
    last_asked = max((place for place, message in enumerate(given) if message.raw("role") == "user"), default=0)
    for place, message in enumerate(given):
        if (role := message.word("role", _BLOCKS)) == "system":
            passing = message.word("clear_at", ("never", "next_user_message"), "never") != "never"
            if (text := _system_text(message, "content")) and not (passing and place < last_asked):
                messages.append({"role": "system", "content": text})
            continue
        if "content" not in message.given:
            raise message.wrong("content", "is required")
        for block in blocks_in(message, "content"):
            _add(messages, role, block.word("type", _BLOCKS[role]), block)
    return messages


def referenced_tools(fields: Fields) -> set[str]:
    blocks = (block for message in fields.each("messages") for block in blocks_in(message, "content"))
    parts = (part for block in blocks if block.raw("type") == "tool_result" for part in blocks_in(block, "content"))
    return {part.need("tool_name", str) for part in parts if part.raw("type") == "tool_reference"}


def _add(messages: list[dict[str, Any]], role: str, kind: str, block: Fields) -> None:
    if kind == "thinking":
        add_reasoning(messages, block.get("thinking", str) or unsealed(block.get("signature", str)))
    elif kind == "redacted_thinking":  # only the service that wrote it can read it
        return
    elif kind == "tool_use":
        function = {"name": block.need("name", str), "arguments": block.raw("input")}
        assistant_turn(messages)["tool_calls"].append({"id": block.need("id", str), "function": function})
    elif kind == "tool_result":
        parts = [part for inner in blocks_in(block, "content") for part in _parts(inner)]
        if block.flag("is_error") or block.raw("status") == "failed":  # templates have no other way to show it
            first = str(parts.pop(0)) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, first if first.startswith("Error") else f"Error: {first}")
        messages.append({"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": parts})
    elif role == "assistant":
        if text := block.need("text", str):
            assistant_turn(messages)["content"].append(text)
    else:
        if not messages or messages[-1]["role"] != "user":  # turns of one role in a row are one turn
            messages.append({"role": "user", "content": []})
        messages[-1]["content"] += _parts(block)


def blocks_in(fields: Fields, name: str) -> list[Fields]:
    if isinstance(text := fields.raw(name), str):
        return [Fields({"type": "text", "text": text}, fields.path(name))]
    return list(fields.each(name))


def _system_text(fields: Fields, name: str) -> str:
    blocks = (block for block in blocks_in(fields, name) if block.word("type", _BLOCKS["system"]) == "text")
    texts = (block.need("text", str) for block in blocks)
    kept = (text.partition("\n")[2].lstrip("\n") if text.startswith(BILLING_HEADER) else text for text in texts)
    return "\n\n".join(filter(None, kept))


def _parts(block: Fields) -> list[str | Media]:
    match kind := block.word("type", _PARTS):
        case "text":
            return [block.need("text", str)]
        case "image":
            block.inner("transformations").only("oversized_image", "downsize")
            return [Image(_source(block.inner("source"), ("base64", "url", "file")))]
        case "tool_reference":
            return [f"The tool {block.need('tool_name', str)} is available."]
    block.inner("citations").only("enabled", False)
    labels = ("title", "context") if kind == "document" else ("title", "source")
    parts: list[str | Media] = [f"{name.title()}: {text}" for name in labels if (text := block.get(name, str))]
    source = block.inner("source") if kind == "document" else block
    if kind == "search_result" or source.raw("type") == "content":
        return parts + [part for inner in blocks_in(source, "content") for part in _parts(inner)]
    if source.raw("type") == "text":
        return [*parts, source.need("data", str)]
    return [*parts, Media(_source(source, ("base64", "url", "file", "text", "content")))]


def _source(source: Fields, kinds: tuple[str, ...]) -> str | Uploaded:
    match source.word("type", kinds):
        case "base64":
            return data_url(source.need("data", str))
        case "url":
            return source.need("url", str)
    return Uploaded(source.need("file_id", str))
