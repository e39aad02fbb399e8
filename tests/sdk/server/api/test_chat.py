"""Chat completions through the real `openai` client."""

import base64
import json
import math

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests.sdk.server.serving import HELLO, Replay, serving
from treadle import SchemaError, ServerError, ToolCall
from treadle.cores import End, Logprob, Update
from treadle.testing import Scripted
from treadle_types.events import ReasoningEvent, TextEvent, ToolCallDeltaEvent, ToolCallEvent

AWKWARD = 'Zoë said "hi"\n\ndata: [DONE]\n\n\u2028 \\ 🧵'
DISTINCT = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


class Weather(BaseModel):
    city: str
    days: int


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def streamed(server, **fields):
    """The completion that the client's own helper folds from the stream."""
    options = {"model": "m", "messages": HELLO, "stream_options": {"include_usage": True}, **fields}
    with server.client.chat.completions.stream(**options) as stream:
        return stream.get_final_completion()


def whole(server, **fields):
    return server.client.chat.completions.parse(**{"model": "m", "messages": HELLO, **fields})


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
def test_choices_text_logprobs_and_usage(ask):
    with serving([AWKWARD, "one two"]) as server:
        completion = ask(server, n=2, logprobs=True)
    assert [(c.index, c.message.content, c.finish_reason) for c in completion.choices] == [
        (0, AWKWARD, "stop"),
        (1, "one two", "stop"),
    ]
    tokens = [choice.logprobs.content for choice in completion.choices]
    assert b"".join(bytes(token.bytes) for token in tokens[0]).decode() == AWKWARD
    assert [token.token for token in tokens[1]] == ["one", " two"]
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (1, len(tokens[0]) + 2)
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def test_the_wire_format_passes_the_clients_types_strictly():
    turn = ["Looking.", ToolCall("Weather", {"city": "Oslo", "days": 2})]
    fields = {"tools": [openai.pydantic_function_tool(Weather)], "logprobs": True}
    with serving([turn, turn, turn]) as server:
        ChatCompletion.model_validate_json(server.post(**fields).text, strict=True)
        response = server.post(stream=True, stream_options={"include_usage": True}, **fields)
        assert '"usage"' not in server.post(stream=True, **fields).text
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, after = response.text.split("\n\n")
    assert (done, after) == ("data: [DONE]", "")
    chunks = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: "), strict=True) for event in events]
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.finish_reason for chunk in chunks for c in chunk.choices if c.finish_reason] == ["tool_calls"]
    assert [chunk.choices for chunk in chunks if chunk.usage] == [[]]


@both_ways
def test_a_typed_answer(ask):
    with serving([Weather(city="Oslo", days=3)]) as server:
        assert ask(server, response_format=Weather).choices[0].message.parsed == Weather(city="Oslo", days=3)


@both_ways
def test_a_tool_loop_with_parallel_calls(ask):
    wanted = [Weather(city=AWKWARD, days=1), Weather(city="007", days=2)]
    tools = [openai.pydantic_function_tool(Weather)]
    with serving([[ToolCall("Weather", weather.model_dump()) for weather in wanted], "Sunny."]) as server:
        choice = ask(server, tools=tools, tool_choice="required").choices[0]
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert [call.function.parsed_arguments for call in calls] == wanted
        assert len({call.id for call in calls}) == 2
        results = [{"role": "tool", "tool_call_id": call.id, "content": "sun"} for call in calls]
        last = ask(server, tools=tools, messages=[*HELLO, choice.message, *results])
    assert last.choices[0].message.content == "Sunny."
    first, second = server.core.requests
    assert first.tool_choice == "required"
    assert [call.arguments["city"] for call in second.turns[1].calls] == [AWKWARD, "007"]
    assert [turn.call_id for turn in second.turns[2:]] == [call.id for call in calls]


@both_ways
def test_a_call_that_comes_with_no_deltas(ask):
    call = ToolCallEvent(ToolCall("now", {}, "call_1"))
    with serving(Replay(Update(0, [call], [1], end=End("tool_calls", 3)))) as server:
        (made,) = ask(server).choices[0].message.tool_calls
    assert (made.id, made.function.name, made.function.arguments) == ("call_1", "now", "{}")


@both_ways
def test_reasoning_under_both_names_cached_tokens_and_tokens_without_text(ask):
    impossible = Logprob("x", -math.inf, 9, b"x")
    core = Replay(
        Update(0, [], [1], [Logprob("<think>", -0.5, 1, b"<think>", [impossible])]),
        Update(0, [ReasoningEvent("Let me ")], [2]),
        Update(0, [ReasoningEvent("see."), TextEvent("Four")], [3], [Logprob("Four", -1, 3, b"Four")]),
        Update(0, end=End("stop", 40, cached_tokens=32, reasoning_tokens=2)),
    )
    with serving(core) as server:
        completion = ask(server, logprobs=True, top_logprobs=1)
    (choice,) = completion.choices
    assert choice.message.reasoning == choice.message.reasoning_content == "Let me see."
    assert choice.message.content == "Four"
    assert [token.token for token in choice.logprobs.content] == ["<think>", "Four"]
    assert choice.logprobs.content[0].top_logprobs[0].logprob == -9999
    assert completion.usage.prompt_tokens_details.cached_tokens == 32
    assert completion.usage.completion_tokens_details.reasoning_tokens == 2


@both_ways
def test_a_cut_answer_is_not_a_success(ask):
    with serving([Weather(city="Oslo", days=3)]) as server, pytest.raises(openai.LengthFinishReasonError):
        ask(server, response_format=Weather, max_completion_tokens=3)


def test_an_invalid_answer_is_asked_for_again_and_then_an_error():
    with serving([[1, 1], [1, 2], [1], [2, 2], [3, 3]]) as server:
        assert server.create(response_format=json_schema(DISTINCT)).choices[0].message.content == "[1, 2]"
        with pytest.raises(openai.UnprocessableEntityError) as caught:
            server.create(response_format=json_schema(DISTINCT), n=2)  # only the second choice is invalid
    assert caught.value.code == "invalid_output"


def test_an_invalid_streamed_answer_ends_in_an_error_and_no_finish():
    with serving([[1, 1], [1, 1]]) as server:
        with pytest.raises(openai.APIError, match="invalid"):
            streamed(server, response_format=json_schema(DISTINCT))
        text = server.post(stream=True, response_format=json_schema(DISTINCT)).text
    assert '"stop"' not in text and "[DONE]" not in text
    assert json.loads(text.split("\n\n")[-2].removeprefix("data: "))["error"]["code"] == "invalid_output"


@both_ways
def test_invalid_arguments_of_a_strict_tool_are_an_error(ask):
    bad = ToolCall("Weather", {"city": "Oslo", "days": "two"})
    with serving([bad, bad]) as server, pytest.raises(openai.APIError, match="arguments of Weather"):
        ask(server, tools=[openai.pydantic_function_tool(Weather)])


def test_a_stream_that_fails_gives_its_text_and_then_the_error():
    with serving(Replay(Update(0, [TextEvent("So far")], [1]), error=ServerError("a step failed"))) as server:
        texts = []
        with pytest.raises(openai.APIError, match="a step failed"):
            texts.extend(chunk.choices[0].delta.content for chunk in server.create(stream=True))
    assert texts == [None, "So far"]


def test_a_grammar_that_fails_to_compile_has_a_status_even_when_streamed():
    with serving(Replay(error=SchemaError("too slow to compile"))) as server, pytest.raises(openai.BadRequestError):
        server.create(stream=True, response_format={"type": "json_object"})


def test_options_reach_the_core():
    sampling = {
        **{"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": 3, "max_tokens": 9, "min_tokens": 1},
        **{"presence_penalty": 0.1, "frequency_penalty": 0.2, "repetition_penalty": 1.1, "typical_p": 0.8},
        **{"ignore_eos": True, "skip_special_tokens": False},
    }
    lists = {"stop": "END", "bad_words": ["no"], "stop_token_ids": [5], "logit_bias": {"11": -2}}
    history = [*HELLO, {"role": "assistant", "content": "a", "reasoning_content": "why"}]
    history += [*HELLO, {"role": "assistant", "content": "Once", "reasoning": "because"}]
    with serving(["ok"]) as server:
        response = server.post(
            messages=history,
            **sampling,
            **lists,
            parallel_tool_calls=False,
            reasoning_effort="low",
            thinking_token_budget=20,
            chat_template_kwargs={"style": "terse"},
            continue_final_message=True,
            add_generation_prompt=False,
        )
    assert response.status_code == 200, response.text
    (request,) = server.core.requests
    expected = {"stop": ("END",), "bad_words": ("no",), "stop_token_ids": (5,), "logit_bias": {11: -2}}
    assert request.sampling == sampling | expected
    assert [turn.reasoning for turn in request.turns] == ["", "why", "", "because"]
    assert (request.thinking_budget, request.parallel_tool_calls) == (20, False)
    prompt = request.prompt
    assert (prompt.thinking, prompt.reasoning_effort, prompt.continue_final_message) == (True, "low", True)
    assert prompt.template_kwargs == {"style": "terse"}


@pytest.mark.parametrize(
    ("structured", "good", "bad"),
    [
        ({"json": DISTINCT, "regex": None, "json_object": False}, "[1]", "[1, 1]"),
        ({"json": json.dumps(DISTINCT)}, "[1]", "{}"),
        ({"json_object": True}, "{}", "[]"),
        ({"regex": r"\d{3}"}, "123", "12"),
        ({"choice": ["yes", "no"]}, "no", "maybe"),
        ({"grammar": 'root ::= "a" "b"+'}, "abb", "ba"),
    ],
)
def test_structured_outputs(structured, good, bad):
    with serving([good, bad, bad]) as server:
        assert server.post(structured_outputs=structured).json()["choices"][0]["message"]["content"] == good
        assert server.post(structured_outputs=structured).status_code == 422


def test_vllms_fields_and_every_kind_of_part():
    def inline(kind, data):
        return f"data:{kind};base64,{base64.b64encode(data).decode()}"

    with serving(["ok"]) as server:
        uploaded = server.client.files.create(file=b"uploaded", purpose="user_data")
        parts = [
            {"type": "input_audio", "input_audio": {"data": base64.b64encode(b"said").decode(), "format": "wav"}},
            {"type": "audio_url", "audio_url": {"url": inline("audio/wav", b"heard")}},
            {"type": "video_url", "video_url": {"url": inline("video/mp4", b"seen")}},
            {"type": "file", "file": {"filename": "a.pdf", "file_data": inline("application/pdf", b"read")}},
            {"type": "file", "file": {"file_id": uploaded.id}},
        ]
        extras = {"truncate_prompt_tokens": 9, "priority": -1, "mm_processor_kwargs": {"fps": 2}}
        server.create(messages=[{"role": "user", "content": parts}], extra_body=extras)
    (request,) = server.core.requests
    assert [item.source.data for item in request.media] == [b"said", b"heard", b"seen", b"read", b"uploaded"]
    assert (request.sampling, request.priority) == ({"truncate_prompt_tokens": 9}, -1)


def test_custom_and_allowed_tools():
    tools = [{"type": "custom", "custom": {"name": "shell"}}, openai.pydantic_function_tool(Weather)]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:1]}}
    with serving([ToolCall("shell", {"input": AWKWARD})] * 2) as server:
        message = server.create(tools=tools, tool_choice=allowed).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "done"}
        chunks = server.create(messages=[*HELLO, message, result], tools=tools, tool_choice=tools[0], stream=True)
        pieces = [call.custom["input"] for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert message.tool_calls[0].custom.input == "".join(pieces) == AWKWARD
    first, second = server.core.requests
    assert ([tool["function"]["name"] for tool in first.tools], first.tool_choice) == (["shell"], "required")
    assert second.turns[1].calls[0].arguments == {"input": AWKWARD}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": HELLO}),
        ("responses", {"input": HELLO}),
        ("messages", {"messages": HELLO, "max_tokens": 9}),
    ],
)
def test_notices_about_media_reach_the_client(path, body, stream):
    with serving(Replay(Update(0, [TextEvent("ok")], [1], end=End("stop", 1, notices=["not heard"])))) as server:
        assert '"notices":["not heard"]' in server.http.post(f"/v1/{path}", json=body | {"stream": stream}).text


def test_each_model_answers_to_its_own_name():
    with serving(["first"], others={"org/other": Scripted(["second"])}) as server:
        assert [model.id for model in server.client.models.list()] == ["m", "org/other"]
        assert server.client.models.retrieve("org/other").id == "org/other"
        second = server.create(model="org/other")
        assert (second.model, second.choices[0].message.content) == ("org/other", "second")
        assert server.post(model=None).status_code == 400
        for ask in (lambda: server.create(model="absent"), lambda: server.client.models.retrieve("absent")):
            with pytest.raises(openai.NotFoundError, match="this server has m, org/other") as caught:
                ask()
            assert caught.value.code == "model_not_found"
        assert server.create().choices[0].message.content == "first"


def test_an_uploaded_file_keeps_its_options():
    with serving(["ok"]) as server:
        file = server.client.files.create(file=("a.txt", b"Some text"), purpose="user_data")

        def post(**options):
            part = {"type": "file", "uuid": "mine", "file": {"file_id": file.id, **options}}
            return server.post(messages=[{"role": "user", "content": [part]}])

        assert post(pages=[2], detail="low", filename="a.txt").status_code == 200
        (item,) = server.core.requests[0].media
        assert (item.source.data, item.pages, item.detail, item.id) == (b"Some text", "2", "low", "mine")
        assert [post(**odd).status_code for odd in ({"colour": "red"}, {"file_data": "QQ=="})] == [400, 400]


def test_strict_beside_a_function_and_a_slash_after_the_route():
    with serving(["ok"]) as server:
        body = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}, "strict": True}]}
        server.http.post("/v1/chat/completions/", json=body, follow_redirects=True).raise_for_status()
        assert server.core.requests[0].tools[0]["function"]["strict"] is True


def test_a_whole_call_keeps_every_digit_of_its_arguments():
    written = '{"amount": 12345678901234567.89}'
    events = [ToolCallDeltaEvent("c", "pay", written), ToolCallEvent(ToolCall("pay", json.loads(written), "c"))]
    with serving(Replay(Update(0, events, [1], end=End("tool_calls", 1)))) as server:
        message = server.create(tools=[{"type": "function", "function": {"name": "pay"}}]).choices[0].message
    assert message.tool_calls[0].function.arguments == written
