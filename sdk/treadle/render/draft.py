"""A conversation on its way to a template, and the repairs for templates that cannot write all of it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from treadle.request import PastCall

if TYPE_CHECKING:
    from treadle_parsers import Format, Segment


class Placeholder(str):
    """A picture among a message's parts. Its text is the token that stands for it."""


@dataclass(frozen=True, slots=True)
class Message:
    """A turn whose text is shielded."""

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
class Draft:
    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()
    content_as: type | None = None  # str or list; by default, a list only for pictures and several parts

    def having(self, messages: Iterable[Message]) -> Draft:
        return replace(self, messages=tuple(messages))

    def message_dicts(self) -> list[dict[str, Any]]:
        return [self._message_dict(message) for message in self.messages]

    def _message_dict(self, message: Message) -> dict[str, Any]:
        listed = len(message.parts) > 1 or any(isinstance(part, Placeholder) for part in message.parts)
        content: Any = message.text
        if self.content_as is list or (listed and self.content_as is not str):
            parts = message.parts or ("",)
            content = [{"type": "image"} if isinstance(p, Placeholder) else {"type": "text", "text": p} for p in parts]
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
        optional = {"tool_calls": calls, "tool_call_id": message.call_id, "name": message.name}
        optional |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message.reasoning)
        return {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}


def written(segments: Iterable[Segment]) -> str:
    """A format writer's text. What it was given is shielded already, so its markers alone can become tokens."""
    return "".join(segment.text for segment in segments)


def _join(*pieces: Sequence[str], between: str = "\n\n") -> tuple[str, ...]:
    """Lists of parts as one, with text run together at the seams."""
    parts: list[str] = []
    for piece in filter(None, pieces):
        if parts and not isinstance(parts[-1], Placeholder) and not isinstance(piece[0], Placeholder):
            parts[-1:] = [parts[-1] + between + piece[0], *piece[1:]]
        else:
            parts += piece
    return tuple(parts)


def _merged(messages: Iterable[Message], role: str) -> list[Message]:
    """Each run of turns in `role` as one turn."""
    merged: list[Message] = []
    for mergeable, group in groupby(messages, key=lambda message: message.role == role):
        run = list(group)
        if mergeable and len(run) > 1:
            reasoning = "\n\n".join(filter(None, (message.reasoning for message in run)))
            calls = tuple(call for message in run for call in message.calls)
            run = [Message(role, _join(*(message.parts for message in run)), reasoning, calls)]
        merged += run
    return merged


def reasoning_in_text(draft: Draft, format: Format) -> Draft:
    def inline(message: Message) -> Message:
        block = written(format.write_reasoning(message.reasoning)) or message.reasoning + "\n\n"
        return replace(message, parts=_join([block], message.parts, between=""), reasoning="")

    return draft.having(inline(message) if message.reasoning else message for message in draft.messages)


def _content_as_text(draft: Draft, format: Format) -> Draft:
    return replace(draft, content_as=str)


def _content_as_lists(draft: Draft, format: Format) -> Draft:
    return replace(draft, content_as=list)


def _one_call_a_turn(draft: Draft, format: Format) -> Draft:
    """Parallel calls in a row, each followed by its result."""
    messages: list[Message] = []
    waiting: list[PastCall] = []
    for message in draft.messages:
        while waiting and not (message.role == "tool" and messages[-1].calls):
            messages.append(Message("assistant", calls=(waiting.pop(0),)))
        messages.append(replace(message, calls=message.calls[:1]))
        waiting += message.calls[1:]
    return draft.having([*messages, *(Message("assistant", calls=(call,)) for call in waiting)])


def _text_before_calls(draft: Draft, format: Format) -> Draft:
    messages: list[Message] = []
    for message in draft.messages:
        apart = message.calls and message.parts
        messages += [Message("assistant", message.parts), replace(message, parts=())] if apart else [message]
    return draft.having(messages)


def _calls_in_text(message: Message, format: Format) -> Message:
    if not message.calls:
        return message
    *earlier, last = message.parts or ("",)
    if isinstance(last, Placeholder):
        earlier, last = [*earlier, last], ""
    return replace(message, parts=(*earlier, written(format.write_turn(last, message.calls))), calls=())


def _write_malformed_calls(draft: Draft, format: Format) -> Draft:
    return draft.having(
        _calls_in_text(message, format) if any(isinstance(call.arguments, str) for call in message.calls) else message
        for message in draft.messages
    )


def _write_calls(draft: Draft, format: Format) -> Draft:
    return draft.having(_calls_in_text(message, format) for message in draft.messages)


def _arguments_as_json(draft: Draft, format: Format) -> Draft:
    def serialized(call: PastCall) -> PastCall:
        if isinstance(call.arguments, str):
            return call
        return replace(call, arguments=json.dumps(call.arguments, ensure_ascii=False))

    return draft.having(replace(message, calls=tuple(map(serialized, message.calls))) for message in draft.messages)


def _write_results(draft: Draft, format: Format) -> Draft:
    def result(message: Message) -> Message:
        pictures = [part for part in message.parts if isinstance(part, Placeholder)]
        text = "\n".join(part for part in message.parts if not isinstance(part, Placeholder))
        return Message("user", (written(format.write_result(text, message.name, message.call_id)), *pictures))

    if not any(message.role == "tool" for message in draft.messages):
        return draft
    return draft.having(_merged((result(m) if m.role == "tool" else m for m in draft.messages), "user"))


def _write_tools(draft: Draft, format: Format) -> Draft:
    if not draft.tools:
        return draft
    listing, (first, *rest) = [written(format.write_tools(draft.tools))], draft.messages
    if first.role != "system":
        first, rest = Message("system"), [first, *rest]
    return replace(draft, messages=(replace(first, parts=_join(first.parts, listing)), *rest), tools=())


def _system_as_user(messages: Sequence[Message]) -> Sequence[Message]:
    if not any(message.role == "system" for message in messages):
        return messages
    return _merged((replace(m, role="user") if m.role == "system" else m for m in messages), "user")


def _one_system_turn(draft: Draft, format: Format) -> Draft:
    """Later system turns stay where they are, as the user's, so that the prompt before them does not change."""
    first, *rest = _merged(draft.messages, "system")
    return draft.having([first, *_system_as_user(rest)])


def _no_system_turn(draft: Draft, format: Format) -> Draft:
    return draft.having(_system_as_user(draft.messages))


def _alternate(draft: Draft, format: Format) -> Draft:
    messages = _merged(_merged(draft.messages, "user"), "assistant")
    start = int(messages[0].role == "system")
    if start == len(messages) or messages[start].role != "user":
        messages.insert(start, Message("user"))
    return draft.having(messages)


Repair = Callable[[Draft, "Format"], Draft]

# In the order in which they apply; among those that mend as much, the earlier is chosen.
REPAIRS: tuple[Repair, ...] = (
    _content_as_lists,
    _content_as_text,
    _one_call_a_turn,
    _text_before_calls,
    _write_malformed_calls,
    _arguments_as_json,
    _write_calls,
    _write_results,
    _write_tools,
    _one_system_turn,
    _no_system_turn,
    _alternate,
)
# What any template can write: user and assistant turns of plain text.
PLAINEST = frozenset[Repair]({_write_calls, _write_results, _write_tools, _no_system_turn, _alternate})


def repaired(draft: Draft, repairs: frozenset[Repair], format: Format) -> Draft:
    if _write_calls in repairs:
        repairs -= {_arguments_as_json}  # the format's writer takes text for a malformed call
    for repair in REPAIRS:
        if repair in repairs:
            draft = repair(draft, format)
    return draft
