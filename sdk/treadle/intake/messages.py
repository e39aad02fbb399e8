"""From text, parts or OpenAI-style messages to turns."""

import json
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from treadle.concurrency.pacing import pace
from treadle.intake.parts import PARTS, read_media
from treadle.types.request import PastCall, Turn
from treadle_types.errors import RequestError
from treadle_types.media import Media

_ROLES = "system", "developer", "user", "assistant", "tool"


def check_text(text: Any, where: str) -> str:
    """Return `text` if it is a string of valid Unicode. `where` names it in the error."""
    if not isinstance(text, str):
        raise RequestError(f"{where} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{where} is not valid Unicode: it has a lone surrogate at {error.start}") from None
    return text


def read_turns(input: Any) -> tuple[Turn, ...]:
    """The turns of an input. Text or a list of parts is one turn of the user's."""
    if isinstance(input, str | PurePath | Media):
        input = [input]
    if not isinstance(input, list | tuple):
        raise RequestError(f"the input must be text, a list of parts or a list of messages, not {type(input).__name__}")
    if not input:
        raise RequestError("the input is empty: give at least one message")
    if any(isinstance(item, Mapping) and ("role" in item or "type" not in item) for item in input):
        return tuple(_turn(message, f"messages[{index}]") for index, message in enumerate(input))
    return (Turn("user", read_parts(input, "input")),)


def read_parts(content: Any, where: str) -> tuple[str | Media, ...]:
    if content is None:
        return ()
    if isinstance(content, list | tuple):
        return tuple(_part(part, f"{where}[{index}]") for index, part in enumerate(content))
    return (_part(content, where),)


def _part(part: Any, where: str) -> str | Media:
    pace()
    match part:
        case str():
            return check_text(part, where)
        case Media():
            return part
        case PurePath():
            return Media(part)
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text}:
            return check_text(text, f"{where}.text")
        case {"type": str(kind)} if kind in PARTS:
            return read_media(part, where)
        case {"type": kind}:
            known = ", ".join(PARTS)
            raise RequestError(f"{where} is not a well-formed text, {known} part (its type is {kind!r:.60})")
    raise RequestError(f"{where} must be text, a Path, a treadle.Image or a content part, not {type(part).__name__}")


def _turn(message: Any, where: str) -> Turn:
    pace()
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be a message with a role; parts go in a message's content")
    given = message.get("role")
    if not isinstance(given, str) or given not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}, not {given!r:.60}")
    role: Any = "system" if given == "developer" else given
    for field in ("function_call", "audio"):
        if message.get(field):
            raise RequestError(f"{where}.{field} is not supported")
    if role != "assistant" and "content" not in message:  # text under a misspelt key would never reach the model
        raise RequestError(f"{where}.content is required")

    def text(field: str) -> str | None:
        return None if message.get(field) is None else check_text(message[field], f"{where}.{field}")

    parts = read_parts(message.get("content"), f"{where}.content")
    if refusal := text("refusal"):
        parts += (refusal,)
    reasoning = text("reasoning") or text("reasoning_content") or ""
    calls = message.get("tool_calls") or ()
    if not isinstance(calls, Sequence) or isinstance(calls, str):
        raise RequestError(f"{where}.tool_calls must be a list")
    if role != "assistant" and (calls or reasoning):
        raise RequestError(f"{where}: only the assistant's messages can have {'tool_calls' if calls else 'reasoning'}")
    past = tuple(_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls))
    return Turn(role, parts, reasoning, past, text("tool_call_id"), text("name"))


def _call(call: Any, where: str) -> PastCall:
    pace()
    match call:
        case {"function": {"name": name} as function}:
            identifier = check_text(call.get("id") or "", f"{where}.id")
            given = function.get("arguments")
            written = given if isinstance(given, str) else ""
            return PastCall(identifier, check_text(name, f"{where}.name"), _arguments(given, where), written)
    raise RequestError(f"{where} must have a function with a name")


def _arguments(arguments: Any, where: str) -> Mapping[str, Any] | str:
    """A past call's arguments. Malformed ones stay as text, so that they cannot fail every later turn."""
    if arguments is None or arguments == "":
        return {}
    try:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    except (TypeError, ValueError, RecursionError):
        raise RequestError(f"{where}.arguments is not JSON data") from None
    check_text(text, f"{where}.arguments")
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # an escape may have spelt a lone surrogate
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, dict) else text
