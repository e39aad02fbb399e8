"""`Reply`, and the builder that collects a stream's updates into one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic

from typing_extensions import TypeVar

from treadle.types.confidence import confidence
from treadle.types.job import End, FinishReason, Logprob, Update, Usage
from treadle.types.options import Message
from treadle.types.request import PastCall, Request, Turn, to_messages
from treadle_types.errors import OutputError
from treadle_types.events import ToolCall

T = TypeVar("T", covariant=True, default=Any)


@dataclass(slots=True)
class ReplyBuilder:
    """Collects the updates of one choice."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    end: End | None = None
    written_arguments: dict[str, list[str]] = field(default_factory=dict)  # the pieces of each call's JSON, by its id

    def add(self, update: Update) -> None:
        for event in update.events:
            if event.type == "text":
                self.text.append(event.text)
            elif event.type == "reasoning":
                self.reasoning.append(event.text)
            elif event.type == "tool_call_delta":
                self.written_arguments.setdefault(event.id, []).append(event.text)
            elif event.type == "tool_call":
                self.calls.append(event.call)
        self.token_ids += update.token_ids
        self.logprobs += update.logprobs
        self.end = update.end

    @property
    def usage(self) -> Usage:
        assert self.end
        return Usage(self.end.prompt_tokens, len(self.token_ids), self.end.cached_tokens, self.end.reasoning_tokens)


class Reply(Generic[T]):
    """What a model answered. `T` is the type of `parsed`, and `str(reply)` is `text`.

    Calls return replies; programs do not construct them.

    Attributes:
        text: The answer, without reasoning or tool calls.
        reasoning: What the model thought before it answered.
        tool_calls: The `ToolCall`s that the model made.
        arguments_json: Each tool call's arguments as JSON text, with every digit that the model wrote.
        finish_reason: "stop", "length" or "tool_calls".
        error: None, or the `OutputError` of an invalid or cut-off answer.
        usage: `prompt_tokens`, `completion_tokens`, `cached_tokens`, `reasoning_tokens` and `total_tokens`, for all
            choices and retries.
        step_usage: After an agent loop, the usage of each step. `usage` is then the last step's.
        token_ids: The generated tokens.
        logprobs: If asked for, each generated token's `token`, `logprob`, `top`, `token_id` and `token_bytes`.
        prompt_logprobs: If asked for, a log-probability for each prompt token after the first.
        notices: What the model was not shown of the media, such as a soundtrack.
    """

    def __init__(self, request: Request, builder: ReplyBuilder) -> None:
        assert builder.end
        self.text = "".join(builder.text)
        self.reasoning = "".join(builder.reasoning)
        self.tool_calls = builder.calls
        self.finish_reason: FinishReason = builder.end.finish_reason
        self.usage = builder.usage
        self.step_usage: list[Usage] = []
        self.token_ids = builder.token_ids
        self.logprobs = builder.logprobs
        self.prompt_logprobs = list(builder.end.prompt_logprobs or ())
        self.notices = list(builder.end.notices)
        self.error: OutputError | None = None
        self._other_choices: Sequence[Reply[T]] = ()
        self._end = builder.end
        self._is_json = None if request.shape is None else request.shape.is_json
        self._value: Any = self.text
        written = {id: "".join(pieces) for id, pieces in builder.written_arguments.items()}
        calls = tuple(
            PastCall(call.id, call.name, call.arguments, written.get(call.id, "")) for call in self.tool_calls
        )
        self.arguments_json = [call.arguments_json for call in calls]
        answer = Turn("assistant", (self.text,) if self.text or not calls else (), self.reasoning, calls)
        self._turns = _with_answer(request, answer)

        if self.finish_reason == "length":
            message = (
                f"the answer was cut off after {len(self.token_ids)} tokens; raise max_tokens or shorten the prompt"
            )
            self.error = OutputError(message, self.text)
        elif request.shape and not self.tool_calls and (self._is_json or not builder.end.enforced):
            read = request.shape.reader()
            try:
                self._value = read(self.text)
            except ValueError as complaint:
                self.error = OutputError(f"the answer is invalid: {complaint}", self.text)

    @property
    def parsed(self) -> T:
        """The answer as a value.

        Returns:
            A value that is valid under the schema. With no schema, the text.

        Raises:
            OutputError: The answer is invalid or cut off, or the model called tools instead.
        """
        if self.error:
            raise OutputError(str(self.error), self.text)
        if self.tool_calls:
            names = ", ".join(call.name for call in self.tool_calls)
            raise OutputError(f"there is no answer yet: the model called {names}", self.text)
        value: T = self._value
        return value

    @cached_property
    def confidence(self) -> dict[str, float]:
        """How sure the model was of each value.

        Returns:
            A probability for each leaf of `parsed`, by JSON Pointer. A regex, choice or grammar has one entry, "". It
                is empty when there is no schema or no valid answer.
        """
        if self._is_json is None or self.error or self.tool_calls:
            return {}
        return confidence(self.text, self._end.certainty, self._is_json)

    @property
    def has_probabilities(self) -> bool:
        """Whether `confidence` was measured. A scripted model's is always 1."""
        return bool(self._end.certainty)

    @cached_property
    def messages(self) -> list[Message]:
        """The conversation so far, this reply included. Append a message to it to continue.

        Returns:
            OpenAI-style messages as JSON data, without `system=` or schema instructions. Files are data URLs of the
                bytes that the model saw.

        Raises:
            MediaError: A file that the reply kept no copy of has changed or gone.
        """
        return to_messages(self._turns)

    @property
    def choices(self) -> list[Reply[T]]:
        """The `n` replies to the request, this one first."""
        return [self, *self._other_choices]

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        calls = f", tool_calls={self.tool_calls!r}" if self.tool_calls else ""
        return f"Reply(text={self.text!r}{calls}, finish_reason={self.finish_reason!r})"


def _with_answer(request: Request, answer: Turn) -> Sequence[Turn]:
    """The request's turns followed by the answer, which is merged into a message that it continues."""
    turns = request.turns[request.system_turns :]
    if not turns:
        return (Turn("user", (request.prompt,)), answer) if isinstance(request.prompt, str) else (answer,)
    if getattr(request.prompt, "continue_final_message", False):
        *turns, prefix = turns
        parts = (*prefix.parts, *answer.parts)
        joined = ("".join(map(str, parts)),) if all(isinstance(part, str) for part in parts) else parts
        answer = Turn("assistant", joined, prefix.reasoning + answer.reasoning, (*prefix.calls, *answer.calls))
    return (*turns, answer)


def merge_choices(choices: Sequence[Reply[T]], usage: Usage) -> Reply[T]:
    """The first choice, holding the others and the usage of them all."""
    first, *first._other_choices = choices
    first.usage = usage
    return first
