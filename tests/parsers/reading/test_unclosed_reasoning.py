"""A model may go from its reasoning to a call without closing the block."""

import random

import pytest

from tests.engine.grammar.walking import program_of, takes
from tests.parsers.helpers import NAMES, exact, joined, marker_vocabulary, random_pieces, stream, tool
from treadle.cores.chat.decoding import OutputDecoder
from treadle_engine.request import EngineOutput, EngineRequest, SamplingParams
from treadle_parsers import Parser, get_format, parse, turn_grammar
from treadle_parsers.syntax import template
from treadle_types.events import ToolCall

TOOLS = [tool("f", {"s": {"type": "string"}, "n": {"type": "integer"}})]
CALL, OTHER = ToolCall("f", {"s": "some words"}, "abcdefghi"), ToolCall("f", {"n": 2}, "bcdefghij")
THINKERS = [name for name in NAMES if get_format(name).reasoning]
WITH_BLOCKS = [name for name in THINKERS if not get_format(name).after_reasoning]


def read(name, text, opened=True):
    options = {"tools": TOOLS, "starts_in_reasoning": opened}
    result = parse(name, text, **options)
    assert stream(name, text, **options) == result == stream(name, random_pieces(text, random.Random(0)), **options)
    return result.reasoning.strip(), result.content, exact(result.tool_calls)


def written(name, *calls):
    """Calls as they come after reasoning, less its closer."""
    format = get_format(name)
    return joined(format.write_turn(calls=calls, reasoning="?")).partition(format.reasoning_closer)[2]


@pytest.mark.parametrize("name", THINKERS)
def test_calls_in_reasoning_that_is_never_closed_are_calls(name):
    for calls in ([CALL], [CALL, OTHER]):
        text = "I will ask." + written(name, *calls)
        assert read(name, text) == ("I will ask.", "", exact(calls))
        assert read(name, get_format(name).reasoning_opener + text, opened=False) == ("I will ask.", "", exact(calls))


@pytest.mark.parametrize("name", WITH_BLOCKS)
def test_a_call_in_reasoning_that_is_closed_is_a_draft(name):
    format = get_format(name)
    whole = joined(format.write_calls([CALL])).strip()
    for draft in (whole, whole[: whole.index("words")]):
        thought = f"Perhaps {draft} No."
        assert read(name, joined(format.write_turn("", [OTHER], thought)), False) == (thought, "", exact([OTHER]))
        assert read(name, joined(format.write_turn("Hi.", [], thought)), False) == (thought, "Hi.", [])


@pytest.mark.parametrize("name", WITH_BLOCKS)
def test_the_closer_of_reasoning_may_be_in_an_argument(name):
    call = ToolCall("f", {"s": f"a {get_format(name).reasoning_closer} b"})
    assert read(name, "Hm." + written(name, call)) == ("Hm.", "", exact([call]))


@pytest.mark.parametrize("name", WITH_BLOCKS)
def test_what_is_no_whole_call_of_an_offered_tool_stays_reasoning(name):
    for text in (written(name, CALL).partition("words")[0], written(name, ToolCall("unknown", {"n": 1}))):
        assert read(name, "Hm." + text) == (("Hm." + text).strip(), "", [])


def test_text_after_such_a_call_is_content():
    assert read("hermes", "Hm." + written("hermes", CALL) + "\nOne moment.") == ("Hm.", "One moment.", exact([CALL]))


def test_reasoning_that_names_a_marker_goes_on_streaming():
    events = Parser("hermes", TOOLS, True).feed(text := "I could use <tool_call> tags here")
    assert "".join(event.text for event in events) == text


@pytest.mark.parametrize(
    ("ending", "finish_reason", "calls"), [("stop", "tool_calls", [CALL]), ("length", "length", [])]
)
def test_a_call_in_reasoning_that_a_limit_cut_off_is_a_draft(ending, finish_reason, calls):
    decoder = OutputDecoder(EngineRequest([1], SamplingParams()), None, lambda: Parser("hermes", TOOLS, True))
    output = EngineOutput(0)
    output.text, output.finish_reason = "Perhaps" + written("hermes", CALL), ending
    update = decoder.translate([output])[-1]
    assert exact(event.call for event in update.events if event.type == "tool_call") == exact(calls)
    assert update.end.finish_reason == finish_reason


@pytest.mark.parametrize("as_tokens", [False, True])
@pytest.mark.parametrize("name", WITH_BLOCKS)
def test_the_grammar_lets_reasoning_end_in_valid_calls(name, as_tokens):
    format = get_format(name)
    vocabulary, encode = marker_vocabulary(format.markers if as_tokens else ())
    program = program_of(turn_grammar(name, tools=TOOLS, starts_in_reasoning=True), vocabulary=vocabulary)
    call, wrong = (joined(format.write_calls([each])) for each in (CALL, ToolCall("f", {"n": "x"})))
    mention = f"Use {template.leading_literal(format.calls[0].opener)} tags. "
    closed = format.reasoning_closer + joined(format.write_turn("Hi."))
    for text in (call, mention + call, mention + closed, f"{call}\nNo.{closed}"):
        assert takes(program, encode("Hm. " + text)), text
    assert not takes(program, encode("Hm. " + wrong))
    assert not takes(program, encode("Hm."))


def test_a_thinking_budget_cannot_force_its_closer_into_an_argument():
    constraint = program_of(turn_grammar("qwen3_coder", tools=TOOLS, starts_in_reasoning=True)).start()
    assert all(map(constraint.accept, ("Hm." + written("qwen3_coder", CALL).partition("words")[0]).encode()))
    assert not all(map(constraint.accept, b"\n</think>"))
