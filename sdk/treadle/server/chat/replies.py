"""From a reply to a chat completion, and from updates to its chunks."""

import json
import secrets
import time
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from treadle.core import Logprob, Update, Usage
from treadle.reply import Reply
from treadle.request import Request
from treadle.server.errors import Refusal, openai_error
from treadle_types.events import Event, ToolCall

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold

_compact = json.JSONEncoder(separators=(",", ":")).encode


def completion(model: str, request: Request, reply: Reply) -> dict[str, Any]:
    choices = [
        {
            "index": index,
            "message": _message(choice),
            "logprobs": _logprobs(choice.logprobs) if "logprobs" in request.sampling else None,
            "finish_reason": choice.finish_reason,
        }
        for index, choice in enumerate(reply.choices)
    ]
    return {**_envelope("chat.completion", model), "choices": choices, "usage": _usage(reply.usage)}


class ChunkWriter:
    """Chunks are joined from ready-made text, because one is written for every token."""

    def __init__(self, model: str, request: Request, with_usage: bool) -> None:
        envelope = _envelope("chat.completion.chunk", model)
        self._envelope = envelope
        opening = "data: " + _compact(envelope | ({"usage": None} if with_usage else {}))[:-1]
        count = request.sampling.get("n", 1)
        self._openings = [f'{opening},"choices":[{{"index":{index},"delta":' for index in range(count)]
        self._calls: list[dict[str, int]] = [{} for _ in range(count)]  # each choice's call ids, and their indices
        self._with_usage = with_usage

    def begin(self) -> str:
        return "".join(self._chunk(index, '{"role":"assistant"}') for index in range(len(self._openings)))

    def update(self, update: Update) -> str:
        index, text = update.index, ""
        logprobs = _compact(_logprobs(update.logprobs)) if update.logprobs else "null"
        for event in update.events:
            if delta := self._delta(event, self._calls[index]):
                text += self._chunk(index, delta, logprobs)
                logprobs = "null"
        if logprobs != "null":  # of tokens that have no text, or whose text is held back
            text += self._chunk(index, "{}", logprobs)
        if update.end:
            text += self._chunk(index, "{}", finish_reason=quoted(update.end.finish_reason))
        return text

    def end(self, reply: Reply) -> str:
        usage = {**self._envelope, "choices": [], "usage": _usage(reply.usage)}
        return (f"data: {_compact(usage)}\n\n" if self._with_usage else "") + "data: [DONE]\n\n"

    def fail(self, refusal: Refusal) -> str:
        return f"data: {_compact(openai_error(refusal))}\n\n"

    def _chunk(self, index: int, delta: str, logprobs: str = "null", finish_reason: str = "null") -> str:
        return f'{self._openings[index]}{delta},"logprobs":{logprobs},"finish_reason":{finish_reason}}}]}}\n\n'

    def _delta(self, event: Event, calls: dict[str, int]) -> str | None:
        if event.type == "text":
            return f'{{"content":{quoted(event.text)}}}'
        if event.type == "reasoning":
            return f'{{"reasoning":{(text := quoted(event.text))},"reasoning_content":{text}}}'
        if event.type == "tool_call_delta" and event.id in calls:
            return f'{{"tool_calls":[{{"index":{calls[event.id]},"function":{{"arguments":{quoted(event.text)}}}}}]}}'
        if event.type == "tool_call_delta":
            call = _call(event.id, event.name, event.text)
        elif event.type == "tool_call" and event.call.id not in calls:
            call = _whole_call(event.call)
        else:
            return None
        return _compact({"tool_calls": [{"index": calls.setdefault(call["id"], len(calls)), **call}]})


def _envelope(kind: str, model: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def _message(reply: Reply) -> dict[str, Any]:
    content = reply.text or (None if reply.tool_calls else "")
    message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
    if reply.reasoning:
        message["reasoning"] = message["reasoning_content"] = reply.reasoning  # clients read one or the other
    if reply.tool_calls:
        message["tool_calls"] = [_whole_call(call) for call in reply.tool_calls]
    return message


def _whole_call(call: ToolCall) -> dict[str, Any]:
    return _call(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))


def _call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _logprobs(tokens: Sequence[Logprob]) -> dict[str, Any]:
    def entry(token: Logprob) -> dict[str, Any]:
        return {"token": token.token, "logprob": max(LEAST_LOGPROB, token.logprob), "bytes": list(token.token_bytes)}

    content = [{**entry(token), "top_logprobs": [entry(other) for other in token.top]} for token in tokens]
    return {"content": content, "refusal": None}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
