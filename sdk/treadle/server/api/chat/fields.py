"""From the body of a chat completion to a `Request`. Values are checked by `treadle.intake`, as the SDK's are."""

from dataclasses import replace
from typing import Any

from treadle.concurrency.pacing import pace
from treadle.cores import Info
from treadle.intake import chat_request
from treadle.intake.parts import read_media
from treadle.server.api.common.fields import Fields
from treadle.server.api.common.length import check_message_count
from treadle.server.api.common.options import OPENAI_HINTS, PROMPTING, SAMPLING, read_constraint
from treadle.server.api.common.prompts import Uploaded
from treadle.server.api.common.tools import Origin, Toolset, custom_arguments
from treadle.types.request import Request
from treadle_types.errors import RequestError

SAME_AS_THE_SDK = {
    *SAMPLING,
    *PROMPTING,
    *("response_format", "parallel_tool_calls", "thinking", "reasoning_effort", "continue_final_message"),
}
READ_HERE = {
    *("model", "messages", "stream", "stream_options"),
    *("tools", "tool_choice", "structured_outputs", "thinking_token_budget"),
}
WITHOUT_EFFECT = {*OPENAI_HINTS, "metadata", "store", "prediction"}
KNOWN = SAME_AS_THE_SDK | READ_HERE | WITHOUT_EFFECT


def read_request(fields: Fields, info: Info) -> tuple[Request, Toolset]:
    check_message_count(fields.raw("messages"), info)
    options = fields.among(SAME_AS_THE_SDK) | read_constraint(fields)
    fields.only("modalities", ["text"])
    fields.only("verbosity", "medium")
    fields.only("echo", False)
    fields.only("add_special_tokens", False)  # the template writes them
    fields.only("add_generation_prompt", not options.get("continue_final_message"))
    fields.inner("prompt_cache_options").only("prewarm", False)
    fields.finish(KNOWN)

    messages = fields.raw("messages")
    if not isinstance(messages, list) or not all(isinstance(item, dict) and "role" in item for item in messages):
        raise fields.wrong("messages", "must be a list of objects, each with a role")
    if (budget := fields.count("thinking_token_budget", -1)) not in (None, -1):
        if options.get("thinking", True) is not True:
            raise fields.wrong("thinking", "and thinking_token_budget cannot be combined; give one")
        options["thinking"] = budget
    tools = _tools(fields)
    choice = _tool_choice(fields, tools)
    return chat_request(list(map(_message, messages)), tools=tools.functions, tool_choice=choice, **options), tools


def _tools(fields: Fields) -> Toolset:
    tools = Toolset()
    for tool in fields.each("tools"):
        if tool.word("type", ("function", "custom"), "function") == "function":
            function = tool.inner("function") if "function" in tool.given else tool
            given = tool.among(["strict"]) | function.given  # some clients put it beside the function
            tools.add_function(given, Origin(function.need("name", str)))
            continue
        custom = tool.inner("custom")
        form = custom.inner("format")
        grammar = form.inner("grammar") if form.word("type", ("text", "grammar"), "text") == "grammar" else None
        tools.add_custom(custom.need("name", str), None, custom.get("description", str) or "", grammar)
        custom.finish()
    return tools


def _tool_choice(fields: Fields, tools: Toolset) -> Any:
    match choice := fields.raw("tool_choice"):
        case {"type": "custom"}:
            return {"function": {"name": fields.inner("tool_choice").inner("custom").need("name", str)}}
        case {"type": "allowed_tools"}:
            allowed = fields.inner("tool_choice").inner("allowed_tools")
            named = (tool.inner(tool.word("type", ("function", "custom"))) for tool in allowed.each("tools"))
            tools.narrow(tool.need("name", str) for tool in named)
            return allowed.word("mode", ("auto", "required"))
    return choice


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """With the things that only a server knows, uploaded files and custom calls, in forms that the SDK reads."""
    pace()
    lists = (name for name in ("content", "tool_calls") if isinstance(message.get(name), list))
    return message | {name: list(map(with_uploaded_file, message[name])) for name in lists}


def with_uploaded_file(member: Any) -> Any:
    """A content part or a tool call, in the form that the SDK reads."""
    pace()
    match member:
        case {"type": "file", "file": {"file_id": str(file_id), **options}} if file_id.isprintable():
            if options.get("file_data") or options.get("file_url"):
                raise RequestError("a file part has both a file_id and a file of its own; give one")
            item = read_media({**member, "file": options | {"file_url": file_id, "file_data": None}}, "content")
            return replace(item, source=Uploaded(file_id))
        case {"type": "custom", "custom": {"name": name, "input": str(text)}}:
            return {"id": member.get("id"), "function": {"name": name, "arguments": custom_arguments(text)}}
    return member
