"""From a reply to a message, and from updates to its events."""

from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from treadle.cores import Update, Usage
from treadle.server.api.common.blocks import BlockWriter, ContentBlock, blocks_of, encode_reasoning
from treadle.server.api.common.replies import named_event, notices
from treadle.server.api.messages.body import MessagesBody
from treadle.server.encoding import compact, new_id
from treadle.server.http.errors import HttpError, anthropic_error
from treadle.types.reply import Reply

_DELTAS = {
    "text": '"type":"text_delta","text"',
    "reasoning": '"type":"thinking_delta","thinking"',
    "call": '"type":"input_json_delta","partial_json"',
}


def message(model: str, body: MessagesBody, reply: Reply) -> str:
    """A complete message, as JSON text."""
    members = _empty(model, reply.usage) | _stop(body, reply) | notices(reply)
    del members["content"]
    return _with_json(members, "content", f"[{','.join(_content_json(block, body) for block in blocks_of(reply))}]")


def prefill_message(model: str, reply: Reply) -> dict[str, Any]:
    """The empty message for `max_tokens: 0`, which only fills the prefix cache."""
    return _empty(model, reply.usage) | {"stop_reason": "max_tokens"}


def threads_unsupported(request_id: str) -> dict[str, Any]:
    """The error for `thread`. Given its details, the client's tool runner falls back to whole conversations."""
    error = anthropic_error(HttpError(400, "thread is not supported; send the whole conversation"))
    error["error"]["details"] = {"error_code": "thread_unsupported_request"}
    return error | {"request_id": request_id}


def ping() -> str:
    return named_event("ping")


class MessageEventWriter(BlockWriter):
    def __init__(self, model: str, body: MessagesBody) -> None:
        super().__init__()
        self._model, self._body = model, body
        self._prompt_tokens = 0

    def begin(self) -> str:
        """The opening events. Cached tokens are known only at the end, whose usage replaces this one."""
        return named_event("message_start", message=_empty(self._model, Usage(self._prompt_tokens))) + ping()

    def update(self, update: Update) -> str:
        self._prompt_tokens += update.prompt_tokens
        return super().update(update)

    def on_open(self, block: ContentBlock) -> str:
        return named_event("content_block_start", index=len(self.blocks) - 1, content_block=_content(block, self._body))

    def on_delta(self, block: ContentBlock, piece: str) -> str:
        if block.kind == "reasoning" and not self._body.shows_thinking:
            return ""
        return self._delta(_DELTAS[block.kind], piece)

    def on_close(self, block: ContentBlock) -> str:
        stop = named_event("content_block_stop", index=len(self.blocks) - 1)
        if block.kind != "reasoning":
            return stop
        return self._delta('"type":"signature_delta","signature"', encode_reasoning(block.text)) + stop

    def end(self, reply: Reply) -> str:
        last = named_event("message_delta", delta=_stop(self._body, reply), usage=_usage(reply.usage), **notices(reply))
        return self.close() + last + named_event("message_stop")

    def fail(self, refusal: HttpError) -> str:
        return named_event("error", error=anthropic_error(refusal)["error"])

    def _delta(self, opening: str, piece: str) -> str:
        members = f'"index":{len(self.blocks) - 1},"delta":{{{opening}:{quoted(piece)}}}'
        return f'event: content_block_delta\ndata: {{"type":"content_block_delta",{members}}}\n\n'


def _empty(model: str, usage: Usage) -> dict[str, Any]:
    named = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
    return named | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}


def _content(block: ContentBlock, body: MessagesBody) -> dict[str, Any]:
    text = block.text
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {
            "type": "thinking",
            "thinking": text if body.shows_thinking else "",
            "signature": text and encode_reasoning(text),
        }
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": {}}


def _content_json(block: ContentBlock, body: MessagesBody) -> str:
    """A call's input is the text that the model wrote, since parsing it would round long decimals to floats."""
    content = _content(block, body)
    if block.kind != "call":
        return compact(content)
    del content["input"]
    return _with_json(content, "input", block.text or "{}")


def _with_json(members: dict[str, Any], name: str, value_json: str) -> str:
    """An object as JSON text, with one more member whose value is JSON text already."""
    return f'{compact(members)[:-1]},"{name}":{value_json}}}'


def _stop(body: MessagesBody, reply: Reply) -> dict[str, Any]:
    sequence = reply._end.stop if reply.finish_reason == "stop" else None
    if reply.finish_reason == "length":
        at_limit = len(reply.token_ids) >= body.max_tokens
        reason = "max_tokens" if at_limit else "model_context_window_exceeded"
    else:
        reason = "tool_use" if reply.finish_reason == "tool_calls" else "stop_sequence" if sequence else "end_turn"
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(usage: Usage) -> dict[str, Any]:
    """Anthropic's usage, in which the three counts of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
