"""Requests that only fill the prefix cache."""

import pytest
from openai.types.responses import Response

from tests.sdk.server.serving import serving
from tests.tiny import tiny_checkpoint
from treadle.cores import open_core

PREWARM = {"prompt_cache_options": {"prewarm": True}}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FORMAT = {"type": "json_schema", "name": "answer", "schema": SCHEMA}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tiny_checkpoint(folder := tmp_path_factory.mktemp("model"), tokenizer=True, num_hidden_layers=1)
    with serving(open_core(folder)) as served:
        yield served


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("shape", [{}, {"text": {"format": FORMAT}}], ids=["text", "schema"])
def test_prewarming_writes_no_answer_and_the_next_response_finds_the_prompt_cached(server, stream, shape):
    fields = {"model": "m", "input": f"{stream} {len(shape)}. " * 40, "max_output_tokens": 4, **shape}
    warm = server.client.responses.create(**fields, **PREWARM, stream=stream)
    if stream:
        events = list(warm)
        assert [event.type for event in events] == ["response.created", "response.in_progress", "response.completed"]
        warm = events[-1].response
    Response.model_validate(warm.to_dict())
    assert (warm.status, warm.output, warm.usage.output_tokens) == ("completed", [], 0)
    assert server.client.responses.retrieve(warm.id).output == []
    usage = server.client.responses.create(**fields).usage
    assert usage.input_tokens == warm.usage.input_tokens < usage.input_tokens_details.cached_tokens + 64


def test_a_message_of_no_tokens_fills_the_cache_even_with_a_schema(server):
    form = {"type": "json_schema", "schema": SCHEMA}
    body = {"messages": [{"role": "user", "content": "Once more. " * 50}], "output_format": form}
    assert server.http.post("/v1/messages", json=body | {"max_tokens": 0}).json()["content"] == []
    assert server.http.post("/v1/messages", json=body | {"max_tokens": 4}).json()["usage"]["input_tokens"] < 64


def test_other_routes_refuse_prewarming_by_name(server):
    for response in (server.post(**PREWARM), server.http.post("/v1/completions", json={"prompt": "a", **PREWARM})):
        assert response.json()["error"]["param"] == "prompt_cache_options.prewarm"
