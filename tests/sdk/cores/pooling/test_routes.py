"""The three routes, against a running server."""

import base64

import numpy as np
import openai
import pytest

from tests.sdk.cores.pooling.checkpoints import TEXTS
from tests.sdk.server.serving import serving
from treadle import LLM
from treadle.cores import open_core
from treadle.testing import Scripted


@pytest.fixture(scope="module")
def served(embedder_folder, classifier_folder, ranker_folder):
    others = {"labels": open_core(classifier_folder), "ranker": open_core(ranker_folder), "chat": Scripted([])}
    with serving(open_core(embedder_folder), others, max_inputs=100) as running:
        yield running


def post(served, path, **body):
    return served.http.post(path, json=body).raise_for_status().json()


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 16, "user": "someone"}])
def test_the_openai_client(served, embedder, options):
    reply = served.client.embeddings.create(model="m", input=TEXTS * 20, **options)
    assert (reply.object, reply.model) == ("list", "m")
    assert [(item.object, item.index) for item in reply.data] == [("embedding", index) for index in range(100)]
    expected = embedder.embed(TEXTS * 20, dimensions=options.get("dimensions"))
    np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-6)


@pytest.mark.parametrize("form", ["one two", ["one two"], [101, 2028, 2048, 102], [[101, 2028, 2048, 102]]])
def test_every_form_of_input(served, embedder, form):
    reply = served.client.embeddings.create(model="m", input=form, encoding_format="base64")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens, len(reply.data)) == (4, 4, 1)
    vector = np.frombuffer(base64.b64decode(reply.data[0].embedding), "<f4")
    np.testing.assert_array_equal(vector, embedder.embed("one two"))


@pytest.mark.parametrize("ids", [[9906, 1917], [[9906, 1917]], [[101, 2028, 102], [101, 1917]], ["one", [1917, 102]]])
def test_another_tokenizers_ids_are_refused_with_the_cure(served, ids):
    """LangChain's OpenAIEmbeddings sends "Hello world" as [[9906, 1917]]."""
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False") as refused:
        served.client.embeddings.create(model="m", input=ids)
    assert refused.value.code == "unknown_tokenizer"


def test_ids_without_special_tokens_are_taken_when_said_to_be_the_models(served, embedder):
    (item,) = post(served, "/v1/embeddings", model="m", input=[2028, 2048], tokenizer="model")["data"]
    np.testing.assert_allclose(item["embedding"], embedder.embed([[2028, 2048]])[0], atol=1e-6)
    other = served.http.post("/v1/embeddings", json={"model": "m", "input": [2028], "tokenizer": "cl100k_base"})
    assert (other.status_code, other.json()["error"]["param"]) == (400, "tokenizer")


def test_per_token_output(served, embedder):
    expected = embedder.embed(["one", "one two"], per_token=True, prompt_name="query")
    options = {"per_token": True, "prompt_name": "query"}
    nested = post(served, "/v1/embeddings", model="m", input=["one", "one two"], **options)["data"]
    flat = served.client.embeddings.create(model="m", input=["one", "one two"], extra_body=options).data
    for states, listed, packed in zip(expected, nested, flat, strict=True):
        np.testing.assert_allclose(listed["embedding"], states, atol=1e-6)
        np.testing.assert_allclose(np.reshape(packed.embedding, packed.shape), states, atol=1e-6)


def test_truncation_is_on_request(served):
    with pytest.raises(openai.BadRequestError, match="has 102 tokens") as refused:
        served.client.embeddings.create(model="m", input="one " * 100)
    assert refused.value.code == "context_length_exceeded"
    for kept, tokens in ((-1, 64), (10, 10), (1000, 64)):
        reply = post(served, "/v1/embeddings", model="m", input="one " * 100, truncate_prompt_tokens=kept)
        assert reply["usage"]["prompt_tokens"] == tokens


def test_rerank(served, ranker_folder):
    with LLM(ranker_folder) as llm:
        expected = llm.rerank("Which?", TEXTS)
    results = post(served, "/v1/rerank", model="ranker", query="Which?", documents=TEXTS)["results"]
    assert results == [
        {"index": one.index, "relevance_score": pytest.approx(one.score), "document": {"text": TEXTS[one.index]}}
        for one in expected
    ]
    options = {"documents": [{"text": text} for text in TEXTS], "top_n": 2, "return_documents": False}
    best = post(served, "/v1/rerank", model="ranker", query="Which?", **options)["results"]
    assert best == [{"index": one["index"], "relevance_score": one["relevance_score"]} for one in results[:2]]


def test_classify(served, classifier_folder):
    with LLM(classifier_folder) as llm:
        expected, logits = llm.classify(TEXTS), llm.classify("one", normalize=False)
    reply = post(served, "/classify", model="labels", input=TEXTS)
    assert reply["labels"] == ["no", "maybe", "yes"]
    assert reply["data"] == [
        {"index": index, "label": max(one, key=one.get), "probs": pytest.approx(list(one.values())), "num_classes": 3}
        for index, one in enumerate(expected)
    ]
    raw = post(served, "/classify", model="labels", input="one", use_activation=False)
    assert raw["data"][0]["probs"] == pytest.approx(list(logits.values()))


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {}, "input is required"),
        ("/v1/embeddings", {"input": []}, "input must be"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input 0 must be"),
        ("/v1/embeddings", {"input": [True]}, "input 0 must be"),
        ("/v1/embeddings", {"input": ["a"] * 101}, "the limit is 100"),
        ("/v1/embeddings", {"input": ["a"] * 65, "per_token": True}, "with per_token is 64"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "dimensions": 1.5}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "messages": []}, "messages is not supported"),
        ("/v1/embeddings", {"input": "a", "model": "labels"}, "cannot embed"),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, "chat"),
        ("/v1/rerank", {"query": 1, "documents": ["a"]}, "query must be a string"),
        ("/v1/rerank", {"query": "a", "documents": "b"}, "documents must be"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "b"}]}, "document 0"),
        ("/v1/rerank", {"query": "a", "documents": [{"text": "a", "image": "b"}]}, "document 0"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/v1/rerank", {"query": "a", "documents": ["b"] * 101}, "the limit is 100"),
        ("/classify", {"input": "a"}, "cannot classify"),
    ],
)
def test_refusals(served, path, body, cause):
    response = served.http.post(path, json={"model": "m", **body})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_the_remote_sdk(served, embedder):
    with LLM("m", base_url=served.url) as remote:
        np.testing.assert_array_equal(remote.embed(TEXTS, dimensions=9), embedder.embed(TEXTS, dimensions=9))
        np.testing.assert_array_equal(remote.embed([[101, 102]]), embedder.embed([""]))
        assert remote.rerank("Which?", TEXTS) == embedder.rerank("Which?", TEXTS)
    with LLM("labels", base_url=served.url) as remote:
        assert list(remote.classify([("one", "two")])[0]) == ["no", "maybe", "yes"]
