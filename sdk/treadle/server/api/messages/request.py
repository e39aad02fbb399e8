"""From the body of a message to a `Request`."""

import json
from typing import Any

from pydantic import TypeAdapter

from treadle.concurrency.pacing import pace
from treadle.cores import Info
from treadle.intake import chat_request
from treadle.server.api.common.body import FieldError, validate, without_nulls
from treadle.server.api.common.generation import thinking_keywords
from treadle.server.api.common.length import check_message_count
from treadle.server.api.messages.body import AnthropicMessage, AnthropicTool, CountTokensBody
from treadle.server.api.messages.content import to_messages
from treadle.types.request import Request

_MESSAGE: TypeAdapter[AnthropicMessage] = TypeAdapter(AnthropicMessage)


def read_message(body: CountTokensBody, info: Info) -> Request:
    """Build the request. The time that this takes grows with the body."""
    check_message_count(body.messages, info)
    if not isinstance(body.messages, list) or not body.messages:
        raise FieldError("messages", "must be a list with at least one message")
    given = [
        validate(_MESSAGE.validate_python, message, f"messages[{index}]") for index, message in enumerate(body.messages)
    ]
    messages = to_messages(body.system, given)
    options = body.keywords() | _tool_choice(body) | _thinking(body, given, info)
    options |= {"max_tokens": 1 if body.max_tokens == 0 else body.max_tokens, "stop": body.stop_sequences}
    options |= {"tools": _tools(body.tools, given), "response_format": _format(body)}
    prefilled = bool(messages) and messages[-1]["role"] == "assistant"
    return chat_request(messages, continue_final_message=prefilled, **options)


def _thinking(body: CountTokensBody, messages: list[AnthropicMessage], info: Info) -> dict[str, Any]:
    """The thinking keywords. In this protocol a model thinks only if asked, and the last effort given holds."""
    if not body.thinking and body.chat_template_kwargs is not None:  # the template decides
        return {}
    if not body.thinking or body.thinking.type == "disabled":
        return thinking_keywords(info, False, None)
    efforts = [body.output_config.effort]
    efforts += [message.output_config.effort for message in messages if message.role == "system"]
    return thinking_keywords(info, body.thinking.budget_tokens or True, next(filter(None, reversed(efforts)), None))


def _format(body: CountTokensBody) -> dict[str, Any] | None:
    if body.output_format and body.output_config.format:
        raise FieldError("output_format", "and output_config.format cannot be combined; give one")
    form = body.output_format or body.output_config.format
    return {"type": "json_schema", "json_schema": {"schema": form.schema_}} if form else None


def _tools(tools: list[AnthropicTool], messages: list[AnthropicMessage]) -> list[dict[str, Any]]:
    """The declared tools, as system messages have changed them. A deferred one waits for a result that refers to it."""
    hidden = {tool.name for tool in tools if tool.defer_loading}
    results = (block for message in messages for block in message.content if block.type == "tool_result")
    hidden -= {part.tool_name for result in results for part in result.content if part.type == "tool_reference"}
    for block in (block for message in messages if message.role == "system" for block in message.content):
        if block.type == "text":
            continue
        pace(check_now=True)
        if block.tool.type == "tool_definition":
            name = block.tool.definition.name
            tools = [*(tool for tool in tools if tool.name != name), block.tool.definition]
        else:
            name = block.tool.name
        (hidden.add if block.type == "tool_removal" else hidden.discard)(name)
    return [_function(tool) for tool in tools if tool.name not in hidden]


def _function(tool: AnthropicTool) -> dict[str, Any]:
    lines = [tool.description]
    for example in tool.input_examples:
        pace()
        lines.append(f"Example input: {json.dumps(without_nulls(example), ensure_ascii=False)}")
    pace()
    function = {"name": tool.name, "description": "\n".join(filter(None, lines)) or None}
    return {"type": "function", "function": {**function, "parameters": tool.input_schema, "strict": tool.strict}}


def _tool_choice(body: CountTokensBody) -> dict[str, Any]:
    if (choice := body.tool_choice) is None:
        return {}
    mode = "required" if choice.type == "any" else choice.type
    named = {"function": {"name": choice.name}} if choice.type == "tool" else None
    return {"tool_choice": named or mode, "parallel_tool_calls": not choice.disable_parallel_tool_use}
