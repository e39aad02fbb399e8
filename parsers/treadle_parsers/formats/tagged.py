"""Formats whose arguments are tags."""

from dataclasses import replace

from treadle_parsers.encodings.elements import Elements
from treadle_parsers.encodings.json_objects import JsonCall
from treadle_parsers.encodings.tags import Tags
from treadle_parsers.formats.common import NEW_LINE, NEW_PARAGRAPH, THINK, TIGHT_THINK, invokes
from treadle_parsers.spec import Calls, Format

GLM_TAGS = Tags("<arg_key>{key}</arg_key>(?\n?)<arg_value>{value}</arg_value>(?\n?)")
MINIMAX = "]<]minimax[>["
DOTS_CALLS = invokes("<dots_function_call>\n{calls}</dots_function_call>", framed=True)
STEP_CALLS = invokes("<｜tool_calls_begin｜>\n{calls}<｜tool_calls_end｜>", "steptml:")
IFM_BLOCK = "<ifm|tool_calls>\n{calls}</ifm|tool_calls>"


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
    (invokes("<minimax:tool_call>\n{calls}</minimax:tool_call>"),),
    reasoning=THINK,
    turns=NEW_LINE,
    result="<response>{text}</response>",
    hints=(("<minimax:tool_call>",),),
)

FORMATS = (
    _dsml("deepseek_v41", "calls", " ", ("｜DSML｜ ",), ("｜DSML｜", " calls>")),
    _dsml("deepseek_v32", "function_calls", "", ("｜DSML｜", "function_calls")),
    _dsml("deepseek_v4", "tool_calls", "", ("｜DSML｜",)),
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
                block=IFM_BLOCK,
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
    Format("mimo", (_functions("tool_call", ""),), reasoning=TIGHT_THINK, hints=(("<tool_call><function=",),)),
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
)
