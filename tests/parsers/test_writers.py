import re
from types import SimpleNamespace

import pytest

from tests.parsers.helpers import NAMES, joined, tool
from treadle_parsers import get_format, parse
from treadle_types.events import ToolCall

USERS = "<|user's|>"


@pytest.mark.parametrize("name", NAMES)
def test_users_text_is_written_and_is_never_a_marker(name):
    format = get_format(name)
    call = ToolCall(USERS + "name", {USERS + "key": [USERS + "item"], "s": USERS + "value"}, USERS)
    broken = SimpleNamespace(id="1", name="f", arguments='{"cut": ' + USERS)
    for segments, wanted in [
        (format.write_turn(USERS + "text", [call], USERS + "thought"), "name key item value text thought"),
        (format.write_result(USERS + "result", USERS, USERS), "result"),
        (format.write_tools([tool(USERS + "tool")]), "tool"),
    ]:
        assert all(USERS + word in joined(segments) for word in wanted.split())
        assert not any(USERS in segment.text for segment in segments if segment.is_marker)
    assert broken.arguments in joined(format.write_calls([broken]))


@pytest.mark.parametrize("name", NAMES)
def test_a_formats_own_tags_are_markers(name):
    format = get_format(name)
    segments = format.write_turn("a", [ToolCall("f", {"k": ["v"]})], "b") + format.write_result("c")
    assert not any(marker in segment.text for segment in segments if not segment.is_marker for marker in format.markers)


def test_hermes_is_written_as_its_models_write_it():
    written = joined(get_format("hermes").write_turn("Sure.", [ToolCall("f", {"é": 1})], "Hm."))
    assert written == '<think>\nHm.\n</think>\n\nSure.\n<tool_call>\n{"name": "f", "arguments": {"é": 1}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "shape"),
    [("mistral", "[A-Za-z0-9]{9}"), ("mistral_array", "[A-Za-z0-9]{9}"), ("kimi_k2", r"functions\.f:[56]")],
)
def test_call_ids_take_the_shape_that_the_template_demands(name, shape):
    format = get_format(name)
    calls = parse(name, joined(format.write_calls([ToolCall("f")] * 2)), [tool("f")], first_call_index=5).tool_calls
    assert len({call.id for call in calls if re.fullmatch(shape, call.id)}) == 2
    assert format.fit_call_id(calls[0].id, "f", 0) == calls[0].id
    assert re.fullmatch(shape, fitted := format.fit_call_id("toolu_01", "f", 5))
    assert format.fit_call_id("toolu_01", "f", 5) == fitted != format.fit_call_id("toolu_02", "f", 6)


def test_a_prompt_may_open_the_reasoning():
    assert get_format("hermes").opens_reasoning("assistant\n<think>\n")
    assert get_format("k2_horizon").opens_reasoning("<ifm|think_fast>")
    assert not get_format("hermes").opens_reasoning("assistant\n<think>\n\n</think>\n")
    assert not get_format("xlam").opens_reasoning("")
