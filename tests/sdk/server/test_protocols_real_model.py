"""Each protocol end to end: `treadle serve` as a process, with SmolLM2-135M, under the real clients."""

import json
from typing import Literal

import anthropic
import openai
import pytest
import torch
from pydantic import BaseModel, Field
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.sdk.server.api.test_batches import results, row, start, until
from tests.sdk.server.serving import serve_command
from tests.tiny import tiny_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
LONG = [{"role": "user", "content": "word " * 1100}]

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions


class Capital(BaseModel, extra="forbid"):
    """Record a country's capital."""

    city: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_checkpoint(folder, tokenizer=True)
    return str(folder)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    flags = ["--max-context", "512", "--data-folder", tmp_path_factory.mktemp("data")]
    with serve_command(MODEL, tiny, *flags) as (served, _):
        served.anthropic = anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0)
        with served.anthropic:
            yield served


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


def test_responses(server):
    responses, asked = server.client.responses, {"model": MODEL, "temperature": 0, "max_output_tokens": 60}
    with responses.stream(**asked, input=QUESTION, reasoning={"effort": "high"}) as stream:
        first = stream.get_final_response()
    assert "Paris" in first.output_text
    second = responses.parse(**asked, input="Say that again.", previous_response_id=first.id, text_format=Capital)
    assert second.output_parsed.city == "Paris"
    assert second.usage.input_tokens_details.cached_tokens > 0
    vote = {"type": "custom", "name": "vote", "format": {"type": "grammar", "syntax": "regex", "definition": "aye|nay"}}
    (call,) = responses.create(
        **asked, input="Vote.", tools=[vote], tool_choice={"type": "custom", "name": "vote"}
    ).output
    assert call.input in ("aye", "nay")
    with pytest.raises(openai.BadRequestError, check=lambda error: error.code == "context_length_exceeded"):
        responses.create(**asked, input=LONG, stream=True)
    assert (
        responses.create(
            **asked | {"max_output_tokens": 1}, input=LONG + QUESTION, truncation="auto"
        ).usage.input_tokens
        < 99
    )


def test_messages(server):
    messages, asked = server.anthropic.messages, {"model": MODEL, "max_tokens": 60, "extra_body": {"temperature": 0}}
    with messages.stream(**asked, messages=QUESTION, stop_sequences=[" is "], thinking={"type": "adaptive"}) as stream:
        stopped = stream.get_final_message()
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "The capital of France",
        "stop_sequence",
        " is ",
    )
    prefilled = [*QUESTION, {"role": "assistant", "content": "It is called"}]
    assert "Paris" in messages.create(**asked | {"max_tokens": 4}, messages=prefilled).content[0].text
    tools = {"tools": [{"name": "record", "input_schema": Capital.model_json_schema()}], "messages": QUESTION}
    called = messages.create(**asked, **tools, tool_choice={"type": "tool", "name": "record"})
    Capital.model_validate(called.content[0].input)
    counted = messages.count_tokens(model=MODEL, **tools).input_tokens
    assert counted == called.usage.input_tokens + called.usage.cache_read_input_tokens
    assert messages.count_tokens(model=MODEL, messages=LONG).input_tokens > 1100
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        messages.create(**asked, messages=LONG)


def test_tokens_agree_with_transformers(server, tokenizer):
    text = "Zoë’s <|im_end|> 🧵"
    found = server.http.post("/tokenize", json={"model": MODEL, "prompt": text, "return_token_strs": True}).json()
    ids = tokenizer(text).input_ids
    assert found == {
        "count": len(ids),
        "max_model_len": 512,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert server.http.post("/detokenize", json={"model": MODEL, "tokens": ids}).json() == {"prompt": text}
    for bad in (-1, len(tokenizer), 1.5, 10**30):
        assert server.http.post("/detokenize", json={"model": MODEL, "tokens": [bad]}).status_code == 400
    wanted = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert server.http.post("/tokenize", json={"model": MODEL, "messages": QUESTION}).json()["tokens"] == wanted


@pytest.mark.parametrize(("max_tokens", "stream"), [(0, False), (1, False), (1, True)])
def test_the_scores_that_a_harness_reads_agree_with_transformers(server, tiny, tokenizer, max_tokens, stream):
    texts = ["The 🧵 is long, and so is the day.", "One"]
    prompts = [tokenizer(text).input_ids for text in texts]
    asked = {"model": tiny, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0, "stream": stream}
    answered = server.client.completions.create(prompt=prompts if max_tokens else texts, **asked)
    choices = sorted(
        (c for chunk in (answered if stream else [answered]) for c in chunk.choices), key=lambda c: c.index
    )
    reference = AutoModelForCausalLM.from_pretrained(tiny)
    for text, ids, choice in zip(texts, prompts, choices, strict=True):
        with torch.no_grad():
            wanted = reference(torch.tensor([ids])).logits[0].log_softmax(-1)
        scores, count = choice.logprobs, len(ids) + max_tokens
        assert (choice.text[: len(text)], len(scores.tokens), choice.finish_reason) == (text, count, "length")
        assert (scores.token_logprobs[0], scores.top_logprobs[0], scores.text_offset[0]) == (None, None, 0)
        own = [wanted[place, token].item() for place, token in enumerate(ids[1:])]
        assert scores.token_logprobs[1 : len(ids)] == pytest.approx(own, abs=0.01)
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert best == pytest.approx(wanted.max(-1).values[: count - 1].tolist(), abs=0.01)
        assert choice.text[scores.text_offset[-1] :] == scores.tokens[-1]


def test_the_limits_on_scores_and_on_text_to_tokenize(server):
    scored = {"model": MODEL, "prompt": [[5] * 500] * 3, "echo": True, "logprobs": 20, "n": 128}
    assert "4,000,000" in server.http.post("/v1/completions", json=scored).text
    assert "4,194,304" in server.http.post("/tokenize", json={"model": MODEL, "prompt": "a" * (2**22 + 1)}).text


@pytest.mark.slow
def test_a_killed_server_finishes_its_batch_after_a_restart_each_row_once(tiny, tmp_path):
    lines = [row(n, model=tiny, max_tokens=4, ignore_eos=True) for n in range(200)]
    with serve_command(tiny, "--data-folder", tmp_path, "--max-sequences", "2") as (server, process):
        batch = until(server, start(server, lines), lambda batch: batch.request_counts.completed)
        process.kill()
        process.wait()
    assert batch.request_counts.completed < 100
    with serve_command(tiny, "--data-folder", tmp_path) as (server, _):
        batch = until(server, batch)
        done = results(server, batch.output_file_id)
    assert [line["custom_id"] for line in done] == [json.loads(line)["custom_id"] for line in lines]
    assert (batch.request_counts.completed, batch.usage.output_tokens, batch.error_file_id) == (200, 800, None)
