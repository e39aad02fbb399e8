"""From the body of a chat completion to a `Request`. Values are checked by `treadle.intake`, as the SDK's are."""

from dataclasses import replace
from typing import Any

from treadle.concurrency.pacing import pace
from treadle.cores import Info
from treadle.intake import chat_request
from treadle.intake.parts import read_media
from treadle.server.api.chat.body import AllowedToolsChoice, ChatBody, CustomChoice, FunctionChoice, GrammarInput
from treadle.server.api.common.body import FieldError
from treadle.server.api.common.length import check_message_count
from treadle.server.api.common.prompts import UploadedFile
from treadle.server.api.common.tools import ClientToolInfo, Toolset, custom_arguments
from treadle.types.request import Request
from treadle_types.errors import RequestError

_SDK_KEYWORDS = ("response_format", "parallel_tool_calls", "thinking", "reasoning_effort", "continue_final_message")


def read_request(body: ChatBody, info: Info) -> tuple[Request, Toolset]:
    """The request, and its tools as the client knows them. The time that this takes grows with the body."""
    messages: Any = body.messages
    check_message_count(messages, info)
    options = body.keywords() | body.pick(_SDK_KEYWORDS)
    if body.add_generation_prompt not in (None, not body.continue_final_message):
        raise FieldError.unsupported("add_generation_prompt")
    if not isinstance(messages, list) or not all(isinstance(item, dict) and "role" in item for item in messages):
        raise FieldError("messages", "must be a list of objects, each with a role")
    if body.thinking_token_budget != -1:
        if options.get("thinking", True) is not True:
            raise FieldError("thinking", "and thinking_token_budget cannot be combined; give one")
        options["thinking"] = body.thinking_token_budget
    tools = _tools(body)
    choice = _tool_choice(body.tool_choice, tools)
    return chat_request(list(map(_message, messages)), tools=tools.functions, tool_choice=choice, **options), tools


def _tools(body: ChatBody) -> Toolset:
    tools = Toolset()
    for tool in body.tools:
        if tool.type == "function":
            tools.add_function(tool.pick(["strict"]) | tool.function.given, ClientToolInfo(tool.function.name))
        else:
            grammar = tool.custom.format.grammar if isinstance(tool.custom.format, GrammarInput) else None
            tools.add_custom(tool.custom.name, None, tool.custom.description, grammar)
    return tools


def _tool_choice(choice: Any, tools: Toolset) -> Any:
    """Translate the forms that `treadle.intake` does not know."""
    match choice:
        case {"type": "custom"}:
            return {"function": {"name": CustomChoice.parse(choice, "tool_choice").custom.name}}
        case {"type": "allowed_tools"}:
            allowed = AllowedToolsChoice.parse(choice, "tool_choice").allowed_tools
            tools.restrict_to(
                (tool.function if isinstance(tool, FunctionChoice) else tool.custom).name for tool in allowed.tools
            )
            return allowed.mode
    return choice


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """The message with its uploaded files and custom calls in forms that the SDK reads."""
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
            return replace(item, source=UploadedFile(file_id))
        case {"type": "custom", "custom": {"name": name, "input": str(text)}}:
            return {"id": member.get("id"), "function": {"name": name, "arguments": custom_arguments(text)}}
    return member
