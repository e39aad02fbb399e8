"""Formats whose arguments are Python's or Gemma's literals."""

from treadle_parsers.encodings.bare_keys import BareKeys
from treadle_parsers.encodings.keywords import Keywords
from treadle_parsers.formats.common import NEW_LINE, TEXT_OR_CALLS, THINK, TIGHT_THINK
from treadle_parsers.spec import Calls, Format


def _python_list(block: str, bare: bool = False) -> Calls:
    return Calls("{name}({arguments})", Keywords(), block=block, between=", ", bare=bare)


FORMATS = (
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
        "olmo3",
        (Calls("{name}({arguments})", Keywords(), block="<function_calls>{calls}</function_calls>", between="\n"),),
        reasoning=THINK,
        turns=NEW_LINE,
        result="{text}",
        hints=(("<function_calls>",),),
    ),
    Format(
        "lfm2",
        (_python_list("<|tool_call_start|>[{calls}]<|tool_call_end|>"),),
        reasoning=TIGHT_THINK,
        result="<|tool_response_start|>{text}<|tool_response_end|>",
        hints=(("<|tool_call_start|>",), ("<|tool_list_start|>",)),
    ),
    Format(
        "pythonic",
        (_python_list("[{calls}]", bare=True), _python_list("<|python_start|>[{calls}]<|python_end|>")),
        turns=TEXT_OR_CALLS,
        result="{text}",
        aliases=("llama4_pythonic",),
        hints=(("<|python_start|>",), ("[func_name1(",)),
    ),
)
