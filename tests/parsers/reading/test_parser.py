"""Behaviour that the formats share, and the corners of each encoding."""

import json
from dataclasses import replace

import pytest

from tests.parsers.helpers import NAMES, exact, joined, stream, tool
from treadle_parsers import Parser, get_format, parse
from treadle_types.events import ToolCall

TOOLS = [tool("f", {"s": {"type": "string"}, "list": {"type": "array", "items": {"type": "string"}}})]
CALL = ToolCall("f", {"s": "some words"}, "abcdefghi")


def read(format, text, tools=TOOLS, **options):
    result = parse(format, text, tools, **options)
    assert stream(format, text, tools=tools, **options) == result
    return result


def assert_arguments(format, text, arguments, tools=TOOLS):
    result = read(format, text, tools)
    assert (exact(result.tool_calls), result.content) == (exact([ToolCall("f", arguments)]), "")


@pytest.mark.parametrize("name", NAMES)
def test_arguments_stream_before_the_call_ends(name):
    call = ToolCall("f", {"list": ["first", "a LAST"], "s": "early LATE"})
    text = joined(get_format(name).write_turn(calls=[call]))
    for stop, wanted in (("LAST", '["first", "a '), ("LATE", '"early ')):
        events = Parser(name, TOOLS).feed(text[: text.index(stop)])
        assert "".join(event.text for event in events if event.type == "tool_call_delta").endswith(wanted)


@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_is_cut_off_is_content_and_flagged(name):
    text = joined(get_format(name).write_turn(calls=[CALL]))
    result = read(name, text[: text.index("words")])
    assert not result.tool_calls
    assert result.content.endswith("some ")
    assert [part.strip() for part in result.malformed] == [result.content.strip()]


@pytest.mark.parametrize("name", NAMES)
def test_without_tools_a_call_is_content(name):
    result = read(name, joined(get_format(name).write_calls([CALL])), tools=None)
    assert (result.tool_calls, result.malformed) == ([], [])
    assert "some words" in result.content


@pytest.mark.parametrize("name", NAMES)
def test_a_structured_answer_comes_back_exactly(name):
    format = get_format(name)
    inside = joined(format.write_turn("x", [CALL], "y")) + "".join((*format.markers, *format.ignored))
    answer = json.dumps({"name": "f", "note": inside}, ensure_ascii=False)
    thought = "Hm." if format.reasoning else ""
    result = read(name, joined(format.write_turn(answer, reasoning=thought)), structured=True)
    assert (result.reasoning, result.content, result.tool_calls, result.malformed) == (thought, answer, [], [])
    assert read(name, joined(format.write_turn(calls=[CALL])), structured=True).tool_calls == [CALL]


def test_only_what_may_become_a_marker_is_held_back():
    parser = Parser("hermes", TOOLS)
    said = ["".join(event.text for event in parser.feed(piece)) for piece in ("If a ", "<", " b <to", "p>", "\n", "x")]
    assert said == ["If a ", "", "< b ", "<top>", "", "\nx"]
    assert [event.text for event in Parser("hermes").feed("a <tool_call\n")] == ["a <tool_call\n"]


@pytest.mark.parametrize(
    "text", ["  indented\n\n", "\n", "Use <think> and </think>.", "a <tool_", "import functools\n"]
)
def test_plain_text_is_untouched(text):
    for name in ("hermes", "phi4_mini", "llama3_json", "pythonic", "granite3"):
        assert read(name, text) == replace(read(name, ""), content=text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("llama3_json", '{"name": "f"}'),
        ("llama3_json", '{"name": "f", "description": "A tool.", "parameters": {}}'),
        ("llama3_json", 'Send {"name": "f", "parameters": {}}'),
        ("xlam", "[]"),
        ("xlam", '[1, 2] and [{"a": 1}]'),
        ("xlam", '[{"name": "f", "arguments": {}}, 3]'),
        ("pythonic", "[see this](a link)"),
        ("pythonic", "[f(x) for x in xs]"),
        ("pythonic", '[f(s="a")] would do it'),
    ],
)
def test_unmarked_text_without_the_shape_of_calls_is_content(name, text):
    result = read(name, text)
    assert (result.content, result.tool_calls) == (text, [])


def test_a_structured_answer_is_a_call_only_if_it_names_a_tool():
    text = '{"name": "Ada", "parameters": {}}'
    assert read("llama3_json", text).tool_calls == [ToolCall("Ada")]
    assert read("llama3_json", text, structured=True).content == text
    assert read("hermes", "<think>a", structured=True, thinking=False).content == "<think>a"


def test_a_malformed_call_fails_alone():
    bad, good = '<tool_call>{"name": "f", "arguments": {"s": oops}}</tool_call>', '<tool_call>{"name": "f"}</tool_call>'
    result = read("hermes", good + bad + good + "Done.")
    assert (result.tool_calls, result.content, len(result.malformed)) == ([ToolCall("f")] * 2, bad + "\nDone.", 1)


@pytest.mark.parametrize("value", ["[" * 5000, "9" * 5000, "1e999", "NaN", '"\\x"'])
def test_values_that_json_cannot_hold_are_malformed(value):
    result = read("mistral", text := '[TOOL_CALLS]f[ARGS]{"n": ' + value + "}")
    assert (result.content, len(result.malformed)) == (text, 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{\n "arguments" : {"s":"\\u0061"},\n "id": [1], "name": "f"}\n\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"s\\": \\"a\\"}"}</tool_c'),
        ("granite3", '<|tool_call|> \n[\n {"arguments": {"s": "a"}, "name": "f"} \n]\n'),
        ("llama3_json", '\n{"type": "function", "name": "f", "parameters": {"s": "a"}};'),
        ("llama3_json", '<|python_tag|> {"parameters": {"s": "a"}, "name": "f"}'),
        ("mistral", '[TOOL_CALLS] f [CALL_ID] abc [ARGS] {"s": "a"}'),
        ("internlm", '<|action_start|> <|plugin|>{"name": "f", "arguments": {"s": "a"}}\n<|action_end|>'),
        ("harmony", ' to=functions.f<|channel|>analysis <|constrain|> json<|message|>{"s": "a"}<|call|>'),
        ("harmony", '<|channel|>final to=functions.f<|message|>{"s": "a"}'),
        ("harmony", '<|channel|>analysis to=functions.f code<|message|>{"s": "a"}'),
        ("harmony", '<|channel|>commentary to=functions.f<|constrain|>json<|message|>{"s": "a"}'),
        ("inkling", '<|content_invoke_tool_json|>{"args": {"s": "a"}, "name": "f"}<|end_message|>'),
        ("gemma4", '<|tool_call>call:f{ s : <|"|>a<|"|> }\n<tool_call|>'),
        ("qwen3_coder", "<tool_call><function=f><parameter=s>a</parameter></function></tool_call>"),
        ("pythonic", "<|python_start|> [ f( s = 'a', ), ] <|python_end|>"),
        ("olmo3", "<function_calls>\nf(\n  s='a'\n)\n</function_calls>"),
        ("minicpm5", '<function  name="f" >\n<param name="s">\n<![CDATA[a]]>\n</param>\n</function>'),
        ("muse_glimmer", 'to=f<|message|><atem:function_calls><atem:invoke name="f"><atem:parameter name="s">a</atem:parameter></atem:invoke>'),  # noqa: E501
        ("kimi_k3", '<|open|>tools<|sep|> <|open|>call tool="f"<|sep|> <|open|>argument key="s" type="string"<|sep|>a<|close|>argument<|sep|> <|close|>call<|sep|>'),  # noqa: E501
    ],
)  # fmt: skip
def test_layout_is_free(name, text):
    assert_arguments(name, text, {"s": "a"})


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        (r"'it\'s \x41\101\u00e9\U0001F30A\N{BULLET}\d'", "it's AAé🌊•\\d"),
        (r'"\ud83c\udf0a"', "🌊"),
        ('"""two "quoted"\nlines"""', 'two "quoted"\nlines'),
        (r"r'\n\''", "\\n\\'"),
        ("''", ""),
        ("(1, -2.50, +3, .5, 1e3, 0x10, 1_000,)", [1, -2.5, 3, 0.5, 1000.0, 16, 1000]),
        ("{'a': [true, None, null], 1: False}", {"a": [True, None, None], "1": False}),
    ],
)
def test_python_literals(literal, value):
    assert_arguments("pythonic", f"[f(from={literal})]", {"from": value})


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 007\n", " 007\n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, " 7\n", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "2.0", 2.0),
        ({"type": "boolean"}, "True", True),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/count"}]}, "12", 12),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "array"]}, "[not a list", "[not a list"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "['a']", ["a"]),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        ({"type": "array"}, '["</arg_value>"]', ["</arg_value>"]),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "a b", "a b"),
    ],
)
def test_raw_values_are_typed_by_the_schema(schema, text, value):
    defined = {"code": {"type": "string"}, "count": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}}
    tools = [tool("f", {"v": schema}, **{"$defs": defined})]
    assert_arguments(
        "glm", f"<tool_call>f<arg_key>v</arg_key><arg_value>{text}</arg_value></tool_call>", {"v": value}, tools
    )


def test_only_some_formats_frame_values_with_line_breaks():
    text = "<tool_call><function=f><parameter=s>\n\na\n\n</parameter></function></tool_call>"
    assert_arguments("qwen3_coder", text, {"s": "\na\n"})
    assert_arguments("mimo", text, {"s": "\n\na\n\n"})


def test_a_tag_that_states_the_type_outranks_the_schema():
    text = joined(get_format("deepseek_v4").write_calls([ToolCall("f", {"s": 12, "list": "12"})]))
    assert_arguments("deepseek_v4", text, {"s": 12, "list": "12"})


def test_elements_without_a_schema_and_with_markers_inside():
    arguments = {"s": "a]<]minimax[>[</invoke>b", "list": [], "other": {"rows": [[1], [2, "x"]]}}
    assert_arguments("minimax_m3", joined(get_format("minimax_m3").write_calls([ToolCall("f", arguments)])), arguments)


def test_harmony_joins_messages_of_a_channel():
    messages = [("analysis", "A."), ("commentary", "B."), ("analysis", "C."), ("final <|constrain|>json", "{}")]
    text = "<|end|><|start|>assistant".join(f"<|channel|>{channel}<|message|>{body}" for channel, body in messages)
    result = read("harmony", text + "<|return|>")
    assert (result.reasoning, result.content) == ("A.\nC.", "B.\n{}")


def test_text_that_resembles_the_element_prefix_is_a_value():
    text = "a ]<]minimax[> [ b"
    assert_arguments(
        "minimax_m3", joined(get_format("minimax_m3").write_calls([ToolCall("f", {"s": text})])), {"s": text}
    )


def test_whitespace_may_follow_a_code_fence():
    text = joined(get_format("deepseek_v3").write_calls([CALL])).replace("```<", "```\n<")
    assert_arguments("deepseek_v3", text, CALL.arguments)


@pytest.mark.parametrize("name", NAMES)
def test_a_stray_space_anywhere_leaves_the_parser_moving(name):
    text = joined(get_format(name).write_turn("x", [ToolCall("f", {"s": "a", "list": ["b"]}, "abcdefghi")]))
    for at in range(len(text)):
        result = parse(name, f"{text[:at]} {text[at:]}", TOOLS)
        assert result.tool_calls or result.content
