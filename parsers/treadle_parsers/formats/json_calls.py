"""Formats whose arguments are JSON."""

from treadle_parsers.encodings.json_objects import JsonCall, JsonObject
from treadle_parsers.formats.common import NEW_LINE, NEW_PARAGRAPH, TEXT_OR_CALLS, THINK, TIGHT_THINK
from treadle_parsers.spec import Calls, Format

HERMES_CALLS = Calls("<tool_call>\n{arguments}\n</tool_call>", JsonCall(), between="\n")
LLAMA_CALL = JsonCall(arguments_keys=("parameters", "arguments"))
DEEPSEEK_BLOCK = "<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"
PLAMO_BLOCK = "<|plamo:begin_tool_requests:plamo|>{calls}<|plamo:end_tool_requests:plamo|>"


def _json_list(block: str, call: JsonCall | None = None, between: str = ", ") -> Calls:
    return Calls("{arguments}", call or JsonCall(), block=block, between=between)


MISTRAL_LIST = _json_list("[TOOL_CALLS](? ?)[{calls}]")

FORMATS = (
    Format(
        "deepseek_v3",
        (
            Calls(
                "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>",
                JsonObject(),
                block=DEEPSEEK_BLOCK,
                between="\n",
            ),
        ),
        reasoning=THINK,
        result="<｜tool▁output▁begin｜>{text}<｜tool▁output▁end｜>",
        aliases=("deepseek_r1",),
        hints=(("<｜tool▁sep｜>", "```json"),),
    ),
    Format(
        "deepseek_v31",
        (
            Calls(
                "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
                JsonObject(),
                block=DEEPSEEK_BLOCK,
            ),
        ),
        reasoning=TIGHT_THINK,
        result="<｜tool▁output▁begin｜>{text}<｜tool▁output▁end｜>",
        hints=(("<｜tool▁sep｜>",),),
    ),
    Format(
        "kimi_k2",
        (
            Calls(
                "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
                JsonObject(),
                block="<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>",
            ),
        ),
        reasoning=TIGHT_THINK,
        result="## Return of {id}\n{text}",
        call_id="functions.{name}:{index}",
        hints=(("<|tool_calls_section_begin|>",),),
    ),
    Format(
        "plamo3",
        (
            Calls(
                "<|plamo:begin_tool_request:plamo|><|plamo:begin_tool_name:plamo|>{name}<|plamo:end_tool_name:plamo|>"
                "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>{arguments}"
                "<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>",
                JsonObject(),
                block=PLAMO_BLOCK,
            ),
        ),
        also_reads=(
            Calls(
                "<|plamo:begin_tool_request:plamo|><|plamo:begin_tool_name:plamo|>{name}<|plamo:end_tool_name:plamo|>"
                "<|plamo:begin_tool_arguments:plamo|>(?<|plamo:constrain|>{=json}?)(?<|plamo:msg|>?){arguments}"
                "<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>",
                JsonObject(),
                block=PLAMO_BLOCK,
            ),
        ),
        reasoning=("<|plamo:begin_think:plamo|>{text}<|plamo:end_think:plamo|>",),
        hints=(("<|plamo:begin_",),),
    ),
    Format(
        "mistral",
        (Calls("[TOOL_CALLS]{name}(?[CALL_ID]{id}?)[ARGS]{arguments}", JsonObject()),),
        also_reads=(MISTRAL_LIST,),  # vLLM has one name for the two
        reasoning=("[THINK]{text}[/THINK]",),
        result="[TOOL_RESULTS]{text}[/TOOL_RESULTS]",
        call_id="{nine}",
        hints=(("[ARGS]",),),
    ),
    Format(
        "mistral_array",
        (MISTRAL_LIST,),
        result="[TOOL_RESULTS]{text}[/TOOL_RESULTS]",
        call_id="{nine}",
        hints=(("[TOOL_CALLS]",),),
    ),
    Format(
        "granite3",
        (_json_list("<|tool_call|>[{calls}]"), _json_list("<tool_call>[{calls}]")),
        reasoning=(
            "Here is my thought process:\n{text}\nHere is my response:\n",
            "Here's my thought process:\n{text}\nHere's my response:\n",
        ),
        result="{text}",
        aliases=("granite",),
        hints=(("<|tool_call|>", "<|start_of_role|>"),),
    ),
    Format(
        "granite_20b_fc",
        (Calls("<function_call> {arguments}", JsonCall(), between="\n"),),
        turns=NEW_LINE,
        result="<function_response> {text}",
        aliases=("granite-20b-fc",),
        hints=(("<function_call>",),),
    ),
    Format(
        "cohere_command",
        (
            _json_list(
                "<|START_ACTION|>[\n    {calls}\n]<|END_ACTION|>",
                JsonCall(name_key="tool_name", arguments_keys=("parameters",), index_key="tool_call_id"),
                between=",\n    ",
            ),
        ),
        reasoning=("<|START_THINKING|>{text}<|END_THINKING|>",),
        turns=(
            "<|START_RESPONSE|>{text}<|END_RESPONSE|>",
            "<|START_TEXT|>{text}<|END_TEXT|>",
            "<|START_RESPONSE|>{text}<|END_RESPONSE|>{calls}",
            "<|START_TEXT|>{text}<|END_TEXT|>{calls}",
            "{calls}",
        ),
        ignored=("<|END_RESPONSE|>", "<|END_TEXT|>"),
        result="<|START_TOOL_RESULT|>{text}<|END_TOOL_RESULT|>",
        aliases=("cohere_command3", "cohere_command4"),
        hints=(("<|START_ACTION|>",),),
    ),
    Format(
        "hunyuan_a13b",
        (_json_list("<tool_calls>[{calls}]</tool_calls>"),),
        reasoning=("<think>\n{text}\n</think>\n",),
        turns=("<answer>\n{text}\n</answer>", "<answer>\n{text}{calls}\n</answer>", "{text}", "{text}{calls}"),
        ignored=("</answer>",),
        hints=(("<|extra_4|>",),),
    ),
    Format(
        "nemotron_json",
        (_json_list("<TOOLCALL>[{calls}]</TOOLCALL>"),),
        reasoning=THINK,
        turns=NEW_PARAGRAPH,
        result="<TOOL_RESPONSE>[{text}]</TOOL_RESPONSE>",
        hints=(("<TOOLCALL>",),),
    ),
    Format(
        "apertus",
        (_json_list("<|tools_prefix|>[{calls}]<|tools_suffix|>", JsonCall(name_key=None)),),
        reasoning=("<|inner_prefix|>{text}<|inner_suffix|>",),
        result="[{text}]",
        hints=(("<|tools_prefix|>",),),
    ),
    Format(
        "phi4_mini",
        (_json_list("functools[{calls}]"),),
        result="{text}",
        aliases=("phi4_mini_json",),
        hints=(("functools[",),),
    ),
    Format(
        "internlm",
        (Calls("<|action_start|><|plugin|>\n{arguments}<|action_end|>", LLAMA_CALL),),
        result="{text}",
        hints=(("<|action_start|>",),),
    ),
    Format(
        "longcat",
        (Calls("<longcat_tool_call>\n{arguments}\n</longcat_tool_call>", JsonCall(), between="\n"),),
        reasoning=("<longcat_think>\n{text}\n</longcat_think>\n",),
        turns=NEW_LINE,
        hints=(("<longcat_tool_call>", "!<longcat_arg_key>"),),
    ),
    Format(
        "gigachat3",
        (
            Calls("<|message_sep|>\n\nfunction call<|role_sep|>\n{arguments}", JsonCall(), parallel=False),
            Calls("<|function_call|>{arguments}", JsonCall(), parallel=False),
        ),
        result="{text}",
        hints=(("<|role_sep|>",),),
    ),
    Format(
        "llama3_json",
        (
            Calls("{arguments}", LLAMA_CALL, between="; ", bare=True),
            Calls("{arguments}", LLAMA_CALL, between="; ", block="<|python_tag|>{calls}"),
        ),
        turns=TEXT_OR_CALLS,
        result="{text}",
        aliases=("llama4_json",),
        hints=(("<|start_header_id|>ipython", "!<tool_call>"),),
    ),
    Format(
        "xlam",
        (Calls("{arguments}", JsonCall(), block="[{calls}]", between=", ", bare=True),),
        turns=TEXT_OR_CALLS,
        result="{text}",
        hints=(("make calls in a single JSON array",),),
    ),
    Format(
        "jamba",
        (_json_list("<tool_calls>[\n    {calls}\n]</tool_calls>", between=",\n    "),),
        turns=NEW_LINE,
        hints=(("<tool_calls>", "!<tool_call>"),),
    ),
    Format(
        "ernie45",
        (HERMES_CALLS,),
        reasoning=("<think>\n{text}\n</think>\n",),
        turns=("<response>\n{text}\n</response>\n", "<response>\n{text}\n</response>\n\n{calls}\n", "\n{calls}\n"),
        ignored=("</response>",),
        result="<tool_output>{text}</tool_output>",
        hints=(("<tool_call>", "<response>", "</think>"),),
    ),
    Format(
        "hermes",
        (HERMES_CALLS,),
        reasoning=THINK,
        turns=NEW_LINE,
        aliases=("qwen3_json", "granite4", "qwen3", "holo2"),
        hints=(("<tool_call>",), ("</think>", "!<longcat_")),
    ),
)
