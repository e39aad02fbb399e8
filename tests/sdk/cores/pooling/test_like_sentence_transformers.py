"""Every result is held to sentence-transformers' or transformers' own, on tiny checkpoints and on real ones."""

import numpy as np
import pytest
import torch

from tests.sdk.cores.pooling.checkpoints import MINILM, TEXTS, pooling, save_model, save_modules, write
from treadle import LLM
from treadle_engine.pooling.recipe import MODES

SOME = [text for text in TEXTS if text]  # a decoder has no token for an empty text
LONG = " ".join(f"Item {number} was shipped to dock {number * 7 % 13}." for number in range(150))
QUERY = "When did the committee meet?"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}Answer:"
FAMILIES = ["bert", "distilbert", "roberta", "camembert", "mpnet", "llama", "qwen3", "qwen3_next"]
FAMILIES.append(pytest.param("xlm-roberta", marks=pytest.mark.slow))


@pytest.fixture(scope="module")
def library():
    import sentence_transformers

    return sentence_transformers


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=1e-4)


def by_index(ranking):
    return [ranked.score for ranked in sorted(ranking, key=lambda ranked: ranked.index)]


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings(library, tmp_path, family):
    save_model(tmp_path, family)
    save_modules(tmp_path, pooling(**dict.fromkeys(MODES, True)))
    theirs, texts = library.SentenceTransformer(str(tmp_path)), [*SOME, LONG]
    with LLM(tmp_path, step_tokens=48) as llm:  # so that some inputs share a step, and some outgrow one
        close(llm.embed(texts, truncate=True), theirs.encode(texts))
        expected = theirs.encode(SOME, output_value="token_embeddings", batch_size=1)
        for ours, states in zip(llm.embed(SOME, per_token=True), expected, strict=True):
            close(ours, states)


@pytest.mark.parametrize("family", FAMILIES)
def test_classifiers_on_texts_and_pairs(library, tmp_path, family):
    save_model(tmp_path, family, "AutoModelForSequenceClassification", id2label={0: "a", 1: "b", 2: "c"})
    theirs = library.CrossEncoder(str(tmp_path))
    pairs = [*((QUERY, text) for text in [*SOME, LONG]), (LONG, QUERY), (LONG, LONG), (LONG[:500], LONG[:400])]
    with LLM(tmp_path) as llm, torch.no_grad():
        scores = llm.classify(pairs, truncate=True)
        assert [list(one) for one in scores] == [["a", "b", "c"]] * len(pairs)
        close([list(one.values()) for one in scores], theirs.predict(pairs, apply_softmax=True))
        logits = theirs.model(**theirs.tokenizer(SOME, padding=True, return_tensors="pt")).logits
        close([list(one.values()) for one in llm.classify(SOME, normalize=False)], logits)


@pytest.mark.parametrize("backend", ["native", "reference", pytest.param("triton", marks=pytest.mark.slow)])
def test_a_checkpoint_that_the_library_saved(library, tmp_path, backend):
    from sentence_transformers.sentence_transformer import modules

    if backend == "triton":
        pytest.importorskip("triton")
    save_model(tmp_path / "base")
    stages = [
        modules.Transformer(str(tmp_path / "base"), max_seq_length=40),
        modules.Pooling(48, ("weightedmean", "cls", "mean"), include_prompt=False),
        modules.Dense(144, 40),
        modules.LayerNorm(40),
        modules.Dense(40, 24, bias=False, activation_function=torch.nn.GELU()),
        modules.Normalize(),
    ]
    prompts = {"query": "Find what answers this: ", "document": "passage: "}
    theirs = library.SentenceTransformer(modules=stages, prompts=prompts, default_prompt_name="document")
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved", backend=backend) as llm:
        assert llm.info.max_context == 40
        for options in ({}, {"prompt_name": "query"}, {"prompt": "Cluster: "}, {"prompt": ""}):
            close(llm.embed(TEXTS, truncate=True, **options), theirs.encode(TEXTS, **options))
        cosines = theirs.encode_document(TEXTS) @ theirs.encode_query(QUERY)
        close(by_index(llm.rerank(QUERY, TEXTS, truncate=True)), cosines)
        shortened = theirs.encode(TEXTS, truncate_dim=7, normalize_embeddings=True)
        close(llm.embed(TEXTS, truncate=True, dimensions=7), shortened)


def test_a_bare_encoder_with_old_weight_names_pools_by_mean(library, tmp_path):
    from safetensors.torch import load_file, save_file

    save_model(tmp_path, auto="AutoModelForMaskedLM")
    expected = library.SentenceTransformer(str(tmp_path)).encode(TEXTS)
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w for name, w in weights.items()
    }
    save_file(old, tmp_path / "model.safetensors")
    with LLM(tmp_path) as llm:
        close(llm.embed(TEXTS), expected)


def test_lower_case_and_left_truncation(library, tmp_path):
    save_model(tmp_path, "roberta")
    save_modules(tmp_path, pooling(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False))
    write(tmp_path / "sentence_bert_config.json", {"max_seq_length": 30, "do_lower_case": True})
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("{", '{"truncation_side": "left", ', 1))
    with LLM(tmp_path) as llm:
        close(
            llm.embed([*TEXTS, LONG], truncate=True), library.SentenceTransformer(str(tmp_path)).encode([*TEXTS, LONG])
        )


@pytest.mark.parametrize("activation", [None, torch.nn.Identity()])
def test_a_ranker_keeps_its_activation(library, ranker_folder, tmp_path, activation):
    theirs = library.CrossEncoder(str(ranker_folder), activation_fn=activation)
    theirs.save(str(tmp_path), create_model_card=False)
    with LLM(tmp_path) as llm:
        close(by_index(llm.rerank(QUERY, TEXTS)), theirs.predict([(QUERY, text) for text in TEXTS]))


def test_a_decoder_that_embeds_through_its_chat_template(library, tmp_path):
    save_model(tmp_path / "base", "qwen3")
    (tmp_path / "base/chat_template.jinja").write_text(TEMPLATE)
    theirs = library.SentenceTransformer(str(tmp_path / "base"))
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved") as llm:
        for prompt in (None, "Find the answer."):
            close(llm.embed([*TEXTS, LONG], prompt=prompt, truncate=True), theirs.encode([*TEXTS, LONG], prompt=prompt))


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_that_ranks_by_yes_and_no(library, tmp_path, tied):
    save_model(tmp_path / "base", "qwen3", "AutoModelForCausalLM", tie_word_embeddings=tied)
    (tmp_path / "base/chat_template.jinja").write_text(TEMPLATE)
    theirs = library.CrossEncoder(str(tmp_path / "base"), prompts={"judge": "Say yes."}, default_prompt_name="judge")
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved") as llm:
        expected = theirs.predict([(QUERY, text) for text in [*TEXTS, LONG]])
        close(by_index(llm.rerank(QUERY, [*TEXTS, LONG], truncate=True)), expected)


def test_labels_that_do_not_exclude_each_other(tmp_path):
    options = {"num_labels": 3, "problem_type": "multi_label_classification"}
    model = save_model(tmp_path, auto="AutoModelForSequenceClassification", **options)
    ids = [101, 2000, 3000, 102]
    with LLM(tmp_path) as llm, torch.no_grad():
        close(list(llm.classify([ids])[0].values()), model(torch.tensor([ids])).logits[0].sigmoid())


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_padding_tokens_among_token_ids(tmp_path, family):
    model = save_model(tmp_path, family, "AutoModelForSequenceClassification")
    padding = model.config.pad_token_id
    ids = [0, 500, padding, 700, padding]
    with LLM(tmp_path) as llm, torch.no_grad():
        close(list(llm.classify([ids], normalize=False)[0].values()), model(torch.tensor([ids])).logits[0])


def test_minilm(library):
    texts = [*TEXTS, LONG]
    expected = library.SentenceTransformer(MINILM).encode(texts)
    with LLM(MINILM) as llm:
        assert llm.info.max_context == 256
        close(llm.embed(texts, truncate=True), expected)
    with LLM(MINILM, quantization="int8") as llm:
        cosines = (llm.embed(texts, truncate=True) * expected).sum(1)
        assert cosines.mean() > 0.999 and cosines.min() > 0.998  # a text of a word or none strays furthest


@pytest.mark.slow
def test_mpnet(library):
    name, texts = "sentence-transformers/all-mpnet-base-v2", [*TEXTS, LONG]
    with LLM(name) as llm:
        assert llm.info.max_context == 384
        close(llm.embed(texts, truncate=True), library.SentenceTransformer(name).encode(texts))


def test_the_ms_marco_cross_encoder(library):
    name, documents = "cross-encoder/ms-marco-MiniLM-L6-v2", [*TEXTS, LONG]
    with LLM(name) as llm:
        ranking = llm.rerank(QUERY, documents, truncate=True)
    assert ranking[0].index == 4
    close(by_index(ranking), library.CrossEncoder(name).predict([(QUERY, text) for text in documents]))


@pytest.mark.slow
def test_distilbert_sentiment():
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["A delight from start to end.", "Dull, and far too long.", *TEXTS]
    with LLM(name) as llm:
        scores = llm.classify(texts)
    assert scores[0]["POSITIVE"] > 0.99 and scores[1]["NEGATIVE"] > 0.99
    for ours, theirs in zip(scores, pipeline("text-classification", name, top_k=None)(texts), strict=True):
        assert ours == pytest.approx({one["label"]: one["score"] for one in theirs}, abs=1e-4)
