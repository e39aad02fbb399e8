"""Completions through the real `openai` client. Scores of real prompts are in test_protocols_real_model.py."""

import openai
import pytest
from openai.types import Completion

from tests.sdk.server.serving import PATIENCE, Steered, serving
from treadle import ContextLengthError, ServerError
from treadle.cores import Update
from treadle_types.events import TextEvent

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of the whole route


def whole(server, **fields):
    completion = server.client.completions.create(model="m", **fields)
    return [(choice.index, choice.text, choice.finish_reason) for choice in completion.choices], completion.usage


def streamed(server, **fields):
    *chunks, last = server.client.completions.create(
        model="m", stream=True, stream_options={"include_usage": True}, **fields
    )
    choices = {}
    for choice in (chunk.choices[0] for chunk in chunks):
        _, text, ended = choices.get(choice.index, (0, "", None))
        assert not ended
        choices[choice.index] = choice.index, text + choice.text, choice.finish_reason
    return sorted(choices.values()), last.usage


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
def test_several_prompts_and_choices_with_echo(ask):
    with serving([" a", " b c", " d e f", " g"]) as server:
        choices, usage = ask(server, prompt=["One", "Two words"], n=2, echo=True, max_tokens=2)
    assert choices == [
        (0, "One a", "stop"),
        (1, "One b c", "stop"),
        (2, "Two words d e", "length"),
        (3, "Two words g", "stop"),
    ]
    assert (usage.prompt_tokens, usage.completion_tokens) == (3, 6)


@both_ways
def test_token_prompts_and_the_default_length(ask):
    with serving(["word " * 20, "a", "b"]) as server:
        assert ask(server, prompt=[5, 6, 7])[1].completion_tokens == 16
        ask(server, prompt=[[1], [2, 3]])
    assert [request.prompt for request in server.core.requests] == [(5, 6, 7), (1,), (2, 3)]


def test_logprobs_pass_the_clients_types_strictly():
    with serving(["Zoë is here"]) as server:
        text = server.http.post("/v1/completions", json={"prompt": "Who?", "logprobs": 0}).text
    logprobs = Completion.model_validate_json(text, strict=True).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["Zoë", " is", " here"], [0, 3, 6])
    assert logprobs.top_logprobs[1] == {" is": 0.0}


@both_ways
def test_a_fault_in_any_prompt_has_a_status(ask):
    with serving(["fine", ContextLengthError("too long")]) as server, pytest.raises(openai.BadRequestError):
        ask(server, prompt=["short", "long"])


def test_streams_interleave_and_a_failure_cancels_the_others():
    with serving(Steered()) as server:
        stream = server.client.completions.create(model="m", prompt=["a", "b"], stream=True)
        first, second = server.core.next_job(), server.core.next_job()
        for index, job in ((1, second), (0, first), (1, second)):
            job.put(Update(0, [TextEvent("more")], [1]))
            assert next(stream).choices[0].index == index
        second.fail(ServerError("a step failed"))
        with pytest.raises(openai.APIError, match="a step failed"):
            next(stream)
        assert first.cancelled


@pytest.mark.parametrize("prompt", ["a", ["a", "b"]])
def test_a_closed_stream_cancels(prompt):
    with serving(Steered()) as server:
        server.client.completions.create(model="m", prompt=prompt, stream=True).close()
        assert server.core.cancelled.wait(PATIENCE)


def test_refused_by_name():
    cases = [
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": ["a"] * 2049}, "2,048"),
        ({"logprobs": 21}, "logprobs"),
        ({"messages": []}, "messages"),
    ]
    with serving([]) as server:
        for fields, named in cases:
            response = server.http.post("/v1/completions", json={"prompt": "a", **fields})
            assert (response.status_code, named in response.json()["error"]["message"]) == (400, True), response.text


def test_each_prompt_has_its_own_embeddings():
    with serving(["a"] * 3) as server:
        prompts = [[[0.5, 1.0]], "text", [[2.0, 3.0]]]
        whole(server, prompt=prompts)
        given = [request.prompt_embeddings for request in server.core.requests]
        assert [rows if rows is None else rows.tolist() for rows in given] == [prompts[0], None, prompts[2]]
        with pytest.raises(openai.BadRequestError, match="echo"):
            whole(server, prompt=prompts, echo=True)
