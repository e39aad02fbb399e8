"""The built-in formats. Detection tries them in this order, so one whose hints another's template also has comes late."""

from dataclasses import replace

from treadle_parsers.encodings.bare_keys import BareKeys
from treadle_parsers.encodings.elements import Elements
from treadle_parsers.encodings.json_objects import JsonCall, JsonObject
from treadle_parsers.encodings.keywords import Keywords
from treadle_parsers.encodings.tags import Tags
from treadle_parsers.spec import Calls, Format

THINK = ("<think>\n{text}\n</think>\n\n",)
TIGHT_THINK = ("<think>{text}</think>",)
NEW_LINE = ("{text}", "{text}\n{calls}", "{calls}")
NEW_PARAGRAPH = ("{text}", "{text}\n\n{calls}", "(?\n\n?){calls}")
ONE_OR_THE_OTHER = ("{text}", "{calls}")

HERMES_CALLS = Calls("<tool_call>\n{arguments}\n</tool_call>", JsonCall(), between="\n")
LLAMA_CALL = JsonCall(arguments_keys=("parameters", "arguments"))
GLM_TAGS = Tags("<arg_key>{key}</arg_key>(?\n?)<arg_value>{value}</arg_value>(?\n?)")
DEEPSEEK_BLOCK = "<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"
MINIMAX = "]<]minimax[>["


def _json_list(block: str, call: JsonCall = JsonCall(), between: str = ", ") -> Calls:
    return Calls("{arguments}", call, block=block, between=between)


def _python_list(block: str, bare: bool = False) -> Calls:
    return Calls("{name}({arguments})", Keywords(), block=block, between=", ", bare=bare)


def _invokes(block: str, space: str = "", framed: bool = False) -> Calls:
    """`<invoke>` elements that hold `<parameter>`s, both in the namespace `space`."""
    tags = Tags(f'<{space}parameter name="{{key}}">{{value}}</{space}parameter>\n', framed=framed)
    return Calls(f'<{space}invoke name="{{name}}">\n{{arguments}}</{space}invoke>\n', tags, block=block)


def _functions(wrapper: str, gap: str, framed: bool = False) -> Calls:
    """Qwen3-Coder's `<function=` tags, each in a `wrapper`."""
    call = f"<{wrapper}>{gap}<function={{name}}>{gap}{{arguments}}</function>{gap}</{wrapper}>"
    return Calls(call, Tags("<parameter={key}>{value}</parameter>" + gap, framed=framed), between=gap)


def _dsml(name: str, block: str, gap: str, *hints: tuple[str, ...]) -> Format:
    tag = "｜DSML｜" + gap
    argument = f'<{tag}parameter name="{{key}}" string="{{type}}">{{value}}</{tag}parameter>\n'
    calls = Calls(
        f'<{tag}invoke name="{{name}}">\n{{arguments}}(?\n?)</{tag}invoke>\n',
        Tags(argument, string_type="true", json_type="false"),
        block=f"<{tag}{block}>\n{{calls}}</{tag}{block}>",
    )
    return Format(name, (calls,), reasoning=TIGHT_THINK, turns=NEW_PARAGRAPH, hints=hints)


MINIMAX_M2 = Format(
    "minimax_m2",
    (_invokes("<minimax:tool_call>\n{calls}</minimax:tool_call>"),),
    reasoning=THINK,
    turns=NEW_LINE,
    result="<response>{text}</response>",
    hints=(("<minimax:tool_call>",),),
)
MUSE_CALLS = _invokes(" to={name}<|message|><atem:function_calls>\n{calls}</atem:function_calls>", "atem:")
DOTS_CALLS = _invokes("<dots_function_call>\n{calls}</dots_function_call>", framed=True)
STEP_CALLS = _invokes("<｜tool_calls_begin｜>\n{calls}<｜tool_calls_end｜>", "steptml:")
HARMONY_TYPE = "(? ?)(?<|constrain|>?)(?{=json}?)<|message|>"

FORMATS = (
    _dsml("deepseek_v41", "calls", " ", ("｜DSML｜ ",), ("｜DSML｜", " calls>")),
    _dsml("deepseek_v32", "function_calls", "", ("｜DSML｜", "function_calls")),
    _dsml("deepseek_v4", "tool_calls", "", ("｜DSML｜",)),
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
        "muse_glimmer",
        (
            Calls(
                ' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n'
                "{arguments}</atem:invoke>\n</atem:function_calls>",
                MUSE_CALLS.arguments,
                between="<|eom|><|start|>assistant",
            ),
        ),
        also_reads=(MUSE_CALLS, _invokes("<atem:function_calls>{calls}</atem:function_calls>", "atem:")),
        reasoning=(" to=self<|message|>{text}<|eom|>",),
        after_reasoning="<|start|>assistant",
        turns=(" to=user<|message|>{text}", " to=user<|message|>{text}<|eom|><|start|>assistant{calls}", "{calls}"),
        ignored=("<|eom|>", "<|eot|>", "<|start|>assistant"),
        hints=(("<atem:function_calls>",),),
    ),
    Format(
        "harmony",
        (
            Calls(
                "<|channel|>commentary to=functions.{name} (?<|constrain|>?){=json}<|message|>{arguments}",
                JsonObject(),
                between="<|call|><|start|>assistant",
            ),
            Calls(
                " to=functions.{name}<|channel|>commentary (?<|constrain|>?){=json}<|message|>{arguments}",
                JsonObject(),
                between="<|call|><|start|>assistant",
            ),
        ),
        also_reads=(
            Calls("<|channel|>{=commentary} to=functions.{name}" + HARMONY_TYPE + "{arguments}", JsonObject()),
            Calls(" to=functions.{name}(?<|channel|>{=commentary}?)" + HARMONY_TYPE + "{arguments}", JsonObject()),
        ),
        reasoning=("<|channel|>analysis(? <|constrain|>{=json}?)(? {=json}?)<|message|>{text}<|end|>",),
        after_reasoning="<|start|>assistant",
        turns=(
            "<|channel|>final(? <|constrain|>{=json}?)(? {=json}?)<|message|>{text}",
            "<|channel|>commentary(? <|constrain|>{=json}?)(? {=json}?)<|message|>{text}<|end|><|start|>assistant{calls}",
            "{calls}",
        ),
        ignored=("<|end|>", "<|call|>", "<|return|>", "<|start|>assistant"),
        aliases=("openai", "openai_gptoss"),
        hints=(("<|channel|>",),),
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
        "kimi_k3",
        (
            Calls(
                '<|open|>call tool="{name}" index="{ordinal}"<|sep|>{arguments}<|close|>call<|sep|>',
                KIMI_TAGS := Tags(
                    '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
                    string_type="string",
                ),
                block=(KIMI_BLOCK := "<|open|>tools<|sep|>{calls}<|close|>tools<|sep|>"),
            ),
        ),
        also_reads=(
            Calls('<|open|>call tool="{name}"<|sep|>{arguments}<|close|>call<|sep|>', KIMI_TAGS, block=KIMI_BLOCK),
        ),
        reasoning=("<|open|>think<|sep|>{text}<|close|>think<|sep|>",),
        after_reasoning="<|open|>response<|sep|>",
        turns=(
            "{text}<|close|>response<|sep|><|close|>message<|sep|>",
            "{text}<|close|>response<|sep|>{calls}<|close|>message<|sep|>",
        ),
        ignored=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>", "<|end_of_msg|>"),
        hints=(("<|end_of_msg|>",),),
    ),
    Format(
        "inkling",
        (
            Calls(
                "{name}<|content_invoke_tool_json|>{arguments}<|end_message|>",
                INKLING_CALL := JsonCall(arguments_keys=("args", "arguments")),
                between="<|message_model|>",
            ),
        ),
        also_reads=(Calls("<|content_invoke_tool_json|>{arguments}<|end_message|>", INKLING_CALL),),
        reasoning=("<|content_thinking|>{text}<|end_message|>",),
        after_reasoning="<|message_model|>",
        turns=(
            "<|content_text|>{text}<|end_message|>",
            "<|content_text|>{text}<|end_message|><|message_model|>{calls}",
            "{calls}",
        ),
        ignored=("<|end_message|>", "<|message_model|>"),
        hints=(("<|content_invoke_tool_json|>",),),
    ),
    Format(
        "plamo3",
        (
            Calls(
                "<|plamo:begin_tool_request:plamo|><|plamo:begin_tool_name:plamo|>{name}<|plamo:end_tool_name:plamo|>"
                "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>{arguments}"
                "<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>",
                JsonObject(),
                block=(PLAMO_BLOCK := "<|plamo:begin_tool_requests:plamo|>{calls}<|plamo:end_tool_requests:plamo|>"),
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
    MINIMAX_M2,
    Format(
        "minimax_m3",
        (
            Calls(
                MINIMAX + '<invoke name="{name}">{arguments}' + MINIMAX + "</invoke>\n",
                Elements(MINIMAX),
                block=MINIMAX + "<tool_call>\n{calls}" + MINIMAX + "</tool_call>",
            ),
        ),
        reasoning=("<mm:think>{text}</mm:think>",),
        turns=("(?</mm:think>?){text}", "(?</mm:think>?){text}{calls}", "{calls}"),
        hints=((MINIMAX,),),
    ),
    Format(
        "mistral",
        (Calls("[TOOL_CALLS]{name}(?[CALL_ID]{id}?)[ARGS]{arguments}", JsonObject()),),
        also_reads=(MISTRAL_LIST := _json_list("[TOOL_CALLS](? ?)[{calls}]"),),  # vLLM has one name for the two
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
        "gemma4",
        (Calls("<|tool_call>call:{name}{arguments}<tool_call|>", BareKeys('<|"|>')),),
        reasoning=("<|channel>thought\n{text}\n<channel|>",),
        result='<|tool_response>response:{name}{value:<|"|>{text}<|"|>}<tool_response|>',
        hints=(("<|tool_call>call:",), ("<|tool_call>", "<tool_call|>")),
    ),
    Format(
        "functiongemma",
        (Calls("<start_function_call>call:{name}{arguments}<end_function_call>", BareKeys("<escape>")),),
        result="<start_function_response>response:{name}{value:<escape>{text}<escape>}<end_function_response>",
        hints=(("<start_function_call>",),),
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
        "step3",
        (
            replace(
                STEP_CALLS,
                call="<｜tool_call_begin｜>function<｜tool_sep｜>" + STEP_CALLS.call.strip() + "<｜tool_call_end｜>\n",
            ),
        ),
        reasoning=("<think>\n{text}\n</think>\n",),
        turns=NEW_LINE,
        hints=(("steptml:",),),
    ),
    Format(
        "dots",
        (Calls(DOTS_CALLS.block.replace("{calls}", DOTS_CALLS.call), DOTS_CALLS.arguments, between="\n"),),
        also_reads=(DOTS_CALLS,),
        reasoning=THINK,
        turns=NEW_LINE,
        hints=(("<dots_function_call>",),),
    ),
    Format(
        "k2_horizon",
        (
            Calls(
                "<ifm|tool_call>{name}\n{arguments}</ifm|tool_call>\n",
                Tags(
                    "<ifm|arg_key>{key}</ifm|arg_key>\n(?<ifm|arg_type>{type}</ifm|arg_type>\n?)"
                    "<ifm|arg_value>{value}</ifm|arg_value>\n"
                ),
                block=(IFM_BLOCK := "<ifm|tool_calls>\n{calls}</ifm|tool_calls>"),
            ),
            Calls("<ifm|tool_call>{arguments}</ifm|tool_call>\n", JsonCall(), block=IFM_BLOCK),
        ),
        reasoning=tuple(f"<ifm|{tag}>{{text}}</ifm|{tag}>" for tag in ("think", "think_fast", "think_faster")),
        hints=(("<ifm|tool_calls>",),),
    ),
    Format(
        "minicpm5",
        (
            Calls(
                '<function name="{name}">{arguments}</function>',
                Tags('<param name="{key}">{value}</param>', cdata=True),
                between="\n",
            ),
        ),
        reasoning=THINK,
        turns=NEW_LINE,
        hints=(('<param name="',), ('<param name=\\"',)),
    ),
    Format(
        "seed_oss",
        (_functions("seed:tool_call", "\n"),),
        reasoning=("<seed:think>{text}</seed:think>",),
        turns=NEW_LINE,
        hints=(("<seed:tool_call>",),),
    ),
    Format("mimo", (_functions("tool_call", ""),), reasoning=TIGHT_THINK, hints=(("<tool_call><function=", "MiMo"),)),
    Format(
        "qwen3_coder",
        (_functions("tool_call", "\n", framed=True),),
        reasoning=THINK,
        turns=NEW_PARAGRAPH,
        aliases=("qwen3_xml", "step3p5", "nemotron_v3", "granite_thinking_parser", "minicpmv"),
        hints=(("<function=", "<parameter="),),
    ),
    Format(
        "hy_v3",
        (
            Calls(
                "<tool_call>{name}<tool_sep>\n{arguments}</tool_call>\n",
                Tags("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"),
                block="<tool_calls>\n{calls}</tool_calls>",
            ),
        ),
        reasoning=TIGHT_THINK,
        hints=(("<tool_sep", "<arg_key"),),
    ),
    Format(
        "hy_v4",
        (Calls("<tool_call>{name}{arguments}</tool_call>", GLM_TAGS, block="<tool_calls>{calls}</tool_calls>"),),
        reasoning=TIGHT_THINK,
        hints=(("<tool_calls", "<arg_key"),),
    ),
    Format(
        "glm",
        (Calls("<tool_call>{name}(?\n?){arguments}</tool_call>(?\n?)", GLM_TAGS),),
        reasoning=TIGHT_THINK,
        aliases=("glm45", "glm47", "ling3", "poolside_v1"),
        hints=(("<arg_key>",),),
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
        "olmo3",
        (Calls("{name}({arguments})", Keywords(), block="<function_calls>{calls}</function_calls>", between="\n"),),
        reasoning=THINK,
        turns=NEW_LINE,
        result="{text}",
        hints=(("<function_calls>",),),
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
        "lfm2",
        (_python_list("<|tool_call_start|>[{calls}]<|tool_call_end|>"),),
        reasoning=TIGHT_THINK,
        result="<|tool_response_start|>{text}<|tool_response_end|>",
        hints=(("<|tool_call_start|>",), ("<|tool_list_start|>",)),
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
        "pythonic",
        (_python_list("[{calls}]", bare=True), _python_list("<|python_start|>[{calls}]<|python_end|>")),
        turns=ONE_OR_THE_OTHER,
        result="{text}",
        aliases=("llama4_pythonic",),
        hints=(("<|python_start|>",), ("[func_name1(",)),
    ),
    Format(
        "llama3_json",
        (
            Calls("{arguments}", LLAMA_CALL, between="; ", bare=True),
            Calls("{arguments}", LLAMA_CALL, between="; ", block="<|python_tag|>{calls}"),
        ),
        turns=ONE_OR_THE_OTHER,
        result="{text}",
        aliases=("llama4_json",),
        hints=(("<|start_header_id|>ipython", "!<tool_call>"),),
    ),
    Format(
        "xlam",
        (Calls("{arguments}", JsonCall(), block="[{calls}]", between=", ", bare=True),),
        turns=ONE_OR_THE_OTHER,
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
        hints=(("<tool_call>", "<response>", "<think>"),),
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

# Names that are not formats of their own.
VARIANTS = (replace(MINIMAX_M2, name="minimax_m2_append_think", reasoning=(), hints=()),)
