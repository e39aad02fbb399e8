"""Seeded properties that tie each format's writer, grammar and parser together."""

import random
from functools import partial

import jsonschema
import pytest

from tests.parsers.helpers import CASES, NAMES, exact, joined, random_pieces, stream
from tests.parsers.samples import NASTY, nasty_text, random_tool, random_value, walk
from treadle.structured.grammar import Grammar
from treadle_parsers import get_format, parse, turn_grammar
from treadle_types.events import ToolCall

TOOL_NAMES = ["get", "get_all", "files.read-v2"]


def random_calls(format, tools, rng):
    calls = []
    for index in range(rng.randint(1, 3) if format.calls[0].parallel else 1):
        function = rng.choice(tools)["function"]
        arguments = random_value(function["parameters"], function["parameters"], rng, partial(nasty_text, format, rng))
        calls.append(ToolCall(function["name"], arguments, format.new_call_id(function["name"], index)))
    return calls


def turns(name, rounds, each):
    """Tools, and turns written for them, each with what it should parse to."""
    format, rng = get_format(name), random.Random(name)
    for _ in range(rounds):
        tools = [random_tool(tool_name, rng) for tool_name in TOOL_NAMES]
        written = []
        for _ in range(each):
            calls = random_calls(format, tools, rng)
            # Kimi K3's prompt opens either the reasoning or the response, so its turn is checked from both.
            thought = rng.choice(["", "Is 2 < 3?\n\nYes."]) if format.reasoning else ""
            text = "" if format.calls[0].bare else rng.choice(["", "One <b>moment</b>."])
            written.append((joined(format.write_turn(text, calls, thought)), thought, text, calls))
        yield tools, written


@pytest.mark.parametrize("name", NAMES)
def test_the_parser_recovers_written_calls(name):
    rng = random.Random(0)
    for tools, written in turns(name, 10, 4):
        for output, thought, text, calls in written:
            result = stream(name, random_pieces(output, rng), tools=tools)
            assert (result.reasoning, result.content, exact(result.tool_calls)) == (thought, text, exact(calls)), output
            assert not result.malformed


@pytest.mark.parametrize("name", NAMES)
def test_the_matcher_accepts_written_calls(name):
    for tools, written in turns(name, 2, 5):
        grammar = Grammar(turn_grammar(name, tools=tools, thinking=True))
        for output, *_ in written:
            assert grammar.accepts(output), output


@pytest.mark.parametrize("name", NAMES)
def test_walks_of_the_grammar_parse_into_valid_calls(name):
    format, rng = get_format(name), random.Random(name)
    for _ in range(30):
        tools = [random_tool(tool_name, rng) for tool_name in TOOL_NAMES]
        choice, parallel, opened = rng.choice(["required", "get", "auto"]), rng.random() < 0.5, rng.random() < 0.5
        tree = turn_grammar(
            name,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=parallel,
            thinking=True,
            starts_in_reasoning=opened,
        )
        output = walk(tree, rng, partial(nasty_text, format, rng))
        result = parse(name, output, tools=tools, starts_in_reasoning=opened)
        assert not result.malformed, output
        assert choice == "auto" or (result.tool_calls and not result.content), output
        assert parallel or len(result.tool_calls) <= 1, output
        assert choice != "get" or [call.name for call in result.tool_calls] == ["get"], output
        for call in result.tool_calls:
            jsonschema.validate(call.arguments, tools[TOOL_NAMES.index(call.name)]["function"]["parameters"])


@pytest.mark.parametrize("name", NAMES)
def test_damaged_output_never_raises_and_parses_alike_for_every_split(name):
    format, rng = get_format(name), random.Random(name)
    cases = [case for case in CASES if case["format"] == name]
    for _ in range(80):
        case = rng.choice(cases)
        text = case["output"]
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(text))
            junk = rng.choice(
                ["", rng.choice([*NASTY, "\ud800"]), rng.choice(format.markers or NASTY), text[:at][-30:]]
            )
            text = text[:at] + junk + text[at + rng.choice([0, 0, 1, 7, 10_000]) :]
        options = {
            "tools": rng.choice([case["tools"]] * 5 + [None]),
            "starts_in_reasoning": case["starts_in_reasoning"],
            "structured": rng.random() < 0.2,
        }
        whole = parse(name, text, **options)
        assert stream(name, text, **options) == whole, text
        assert stream(name, random_pieces(text, rng), **options) == whole, text
        assert all(part.strip() in whole.content for part in whole.malformed), text
