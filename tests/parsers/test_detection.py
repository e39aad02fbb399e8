import json
import sys

import pytest

from tests.parsers.helpers import CASES, joined, tool
from treadle_parsers import all_formats, detect, get_format, parse, turn_grammar
from treadle_types.errors import RequestError
from treadle_types.events import ToolCall

# vLLM's tool and reasoning parser names, apart from those that are a format's own name.
ALIASES = {
    "hermes": "qwen3_json granite4 qwen3 holo2",
    "qwen3_coder": "qwen3_xml step3p5 nemotron_v3 granite_thinking_parser minicpmv",
    "llama3_json": "llama4_json",
    "pythonic": "llama4_pythonic",
    "deepseek_v3": "deepseek_r1",
    "harmony": "openai openai_gptoss",
    "glm": "glm45 glm47 ling3 poolside_v1",
    "granite3": "granite",
    "granite_20b_fc": "granite-20b-fc",
    "cohere_command": "cohere_command3 cohere_command4",
    "phi4_mini": "phi4_mini_json",
}
# What a chat template holds besides the text of a turn.
ALSO = {
    "llama3_json": "<|start_header_id|>ipython<|end_header_id|>",
    "pythonic": "<|start_header_id|>ipython <|python_start|>",
    "kimi_k3": "<|end_of_msg|>",
    "granite3": "<|start_of_role|>",
    "hunyuan_a13b": "<|extra_4|>",
    "xlam": "You can make calls in a single JSON array.",
}


def test_aliases():
    for name, aliases in ALIASES.items():
        assert {get_format(alias).name for alias in aliases.split()} == {name}
    with pytest.raises(RequestError, match=r"unknown format 'hermès'.*hermes"):
        get_format("hermès")
    assert parse("minimax_m2_append_think", "hm</think>yes", starts_in_reasoning=True).content == "hm</think>yes"


def test_the_name_mistral_reads_both_of_its_formats():
    for case in (case for case in CASES if case["format"] == "mistral_array"):
        assert parse("mistral", case["output"], case["tools"]) == parse("mistral_array", case["output"], case["tools"])


@pytest.mark.parametrize("format", all_formats(), ids=lambda format: format.name)
def test_a_template_that_writes_a_formats_turns_is_detected(format):
    outputs = [case["output"] for case in CASES if case["format"] == format.name]
    assert detect("".join(outputs) + ALSO.get(format.name, "")) is format


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("HuggingFaceTB/SmolLM3-3B", "hermes"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "granite3"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
    ],
)
def test_real_templates(model, name):
    from transformers import AutoTokenizer

    format = detect(AutoTokenizer.from_pretrained(model).chat_template)
    assert (format and format.name) == name
    assert name != "hermes" or format.reasoning_opener == "<think>"


@pytest.mark.parametrize(
    ("model_type", "name"), [("qwen3", "hermes"), ("qwen3_5", "qwen3_coder"), ("gemma4", "gemma4")]
)
def test_transformers_own_response_templates(model_type, name):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
    from transformers.utils.chat_parsing import parse_response

    description = next(value for types, value in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    format = detect("", description)
    for case in (case for case in CASES if case["format"] == name):
        options = {"tools": case["tools"], "starts_in_reasoning": case["starts_in_reasoning"]}
        assert parse(format, case["output"], **options) == parse(name, case["output"], **options)

    tools, call = [tool("f", {"s": {"type": "string"}, "n": {"type": "integer"}})], ToolCall("f", {"s": "a b", "n": 1})
    theirs = parse_response(joined(format.write_turn("", [call], "hm")), description, prefix="", tools=tools)
    assert [entry["function"] for entry in theirs["tool_calls"]] == [{"name": "f", "arguments": call.arguments}]
    assert detect(get_format(name).hints[0][0] + "<parameter=", description).name == name
    assert detect("[TOOL_CALLS]", description).name == "hf"


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (
            {
                "open": "<do>",
                "close": "</do>",
                "content": "json",
                "transform_each": True,
                "transform": {"function": {"name": "{tool}", "arguments": "{with}"}},
            },
            '<do>[{"tool": "f", "with": {"n": 1}}]</do>',
        ),
        ({"open": ["<py>", "<python>"], "close": "</py>", "content": "python-call-list"}, "<python>[f(n=1)]</py>"),
        (
            {
                "open_pattern": r"(?:<a>|<b>)fn\.(?P<fn>[\w.]+):\d+\s*<go>",
                "close": "<stop>",
                "content": "json",
                "transform": {"function": {"name": "{fn}", "arguments": "{content}"}},
            },
            '<b>fn.f:3 <go>{"n": 1}<stop>',
        ),
        (
            {
                "open_pattern": r'<f n="(?P<name>[^"]+)">',
                "close": "</f>",
                "content": "xml-inline",
                "content_args": {
                    "tag_pattern": r'<p k="(?P<key>\w+)" s="(?P<s>yes|no)">(?P<value>.*?)</p>',
                    "value_parser_by": {"group": "s", "parsers": {"yes": {"name": "text"}, "no": {"name": "json"}}},
                },
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            },
            '<f n="f"><p k="n" s="no">1</p></f>',
        ),
    ],
)
def test_response_templates_of_unknown_formats(field, text):
    format = detect(None, {"fields": {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": field}})
    result = parse(format, "<hm>So.</hm>Yes." + text, [tool("f")])
    assert (result.reasoning, result.content, result.tool_calls) == ("So.", "Yes.", [ToolCall("f", {"n": 1})])
    assert turn_grammar(format, tools=[tool("f")]) is not None


@pytest.mark.parametrize(
    "fields", [{"tool_calls": {"open_pattern": "<a>.*<b>"}}, {"mood": {}}, {"thinking": {"open": 3}}]
)
def test_an_unusable_response_template_warns_and_leaves_the_chat_template(fields):
    with pytest.warns(UserWarning, match="response_template is not used"):
        assert detect("<tool_call>", {"fields": fields}).name == "hermes"


def test_an_installed_package_adds_a_format(tmp_path, monkeypatch, request):
    (tmp_path / "acme_format.py").write_text(
        "from treadle_parsers import Calls, Format, JsonObject\n"
        "ACME = Format('acme', (Calls('<run {name}>{arguments}</run>', JsonObject()),), hints=(('<run ',),))\n"
    )
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[treadle.formats]\nacme = acme_format:ACME\n")
    monkeypatch.syspath_prepend(tmp_path)
    all_formats.cache_clear()
    request.addfinalizer(all_formats.cache_clear)
    request.addfinalizer(lambda: sys.modules.pop("acme_format"))

    assert detect("<run x> <tool_call>").name == "acme"
    assert parse("acme", f"<run f>{json.dumps({'n': 1})}</run>", [tool("f")]).tool_calls == [ToolCall("f", {"n": 1})]
