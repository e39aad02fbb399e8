"""From the body of a response to a `Request`, and to the settings that the response repeats."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile
from typing import Any

from pydantic import TypeAdapter

from treadle.cores import Info
from treadle.intake import chat_request
from treadle.server.api.common.body import MISSING, FieldError, validate
from treadle.server.api.common.generation import thinking_keywords
from treadle.server.api.common.tools import ClientToolInfo, Toolset
from treadle.server.api.responses.body import (
    INCLUDE_LOGPROBS,
    INCLUDE_REASONING,
    InputItem,
    InputTokensBody,
    MemberTool,
    NamespaceTool,
    PlainFormat,
    SchemaFormat,
    ToolChoiceMode,
    ToolChoiceObject,
)
from treadle.server.api.responses.items import to_messages
from treadle.types.request import Request

# The fields that a response repeats as they were given.
_ECHOED = (
    *("temperature", "top_p", "previous_response_id", "prompt_cache_key", "user", "instructions", "max_output_tokens"),
    *("metadata", "parallel_tool_calls", "store", "tool_choice", "top_logprobs", "truncation"),
)
_VERBOSITY_PROMPTS = {"low": "Keep your answers short.", "medium": None, "high": "Answer in full detail."}
_CHOICE_MODE: TypeAdapter[ToolChoiceMode] = TypeAdapter(ToolChoiceMode)
_CHOICE_OBJECT: TypeAdapter[ToolChoiceObject] = TypeAdapter(ToolChoiceObject)


@dataclass(frozen=True, slots=True)
class ParsedResponse:
    """A response's `Request`, with what else is needed to write its reply."""

    request: Request
    tools: Toolset
    echoed: dict[str, Any]  # the settings that the response repeats
    summarizes: bool  # reasoning items have a summary
    includes_encrypted: bool  # reasoning items have `encrypted_content`
    prewarms: bool  # only the prompt is computed, and there is no answer


def read_response(body: InputTokensBody, items: Sequence[InputItem], info: Info) -> ParsedResponse:
    """Build the request. `items` is the whole conversation, stored items included."""
    tools, offered = Toolset(), []
    for tool in chain(body.tools, *(item.tools for item in items if item.type == "additional_tools")):
        _add_tool(tools, tool)
        offered += [] if tool.type == "web_search" else [tool.given]
    thinking = thinking_keywords(info, None, body.reasoning.effort)
    summary = body.reasoning.summary or body.reasoning.generate_summary
    options: dict[str, Any] = body.keywords() | thinking | {"parallel_tool_calls": body.parallel_tool_calls}
    options |= {"response_format": _format(body.text.format), "max_tokens": body.max_output_tokens}
    options["logprobs"] = True if INCLUDE_LOGPROBS in body.include else None
    echoed = {name: getattr(body, name) for name in _ECHOED} | {
        "reasoning": {"effort": thinking.get("reasoning_effort"), "summary": None if summary == "none" else summary},
        "text": {"format": body.text.format.given or {"type": "text"}, "verbosity": body.text.verbosity},
        "tools": offered,
    }
    system = "\n\n".join(filter(None, [body.instructions, _VERBOSITY_PROMPTS[body.text.verbosity]]))
    messages = ([{"role": "system", "content": system}] if system else []) + to_messages(items)
    if not messages:
        raise FieldError("input", "is required", MISSING)
    if body.reasoning.context == "current_turn":
        for message in dropwhile(lambda message: message["role"] != "user", reversed(messages)):
            message.pop("reasoning", None)
    choice = _tool_choice(body.tool_choice, tools)
    request = chat_request(messages, tools=tools.functions, tool_choice=choice, **options)
    includes_encrypted = INCLUDE_REASONING in body.include
    return ParsedResponse(
        request, tools, echoed, summary != "none", includes_encrypted, body.prompt_cache_options.prewarm
    )


def _format(form: PlainFormat | SchemaFormat) -> dict[str, Any]:
    if form.type != "json_schema":
        return {"type": form.type}
    return {"type": form.type, "json_schema": {"schema": form.schema_, "description": form.description}}


def _add_tool(
    tools: Toolset, tool: MemberTool | NamespaceTool, namespace: str | None = None, namespace_description: str = ""
) -> None:
    if tool.type == "web_search":
        return
    description = "\n\n".join(filter(None, [namespace_description, tool.description]))
    if tool.type == "namespace":
        for member in tool.tools:
            _add_tool(tools, member, tool.name, description)
    elif tool.type == "function":
        given = {name: value for name, value in tool.given.items() if name in ("parameters", "strict")}
        tools.add_function({"description": description or None, **given}, ClientToolInfo(tool.name, namespace))
    else:
        tools.add_custom(tool.name, namespace, description, tool.format if tool.format.type == "grammar" else None)


def _tool_choice(given: Any, tools: Toolset) -> Any:
    if not isinstance(given, dict):
        return validate(_CHOICE_MODE.validate_python, given, "tool_choice")
    choice = validate(_CHOICE_OBJECT.validate_python, given, "tool_choice")
    if choice.type != "allowed_tools":
        return {"function": {"name": tools.resolve_name(choice.name, choice.namespace)}}
    tools.restrict_to([tools.resolve_name(tool.name, tool.namespace) for tool in choice.tools])
    return choice.mode
