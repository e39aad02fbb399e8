"""Formats whose turn is a series of messages or elements."""

from treadle_parsers.encodings.json_objects import JsonCall, JsonObject
from treadle_parsers.encodings.tags import Tags
from treadle_parsers.formats.common import invokes
from treadle_parsers.spec import Calls, Format

MUSE_CALLS = invokes(" to={name}<|message|><atem:function_calls>\n{calls}</atem:function_calls>", "atem:")
HARMONY_BODY = "(? <|constrain|>{=json}?)(? {=json}?)<|message|>"  # a header may end in a content type
KIMI_TAGS = Tags(
    '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
    string_type="string",
)
KIMI_BLOCK = "<|open|>tools<|sep|>{calls}<|close|>tools<|sep|>"
INKLING_CALL = JsonCall(arguments_keys=("args", "arguments"))

FORMATS = (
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
        also_reads=(MUSE_CALLS, invokes("<atem:function_calls>{calls}</atem:function_calls>", "atem:")),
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
            Calls("<|channel|>{=commentary} to=functions.{name}" + HARMONY_BODY + "{arguments}", JsonObject()),
            Calls(" to=functions.{name}(?<|channel|>{=commentary}?)" + HARMONY_BODY + "{arguments}", JsonObject()),
        ),
        reasoning=("<|channel|>analysis" + HARMONY_BODY + "{text}<|end|>",),
        after_reasoning="<|start|>assistant",
        turns=(
            "<|channel|>final" + HARMONY_BODY + "{text}",
            "<|channel|>commentary" + HARMONY_BODY + "{text}<|end|><|start|>assistant{calls}",
            "{calls}",
        ),
        ignored=("<|end|>", "<|call|>", "<|return|>", "<|start|>assistant"),
        aliases=("openai", "openai_gptoss"),
        hints=(("<|channel|>",),),
    ),
    Format(
        "kimi_k3",
        (
            Calls(
                '<|open|>call tool="{name}" index="{ordinal}"<|sep|>{arguments}<|close|>call<|sep|>',
                KIMI_TAGS,
                block=KIMI_BLOCK,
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
                INKLING_CALL,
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
)
