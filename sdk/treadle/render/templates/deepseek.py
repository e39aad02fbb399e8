"""DeepSeek V3.2 and V4, whose checkpoints describe their prompts in Python and not in Jinja.

The instructions below are the ones that the models were trained with, and must stay as they are to the letter.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from treadle_types.errors import RequestError

Message = Mapping[str, Any]

BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"


def _example(block: str, name: str) -> str:
    return (
        f'<｜DSML｜{block}>\n<｜DSML｜invoke name="{name}">\n'
        '<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>\n...\n'
        f'</｜DSML｜invoke>\n<｜DSML｜invoke name="{name}2">\n...\n</｜DSML｜invoke>\n</｜DSML｜{block}>\n\n'
    )


V32_TOOLS = (
    "## Tools\n\nYou have access to a set of tools you can use to answer the user's question.\nYou can invoke "
    'functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the user:\n'
    f"{_example('function_calls', '$FUNCTION_NAME')}"
    "String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects "
    'should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" '
    "for other types (numbers, booleans, arrays, objects).\n\nIf the thinking_mode is enabled, then after function "
    "results you should strongly consider outputting a thinking block. Here is an example:\n\n"
    "<｜DSML｜function_calls>\n...\n</｜DSML｜function_calls>\n\n<function_results>\n...\n</function_results>\n\n"
    "<think>...thinking about results</think>\n\n"
    "Here are the functions available in JSONSchema format:\n<functions>\n{}\n</functions>\n"
)
V4_TOOLS = (
    "## Tools\n\nYou have access to a set of tools to help answer the user's question. You can invoke tools by "
    f'writing a "<｜DSML｜tool_calls>" block like the following:\n\n{_example("tool_calls", "$TOOL_NAME")}'
    'String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, '
    'arrays, objects), pass the value in JSON format and set `string="false"`.\n\nIf thinking_mode is enabled '
    "(triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls "
    "or final response.\n\nOtherwise, output directly after </think> with tool calls or final response.\n\n"
    "### Available Tool Schemas\n\n{}\n\n"
    "You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n"
)
V4_EFFORTS = {
    "low": "",
    "high": (
        "Reasoning Effort: Absolute maximum with no shortcuts permitted.\nYou MUST be very thorough in your thinking "
        "and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic "
        "against all potential paths, edge cases, and adversarial scenarios.\nExplicitly write out your entire "
        "deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis "
        "to ensure absolutely no assumption is left unchecked.\n\n"
    ),
    "max": (
        "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\nYou MUST reason with the "
        "utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its "
        "most fundamental components, trace every causal chain to its root, and resolve the underlying cause rather "
        "than any surface symptom.\nDo not stop reasoning until you have independently verified the solution from "
        "multiple angles and are certain that no assumption remains unchecked and no error remains undiscovered.\n\n"
    ),
}
NEAREST_EFFORT = {"minimal": "low", "medium": "low", "xhigh": "max"}


class DeepSeekV32Template:
    """A `Template` for DeepSeek V3.2."""

    source = V32_TOOLS
    variables = frozenset({"messages", "tools", "thinking"})

    def render(self, context: Mapping[str, Any]) -> str:
        text, messages = _system_prompt(context, self.source)
        last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
        for role, group in groupby(enumerate(messages), key=lambda entry: entry[1]["role"]):
            run = list(group)
            if role == "tool":
                results = "".join(f"\n<result>{message['content']}</result>" for _, message in run)
                text += f"\n\n<function_results>{results}\n</function_results>\n\n"
            elif role == "user":
                text += "".join(USER + message["content"] for _, message in run) + ASSISTANT
            elif len(run) > 1:
                raise RequestError("DeepSeek takes one assistant message at a time")
            else:
                index, message = run[0]
                text += _assistant(message, "function_calls", bool(context.get("thinking")) and index > last_user)
        if context["add_generation_prompt"]:
            text += (ASSISTANT if text.endswith(END) else "") + ("<think>" if context.get("thinking") else "</think>")
        return BEGIN + text


class DeepSeekV4Template:
    """A `Template` for DeepSeek V4."""

    source = V4_TOOLS
    variables = DeepSeekV32Template.variables | {"reasoning_effort", "drop_thinking"}

    def render(self, context: Mapping[str, Any]) -> str:
        text, messages = _system_prompt(context, self.source)
        thinking, effort = bool(context.get("thinking")), str(context.get("reasoning_effort", "low"))
        if (preamble := V4_EFFORTS.get(NEAREST_EFFORT.get(effort, effort))) is None:
            raise RequestError(f"this model's reasoning_effort is one of {', '.join(V4_EFFORTS)}, not {effort!r}")
        keeps_reasoning = bool(context.get("tools")) or not context.get("drop_thinking", True)
        runs = [list(run) for _, run in groupby(messages, key=lambda message: message["role"] == "assistant")]
        for run in runs:
            if run[0]["role"] == "assistant":
                shown = thinking and (keeps_reasoning or run is runs[-1])
                text += "".join(ASSISTANT + _assistant(message, "tool_calls", shown) for message in run)
            else:
                shapes = {"user": "{}", "tool": "<tool_result>{}</tool_result>"}
                text += USER + "\n\n".join(shapes[message["role"]].format(message["content"]) for message in run)
        if context["add_generation_prompt"]:
            text += ASSISTANT + ("<think>" if thinking else "</think>")
        return BEGIN + (preamble if thinking else "") + text


def _system_prompt(context: Mapping[str, Any], tools_text: str) -> tuple[str, Sequence[Message]]:
    """The system prompt with the tools, and the messages that follow it."""
    text, messages = "", context["messages"]
    if any(not isinstance(message["content"], str) for message in messages):
        raise RequestError("DeepSeek takes only text")
    if messages[0]["role"] == "system":
        text, messages = messages[0]["content"], messages[1:]
    if any(message["role"] == "system" for message in messages):
        raise RequestError("DeepSeek takes a system message only at the start")
    if tools := context.get("tools"):
        text += "\n\n" + tools_text.format("\n".join(_json(tool["function"]) for tool in tools))
    return text, messages


def _assistant(message: Message, block: str, with_reasoning: bool) -> str:
    text = f"<think>{message.get('reasoning_content', '')}</think>" if with_reasoning else "</think>"
    text += str(message["content"])
    if calls := [_invoke(**call["function"]) for call in message.get("tool_calls", ())]:
        text += "\n".join([f"\n\n<｜DSML｜{block}>", *calls, f"</｜DSML｜{block}>"])
    return text + END


def _invoke(name: str, arguments: Mapping[str, Any] | str) -> str:
    body = arguments if isinstance(arguments, str) else "\n".join(map(_parameter, arguments, arguments.values()))
    return f'<｜DSML｜invoke name="{name}">\n{body}\n</｜DSML｜invoke>'


def _parameter(name: str, value: Any) -> str:
    is_string, text = ("true", value) if isinstance(value, str) else ("false", _json(value))
    return f'<｜DSML｜parameter name="{name}" string="{is_string}">{text}</｜DSML｜parameter>'


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
