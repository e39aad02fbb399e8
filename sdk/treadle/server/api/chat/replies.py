"""From a reply to a chat completion, and from updates to its chunks."""

import time
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from treadle.cores import Logprob, Update
from treadle.server.api.common.blocks import arguments_text
from treadle.server.api.common.replies import completion_usage, data_event, error_event, logprob_entry, notices
from treadle.server.api.common.tools import CustomInputDecoder, Toolset
from treadle.server.encoding import compact, new_id
from treadle.server.http.errors import HttpError
from treadle.types.reply import Reply
from treadle.types.request import Request
from treadle_types.events import Event, ToolCall


def completion(model: str, request: Request, tools: Toolset, reply: Reply) -> dict[str, Any]:
    choices = [
        {
            "index": index,
            "message": _message(choice, tools),
            "logprobs": _logprobs(choice.logprobs) if "logprobs" in request.sampling else None,
            "finish_reason": choice.finish_reason,
        }
        for index, choice in enumerate(reply.choices)
    ]
    envelope = _envelope("chat.completion", model)
    return {**envelope, "choices": choices, "usage": completion_usage(reply.usage), **notices(reply)}


class ChunkWriter:
    """Writes a chat completion's chunks. They are joined from prepared text, as there is one for every token."""

    def __init__(self, model: str, request: Request, tools: Toolset, with_usage: bool) -> None:
        envelope = _envelope("chat.completion.chunk", model)
        self._envelope, self._tools, self._with_usage = envelope, tools, with_usage
        opening = "data: " + compact(envelope | ({"usage": None} if with_usage else {}))[:-1]
        count = request.sampling.get("n", 1)
        self._openings = [f'{opening},"choices":[{{"index":{index},"delta":' for index in range(count)]
        # Each choice's calls by id: their index, and the reader of a custom one's input.
        self._calls: list[dict[str, tuple[int, CustomInputDecoder | None]]] = [{} for _ in range(count)]

    def begin(self) -> str:
        return "".join(self._chunk(index, '{"role":"assistant"}') for index in range(len(self._openings)))

    def update(self, update: Update) -> str:
        index, text = update.index, ""
        logprobs = compact(_logprobs(update.logprobs)) if update.logprobs else "null"
        for event in update.events:
            if delta := self._delta(event, index):
                text += self._chunk(index, delta, logprobs)
                logprobs = "null"
        if logprobs != "null":  # of tokens that have no text, or whose text is held back
            text += self._chunk(index, "{}", logprobs)
        if end := update.end:
            members = f',"notices":{compact(list(end.notices))}' if end.notices else ""
            text += self._chunk(index, "{}", finish_reason=quoted(end.finish_reason), members=members)
        return text

    def end(self, reply: Reply) -> str:
        usage = {**self._envelope, "choices": [], "usage": completion_usage(reply.usage)}
        return (data_event(usage) if self._with_usage else "") + "data: [DONE]\n\n"

    def fail(self, refusal: HttpError) -> str:
        return error_event(refusal)

    def _chunk(
        self, index: int, delta: str, logprobs: str = "null", finish_reason: str = "null", members: str = ""
    ) -> str:
        return f'{self._openings[index]}{delta},"logprobs":{logprobs},"finish_reason":{finish_reason}}}]{members}}}\n\n'

    def _delta(self, event: Event, index: int) -> str | None:
        if event.type == "text":
            return f'{{"content":{quoted(event.text)}}}'
        if event.type == "reasoning":
            return f'{{"reasoning":{(text := quoted(event.text))},"reasoning_content":{text}}}'
        if event.type == "tool_call_delta":
            return self._call_delta(index, event.id, event.name, event.text)
        if event.type == "tool_call":
            self._tools.check(call := event.call)
            if call.id not in self._calls[index]:
                return self._call_delta(index, call.id, call.name, arguments_text(call))
        return None

    def _call_delta(self, index: int, call_id: str, name: str, piece: str) -> str:
        calls = self._calls[index]
        if is_new := call_id not in calls:
            calls[call_id] = len(calls), CustomInputDecoder() if self._tools.info(name).custom else None
        call_index, custom = calls[call_id]
        piece = custom.feed(piece) if custom else piece
        if is_new:
            return compact({"tool_calls": [{"index": call_index, **_call(call_id, name, piece, bool(custom))}]})
        member = '"custom":{"input"' if custom else '"function":{"arguments"'
        return f'{{"tool_calls":[{{"index":{call_index},{member}:{quoted(piece)}}}}}]}}'


def _envelope(kind: str, model: str) -> dict[str, Any]:
    return {"id": new_id("chatcmpl-"), "object": kind, "created": int(time.time()), "model": model}


def _message(reply: Reply, tools: Toolset) -> dict[str, Any]:
    content = reply.text or (None if reply.tool_calls else "")
    message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
    if reply.reasoning:
        message["reasoning"] = message["reasoning_content"] = reply.reasoning  # clients read one or the other
    if reply.tool_calls:
        written = zip(reply.tool_calls, reply.arguments_json, strict=True)
        message["tool_calls"] = [_complete_call(call, arguments, tools) for call, arguments in written]
    return message


def _complete_call(call: ToolCall, arguments: str, tools: Toolset) -> dict[str, Any]:
    tools.check(call)
    custom = tools.info(call.name).custom
    return _call(call.id, call.name, call.arguments["input"] if custom else arguments, custom)


def _call(call_id: str, name: str, text: str, custom: bool) -> dict[str, Any]:
    kind, member = ("custom", "input") if custom else ("function", "arguments")
    return {"id": call_id, "type": kind, kind: {"name": name, member: text}}


def _logprobs(tokens: Sequence[Logprob]) -> dict[str, Any]:
    return {"content": list(map(logprob_entry, tokens)), "refusal": None}
