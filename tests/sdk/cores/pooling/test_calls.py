"""The calls' shapes and refusals, and how requests share the model."""

import asyncio
import json
import shutil
import threading
from contextlib import closing, contextmanager

import numpy as np
import pytest

from tests.sdk.cores.pooling.checkpoints import TEXTS, pooling, save_model, save_modules, write
from treadle import LLM, AsyncLLM
from treadle.cores.pooling import pooling_request
from treadle.cores.pooling.local import PoolingCore
from treadle.testing import Scripted
from treadle_engine.pooling.head import PoolingHead
from treadle_engine.runtime import compute
from treadle_types.errors import ContextLengthError, ModelError, OverloadedError, RequestError, ServerError

WORDS = "one two three four five six seven eight "


def test_shapes(embedder):
    vectors = embedder.embed(iter(TEXTS))
    assert vectors.dtype == np.float32 and vectors.shape == (len(TEXTS), 48) and vectors.flags.writeable
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(embedder.embed(TEXTS[3]), vectors[3], atol=1e-6)  # and alone as in a batch
    assert np.linalg.norm(embedder.embed(TEXTS[3], normalize=False)) > 2
    assert embedder.embed([]).shape == (0, 48) and embedder.embed([], dimensions=5).shape == (0, 5)
    assert embedder.embed([], per_token=True) == embedder.rerank("why", []) == []
    assert [one.shape for one in embedder.embed(["one", "one two"], per_token=True, dimensions=4)] == [(3, 4), (4, 4)]


def test_ranking(embedder):
    ranking = embedder.rerank("one", ["seven eight", "one", "seven eight"])
    assert [ranked.index for ranked in ranking] == [1, 0, 2]
    assert embedder.rerank("one", ["seven eight", "one", "seven eight"], top_n=2) == ranking[:2]


def test_the_asynchronous_face(classifier_folder):
    async def classify():
        async with AsyncLLM(classifier_folder) as llm:
            return await asyncio.gather(llm.classify("one"), llm.classify(["one", "two"]), llm.classify([]))

    alone, both, none = asyncio.run(classify())
    assert list(alone) == ["no", "maybe", "yes"] and sum(alone.values()) == pytest.approx(1)
    assert both[0] == pytest.approx(alone, abs=1e-6) and none == []


def test_token_ids_are_read_as_they_are(embedder):
    ids = np.array([[101, 2028, 2048, 102]])
    np.testing.assert_array_equal(embedder.embed(ids), embedder.embed(["one two"]))


def test_special_tokens_in_a_text_stay_text(embedder):
    np.testing.assert_array_equal(embedder.embed("one [SEP] two"), embedder.embed("one [ sep ] two"))


def test_nothing_is_cut_unless_asked(embedder):
    fits = " ".join(["one"] * 62)
    assert len(embedder.embed(fits, per_token=True)) == 64
    with pytest.raises(ContextLengthError, match=r"input 1 has 65 tokens.* holds 64.*truncate=True"):
        embedder.embed(["one", f"{fits} two"])
    np.testing.assert_array_equal(embedder.embed(f"{fits} two", truncate=True), embedder.embed(fits))
    np.testing.assert_array_equal(embedder.embed(WORDS, truncate=4), embedder.embed("one two"))


def test_a_huge_text_is_read_only_as_far_as_needed(embedder):
    huge = WORDS * 5_000_000  # tokenizing all of it would take minutes and gigabytes
    with pytest.raises(ContextLengthError, match="input 0 has over"):
        embedder.embed(huge)
    np.testing.assert_array_equal(embedder.embed(huge, truncate=True), embedder.embed(WORDS * 9, truncate=True))
    np.testing.assert_array_equal(embedder.embed("one" + " " * 20_000 + "two"), embedder.embed("one two"))
    with pytest.raises(RequestError, match="characters"):
        embedder.embed(" " * 50_000_000 + "one", truncate=True)


def test_max_context_can_pass_the_tuned_length(embedder_folder):
    with LLM(embedder_folder, max_context=128) as llm:
        assert len(llm.embed(WORDS * 15, per_token=True)) == 122
    with pytest.raises(ModelError, match="128"):
        LLM(embedder_folder, max_context=129)


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ([None], {}, "input 0 must be a string"),
        ([[]], {}, "input 0 must be"),
        ([["a", "b"]], {}, "input 0 must be"),
        ({"a", "b"}, {}, "must be a list"),
        (["a\ud800"], {}, "lone surrogate"),
        ([[30522]], {}, "token id outside"),
        ([[-1]], {}, "token id outside"),
        ([[2**70]], {}, "token id outside"),
        ([[101]], {"prompt_name": "query"}, "take no prompt"),
        (["a"], {"dimensions": 49}, "only 48"),
        (["a"], {"dimensions": 0}, "dimensions must be"),
        (["a"], {"truncate": 2}, "no room"),
        (["a"], {"normalize": "yes"}, "true or false"),
        (["a"], {"prompt_name": "title"}, "it has query, document"),
        (["a"], {"prompt_name": "query", "prompt": "b"}, "cannot be combined"),
    ],
)
def test_bad_requests(embedder, texts, options, cause):
    with pytest.raises(RequestError, match=cause):
        embedder.embed(texts, **options)


def test_calls_that_a_model_cannot_serve(embedder, classifier_folder):
    with pytest.raises(ModelError, match="cannot classify; it can embed and rerank"):
        embedder.classify(["a"])
    with pytest.raises(ModelError, match="cannot"):
        embedder.chat("Hello")
    with pytest.raises(ModelError, match="cannot embed"):
        LLM(Scripted([])).embed(["a"])
    with pytest.raises(TypeError, match="dimensions"):
        embedder.rerank("a", ["b"], dimensions=3)
    with pytest.raises(RequestError, match="documents must be a list"):
        embedder.rerank("a", "b")
    with LLM(classifier_folder) as llm, pytest.raises(ModelError, match="cannot rerank; it can classify"):
        llm.rerank("a", ["b"])


def configured(file="config.json", **changes):
    return lambda folder: write(folder / file, json.loads((folder / file).read_text()) | changes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (configured(model_type="deberta"), "'deberta' is not supported"),
        (configured(model_type="gemma3_text", use_bidirectional_attention=True), "gemma3_text"),
        (configured(position_embedding_type="relative_key"), "relative_key"),
        (configured(num_hidden_layers=1), "more layers"),
        (configured(hidden_size=96), "has shape"),
        (configured("1_Pooling/config.json", pooling_mode="median"), "pooling_mode"),
        (configured("sentence_bert_config.json", max_seq_length="long"), "max_seq_length"),
        (configured("config_sentence_transformers.json", default_prompt_name="title"), "default_prompt_name"),
        (lambda folder: save_modules(folder, ("SpladePooling", None)), "SpladePooling"),
        (lambda folder: save_modules(folder, pooling(), ("Dense", {"out_features": 8})), "safetensors"),
        (lambda folder: write(folder / "modules.json", [{"type": "x", "path": "../up"}]), "leaves"),
        (lambda folder: write(folder / "modules.json", {"a": 1}), "cannot read modules.json"),
        (lambda folder: (folder / "1_Pooling/config.json").unlink(), "missing"),
    ],
)
def test_unusable_checkpoints_are_refused_by_name(embedder_folder, tmp_path, change, cause):
    change(shutil.copytree(embedder_folder, tmp_path / "model"))
    with pytest.raises(ModelError, match=cause):
        LLM(tmp_path / "model")


def test_a_decoder_needs_a_token(tmp_path):
    save_model(tmp_path, "llama")
    save_modules(tmp_path, pooling(pooling_mode="lasttoken"))
    with LLM(tmp_path) as llm, pytest.raises(RequestError, match="input 1 is empty"):
        llm.embed(["a", ""])


@contextmanager
def queued(core, *requests):
    """Jobs that all reach the model before it takes its next step, which is when the block ends."""
    release, arrived, submit = threading.Event(), threading.Semaphore(0), core.engine.submit
    compute.compute_thread.start()
    compute.compute_thread.post(release.wait)
    core.engine.submit = lambda work: (submit(work), arrived.release())
    try:
        jobs = []
        for request in requests:
            jobs.append(core.submit(request))
            assert arrived.acquire(timeout=20)
        yield jobs
    finally:
        release.set()


def result_of(job):
    ready = threading.Event()
    job.when_ready(ready.set, each=False)
    assert ready.wait(20)
    return job.take()[0]


def embedding(count, **options):
    return pooling_request("embed", [WORDS] * count, **options)


def test_requests_share_a_pass(embedder_folder):
    with closing(PoolingCore(str(embedder_folder))) as core:
        with queued(core, *(pooling_request("embed", [text]) for text in TEXTS)) as jobs:
            pass
        apart = np.concatenate([result_of(job).array for job in jobs])
        assert core.engine.batcher.forward_passes == 1
        np.testing.assert_array_equal(apart, result_of(core.submit(pooling_request("embed", TEXTS))).array)


def test_a_small_request_passes_a_large_one_and_an_urgent_one_both(embedder_folder):
    order = []
    with closing(PoolingCore(str(embedder_folder), step_tokens=20)) as core:
        with queued(core, embedding(40), embedding(1), embedding(9, priority=-1)) as jobs:
            for name, job in zip(("large", "small", "urgent"), jobs, strict=True):
                job.when_ready(lambda name=name: order.append(name), each=False)
        while len(order) < 3:
            compute.compute_thread.finish(lambda: None)
    assert order == ["urgent", "small", "large"]


def test_a_cancelled_request_costs_nothing_and_frees_its_place(embedder_folder):
    with closing(PoolingCore(str(embedder_folder), max_sequences=2, max_waiting=0)) as core:
        with queued(core, embedding(100), embedding(1)) as (dropped, kept):
            with pytest.raises(OverloadedError):
                result_of(core.submit(embedding(1)))
            dropped.cancel()
            third = core.submit(embedding(1))
        assert result_of(kept).tokens == result_of(third).tokens == [10]
        assert core.engine.batcher.computed_tokens == 20


def test_a_failed_step_fails_only_its_requests(embedder, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ServerError, match="the model failed"):
        patch.setattr(PoolingHead, "__call__", lambda *_: 1 / 0)
        embedder.embed(["one"])
    assert embedder.embed(["one"]).shape == (1, 48)


def test_running_out_of_memory_names_a_setting(embedder, embedder_folder, monkeypatch):
    def exhausted(*_):
        raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr(PoolingHead, "__call__", exhausted)
    with pytest.raises(ServerError, match="step_tokens"):
        embedder.embed(["one"])
    monkeypatch.setattr(PoolingHead, "__init__", exhausted)
    with pytest.raises(ModelError, match="quantization"):
        LLM(embedder_folder)


def test_closing_ends_requests(embedder_folder):
    core = PoolingCore(str(embedder_folder), step_tokens=10)
    job = core.submit(embedding(20_000))
    core.close()
    for ended in (job, core.submit(embedding(1))):
        with pytest.raises(ServerError, match="closed"):
            result_of(ended)
