"""From a reply to a response, and from updates to its events."""

import json
import time
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from treadle.cores import Logprob, Update, Usage
from treadle.server.api.common.blocks import BlockWriter, ContentBlock, blocks_of, encode_reasoning
from treadle.server.api.common.replies import logprob_entry, notices
from treadle.server.api.common.tools import CustomInputDecoder
from treadle.server.api.responses.items import ID_PREFIXES
from treadle.server.api.responses.request import ParsedResponse
from treadle.server.encoding import compact, new_id
from treadle.server.http.errors import HttpError, openai_error
from treadle.structured.validation import is_json
from treadle.types.reply import Reply
from treadle_types.events import ToolCall


class ResponseBuilder:
    """Builds a response object, item by item."""

    def __init__(self, model: str, parsed: ParsedResponse) -> None:
        self.parsed = parsed
        self.items: list[dict[str, Any]] = []
        self.response: dict[str, Any] = {
            **{"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model},
            **{"status": "in_progress", "background": False, "error": None, "incomplete_details": None, "usage": None},
            **parsed.echoed,
            "output": self.items,
        }

    def complete(self, reply: Reply) -> dict[str, Any]:
        for call in reply.tool_calls:
            self.parsed.tools.check(call)
        blocks, logprobs = blocks_of(reply), reply.logprobs[reply.usage.reasoning_tokens :]
        if has_empty_answer(reply):
            blocks.append(ContentBlock("text"))
        for block in blocks:
            is_cut_off = reply.finish_reason == "length" and block is blocks[-1]
            self.items.append(self.completed_item(self.empty_item(block), block, is_cut_off, logprobs))
        return self.finished(reply)

    def empty_item(self, block: ContentBlock) -> dict[str, Any]:
        if block.kind == "reasoning":
            item: dict[str, Any] = {"type": "reasoning", "summary": [], "content": []}
        elif block.kind == "text":
            item = {"type": "message", "role": "assistant", "content": []}
        else:
            tool = self.parsed.tools.info(block.name)
            kind, member = ("custom_tool_call", "input") if tool.custom else ("function_call", "arguments")
            item = {"type": kind, member: "", "call_id": block.id, "name": tool.name}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
        return {"id": new_id(ID_PREFIXES[item["type"]]), **item, "status": "in_progress"}

    def completed_item(
        self, item: dict[str, Any], block: ContentBlock, is_cut_off: bool, logprobs: Sequence[Logprob]
    ) -> dict[str, Any]:
        text = block.text
        match item["type"]:
            case "reasoning":
                item = item | {"content": [{"type": "reasoning_text", "text": text}]}
                if self.parsed.summarizes:  # the reasoning is its own summary
                    item["summary"] = [{"type": "summary_text", "text": text}]
                if self.parsed.includes_encrypted:
                    item["encrypted_content"] = encode_reasoning(text)
            case "message":
                item = item | {"content": [text_part(text, logprobs)]}
            case "function_call":
                item, is_cut_off = item | {"arguments": text}, not is_json(text)
            case _:
                item, is_cut_off = item | {"input": CustomInputDecoder().feed(text)}, not is_json(text)
        return item | {"status": "incomplete" if is_cut_off else "completed"}

    def finished(self, reply: Reply) -> dict[str, Any]:
        if reply.finish_reason == "length" and not self.parsed.prewarms:
            self.response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self.response |= {"status": "completed", "completed_at": int(time.time())}
        self.response |= {"usage": usage_of(reply.usage), **notices(reply)}
        return self.response


class ResponseEventWriter(BlockWriter):
    """Writes a response's events. `last` gives the final one, so that the response can be stored before it is sent."""

    def __init__(self, builder: ResponseBuilder) -> None:
        super().__init__()
        self._builder, self._sequence_number, self._is_cut_off = builder, 0, False
        self._item: dict[str, Any] = {}
        self._item_members = ""  # the members that tell which item an event is about
        self._custom = CustomInputDecoder()
        self._logprobs: list[Logprob] = []  # of the open message
        self._unsent: list[Logprob] = []

    def begin(self) -> str:
        return self._snapshot("created") + self._snapshot("in_progress")

    def heartbeat(self) -> str:
        """An event to keep the stream alive. Agents time out between events, and ignore SSE comments."""
        return self._snapshot("in_progress")

    def update(self, update: Update) -> str:
        for event in update.events:
            if event.type == "tool_call":
                self._builder.parsed.tools.check(event.call)
        self._unsent += update.logprobs
        return super().update(update)

    def end(self, reply: Reply) -> str:
        text = self.write("text", "") if has_empty_answer(reply) else ""
        self._is_cut_off = reply.finish_reason == "length"
        text += self.close()
        self._builder.finished(reply)
        return text

    def last(self) -> str:
        return self._snapshot(self._builder.response["status"])

    def fail(self, refusal: HttpError) -> str:
        """The events of a failure. OpenAI's client types the error as flat, but raises only if it is also nested."""
        error = openai_error(refusal)["error"]
        code = refusal.code if refusal.code in ("context_length_exceeded", "rate_limit_exceeded") else None
        code = code or ("invalid_prompt" if refusal.status == 400 else "server_error")
        self._builder.response |= {"status": "failed", "error": {"code": code, "message": str(refusal)}}
        flat = {name: error[name] for name in ("code", "message", "param")}
        return self._event("error", _members(**flat, error=error)) + self.last()

    def on_open(self, block: ContentBlock) -> str:
        self._item = item = self._builder.empty_item(block)
        self._custom, self._logprobs, index = CustomInputDecoder(), [], len(self._builder.items)
        self._item_members = _members(item_id=item["id"], output_index=index)
        text = self._event("response.output_item.added", _members(output_index=index, item=item))
        if block.kind == "text":
            text += self._item_event("content_part.added", content_index=0, part=text_part("", ()))
        elif block.kind == "reasoning":
            text += self._item_event("content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""})
            if self._builder.parsed.summarizes:
                part = {"type": "summary_text", "text": ""}
                text += self._item_event("reasoning_summary_part.added", summary_index=0, part=part)
        return text

    def on_delta(self, block: ContentBlock, piece: str) -> str:
        tokens, self._unsent = self._unsent, []
        match self._item["type"]:
            case "message":
                self._logprobs += tokens
                logprobs = compact(list(map(logprob_entry, tokens))) if tokens else "[]"
                return self._delta("output_text", piece, f',"content_index":0,"logprobs":{logprobs}')
            case "reasoning":
                text = self._delta("reasoning_text", piece, ',"content_index":0')
                if self._builder.parsed.summarizes:
                    text += self._delta("reasoning_summary_text", piece, ',"summary_index":0')
                return text
            case "function_call":
                return self._delta("function_call_arguments", piece)
        return self._delta("custom_tool_call_input", piece) if (piece := self._custom.feed(piece)) else ""

    def on_close(self, block: ContentBlock) -> str:
        if block.kind == "call" and is_json(block.text):  # its own event may come only when the reply ends
            self._builder.parsed.tools.check(ToolCall(block.name, json.loads(block.text), block.id))
        item = self._builder.completed_item(self._item, block, self._is_cut_off, self._logprobs + self._unsent)
        if block.kind == "call":
            kind, member = ("function_call", "arguments") if "arguments" in item else ("custom_tool_call", "input")
            text = self._item_event(f"{kind}_{member}.done", name=item["name"], **{member: item[member]})
        else:
            (part,) = item["content"]
            members = {name: part[name] for name in ("text", "logprobs") if name in part}
            text = self._item_event(f"{part['type']}.done", content_index=0, **members)
            text += self._item_event("content_part.done", content_index=0, part=part)
            for summary in item.get("summary", ()):
                text += self._item_event("reasoning_summary_text.done", summary_index=0, text=summary["text"])
                text += self._item_event("reasoning_summary_part.done", summary_index=0, part=summary)
        text += self._event("response.output_item.done", _members(output_index=len(self._builder.items), item=item))
        self._builder.items.append(item)
        return text

    def _snapshot(self, kind: str) -> str:
        return self._event(f"response.{kind}", _members(response=self._builder.response))

    def _item_event(self, kind: str, **members: Any) -> str:
        return self._event(f"response.{kind}", f"{self._item_members},{_members(**members)}")

    def _delta(self, kind: str, piece: str, extra_members: str = "") -> str:
        return self._event(f"response.{kind}.delta", f'{self._item_members},"delta":{quoted(piece)}{extra_members}')

    def _event(self, kind: str, members: str) -> str:
        self._sequence_number += 1
        return f'event: {kind}\ndata: {{"type":"{kind}","sequence_number":{self._sequence_number - 1},{members}}}\n\n'


def has_empty_answer(reply: Reply) -> bool:
    """Whether to add an empty message: clients take a message as the sign that a turn is over."""
    return reply.finish_reason == "stop" and not reply.text


def text_part(text: str, logprobs: Sequence[Logprob]) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(map(logprob_entry, logprobs))}


def usage_of(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }


def _members(**members: Any) -> str:
    return compact(members)[1:-1]
