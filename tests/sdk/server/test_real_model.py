"""`treadle serve` as a process, with SmolLM2-135M, under the real `openai` client."""

import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.sdk.server.serving import PATIENCE, serve_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Capital(BaseModel):
    """Record a country's capital."""

    city: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


@pytest.fixture(scope="module")
def server():
    with serve_command(MODEL, "--max-context", "1024") as (served, _):
        yield served


def ask(server, **fields):
    return server.create(**{"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 12, **fields})


def test_a_stream_is_the_whole_reply_in_pieces(server):
    whole = ask(server, logprobs=True, top_logprobs=2)
    *chunks, last = ask(server, logprobs=True, stream=True, stream_options={"include_usage": True})
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    streamed = [token.token for c in chunks if c.choices[0].logprobs for token in c.choices[0].logprobs.content]
    assert streamed == [token.top_logprobs[0].token for token in choice.logprobs.content]
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(streamed)
    assert 0 < last.usage.prompt_tokens_details.cached_tokens <= last.usage.prompt_tokens


def test_concurrent_requests_and_choices(server):
    def sample(seed):
        return ask(server, temperature=1.5, seed=seed, n=2, max_tokens=6, extra_body={"ignore_eos": True})

    with ThreadPoolExecutor(4) as pool:
        completions = list(pool.map(sample, range(4)))
    assert [completion.usage.completion_tokens for completion in completions] == [12] * 4
    assert len({choice.message.content for completion in completions for choice in completion.choices}) > 2


def test_a_typed_answer_and_a_required_call(server):
    options = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 100}
    completions = server.client.chat.completions
    assert completions.parse(**options, response_format=Capital).choices[0].message.parsed.city == "Paris"
    tools = [openai.pydantic_function_tool(Capital)]
    with completions.stream(**options, tools=tools, tool_choice="required", parallel_tool_calls=False) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"messages": [{"role": "user", "content": "word " * 1100}]}, "context_length_exceeded"),
        ({"logit_bias": {"999999": 1}}, None),
        ({"extra_body": {"structured_outputs": {"regex": "("}}}, "invalid_schema"),
    ],
)
def test_what_only_the_model_can_refuse_is_still_a_400(server, fields, code, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(server, stream=stream, **fields)
    assert caught.value.code == code


def test_overload_a_dropped_stream_and_ctrl_c():
    endless = {"stream": True, "max_tokens": 8000, "extra_body": {"ignore_eos": True}}
    with serve_command(MODEL, "--max-sequences", "1", "--max-waiting", "1") as (server, process):
        running = ask(server, **endless)
        next(chunk for chunk in running if chunk.choices[0].delta.content)
        waiting = ask(server, **endless)
        with pytest.raises(openai.RateLimitError):
            ask(server)
        running.close()
        assert next(chunk for chunk in waiting if chunk.choices[0].delta.content)
        process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="closed"):
            list(waiting)
        assert (process.wait(PATIENCE), process.stderr.read()) == (130, "")
