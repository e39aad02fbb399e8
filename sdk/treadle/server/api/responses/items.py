"""From the items of a conversation to OpenAI-style messages."""

from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter

from treadle.concurrency.pacing import pace
from treadle.server.api.common.blocks import add_reasoning, assistant_turn, decode_reasoning
from treadle.server.api.common.body import validate, without_nulls
from treadle.server.api.common.prompts import UploadedFile, data_url
from treadle.server.api.common.tools import custom_arguments, qualified_name
from treadle.server.api.responses.body import (
    AudioPart,
    CallOutputItem,
    CustomCallItem,
    FilePart,
    FunctionCallItem,
    InputItem,
    MessageItem,
    ReasoningItem,
    ReasoningText,
    RefusalPart,
    TextPart,
)
from treadle.server.encoding import new_id
from treadle_types.media import Detail, Document, Image, Media

ID_PREFIXES = {
    "message": "msg_",
    "reasoning": "rs_",
    "function_call": "fc_",
    "function_call_output": "fco_",
    "custom_tool_call": "ctc_",
    "custom_tool_call_output": "ctco_",
    "additional_tools": "at_",
}
_ITEM: TypeAdapter[InputItem] = TypeAdapter(InputItem)


def read_item(item: Any, path: str) -> InputItem:
    return validate(_ITEM.validate_python, item, path)


def is_reference(item: Any) -> bool:
    return isinstance(item, dict) and (item.get("type") == "item_reference" or without_nulls(item).keys() == {"id"})


def stored_form(given: dict[str, Any], item: InputItem) -> dict[str, Any]:
    """An input item as it is stored and listed: its JSON, with what a client may leave out."""
    full = {"status": "completed", **without_nulls(given), "type": item.type}
    full["id"] = item.id or new_id(ID_PREFIXES[item.type])
    if item.type == "message" and isinstance(given["content"], str):
        part = {"type": "output_text", "annotations": []} if item.role == "assistant" else {"type": "input_text"}
        full["content"] = [{**part, "text": given["content"]}]
    return full


def to_messages(items: Iterable[InputItem]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for item in items:
        pace()
        match item:
            case MessageItem(role="assistant"):
                assistant_turn(messages)["content"] += map(_part, item.content)
            case MessageItem():
                messages.append({"role": item.role, "content": list(map(_part, item.content))})
            case ReasoningItem():
                add_reasoning(
                    messages, _joined(item.content) or decode_reasoning(item.encrypted_content) or _joined(item.summary)
                )
            case FunctionCallItem() | CustomCallItem():
                arguments = item.arguments if item.type == "function_call" else custom_arguments(item.input)
                function = {"name": qualified_name(item.name, item.namespace), "arguments": arguments}
                assistant_turn(messages)["tool_calls"].append({"id": item.call_id, "function": function})
            case CallOutputItem():
                content = list(map(_part, item.output))
                messages.append({"role": "tool", "content": content, "tool_call_id": item.call_id, "name": item.name})
    return messages


def _joined(parts: Iterable[ReasoningText]) -> str:
    return "\n\n".join(part.text for part in parts)


def _part(part: TextPart | RefusalPart | AudioPart | FilePart) -> Any:
    pace()
    match part:
        case TextPart(text=text) | RefusalPart(refusal=text):
            return text
        case AudioPart():
            return {"type": "audio_url", "audio_url": {"url": part.audio_url}} if part.audio_url else part.given
    detail: Detail = "high" if part.detail == "original" else part.detail
    uploaded = UploadedFile(part.file_id) if part.file_id else None
    if part.type == "input_image":
        return Image(uploaded or part.image_url, detail=detail)
    source = uploaded or part.file_url or data_url(part.file_data or "")
    return Media(source) if detail == "auto" else Document(source, detail=detail)
