"""A stand-in for a model, for testing programs that use Treadle."""

import json
import re
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from treadle.types.job import End, FinishReason, Info, Job, Logprob, Update
from treadle.types.request import Request
from treadle_types.errors import ModelError
from treadle_types.events import Event, TextEvent, ToolCall, ToolCallDeltaEvent, ToolCallEvent

__all__ = ["Scripted"]

_WORD = re.compile(r"\s*\w+|\s*[^\w\s]+|\s+")  # what counts as a token


class Scripted:
    """A stand-in for a model, which gives prepared replies. Pass it to `LLM` or `AsyncLLM` as the `model`.

    Validation, retries, streaming, `max_tokens` (a word is a token), `stop` and the agent loop run as with a model. A
    call after the script has run out raises `ModelError`.

    Args:
        script: An item for each reply, in order: text, an object (sent as JSON), a `ToolCall`, a list of them (parallel
            calls, perhaps after text), or an exception to raise.

    Attributes:
        requests: What the model was asked so far. Each has `messages`, `tools`, `tool_choice` and `sampling`.
    """

    info = Info("scripted", "cpu", None, fallback=False, model="scripted", max_context=2**31 - 1, format=None)
    identity = "scripted"

    def __init__(self, script: Iterable[Any]) -> None:
        self.requests: list[Request] = []
        self._script = deque([script] if isinstance(script, str) else script)
        self._lock = threading.Lock()

    def submit(self, request: Request) -> Job:
        """Answer a request with the next items of the script. `LLM` calls this.

        Args:
            request: The checked request, which is added to `requests`.

        Returns:
            A finished job that holds the reply or the error.
        """
        job, count = Job(), request.sampling.get("n", 1)
        with self._lock:
            self.requests.append(request)
            exhausted = ModelError(f"the script has no reply left for request {len(self.requests)}")
            items = [self._script.popleft() if self._script else exhausted for _ in range(count)]
        for item in items:
            if isinstance(item, BaseException) or (isinstance(item, type) and issubclass(item, BaseException)):
                job.fail(item if isinstance(item, BaseException) else item("a scripted error"))
                return job
        admitted = Update(0, prompt_tokens=len(_prompt_tokens(request)))
        updates = [admitted, *(update for index, item in enumerate(items) for update in _updates(request, item, index))]
        for update in updates:
            job.put(update, last=update is updates[-1])
        return job

    def prompt_tokens(self, request: Request) -> list[int]:
        """Tokenize a request's text, with a token for each word.

        Args:
            request: The checked request.

        Returns:
            The token ids.
        """
        return _prompt_tokens(request)

    def close(self) -> None:
        """Do nothing, since there is nothing to free."""


def _updates(request: Request, item: Any, index: int) -> Iterator[Update]:
    reason: FinishReason = "stop"
    item, stop = _cut_at_stop(item, request.sampling.get("stop", ()))
    tokens_left = request.sampling.get("max_tokens", float("inf"))
    for event in _events(item, sum(len(turn.calls) for turn in request.turns)):
        if isinstance(event, ToolCallEvent):
            reason = "tool_calls"
            yield Update(index, [event])
            continue
        if (tokens_left := tokens_left - 1) < 0:
            reason = "length"
            break
        assert isinstance(event, TextEvent | ToolCallDeltaEvent)
        token_bytes = event.text.encode(errors="replace")
        token = Logprob(event.text, 0.0, _token_id(event.text), token_bytes)
        yield Update(index, [event], [token.token_id], [token] if "logprobs" in request.sampling else [])
    yield Update(index, end=End(reason, len(_prompt_tokens(request)), stop=stop if reason == "stop" else None))


def _prompt_tokens(request: Request) -> list[int]:
    texts = [part for turn in request.turns for part in turn.parts if isinstance(part, str)]
    prompt = request.prompt if isinstance(request.prompt, str | tuple) else " ".join(texts)
    return list(map(_token_id, _WORD.findall(prompt)) if isinstance(prompt, str) else prompt)


def _token_id(word: str) -> int:
    return zlib.crc32(word.encode(errors="replace")) >> 16


def _cut_at_stop(item: Any, stops: Iterable[str]) -> tuple[Any, str | None]:
    """Text up to the first stop string, and that string."""
    found = [(item.find(stop), stop) for stop in stops if isinstance(item, str) and stop in item]
    position, stop = min(found, default=(0, None))
    return (item[:position] if found else item), stop


def _events(item: Any, calls_so_far: int) -> Iterator[Event]:
    has_calls = isinstance(item, list | tuple) and any(isinstance(part, ToolCall) for part in item)
    for part in item if has_calls else [item]:
        if isinstance(part, ToolCall):
            calls_so_far += 1
            arguments = _as_json(part.arguments)
            call = replace(part, arguments=json.loads(arguments), id=part.id or f"call_{calls_so_far}")
            yield from (ToolCallDeltaEvent(call.id, call.name, word) for word in _WORD.findall(arguments))
            yield ToolCallEvent(call)
        else:
            yield from map(TextEvent, _WORD.findall(part if isinstance(part, str) else _as_json(part)))


def _as_json(value: Any) -> str:
    return json.dumps(to_jsonable_python(value, by_alias=True), ensure_ascii=False)
