"""The one request type. The SDK, the command and each HTTP protocol all build this."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any, Literal

from treadle.types.media import as_part
from treadle_types.grammar import Json, Node
from treadle_types.media import Media


@dataclass(frozen=True, slots=True)
class PastCall:
    """A tool call in the history. Arguments that were not a JSON object stay as text."""

    id: str
    name: str
    arguments: Mapping[str, Any] | str
    written: str = field(default="", compare=False, repr=False)  # the arguments as the model wrote them, if known

    @property
    def arguments_json(self) -> str:
        """The arguments as JSON text, with every digit that was written: a float holds only 15 or so."""
        if isinstance(self.arguments, str):
            return self.arguments
        text = json.dumps(self.arguments, ensure_ascii=False)
        with suppress(ValueError, RecursionError):
            is_current = json.loads(self.written) == self.arguments  # the caller may have changed them since
            if is_current and json.loads(self.written, parse_float=str) != json.loads(text, parse_float=str):
                return self.written
        return text


@dataclass(frozen=True, slots=True)
class Turn:
    """One message of a conversation, after validation."""

    role: Literal["system", "user", "assistant", "tool"]
    parts: Sequence[str | Media] = ()
    reasoning: str = ""
    calls: Sequence[PastCall] = ()
    call_id: str | None = None  # the call that a tool turn answers
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Conversation:
    """Everything that decides the prompt."""

    turns: Sequence[Turn]
    tools: Sequence[Mapping[str, Any]] = ()  # OpenAI function tools
    thinking: bool | None = None  # None is the model's own default
    reasoning_effort: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class AnswerFormat:
    """What an answer must look like."""

    node: Node  # the grammar that constrains sampling
    # Gives the function from an answer's text to its value, which raises ValueError with a message for the model.
    # It is made on first use, because checking a large schema is slow, and raises SchemaError for an unusable one.
    reader: Callable[[], Callable[[str], Any]]
    show: bool = True  # whether to describe the format in the prompt

    @property
    def is_json(self) -> bool:
        return isinstance(self.node, Json)


@dataclass(frozen=True, slots=True)
class Request:
    """A validated request to a chat model. `treadle.intake` builds it from a call's arguments."""

    prompt: Conversation | str | tuple[int, ...]  # text and token ids get no chat template
    sampling: Mapping[str, Any] = field(default_factory=dict)  # those keys of `Sampling` that were set, as checked
    shape: AnswerFormat | None = None
    tool_choice: str | Mapping[str, Any] = "auto"  # in OpenAI's form
    parallel_tool_calls: bool = True
    thinking_budget: int | None = None
    budget_is_a_hint: bool = False  # it stands for a `reasoning_effort`, and shrinks to leave room for the answer
    system_turns: int = 0  # how many leading turns came from `system=`, and so stay out of `Reply.messages`
    cache_scope: str = ""  # requests share cached work only within one scope
    priority: int = 0  # lower goes first
    prompt_embeddings: Any = None  # float32 [tokens, width]; `prompt` is then as many zeros
    cache_until: Event | None = None  # once it is set, no request is expected to begin as this one does

    @property
    def turns(self) -> Sequence[Turn]:
        return self.prompt.turns if isinstance(self.prompt, Conversation) else ()

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        return self.prompt.tools if isinstance(self.prompt, Conversation) else ()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The turns as OpenAI-style messages."""
        return to_messages(self.turns)

    @property
    def media(self) -> list[Media]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Media)]

    def with_turns(self, turns: Sequence[Turn], **changes: Any) -> "Request":
        """A copy with other turns. `changes` sets other fields of the `Conversation`."""
        assert isinstance(self.prompt, Conversation)
        return replace(self, prompt=replace(self.prompt, turns=tuple(turns), **changes))

    def with_media(self, convert: Callable[[Media], Media]) -> "Request":
        """The same request with `convert(item)` for each media item; for instance, to fetch URLs under a policy."""
        if not self.media:
            return self
        return self.with_turns(
            [replace(t, parts=tuple(p if isinstance(p, str) else convert(p) for p in t.parts)) for t in self.turns]
        )


def to_messages(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    """Turns as OpenAI-style messages: JSON data, from which `treadle.intake` reads the same turns again."""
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
    return {"type": "text", "text": part} if isinstance(part, str) else as_part(part)
