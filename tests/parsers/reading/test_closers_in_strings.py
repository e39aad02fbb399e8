"""An unescaped string may hold the marker that closes it."""

import random

import pytest

from tests.engine.grammar.walking import program_of, takes
from tests.parsers.helpers import NAMES, exact, joined, marker_vocabulary, random_pieces, stream, tool
from treadle_parsers import BareKeys, Elements, Parser, Tags, get_format, parse, turn_grammar
from treadle_parsers.syntax.template import plain_text, split_at
from treadle_types.events import ToolCall

TEXT = {"type": "string"}
TOOLS = [tool("f", {"s": TEXT, "t": TEXT}, ["s"])]
UNESCAPED = [name for name in NAMES if isinstance(get_format(name).calls[0].arguments, Tags | BareKeys | Elements)]
TAGGED = [name for name in NAMES if isinstance(get_format(name).calls[0].arguments, Tags) and name != "minicpm5"]


def closer_of(name):
    match encoding := get_format(name).calls[0].arguments:
        case Tags():
            return plain_text(split_at(encoding.tag, "value")[1]).strip()
        case BareKeys():
            return encoding.quote
    return encoding.prefix + "</s>"


def turn(name, *arguments):
    return joined(get_format(name).write_turn(calls=[ToolCall("f", each) for each in arguments]))


def elements(name, **arguments):
    return joined(get_format(name).calls[0].arguments.write_object(arguments))


def assert_read(name, *arguments):
    text = turn(name, *arguments)
    result = parse(name, text, TOOLS)
    assert ([call.arguments for call in result.tool_calls], result.content) == (list(arguments), ""), text
    for pieces in (text, random_pieces(text, random.Random(0))):
        assert stream(name, pieces, tools=TOOLS) == result


@pytest.mark.parametrize("layout", ["End it with {0} and go on.", "{0}x", "last {0}", "a{0}\n</config>\n{0} b"])
@pytest.mark.parametrize("name", UNESCAPED)
def test_a_closer_in_a_string_is_text(name, layout):
    text = layout.format(closer_of(name))
    assert_read(name, {"s": text})
    assert_read(name, {"s": text, "t": "next"}, {"s": "another call"})


@pytest.mark.parametrize("name", TAGGED)
def test_a_string_may_hold_whole_elements_and_calls(name):
    for text in (elements(name, x="1", y="2", s="3"), f"Write {turn(name, {'x': '1', 'y': '2'})} to call."):
        assert_read(name, {"s": text, "t": "next"}, {"s": text})


@pytest.mark.parametrize("name", TAGGED)
def test_a_string_may_open_a_tag_and_never_close_it(name):
    opened = elements(name, x="cut").partition("cut")[0] + "!"
    assert_read(name, {"s": opened, "t": f"a {closer_of(name)} b"})
    assert_read(name, {"s": opened, "undeclared": "b"}, {"s": opened})


@pytest.mark.parametrize("name", UNESCAPED)
def test_two_arguments_with_the_wrong_thing_between_them_are_not_read_as_one(name):
    closer = closer_of(name)
    before, _, after = turn(name, {"s": "one", "t": "two"}).partition("one")
    result = parse(name, before + "one" + after.replace(closer, closer + " and ", 1), TOOLS)
    assert (result.tool_calls, len(result.malformed)) == ([], 1)


@pytest.mark.parametrize("layout", ["End with:\n{end}\nand stop.", "a{end}", "a{end} as in {call} and so on"])
@pytest.mark.parametrize("others", [{}, {"t": "next"}])
@pytest.mark.parametrize("name", UNESCAPED)
def test_a_string_that_holds_the_end_of_a_call_never_gives_a_cut_argument(name, others, layout):
    call = turn(name, {"s": "VALUE"})
    arguments = {"s": layout.format(end=call.partition("VALUE")[2], call=call), **others}
    text = turn(name, arguments)
    result = parse(name, text, TOOLS)
    assert [call.arguments for call in result.tool_calls] == ([] if result.malformed else [arguments])
    for pieces in (text, random_pieces(text, random.Random(0))):
        assert stream(name, pieces, tools=TOOLS) == result


@pytest.mark.parametrize("name", UNESCAPED)
def test_text_between_calls_and_a_repeated_last_marker_spoil_no_call(name):
    first, second = turn(name, {"s": "one"}), turn(name, {"s": "two"})
    text = f"{first}\nA {closer_of(name)} ends it. Next:\n{second}{second[second.rindex('<') :]}"
    assert [call.arguments for call in parse(name, text, TOOLS).tool_calls] == [{"s": "one"}, {"s": "two"}]


@pytest.mark.parametrize("name", UNESCAPED)
def test_a_later_call_streams_before_an_earlier_one_is_certain(name):
    parser = Parser(name, TOOLS)
    before, _, after = turn(name, {"s": "one"}, {"s": "early LATE"}).partition("LATE")
    events = parser.feed(before)
    assert "".join(event.text for event in events) == '{"s": "one"}{"s": "early '
    calls = [event.call for event in parser.feed(after) + parser.finish() if event.type == "tool_call"]
    assert [call.arguments for call in calls] == [{"s": "one"}, {"s": "early "}]


def assert_never_cut(name, value):
    text = turn(name, {"s": value})
    result = parse(name, text, TOOLS)
    assert [call.arguments for call in result.tool_calls] == ([] if result.malformed else [{"s": value}]), text
    assert not result.malformed or ("START" in result.content and "STOP" in result.content)
    assert stream(name, random_pieces(text, random.Random(0)), tools=TOOLS) == result


@pytest.mark.parametrize("name", UNESCAPED)
def test_a_string_that_holds_an_end_and_then_an_opener_is_never_cut(name):
    start, _, end = turn(name, {"key": "VALUE"}).partition("VALUE")
    for length in range(start.index("key", start.index("f") + 1) - 12):
        assert_never_cut(name, f"START{end}{start[:length]} STOP")


@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize("between", ["", "\nand ", "run"])
@pytest.mark.parametrize("name", UNESCAPED)
def test_a_string_that_holds_an_end_and_then_whole_calls_is_never_cut(name, between, count):
    call = turn(name, {"s": "VALUE"})
    rest = call.partition("VALUE")[2] + (between + call) * count
    if between == "run":
        rest = turn(name, {"s": "FIRST"}, *[{"s": "VALUE"}] * count).partition("FIRST")[2]
    assert_never_cut(name, f"START{rest} STOP")


@pytest.mark.parametrize("name", UNESCAPED)
def test_a_string_that_holds_an_end_and_the_start_of_an_argument_is_written_as_two_calls_are(name):
    """So no parser can tell them apart, and the likelier reading stands."""
    two_calls = turn(name, {"s": "one"}, {"s": "two"})
    value = two_calls[two_calls.index("one") : two_calls.index("two") + 3]
    start, _, end = turn(name, {"s": "VALUE"}).partition("VALUE")
    assert start + value + end == two_calls
    assert_read(name, {"s": "one"}, {"s": "two"})


@pytest.mark.parametrize("name", UNESCAPED)
def test_a_later_call_that_is_cut_off_spoils_no_earlier_one(name):
    text = turn(name, {"s": "one"}, {"s": "two"})
    for length in range(len(turn(name, {"s": "one"})), text.index("two") + 3):
        assert stream(name, [text[:length]], tools=TOOLS).tool_calls[0].arguments == {"s": "one"}


def test_text_after_a_closer_goes_on_streaming():
    events = Parser("qwen3_coder", TOOLS).feed("<tool_call>\n<function=f>\n<parameter=s>\na </parameter> b")
    assert "".join(event.text for event in events) == '{"s": "a </parameter> b'


@pytest.mark.parametrize("as_tokens", [False, True])
@pytest.mark.parametrize("name", TAGGED)
def test_the_grammar_lets_a_string_hold_its_closer(name, as_tokens):
    vocabulary, encode = marker_vocabulary(get_format(name).markers if as_tokens else ())
    program = program_of(turn_grammar(name, tools=TOOLS, tool_choice="required"), vocabulary=vocabulary)
    assert program.matcher == "llguidance"
    for text in ("plain", f"a {closer_of(name)} b", f"a{closer_of(name)}\n</config>", closer_of(name)):
        assert takes(program, encode(turn(name, {"s": text, "t": "next"}))), text
    assert not takes(program, encode(turn(name, {"s": "a", "undeclared": "b"})))


@pytest.mark.parametrize("name", ["qwen3_coder", "minimax_m2"])
def test_the_grammar_lets_a_string_hold_elements(name):
    program = program_of(turn_grammar(name, tools=TOOLS, tool_choice="required"))
    assert takes(program, turn(name, {"s": f"<config>{elements(name, x='1', y='2')}</config>", "t": "next"}))


@pytest.mark.parametrize(("name", "markers"), [("qwen3_coder", ()), ("glm", ("<arg_value>", "</arg_value>"))])
def test_a_string_with_limits_may_hold_its_closer_and_keeps_them(name, markers):
    tools = [tool("f", {"s": TEXT | {"minLength": 1, "maxLength": 40}, "t": TEXT}, ["s"])]
    vocabulary, encode = marker_vocabulary(markers)
    program = program_of(turn_grammar(name, tools=tools, tool_choice="required"), vocabulary=vocabulary)
    assert takes(program, encode(turn(name, {"s": "plain", "t": "next"})))
    assert not takes(program, encode(turn(name, {"s": "long" * 11})))
    if not markers:
        text = turn(name, arguments := {"s": f"a {closer_of(name)} b"})
        assert takes(program, text) and exact(parse(name, text, tools).tool_calls) == exact([ToolCall("f", arguments)])
