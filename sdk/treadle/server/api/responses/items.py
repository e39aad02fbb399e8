"""From the items of a conversation to OpenAI-style messages."""

from collections.abc import Iterable
from typing import Any, cast

from treadle.server.api.common.blocks import add_reasoning, assistant_turn, unsealed
from treadle.server.api.common.fields import Fields
from treadle.server.api.common.prompts import Uploaded, data_url
from treadle.server.api.common.replies import new_id
from treadle.server.api.common.tools import custom_arguments, model_name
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
_TEXT_PARTS = ("input_text", "output_text", "text")
_MEDIA_PARTS = ("input_image", "input_file", "input_audio")


def is_reference(item: Fields) -> bool:
    return item.raw("type") == "item_reference" or item.given.keys() == {"id"}


def in_full(item: Fields) -> dict[str, Any]:
    """An input item as it is stored and listed, with what a client may leave out."""
    kind = item.word("type", ID_PREFIXES, "message")
    full = {"status": "completed", **item.given, "type": kind, "id": item.get("id", str) or new_id(ID_PREFIXES[kind])}
    if kind == "message" and isinstance(text := item.raw("content"), str):
        said = item.raw("role") == "assistant"
        part = {"type": "output_text", "annotations": []} if said else {"type": "input_text"}
        full["content"] = [{**part, "text": text}]
    return full


def to_messages(items: Iterable[Fields]) -> list[dict[str, Any]]:
    """Items come back with whatever members a client has added to them, so those that are not read are let be."""
    messages: list[dict[str, Any]] = []
    for item in items:
        match kind := item.raw("type"):
            case "message":
                role = item.word("role", ("user", "assistant", "system", "developer"))
                if role == "assistant":
                    assistant_turn(messages)["content"] += _parts(item, "content")
                else:
                    messages.append({"role": role, "content": _parts(item, "content")})
            case "reasoning":
                add_reasoning(messages, _reasoning(item))
            case "function_call" | "custom_tool_call":
                name = model_name(item.need("name", str), item.get("namespace", str))
                text = item.need("arguments" if kind == "function_call" else "input", str)
                function = {"name": name, "arguments": text if kind == "function_call" else custom_arguments(text)}
                assistant_turn(messages)["tool_calls"].append({"id": item.need("call_id", str), "function": function})
            case "function_call_output" | "custom_tool_call_output":
                answered = {"tool_call_id": item.get("call_id", str), "name": item.get("name", str)}
                messages.append({"role": "tool", "content": _parts(item, "output"), **answered})
    return messages


def _reasoning(item: Fields) -> str:
    def text(name: str) -> str:
        return "\n\n".join(part.need("text", str) for part in item.each(name))

    return text("content") or unsealed(item.get("encrypted_content", str)) or text("summary")


def _parts(item: Fields, name: str) -> list[Any]:
    if not isinstance(item.raw(name), list):
        return [item.need(name, str)]
    return [_part(part) for part in item.each(name)]


def _part(part: Fields) -> Any:
    kind = part.word("type", (*_TEXT_PARTS, "refusal", *_MEDIA_PARTS))
    if kind not in _MEDIA_PARTS:
        return part.need("refusal" if kind == "refusal" else "text", str)
    if kind == "input_audio":
        url = part.get("audio_url", str)
        return {"type": "audio_url", "audio_url": {"url": url}} if url else part.given
    if part.raw("password") is not None:
        raise part.wrong("password", "is not taken here, as input items are stored; use /v1/chat/completions")
    given = part.word("detail", ("auto", "low", "high", "original"), "auto")
    detail = cast(Detail, "high" if given == "original" else given)
    file_id = part.get("file_id", str)
    if kind == "input_image":
        return Image(Uploaded(file_id) if file_id else part.need("image_url", str), detail=detail)
    source = Uploaded(file_id) if file_id else part.get("file_url", str) or data_url(part.need("file_data", str))
    return Media(source) if detail == "auto" else Document(source, detail=detail)
