"""Anthropic's Messages through the real `anthropic` client."""

import base64
import json
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.sdk.server.serving import HELLO, Replay, Steered, serving
from treadle import ContextLengthError, ServerError, ToolCall
from treadle.cores import End, Update
from treadle.server.http import streaming
from treadle.testing import Scripted
from treadle_types.errors import OverloadedError
from treadle_types.events import ReasoningEvent, TextEvent, ToolCallDeltaEvent, ToolCallEvent

PATH = "/v1/messages"
ASKED = {"model": "m", "max_tokens": 100, "messages": HELLO}
AWKWARD = 'Zoë said "hi"\n\nevent: error\n\n\u2028 \\ 🧵'
WEATHER = {"name": "weather", "description": "The weather.", "input_schema": {"type": "object"}}
THOUGHT = Replay(
    Update(0, [ReasoningEvent("Let me ")], [1]),
    Update(0, [ReasoningEvent("see."), TextEvent("Four")], [2]),
    Update(0, end=End("stop", 40, cached_tokens=32)),
)


class City(BaseModel):
    name: str
    size: int


@contextmanager
def talking(core, **settings):
    with serving(core, **settings) as server:
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
        with server.anthropic:
            yield server


def whole(server, **fields):
    return server.anthropic.messages.parse(**ASKED | fields)


def streamed(server, **fields):
    with server.anthropic.messages.stream(**ASKED | fields) as stream:
        return stream.get_final_message()


def encoded(data):
    return {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
def test_text_a_typed_answer_and_each_way_to_stop(ask):
    with talking([AWKWARD, City(name="Oslo", size=7), "one two three", "one END two"]) as server:
        first = ask(server, system="Be brief.", extra_body={"temperature": 0.5, "top_k": 3})
        assert ask(server, output_format=City).parsed_output == City(name="Oslo", size=7)
        cut, stopped = ask(server, max_tokens=2), ask(server, stop_sequences=["END"])
    assert [(m.content[0].text, m.stop_reason, m.stop_sequence) for m in (first, cut, stopped)] == [
        (AWKWARD, "end_turn", None),
        ("one two", "max_tokens", None),
        ("one ", "stop_sequence", "END"),
    ]
    request = server.core.requests[0]
    assert request.messages == [{"role": "system", "content": "Be brief."}, *HELLO]
    assert (request.sampling, request.prompt.thinking) == ({"max_tokens": 100, "temperature": 0.5, "top_k": 3}, False)


@both_ways
def test_a_full_context_is_told_from_the_limit(ask):
    with talking(Replay(Update(0, [TextEvent("So")], [1], end=End("length", 9)))) as server:
        assert ask(server).stop_reason == "model_context_window_exceeded"


@both_ways
@pytest.mark.parametrize(("display", "shown"), [("summarized", "Let me see."), ("omitted", "")])
def test_thinking_is_signed_and_comes_back(ask, display, shown):
    script, thinking = Scripted(["ok"]), {"type": "enabled", "budget_tokens": 50, "display": display}
    with talking(THOUGHT, others={"next": script}) as server:
        message = ask(server, thinking=thinking)
        ask(
            server,
            model="next",
            thinking=thinking,
            messages=[*HELLO, {"role": "assistant", "content": message.content}, *HELLO],
        )
    thought, said = message.content
    assert (thought.thinking, bool(thought.signature), said.text) == (shown, True, "Four")
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (8, 32, 2)
    (request,) = script.requests
    assert (request.turns[1].reasoning, request.prompt.thinking, request.thinking_budget) == ("Let me see.", True, 50)


def test_a_model_that_cannot_think_takes_an_agents_thinking_options():
    script = Scripted(["ok"])
    script.info = replace(script.info, thinks=False)
    with talking(script) as server:
        whole(server, thinking={"type": "adaptive"}, output_config={"effort": "high"})
    assert (script.requests[0].prompt.thinking, script.requests[0].prompt.reasoning_effort) == (None, None)


@both_ways
def test_a_tool_loop(ask):
    turn = ["Looking.", ToolCall("weather", {"city": AWKWARD}), ToolCall("weather", {"city": "007"})]
    with talking([turn, "Sunny."]) as server:
        first = ask(server, tools=[WEATHER], tool_choice={"type": "any"})
        _, one, two = first.content
        assert (first.stop_reason, one.input, two.input) == ("tool_use", {"city": AWKWARD}, {"city": "007"})
        results = [
            {"type": "tool_result", "tool_use_id": one.id, "content": [{"type": "image", "source": encoded(b"sun")}]},
            {"type": "tool_result", "tool_use_id": two.id, "content": "no such city", "is_error": True},
            {"type": "text", "text": "Well?"},
        ]
        history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        named = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
        ask(server, tools=[WEATHER], messages=history, tool_choice=named)
    asked, again = server.core.requests
    assert (asked.tool_choice, again.tool_choice["function"], again.parallel_tool_calls) == (
        "required",
        {"name": "weather"},
        False,
    )
    assert [turn.role for turn in again.turns] == ["user", "assistant", "tool", "tool", "user"]
    assert [call.id for call in again.turns[1].calls] == [turn.call_id for turn in again.turns[2:4]]
    assert (again.turns[2].parts[0].source.data, again.turns[3].parts) == (b"sun", ("Error: no such city",))


def test_the_clients_own_tool_runner():
    @anthropic.beta_tool
    def double(number: int) -> str:
        """Double a number."""
        return str(2 * number)

    with talking([ToolCall("double", {"number": 21}), "It is 42."]) as server:
        last = server.anthropic.beta.messages.tool_runner(**ASKED, tools=[double]).until_done()
    assert (last.content[0].text, server.core.requests[1].turns[-1].parts) == ("It is 42.", ("42",))


def test_the_wire_format_passes_the_clients_types_strictly():
    turn = ["Looking.", ToolCall("weather", {"city": "Oslo"})]
    with talking([turn, turn]) as server:
        Message.model_validate_json(server.http.post(PATH, json=ASKED | {"tools": [WEATHER]}).text, strict=True)
        frames = server.http.post(PATH, json=ASKED | {"tools": [WEATHER], "stream": True}).text.split("\n\n")[:-1]
    named = [frame.removeprefix("event: ").split("\ndata: ") for frame in frames]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    order = ["message_start", "ping", *block, *block, "message_delta", "message_stop"]
    assert [name for name, _ in groupby(name for name, _ in named)] == order
    assert json.loads(named[0][1])["message"]["usage"]["input_tokens"] == 1
    for name, data in named[:1] + named[2:]:
        assert TypeAdapter(RawMessageStreamEvent).validate_json(data, strict=True).type == name


def test_documents_pictures_and_a_prefill():
    with talking(["ok"]) as server:
        uploaded = server.client.files.create(file=b"uploaded", purpose="user_data")
        content = [
            {"type": "image", "source": encoded(b"picture"), "cache_control": {"type": "ephemeral"}},
            {"type": "document", "source": encoded(b"pdf"), "title": "Lease"},
            {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "plain"}},
            {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "inner"}]}},
            {"type": "document", "source": {"type": "file", "file_id": uploaded.id}},
        ]
        whole(server, messages=[{"role": "user", "content": content}, {"role": "assistant", "content": "It is"}])
    (request,) = server.core.requests
    parts = [part if isinstance(part, str) else part.source.data for part in request.turns[0].parts]
    assert parts == [b"picture", "Title: Lease", b"pdf", "plain", "inner", b"uploaded"]
    assert request.prompt.continue_final_message


def test_a_billing_header_is_left_out_and_a_system_turn_stays_in_place():
    header = "x-anthropic-billing-header: cc_version=2.1; cch=9f3a1;"
    messages = [*HELLO, {"role": "system", "content": "Mind the date."}, *HELLO]
    blocks = [{"type": "text", "text": text} for text in (header, "You code.")]
    with talking(["ok", "ok"]) as server:
        for system in (blocks, f"{header}\nYou code."):
            whole(server, system=system, messages=messages)
    for request in server.core.requests:
        assert request.messages == [{"role": "system", "content": "You code."}, *messages]


def test_system_turns_pass_and_change_the_tools_and_the_effort():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    messages = [
        *HELLO,
        {"role": "system", "content": "Only then.", "clear_at": "next_user_message"},
        change("tool_addition", type="tool_definition", definition=WEATHER | {"name": "tides"}),
        change("tool_removal", type="tool_reference", name="weather"),
        {"role": "assistant", "content": "Hi"},
        *HELLO,
        {"role": "system", "content": "Only now.", "clear_at": "next_user_message", "output_config": {"effort": "low"}},
    ]
    with talking(["ok"]) as server:
        server.anthropic.beta.messages.create(
            **ASKED | {"messages": messages}, tools=[WEATHER], thinking={"type": "adaptive"}
        )
    (request,) = server.core.requests
    assert [message["content"] for message in request.messages] == ["Hello", "Hi", "Hello", "Only now."]
    assert ([tool["function"]["name"] for tool in request.tools], request.prompt.reasoning_effort) == (["tides"], "low")


def test_no_tokens_only_fills_the_cache():
    with talking(["unseen"]) as server:
        message = whole(server, max_tokens=0)
    assert (message.content, message.usage.input_tokens, message.usage.output_tokens) == ([], 1, 0)


def test_counting_agrees_with_usage_and_runs_nothing():
    with talking([City(name="Oslo", size=7)]) as server:
        fields = {"model": "m", "messages": HELLO, "system": "Be brief.", "output_format": City}
        counted = server.anthropic.messages.count_tokens(**fields).input_tokens
        assert not server.core.requests
        assert counted == whole(server, **fields).usage.input_tokens > 4


@both_ways
def test_errors_have_anthropics_shape_and_status(ask):
    script = [ContextLengthError("9 tokens"), OverloadedError("busy"), ServerError("a step failed")]
    cases = [
        ({}, 400, "invalid_request_error", "prompt is too long"),
        ({}, 429, "rate_limit_error", "busy"),
        ({}, 500, "api_error", "a step failed"),
        ({"model": "absent"}, 404, "not_found_error", "absent"),
        ({"extra_headers": {"Authorization": "", "X-Api-Key": "wrong"}}, 401, "authentication_error", "key"),
    ]
    with talking(script, api_key="unused") as server:
        for fields, status, kind, words in cases:
            with pytest.raises(anthropic.APIStatusError, match=words) as caught:
                ask(server, **fields)
            body = caught.value.body
            assert (caught.value.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)


def test_a_stream_that_fails():
    core = Replay(Update(0, [TextEvent("So far")], [1]), error=ServerError("a step failed"))
    with talking(core) as server, pytest.raises(anthropic.APIStatusError, match="a step failed"):
        streamed(server)


def test_pings_keep_a_long_prefill_alive(monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT", 0.02)
    with serving(Steered()) as server, server.http.stream("POST", PATH, json=ASKED | {"stream": True}) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
        assert [next(events)["type"] for _ in range(4)] == ["message_start", "ping", "ping", "ping"]


def test_refused_by_name():
    def saying(block):
        return {"messages": [{"role": "user", "content": [block]}]}

    cases = [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"container": "c"}, "container"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management.edits[0]"),
        (saying({"type": "document", "source": encoded(b"pdf"), "citations": {"enabled": True}}), "citations"),
        (saying({"type": "container_upload"}), "container_upload"),
        (saying({"type": "image", "source": {"type": "url", "url": "a.png"}}), "local files are not allowed"),
    ]
    with serving([]) as server:
        for fields, named in cases:
            response = server.http.post(PATH, json=ASKED | fields)
            assert (response.status_code, named in response.json()["error"]["message"]) == (400, True), response.text


def test_models_have_every_field_that_the_client_requires():
    with serving([]) as server, anthropic.Anthropic(base_url=server.url, api_key="unused") as client:
        for card in (*server.http.get("/v1/models").json()["data"], server.http.get("/v1/models/m").json()):
            assert anthropic.types.ModelInfo.model_validate(card).lifecycle == "active"
        assert [model.id for model in client.models.list(lifecycle=["deprecated", "active"])] == ["m"]
        assert list(client.models.list(lifecycle=["retired"])) == []


def test_a_whole_call_keeps_every_digit_of_its_input():
    written = '{"amount": 12345678901234567.89, "to": "Zoë \ud800"}'
    events = [ToolCallDeltaEvent("c", "weather", written), ToolCallEvent(ToolCall("weather", json.loads(written), "c"))]
    with serving(Replay(Update(0, [TextEvent("Paying."), *events], [1], end=End("tool_calls", 1)))) as server:
        response = server.http.post(PATH, json=ASKED | {"tools": [WEATHER]})
    said, call = response.json(parse_float=str)["content"]
    assert (said["text"], call["input"]) == ("Paying.", {"amount": "12345678901234567.89", "to": "Zoë \ud800"})
