"""Turns as OpenAI-style messages: JSON data, from which `treadle.intake` reads the same turns again."""

from collections.abc import Sequence
from typing import Any

from treadle.types.media import as_part
from treadle.types.request import PastCall, Turn
from treadle.types.snapshots import resolved
from treadle_types.media import Media


def to_messages(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    return [_message(turn) for turn in turns]


def _message(turn: Turn) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role}
    match turn.parts:
        case []:
            message["content"] = None if turn.calls else ""
        case [str(text)]:
            message["content"] = text
        case parts:
            message["content"] = [_part(part) for part in parts]
    optional = {
        "reasoning": turn.reasoning,
        "tool_calls": [_call(call) for call in turn.calls],
        "tool_call_id": turn.call_id,
        "name": turn.name,
    }
    return message | {key: value for key, value in optional.items() if value}


def _call(call: PastCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}


def _part(part: str | Media) -> dict[str, Any]:
    return {"type": "text", "text": part} if isinstance(part, str) else as_part(resolved(part))
