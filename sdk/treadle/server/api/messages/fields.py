"""From the body of a message to a `Request`."""

import json
from dataclasses import dataclass
from typing import Any

from treadle.cores import Info
from treadle.intake import chat_request
from treadle.server.api.common.fields import Fields
from treadle.server.api.common.length import check_message_count
from treadle.server.api.common.options import EXTRAS, read_constraint, thinking_allowed
from treadle.server.api.messages.content import blocks_in, referenced_tools, to_messages
from treadle.types.request import Request

# Bookkeeping and speed hints for Anthropic's own service. None of them can change an answer.
_WITHOUT_EFFECT = {"metadata", "service_tier", "inference_geo", "speed", "cache_control", "diagnostics"}
# Every prefix is cached, and arguments always stream.
_TOOL_HINTS = {"cache_control", "defer_loading", "eager_input_streaming"}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, slots=True)
class ParsedMessages:
    request: Request
    shows_thinking: bool


def read_message(fields: Fields, info: Info) -> ParsedMessages:
    check_message_count(fields.raw("messages"), info)
    messages, output, thinking = to_messages(fields), fields.inner("output_config"), fields.inner("thinking")
    directives, limit = [m for m in fields.each("messages") if m.raw("role") == "system"], fields.count("max_tokens", 0)
    efforts = [
        source.word("effort", _EFFORTS, "") for source in (output, *(m.inner("output_config") for m in directives))
    ]
    effort = next(filter(None, reversed(efforts)), None)
    options = fields.among(EXTRAS - {"stop"}) | read_constraint(fields) | _tool_choice(fields.inner("tool_choice"))
    options |= {"max_tokens": 1 if limit == 0 else limit, "stop": fields.get("stop_sequences", list)}
    options |= {"tools": _tools(fields, directives), "response_format": _format(fields, output)}
    options |= _thinking(thinking, effort, info, "chat_template_kwargs" in fields.given)
    shown = thinking.word("display", ("summarized", "omitted", "updates", "titles"), "summarized") != "omitted"
    _check_edits(fields.inner("context_management"))
    thinking.finish(["block_binding"])  # thinking is taken back from any model
    output.finish()
    fields.finish(_WITHOUT_EFFECT)
    prefilled = bool(messages) and messages[-1]["role"] == "assistant"
    return ParsedMessages(chat_request(messages, continue_final_message=prefilled, **options), shown)


def _thinking(thinking: Fields, effort: str | None, info: Info, template_may_decide: bool) -> dict[str, Any]:
    """In this protocol, a model does not think unless it is asked to."""
    if not thinking.given:
        return {} if template_may_decide else thinking_allowed(info, False, None)
    kind, budget = (
        thinking.word("type", ("enabled", "adaptive", "between_tools", "disabled")),
        thinking.count("budget_tokens", 1),
    )
    if kind == "disabled":
        return thinking_allowed(info, False, None)
    return thinking_allowed(info, budget or True, effort)


def _format(fields: Fields, output: Fields) -> dict[str, Any] | None:
    if "format" in output.given and "output_format" in fields.given:
        raise fields.wrong("output_format", "and output_config.format cannot be combined; give one")
    form = fields.inner("output_format") if "output_format" in fields.given else output.inner("format")
    if not form.given:
        return None
    shape = {"type": form.word("type", ["json_schema"]), "json_schema": {"schema": form.need("schema", dict)}}
    form.finish()
    return shape


def _tools(fields: Fields, directives: list[Fields]) -> list[dict[str, Any]]:
    """Those declared, as system turns have changed them. A deferred one waits for a result that refers to it."""
    known = list(map(_tool, fields.each("tools")))
    withdrawn = {tool.raw("name") for tool in fields.each("tools") if tool.flag("defer_loading")}
    if withdrawn:
        withdrawn -= referenced_tools(fields)
    for block in (block for message in directives for block in blocks_in(message, "content")):
        if block.raw("type") == "text":
            continue
        tool = block.inner("tool")
        if tool.word("type", ("tool_reference", "tool_definition")) == "tool_definition":
            tool = tool.inner("definition")
            known = [other for other in known if other["function"]["name"] != tool.raw("name")] + [_tool(tool)]
        (withdrawn.add if block.raw("type") == "tool_removal" else withdrawn.discard)(tool.need("name", str))
    return [tool for tool in known if tool["function"]["name"] not in withdrawn]


def _tool(tool: Fields) -> dict[str, Any]:
    if (kind := tool.get("type", str)) not in (None, "custom"):
        raise tool.wrong("type", f"is {kind!r:.60}; only tools with an input_schema of their own are supported")
    told = [tool.get("description", str)]
    told += [
        f"Example input: {json.dumps(example.given, ensure_ascii=False)}" for example in tool.each("input_examples")
    ]
    function: dict[str, Any] = {"name": tool.need("name", str), "description": "\n".join(filter(None, told)) or None}
    function |= {"parameters": tool.need("input_schema", dict), "strict": tool.get("strict", bool)}
    if "direct" not in (tool.get("allowed_callers", list) or ["direct"]):
        raise tool.unsupported("allowed_callers")
    tool.finish(_TOOL_HINTS)
    return {"type": "function", "function": function}


def _tool_choice(choice: Fields) -> dict[str, Any]:
    kind = choice.word("type", ("auto", "any", "tool", "none"), None if choice.given else "auto")
    named = {"function": {"name": choice.need("name", str)}} if kind == "tool" else None
    parallel = not choice.flag("disable_parallel_tool_use")
    choice.finish()
    return {"tool_choice": named or ("required" if kind == "any" else kind), "parallel_tool_calls": parallel}


def _check_edits(management: Fields) -> None:
    """Agents send the one edit that clears nothing."""
    for edit in management.each("edits"):
        keeps_all = edit.raw("keep") in ("all", {"type": "all"})
        if not (edit.need("type", str).startswith("clear_thinking") and keeps_all):
            raise edit.wrong("type", "is not supported: the server does not edit a conversation")
    management.finish()
