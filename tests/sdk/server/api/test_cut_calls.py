"""A streaming client runs what looks like a whole call, so one that was cut inside a string must fail its stream."""

from dataclasses import replace

import openai
import pytest

from tests.parsers.helpers import joined
from tests.sdk.server.serving import Replay, serving
from treadle.types.job import End, Update
from treadle_parsers import Parser, get_format
from treadle_types.events import ToolCall

FORMAT = "qwen3_coder"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}}]


def turn(*texts):
    return joined(get_format(FORMAT).write_turn(calls=[ToolCall("f", {"s": text}) for text in texts]))


def streamed_arguments(text):
    parser = Parser(FORMAT, TOOLS)
    core = Replay(Update(0, parser.feed(text)), Update(0, parser.finish(), end=End("stop", 1)))
    core.info = replace(core.info, format=FORMAT)
    with serving(core) as server:
        deltas = [chunk.choices[0].delta for chunk in server.create(tools=TOOLS, stream=True)]
    return "".join(call.function.arguments for delta in deltas for call in delta.tool_calls or ())


def test_a_call_that_is_withdrawn_fails_the_stream():
    with pytest.raises(openai.APIError, match="inside an argument"):
        streamed_arguments(turn(turn("one", "two").partition("\n<parameter=s>\n")[2] + " and more"))


def test_whole_calls_and_one_that_is_plainly_unfinished_do_not():
    assert streamed_arguments(turn("one", "two words").partition(" words")[0]) == '{"s": "one"}{"s": "two'
