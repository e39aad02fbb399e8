"""The validator: every option is honoured or refused by name."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import LLM, AsyncLLM, Image, Media, RequestError, Sampling, TreadleError
from treadle.intake import chat_request, text_request
from treadle.testing import Scripted
from treadle.types.options import ChatOptions, LoadOptions
from treadle.types.request import PastCall, to_messages
from treadle_engine.options import EngineOptions
from treadle_engine.request import SamplingParams

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": float("nan")},
        {"temperature": -1},
        {"temperature": "0"},
        {"top_p": 1.5},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"max_tokens": 1.5},
        {"max_completion_tokens": 4, "max_tokens": 5},
        {"min_tokens": 5, "max_tokens": 4},
        {"n": 129},
        {"stop": ["x"] * 65},
        {"stop": ""},
        {"bad_words": [1]},
        {"stop_token_ids": [-1]},
        {"logit_bias": {"cat": 1}},
        {"logit_bias": {1: float("inf")}},
        {"top_logprobs": 2, "logprobs": False},
        {"ignore_eos": "yes"},
        {"thinking": -1},
        {"thinking": "on"},
        {"thinking": False, "reasoning_effort": "high"},
        {"thinking": True, "chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "extreme"},
        {"regex": "a", "choices": ["a"]},
        {"response_format": {"type": "yaml"}},
        {"tools": [TOOL, TOOL]},
        {"tools": [TOOL] * 513},
        {"tools": [{"type": "web_search"}]},
        {"tool_choice": "required"},
        {"tool_choice": "other", "tools": [TOOL]},
        {"system": ["x"]},
        {"system": "\ud800"},
        {"continue_final_message": True},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(RequestError, match=next(iter(options))):
        chat_request("x", **options)


@pytest.mark.parametrize(
    ("kind", "body", "complaint"),
    [
        ("file", {"file_url": "data:,a", "file_data": "Yg=="}, "has both file_url and file_data"),
        ("input_audio", {"url": "data:,a", "data": "Yg=="}, "has both url and data"),
        ("image_embeds", {"url": "data:,a", "data": "Yg=="}, "has both url and data"),
        ("video_url", {"url": "data:,a", "fps": 10**400}, "fps must be a number"),
    ],
)
def test_a_bad_media_part_is_refused_by_name(kind, body, complaint):
    with pytest.raises(RequestError, match=complaint):
        chat_request([{"type": kind, kind: body}])


def test_unknown_keywords_are_type_errors():
    llm = LLM(Scripted([]))
    for call in (llm.chat, llm.stream, llm.generate, llm.run, llm.run_stream, llm.map):
        with pytest.raises(TypeError, match="temprature"):
            call(["x"], temprature=0)
    with pytest.raises(TypeError, match="system"):
        llm.generate("x", system="There is no template to put it in.")
    for face in (LLM, AsyncLLM):
        with pytest.raises(TypeError, match="quantisation"):
            face("any/model", quantisation="int8")


def test_a_key_needs_a_server():
    with pytest.raises(RequestError, match="base_url"):
        AsyncLLM("any/model", api_key="k")


def test_every_option_of_the_engine_can_be_reached():
    assert {field.name for field in dataclasses.fields(EngineOptions)} <= LoadOptions.__annotations__.keys()
    assert {f.name for f in dataclasses.fields(SamplingParams)} <= {*Sampling.__annotations__, "prompt_logprobs"}


def test_options_take_the_engines_names():
    options = {"max_completion_tokens": np.int64(5), "stop": "x", "logit_bias": {"7": -3}, "top_k": -1, "seed": None}
    sampling = chat_request("x", logprobs=True, top_logprobs=2, **options).sampling
    assert sampling == {"max_tokens": 5, "stop": ("x",), "logit_bias": {7: -3.0}, "top_k": 0, "logprobs": 2}
    assert chat_request("x", logprobs=True).sampling == {"logprobs": 0}
    assert chat_request("x", logprobs=False, top_logprobs=0).sampling == {}
    assert text_request(np.array([1, 2])).prompt == (1, 2)


@pytest.mark.parametrize(
    ("options", "thinking", "budget"),
    [
        ({}, None, None),
        ({"thinking": True}, True, None),
        ({"thinking": 0}, False, None),
        ({"thinking": 1}, True, 1),
        ({"reasoning_effort": "none"}, False, None),
        ({"reasoning_effort": "low"}, True, 512),
        ({"reasoning_effort": "low", "thinking": 40}, True, 40),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False, None),
    ],
)
def test_thinking(options, thinking, budget):
    request = chat_request("x", **options)
    assert (request.prompt.thinking, request.thinking_budget) == (thinking, budget)


def test_a_string_is_text_and_a_path_is_media():
    text, path, image = chat_request(["a.png", Path("a.png"), Image("b.png")]).turns[0].parts
    assert (text, type(path), path.source, image.source) == ("a.png", Media, Path("a.png"), "b.png")


def test_empty_tools_and_null_content_are_absent():
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"id": "007"}'}}
    messages = [{"role": "user", "content": "x"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    request = chat_request(messages, tools=[], tool_choice="auto")
    assert (request.tools, request.turns[1].parts) == ((), ())
    assert request.turns[1].calls == (PastCall("1", "look", {"id": "007"}),)
    assert to_messages(request.turns) == messages


@pytest.mark.parametrize("role", ["system", "developer", "user", "tool"])
def test_a_message_without_content_is_refused(role):
    with pytest.raises(RequestError, match=r"messages\[1\].content is required"):
        chat_request([{"role": "user", "content": "x"}, {"role": role, "contents": "Answer in French."}])


@pytest.mark.parametrize("arguments", ['{"a": ', "[1]", "[" * 100_000, '{"a": "\\ud800"}'], ids=len)
def test_a_malformed_call_in_the_history_stays_as_it_stands(arguments):
    call = {"id": "1", "function": {"name": "look", "arguments": arguments}}
    assert chat_request([{"role": "assistant", "tool_calls": [call]}]).turns[0].calls[0].arguments == arguments


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_read_under_both_names(field):
    assert chat_request([{"role": "assistant", "content": "a", field: "why"}]).turns[0].reasoning == "why"


WORDS = ["role", "user", "assistant", "tool", "content", "type", "text", "image_url", "url", "detail", "function"]
WORDS += ["name", "arguments", "tool_calls", "id", "json_schema", "schema", "parameters", "file", "file_data"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(sorted(ChatOptions.__annotations__)), st.sampled_from(WORDS), JSON)
def test_any_json_is_accepted_or_refused_in_one_line(option, field, value):
    for input, options in (("x", {option: value}), (value, {}), ([{"role": "assistant", field: value}], {})):
        try:
            chat_request(input, **options)
        except TreadleError as error:
            assert "\n" not in str(error)
