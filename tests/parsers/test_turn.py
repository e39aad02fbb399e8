"""The turn grammar, through the matcher that sampling uses."""

import json

import pytest

from tests.engine.grammar.walking import program_of, takes
from tests.parsers.helpers import NAMES, joined, tool
from treadle.structured.grammar import Grammar
from treadle_parsers import get_format, parse, turn_grammar
from treadle_types.errors import RequestError, SchemaError
from treadle_types.events import ToolCall
from treadle_types.grammar import Json

TOOLS = [tool("f", {"n": {"type": "integer"}}, ["n"]), tool("g")]
F, G = ToolCall("f", {"n": 1}), ToolCall("g")
ANSWER = Json(json.dumps({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}))
ENCODINGS = ["hermes", "qwen3_coder", "minicpm5", "deepseek_v4", "kimi_k3", "pythonic", "gemma4", "minimax_m3"]


def allowed(name, turns, **options):
    """The labels of the turns that the grammar accepts."""
    format, grammar = get_format(name), Grammar(turn_grammar(name, **options))
    return {label for label, turn in turns.items() if grammar.accepts(joined(format.write_turn(*turn)))}


@pytest.mark.parametrize("name", NAMES)
def test_tool_choice_and_parallel_calls(name):
    turns = {
        "text": ("Hello.",),
        "json": ('{"ok": true}',),
        "f": ("", [F]),
        "g": ("", [G]),
        "both": ("", [F, G]),
        "wrong type": ("", [ToolCall("f", {"n": "x"})]),
        "missing": ("", [ToolCall("f")]),
        "unknown": ("", [ToolCall("h")]),
    }
    calls = {"f", "g", "both"} if get_format(name).calls[0].parallel else {"f", "g"}
    assert allowed(name, turns, tools=TOOLS) == {"text", "json", *calls}
    assert allowed(name, turns, tools=TOOLS, tool_choice="none") == {"text", "json"}
    assert allowed(name, turns, tools=TOOLS, tool_choice="required", parallel_tool_calls=False) == {"f", "g"}
    assert allowed(name, turns, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "g"}}) == {"g"}
    assert allowed(name, turns, tools=TOOLS, answer=ANSWER) == {"json", *calls}
    assert allowed(name, turns, tools=TOOLS, tool_choice="f", loose=["f"]) == {"f", "wrong type", "missing"}


def many_tools(count):
    members = {"n": {"type": "integer"}, "s": {"type": "string"}}
    return [tool(f"f{number}", members | {f"k{number}": {"type": "number"}}, ["n"]) for number in range(count)]


@pytest.mark.parametrize(
    "name", [name if name in ("glm", "pythonic") else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_the_grammar_of_many_tools_grows_in_step_with_them_and_takes_any_run_of_calls(name):
    few, many = (program_of(turn_grammar(name, tools=many_tools(count))) for count in (30, 90))
    assert many.size < 3.5 * few.size
    format = get_format(name)
    calls = [ToolCall("f1", {"n": 1, "s": "a) b"}), ToolCall("f19", {"n": 2, "k19": 0.5}), ToolCall("f1", {"n": 3})]
    for run in ([calls[0]], [calls[1]], calls, calls[::-1])[: 4 if format.calls[0].parallel else 2]:
        assert takes(few, joined(format.write_turn("", run)))
    assert not takes(few, joined(format.write_turn("", [calls[0], ToolCall("f2", {"n": "x"})])))


@pytest.mark.parametrize("name", [name for name in NAMES if get_format(name).reasoning])
def test_thinking_tools_and_a_schema_combine(name):
    format, thought = get_format(name), "Not {json} <at> all."
    turns = {
        "json": ('{"ok": true}', [], thought),
        "text": ("No.", [], thought),
        "f": ("", [F], thought),
        "at once": ("", [F]),
    }
    assert allowed(name, turns, tools=TOOLS, answer=ANSWER, thinking=True) == {"json", "f", "at once"}
    assert allowed(name, turns, tools=TOOLS, answer=ANSWER) == {"at once"}
    opened = Grammar(turn_grammar(name, answer=ANSWER, starts_in_reasoning=True))
    assert opened.accepts(
        thought + format.reasoning_closer + format.after_reasoning + joined(format.write_turn('{"ok": true}'))
    )
    assert not opened.accepts('{"ok": true}')


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": ["a", 2]}, ["a", 2], ["b", 3]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["a<", "é\n🌊"], ["a", "abcd"]),
        ({"type": "string", "pattern": "^a+$|z"}, ["aa", "xzx"], ["ab"]),
        ({"type": "string", "format": "date"}, ["2031-02-28"], ["soon"]),
        ({"anyOf": [{"type": "string", "maxLength": 4}, {"type": "boolean"}]}, ["tree", True], ["trees"]),
        ({"type": "integer", "minimum": 3}, [3], [2, 3.5]),
        (
            {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
            [[True]],
            [[], [1], [True] * 3],
        ),
        (
            {"type": "array", "prefixItems": [{"const": "a"}, {"type": "integer"}], "items": False},
            [["a", 1]],
            [[1], ["a", 1, 1]],
        ),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, [{"a": 1, "b": 2}], [{"a": "x"}]),
        ({"$ref": "#/$defs/node"}, [{"next": {"next": {"n": 3}, "n": 2}, "n": 1}], [{"next": {}, "n": 1}]),
    ],
)
def test_a_schema_holds_in_every_encoding(name, schema, good, bad):
    tools = [tool("f", {"v": schema}, ["v"], **{"$defs": {"node": NODE}})]
    grammar = Grammar(turn_grammar(name, tools=tools, tool_choice="required"))
    for value in good + bad:
        text = joined(get_format(name).write_turn(calls=[ToolCall("f", {"v": value})]))
        assert grammar.accepts(text) == any(value is item for item in good), text
        if value in good:
            assert parse(name, text, tools).tool_calls[0].arguments == {"v": value}


def test_nothing_to_constrain_gives_no_grammar():
    assert turn_grammar("hermes", tools=[], thinking=True) is None
    assert turn_grammar("harmony", tool_choice="none", starts_in_reasoning=True) is None


@pytest.mark.parametrize(("tools", "choice"), [(None, "required"), (TOOLS, "h"), (TOOLS, {"function": {"name": "h"}})])
def test_a_choice_that_cannot_be_met_is_refused(tools, choice):
    with pytest.raises(RequestError, match="tool_choice"):
        turn_grammar("hermes", tools=tools, tool_choice=choice)


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize(
    "schema", [{"type": 3, "enum": 4}, {"type": "array", "minItems": "x"}, {"type": "string", "pattern": 1}]
)
def test_a_senseless_schema_is_refused_by_the_grammar_and_harmless_to_the_parser(name, schema):
    tools = [tool("f", {"v": schema})]
    text = joined(get_format(name).write_turn(calls=[ToolCall("f", {"v": "x"})]))
    assert parse(name, text, tools).tool_calls == [ToolCall("f", {"v": "x"})]
    if "enum" not in schema:
        with pytest.raises(SchemaError):
            Grammar(turn_grammar(name, tools=tools))


def test_reasoning_opens_as_the_history_will_write_it():
    grammar = Grammar(turn_grammar("hermes", tools=TOOLS, thinking=True))
    assert grammar.accepts("<think>\nEasy.\n</think>\nYes.")
    assert not grammar.accepts("<think>Easy.\n</think>\nYes.")
