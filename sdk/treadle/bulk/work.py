"""What a bulk job does with each input."""

from collections.abc import Callable, Mapping
from dataclasses import astuple
from typing import Any, Protocol

from treadle.concurrency.flow import Task
from treadle.intake import with_input
from treadle.structured.answer import answer
from treadle.types.job import Core, End, Logprob, Usage
from treadle.types.reply import Reply, ReplyBuilder, merge_choices
from treadle.types.request import Request
from treadle_types.events import ToolCall


class BulkWork(Protocol):
    """The steps that `Mapper` takes for each input. `ChatWork` and `ExtractionWork` implement it."""

    @property
    def identity(self) -> str:
        """Identifies the models, for a checkpoint's keys."""

    @property
    def check(self) -> Callable[[], object] | None:
        """A function that raises for a mistake in the whole job, such as a bad schema. It may block."""

    def request(self, input: Any, /) -> Request:
        """Check one input, and build its request."""

    def for_key(self, request: Request, /) -> Request:
        """Add to a request everything else that decides its reply, for a checkpoint's key."""

    def run(self, request: Request) -> Task[Reply]:
        """Answer one request."""

    def to_checkpoint(self, reply: Reply) -> dict[str, Any]:
        """Convert a reply to JSON data for a checkpoint."""

    def from_checkpoint(self, request: Request, stored: Mapping[str, Any]) -> Reply | None:
        """Rebuild a reply from a checkpoint's data. None means that the input must run again."""


class ChatWork:
    """Answers each input as `chat` does."""

    def __init__(self, core: Core, settings: Request, retries: int) -> None:
        self._core, self._settings, self._retries = core, settings, retries
        self.check = settings.shape.reader if settings.shape else None

    @property
    def identity(self) -> str:
        return self._core.identity

    def request(self, input: Any) -> Request:
        return with_input(self._settings, input)

    def for_key(self, request: Request) -> Request:
        return request

    def run(self, request: Request) -> Task[Reply]:
        reply = yield from answer(self._core, request, self._retries)
        if reply.error and request.shape:
            raise reply.error
        return reply

    def to_checkpoint(self, reply: Reply) -> dict[str, Any]:
        return {"usage": astuple(reply.usage), "choices": [_choice_to_json(choice) for choice in reply.choices]}

    def from_checkpoint(self, request: Request, stored: Mapping[str, Any]) -> Reply | None:
        """Returns None if the request's validators no longer accept the reply."""
        usage = Usage(*stored["usage"])
        choices: list[Reply] = [Reply(request, _choice_from_json(choice, usage)) for choice in stored["choices"]]
        return None if request.shape and choices[0].error else merge_choices(choices, usage)


def _choice_to_json(reply: Reply) -> dict[str, Any]:
    written = {call.id: [call.written] for call in reply._turns[-1].calls if call.written}
    optional = {"notices": reply.notices, "written_arguments": written}
    return {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": [[call.name, call.arguments, call.id] for call in reply.tool_calls],
        "finish_reason": reply.finish_reason,
        "token_ids": reply.token_ids,
        "logprobs": [_logprob_to_json(entry) for entry in reply.logprobs],
        "certainty": reply._end.certainty,
        "enforced": reply._end.enforced,
    } | {name: value for name, value in optional.items() if value}


def _choice_from_json(record: dict[str, Any], usage: Usage) -> ReplyBuilder:
    known = {name: record[name] for name in ("finish_reason", "certainty", "enforced", "notices") if name in record}
    end = End(prompt_tokens=usage.prompt_tokens, cached_tokens=usage.cached_tokens, **known)
    calls = [ToolCall(*call) for call in record["tool_calls"]]
    logprobs = [_logprob_from_json(*entry) for entry in record["logprobs"]]
    written = record.get("written_arguments", {})
    return ReplyBuilder([record["text"]], [record["reasoning"]], calls, record["token_ids"], logprobs, end, written)


def _logprob_to_json(entry: Logprob) -> list[Any]:
    top = [_logprob_to_json(other) for other in entry.top]
    return [entry.token, entry.logprob, entry.token_id, entry.token_bytes.hex(), top]


def _logprob_from_json(token: str, logprob: float, token_id: int, hex_bytes: str, top: list[Any]) -> Logprob:
    return Logprob(
        token, logprob, token_id, bytes.fromhex(hex_bytes), [_logprob_from_json(*entry) for entry in top] or ()
    )
