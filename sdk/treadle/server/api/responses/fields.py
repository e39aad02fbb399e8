"""From the body of a response to a `Request`, and to the settings that the response repeats."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

from treadle.cores import Info
from treadle.intake import EFFORT_BUDGETS, chat_request
from treadle.intake.sampling import MAX_TOP_LOGPROBS
from treadle.server.api.common.fields import Fields, read_metadata
from treadle.server.api.common.options import EXTRAS, OPENAI_HINTS, read_constraint, thinking_allowed
from treadle.server.api.common.tools import Origin, ToolGrammar, Toolset
from treadle.server.api.responses.items import to_messages
from treadle.types.request import Request

MAX_NAMESPACE_DESCRIPTION = 64 << 10  # each of its tools repeats it

_LOGPROBS, _SEALED = "message.output_text.logprobs", "reasoning.encrypted_content"
# The others ask for more about the calls of hosted tools, and there are never any.
_INCLUDABLE = {
    *(_LOGPROBS, _SEALED, "message.input_image.image_url", "file_search_call.results", "code_interpreter_call.outputs"),
    *("web_search_call.results", "web_search_call.action.sources", "computer_call_output.output.image_url"),
}
_VERBOSITIES = {"low": "Keep your answers short.", "medium": None, "high": "Answer in full detail."}
_SUMMARIES = ("none", "auto", "concise", "detailed")
# `max_tool_calls` counts hosted tools' calls. `stream_options` only pads or times events.
_WITHOUT_EFFECT = {*OPENAI_HINTS, "client_metadata", "storage_routing", "max_tool_calls", "stream_options"}


@dataclass(frozen=True, slots=True)
class ParsedResponse:
    request: Request
    tools: Toolset
    repeated: dict[str, Any]
    summarizes: bool
    seals: bool
    prewarms: bool  # only the prompt is computed, and there is no answer


def read_response(fields: Fields, items: Sequence[Fields], info: Info) -> ParsedResponse:
    """`items` is the whole conversation, with what was stored of it."""
    tools, offered = Toolset(), []
    for source in (fields, *(item for item in items if item.raw("type") == "additional_tools")):
        offered += [tool.given for tool in source.each("tools") if _add_tool(tools, tool)]
    include = fields.get("include", list) or []
    if unknown := [name for name in include if not isinstance(name, str) or name not in _INCLUDABLE]:
        raise fields.wrong("include", f"cannot hold {unknown[0]!r:.60}", "unsupported_value")
    top, reasoning, text = (
        fields.count("top_logprobs", 0, MAX_TOP_LOGPROBS),
        fields.inner("reasoning"),
        fields.inner("text"),
    )
    thinking = thinking_allowed(info, None, reasoning.word("effort", EFFORT_BUDGETS, "") or None)
    summary = reasoning.word("summary", _SUMMARIES, reasoning.word("generate_summary", _SUMMARIES, "none"))
    instructions, choice = fields.get("instructions", str), _tool_choice(fields, tools)
    options = fields.among({*EXTRAS, "parallel_tool_calls"}) | read_constraint(fields) | thinking
    options |= {"response_format": _format(text.inner("format")), "max_tokens": fields.count("max_output_tokens", 1)}
    options["logprobs"] = top or (True if _LOGPROBS in include else None)
    verbosity = text.word("verbosity", _VERBOSITIES, "medium")
    repeated = {
        **{name: options.get(name) for name in ("temperature", "top_p")},
        **{name: fields.get(name, str) for name in ("previous_response_id", "prompt_cache_key", "user")},
        "instructions": instructions,
        "max_output_tokens": options["max_tokens"],
        "metadata": read_metadata(fields),
        "parallel_tool_calls": options.get("parallel_tool_calls", True),
        "reasoning": {"effort": thinking.get("reasoning_effort"), "summary": None if summary == "none" else summary},
        "store": fields.flag("store", True),
        "text": {"format": text.inner("format").given or {"type": "text"}, "verbosity": verbosity},
        "tool_choice": fields.raw("tool_choice") or "auto",
        "tools": offered,
        "top_logprobs": top or 0,
        "truncation": fields.word("truncation", ("auto", "disabled"), "disabled"),
    }
    system = "\n\n".join(filter(None, [instructions, _VERBOSITIES[verbosity]]))
    messages = ([{"role": "system", "content": system}] if system else []) + to_messages(items)
    if not messages:
        raise fields.wrong("input", "is required", "missing_required_parameter")
    if reasoning.word("context", ("auto", "all_turns", "current_turn"), "auto") == "current_turn":
        for message in dropwhile(lambda message: message["role"] != "user", reversed(messages)):
            message.pop("reasoning", None)
    _refuse_the_rest(fields, reasoning, text)
    request = chat_request(messages, tools=tools.functions, tool_choice=choice, **options)
    prewarms = fields.inner("prompt_cache_options").flag("prewarm")
    return ParsedResponse(request, tools, repeated, summary != "none", _SEALED in include, prewarms)


def _refuse_the_rest(fields: Fields, reasoning: Fields, text: Fields) -> None:
    reasoning.only("mode", "standard")
    reasoning.finish()
    text.finish()
    fields.only("background", False)
    fields.only("context_management", [])
    fields.finish(_WITHOUT_EFFECT)


def _format(form: Fields) -> dict[str, Any]:
    kind = form.word("type", ("text", "json_object", "json_schema"), "text")
    schema = {"schema": form.need("schema", dict), **form.among(["description"])} if kind == "json_schema" else None
    form.finish(["name", "strict"])  # every schema is enforced
    return {"type": kind, "json_schema": schema} if schema else {"type": kind}


def _add_tool(tools: Toolset, tool: Fields, namespace: str | None = None, about: str = "") -> bool:
    """Whether there was anything to offer the model."""
    kind = tool.get("type", str)
    if kind == "web_search" and tool.raw("external_web_access") is False:
        return False  # it may search only the server's own copy of the web, and there is none
    if kind not in ("function", "custom", "namespace") or (namespace and kind == "namespace"):
        complaint = f"is {kind!r:.60}; only function, custom and namespace tools, which the client runs, are supported"
        raise tool.wrong("type", complaint, "unsupported_value")
    name, description = tool.need("name", str), "\n\n".join(filter(None, [about, tool.get("description", str)]))
    if kind == "namespace":
        if len(description) > MAX_NAMESPACE_DESCRIPTION:
            raise tool.wrong("description", f"is longer than the limit of {MAX_NAMESPACE_DESCRIPTION:,} characters")
        for member in tool.each("tools"):
            _add_tool(tools, member, name, description)
    elif kind == "function":
        function = {"description": description or None, **tool.among(["parameters", "strict"])}
        tools.add_function(function, Origin(name, namespace))
    else:
        form = tool.inner("format")
        is_grammar = form.word("type", ("text", "grammar"), "text") == "grammar"
        grammar = ToolGrammar.parse(form.given | {"type": None}, form.where) if is_grammar else None
        tools.add_custom(name, namespace, description, grammar)
    tool.only("async", False)
    if "direct" not in (tool.get("allowed_callers", list) or ["direct"]):
        raise tool.unsupported("allowed_callers")
    tool.finish(["defer_loading", "output_schema"])  # every tool is loaded, and its output is the client's to check
    return True


def _tool_choice(fields: Fields, tools: Toolset) -> Any:
    if not isinstance(fields.raw("tool_choice"), dict):
        return fields.word("tool_choice", ("auto", "none", "required"), "auto")

    def names(named: Iterable[Fields]) -> list[str]:
        return [tools.known_as(tool.need("name", str), tool.get("namespace", str)) for tool in named]

    choice = fields.inner("tool_choice")
    if choice.word("type", ("function", "custom", "allowed_tools")) != "allowed_tools":
        return {"function": {"name": names([choice])[0]}}
    tools.narrow(names(choice.each("tools")))
    return choice.word("mode", ("auto", "required"))
