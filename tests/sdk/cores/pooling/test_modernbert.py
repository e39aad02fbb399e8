"""ModernBERT against transformers and sentence-transformers, at every position."""

import json

import numpy as np
import pytest
import torch

from tests.engine.backends.triton.test_self_check import comparing
from tests.sdk.cores.pooling.checkpoints import TEXTS, write
from tests.tiny import SIZES, randomize_vectors
from tests.tiny_media import tokenizer
from treadle import LLM, ModelError
from treadle_engine.models.towers import encoder
from treadle_engine.options import EngineOptions
from treadle_engine.selfcheck.models import run_model
from treadle_engine.weights.checkpoint import Checkpoint

TINY = {key: SIZES[key] for key in SIZES.keys() - {"num_key_value_heads"}}
TINY |= {"local_attention": 12, "cls_token_id": 1, "sep_token_id": 2, "initializer_range": 0.15}
BIASED = {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "classifier_bias": True}
INPUTS = [np.random.default_rng(length).integers(3, 300, length).tolist() for length in (1, 7, 8, 33, 150)]
LONG = " ".join(f"Item {number} was shipped to dock {number * 7 % 13}." for number in range(40))


def save(folder, auto="AutoModel", **config):
    import transformers

    torch.manual_seed(0)
    made = getattr(transformers, auto).from_config(transformers.ModernBertConfig(**TINY | config))
    randomize_vectors(made).requires_grad_(False).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return made


def change_config(folder, **changes):
    write(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes)


def errors(llm, theirs, inputs=INPUTS):
    """Of every value of every token's final state."""
    expected = [theirs(torch.tensor([ids])).last_hidden_state[0] for ids in inputs]
    return np.abs(np.concatenate(llm.embed(inputs, per_token=True)) - np.concatenate(expected))


@pytest.mark.parametrize("backend", ["native", "reference", pytest.param("triton", marks=pytest.mark.slow)])
def test_every_state_in_a_shared_step_and_in_slices(tmp_path, monkeypatch, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr(encoder, "SLICE_WORK", 1)
    monkeypatch.setattr(encoder, "ROW_TILE", 40)
    theirs = save(tmp_path, num_hidden_layers=2, **BIASED)
    with LLM(tmp_path, backend=backend, dtype="float32", step_tokens=64) as llm:
        assert errors(llm, theirs).max() < 1e-3


def test_a_masked_language_model_with_a_config_in_its_published_form(tmp_path):
    ropes = {"global_rope_theta": 900.0, "local_rope_theta": 50.0, "global_attn_every_n_layers": 2}
    theirs = save(tmp_path, "AutoModelForMaskedLM", **ropes)
    change_config(tmp_path, rope_parameters=None, layer_types=None, position_embedding_type="sans_pos", **ropes)
    with LLM(tmp_path) as llm:
        assert errors(llm, theirs.model).max() < 1e-3


@pytest.mark.parametrize(
    "config", [{}, {"classifier_pooling": "mean", "classifier_activation": "silu", "norm_eps": 0.1, **BIASED}]
)
def test_a_classifier(tmp_path, config):
    theirs = save(tmp_path, "AutoModelForSequenceClassification", num_labels=3, **config)
    with LLM(tmp_path) as llm:
        for ids, ours in zip(INPUTS, llm.classify(INPUTS, normalize=False), strict=True):
            assert list(ours.values()) == pytest.approx(theirs(torch.tensor([ids])).logits[0].tolist(), abs=1e-3)


def test_a_token_classifier(tmp_path):
    theirs, text = save(tmp_path, "AutoModelForTokenClassification", num_labels=3), "one;two;three;"
    logits = theirs(torch.tensor([tokenizer().encode(text)])).logits[0]
    with LLM(tmp_path) as llm:
        (ours,) = llm.classify([text], step_marker=";", normalize=False)
    np.testing.assert_allclose([list(step.values()) for step in ours], logits[[3, 7, 13]], atol=1e-3)


def test_a_reranker(tmp_path):
    from sentence_transformers import CrossEncoder

    save(tmp_path, "AutoModelForSequenceClassification", num_labels=1, classifier_pooling="mean")
    expected = CrossEncoder(str(tmp_path)).predict([("When?", text) for text in TEXTS])
    with LLM(tmp_path) as llm:
        scores = {ranked.index: ranked.score for ranked in llm.rerank("When?", TEXTS)}
    assert scores == pytest.approx(dict(enumerate(expected)), abs=1e-3)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"num_hidden_layers": 3}, "more layers"),
        ({"num_attention_heads": 5}, "5 heads"),
        ({"local_attention": 1}, "local_attention"),
        ({"classifier_pooling": "max"}, "classifier_pooling"),
        ({"classifier_activation": "mish"}, "classifier_activation"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused_by_name(tmp_path, change, complaint):
    save(tmp_path, "AutoModelForSequenceClassification")
    change_config(tmp_path, **change)
    with pytest.raises(ModelError, match=complaint):
        LLM(tmp_path)


@pytest.mark.slow
def test_modernbert_base():
    from transformers import AutoModel, AutoTokenizer

    name = "answerdotai/ModernBERT-base"
    inputs = AutoTokenizer.from_pretrained(name)([*TEXTS, LONG]).input_ids
    with LLM(name, dtype="float32") as llm:
        found = errors(llm, AutoModel.from_pretrained(name).requires_grad_(False), inputs)
    # A few tokens magnify rounding: there transformers' float32 is itself over 0.001 from its float64.
    assert np.quantile(found, 0.99) < 1e-3 and found.max() < 0.03


@pytest.mark.slow
def test_granite_embedding():
    from sentence_transformers import SentenceTransformer

    name, texts = "ibm-granite/granite-embedding-small-english-r2", [*TEXTS, LONG]
    expected = SentenceTransformer(name, model_kwargs={"dtype": torch.float32}).encode(texts)
    with LLM(name, dtype="float32") as llm:
        np.testing.assert_allclose(llm.embed(texts), expected, atol=1e-3)
    with LLM(name, quantization="int8") as llm:
        cosines = torch.cosine_similarity(torch.as_tensor(llm.embed(texts)), torch.as_tensor(expected))
    assert cosines.min() > 0.998


def test_its_ops_pass_the_self_check(tmp_path):
    save(tmp_path, "AutoModelForSequenceClassification", num_hidden_layers=2)
    ops, found = comparing()
    run_model(ops, Checkpoint.open(tmp_path), EngineOptions())
    assert max(found.values()) < 1 and any("window=" in case for case in found)
