"""Token classification and step pooling, against transformers and through a server."""

import asyncio
import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.sdk.cores.pooling.checkpoints import TEXTS, save_model, write
from tests.sdk.server.serving import serving
from treadle import LLM, AsyncLLM, ContextLengthError, ModelError, RequestError
from treadle.cores import open_core
from treadle.cores.pooling.spans import WordTokenizer, WordWindows, find_spans
from treadle_engine import Checkpoint, Tokenizer

TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
EVERY_WORD = {0: "B-ODD", 1: "B-EVEN"}  # each word is then a span
PLAIN = "The unaffable committee met Wolfgang on Tuesday and adjourned without reaching a decision"
MARKER = "<|endoftext|>"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"


def save_tagger(folder, family="bert", labels=TAGS):
    return save_model(folder, family, "AutoModelForTokenClassification", id2label=labels).eval()


def tokenizer_of(folder):
    return Tokenizer.load(Checkpoint.open(str(folder)))


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor([list(ids)])).logits[0].numpy()


def values(steps):
    return [list(step.values()) for step in steps]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    model = save_tagger(folder := tmp_path_factory.mktemp("tagger"))
    with LLM(folder, step_tokens=48) as llm:
        yield llm, model, folder


@pytest.fixture(scope="module")
def rewarder(tmp_path_factory):
    model = save_tagger(folder := tmp_path_factory.mktemp("rewarder"), "llama", {0: "bad", 1: "good"})
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with LLM(folder) as llm:
        yield llm, model, folder


def test_spans_are_those_of_the_pipeline_of_transformers(tagger):
    llm, model, folder = tagger
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = transformers.pipeline("token-classification", model, tokenizer=tokenizer, aggregation_strategy="first")
    texts = [TEXTS[0], TEXTS[2], TEXTS[4], PLAIN]
    for spans, expected in zip(llm.classify(texts, per_token=True), theirs(texts), strict=True):
        assert [(s.label, s.start, s.end) for s in spans] == [
            (e["entity_group"], e["start"], e["end"]) for e in expected
        ]
        np.testing.assert_allclose([s.score for s in spans], [e["score"] for e in expected], atol=1e-4)


@pytest.mark.parametrize("family", ["distilbert", "roberta", "mpnet", "qwen3"])
def test_each_word_has_the_logit_of_its_first_token(tmp_path, family):
    model, encoding = save_tagger(tmp_path, family, EVERY_WORD), tokenizer_of(tmp_path).raw.encode(PLAIN)
    firsts = [encoding.word_to_tokens(word)[0] for word in range(len(PLAIN.split()))]
    with LLM(tmp_path) as llm:
        spans = llm.classify(PLAIN, per_token=True, normalize=False)
    assert [span.text for span in spans] == PLAIN.split()
    np.testing.assert_allclose([s.score for s in spans], logits_of(model, encoding.ids)[firsts].max(1), atol=1e-3)


@pytest.mark.parametrize(
    "source", ["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
def test_words_are_exact_characters_in_any_tokenizer(source):
    tokenizer = tokenizer_of(source)
    reader = WordTokenizer(tokenizer, 16, 1 << 20)
    text = "  🙂 Jose\u0301 left\r\nZürich,\u00a0(Özil's)\t ﬁne town. [SEP] </s> 東京"
    words = reader.read(text, False)
    found = [text[start:end] for start, end in words.bounds]
    assert "".join(found) == "".join(text.split())
    assert {"🙂", "left", "Zürich", "Özil", "ﬁne", "town", "."} <= set(found)
    assert sum(len(window.scored) for window in words.windows) == len(found)
    ending = words.windows[0].ids[-1]
    assert all(len(window.ids) <= 16 and ending not in window.ids[:-1] for window in words.windows)


@pytest.mark.parametrize("count", [0, 1, 14, 15, 25, 26, 200])
def test_windows_label_each_word_once_and_with_context_on_both_sides(tagger, count):
    tokenizer = tokenizer_of(tagger[2])
    windows = WordTokenizer(tokenizer, 16, 1 << 20).read(text := " ".join(map(str, range(count))), False).windows
    assert [token for window in windows for token in window.ids[window.scored]] == tokenizer.encode(text)
    assert all(window.scored[0] > 1 for window in windows[1:])
    assert all(window.scored[-1] < len(window.ids) - 2 for window in windows[:-1])


def test_a_long_text_is_scored_window_by_window(tmp_path):
    model, text = save_tagger(tmp_path, labels=EVERY_WORD), " ".join([PLAIN] * 6)
    windows = WordTokenizer(tokenizer_of(tmp_path), 24, 1 << 20).read(text, False).windows
    expected = np.concatenate([logits_of(model, window.ids.tolist())[window.scored] for window in windows])
    with LLM(tmp_path, max_context=24) as llm:
        empty, spans, blank = llm.classify(["", text, " \n"], per_token=True, normalize=False)
        assert [span.text for span in llm.classify(text, per_token=True, truncate=4)] == ["The", "unaffable"]
    assert empty == blank == []
    assert [text[span.start : span.end] for span in spans] == [span.text for span in spans] == text.split()
    np.testing.assert_allclose([span.score for span in spans], expected.max(1), atol=1e-3)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X O I-X I-Y", ["X ab", "X c", "X e", "Y f"]),
        ("B-X E-X I-X S-X I-X L-X", ["X ab", "X c", "X d", "X ef"]),
        ("NAME NAME O NAME U-NAME NAME", ["NAME ab", "NAME d", "NAME e", "NAME f"]),
    ],
)
def test_tagging_schemes(tags, expected):
    labels = sorted(set(tags.split()))
    scores = np.eye(len(labels), dtype=np.float32)[[labels.index(tag) for tag in tags.split()]]
    spans = find_spans(WordWindows("abcdef", np.arange(6)[:, None] + [0, 1], []), scores, labels)
    assert [f"{span.label} {span.text}" for span in spans] == expected


def test_steps_are_scored_at_their_markers(rewarder):
    llm, model, folder = rewarder
    answer = f"Two and two.{MARKER} That is four.{MARKER}"
    chat = f"<|im_start|>user\nAdd.<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n"
    alone, templated = map(tokenizer_of(folder).encode, (answer, chat))
    found = llm.classify([answer, ("Add.", answer), templated], step_marker=MARKER, normalize=False)
    for steps, ids in zip(found, (alone, templated, templated), strict=True):
        np.testing.assert_allclose(values(steps), logits_of(model, ids)[np.array(ids) == alone[-1]], atol=1e-3)
    assert [step["bad"] + step["good"] for step in llm.classify(answer, step_marker=MARKER)] == pytest.approx([1, 1])
    assert len(llm.classify([(f"Why {MARKER}?", answer)], step_marker=MARKER)[0]) == 2
    assert len(llm.classify([("Why?", "So.<|im_end|>")], step_marker="<|im_end|>")[0]) == 1


def test_a_marker_of_ordinary_text_keeps_its_own_tokens(rewarder):
    llm, model, folder = rewarder
    encode = tokenizer_of(folder).encode
    first = [*encode("One. "), *encode("\n\n")]
    ids = [*first, *encode("Two."), *encode("\n\n")]
    steps = llm.classify("One. \n\nTwo.\n\n", step_marker="\n\n", normalize=False)
    np.testing.assert_allclose(values(steps), logits_of(model, ids)[[len(first) - 1, -1]], atol=1e-3)
    assert len(llm.classify([("A\n\nB", "One.\n\nTwo.\n\n")], step_marker="\n\n")[0]) == 2


def test_a_causal_sequence_classifier_scores_each_step_as_the_text_up_to_it(tmp_path):
    save_model(tmp_path, "llama", "AutoModelForSequenceClassification", num_labels=1)
    with LLM(tmp_path) as llm:
        whole = llm.classify(["One.\n", "One.\nTwo.\n"])
        np.testing.assert_allclose(values(llm.classify("One.\nTwo.\n", step_marker="\n")), values(whole), atol=1e-4)
        with pytest.raises(ModelError, match="per_token needs a token classifier"):
            llm.classify("One.", per_token=True)


def test_the_head_of_qwens_process_reward_model(tmp_path):
    model = save_model(tmp_path, "llama", "AutoModelForCausalLM").eval()
    head = torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.ReLU(), torch.nn.Linear(48, 2))
    weights = load_file(tmp_path / "model.safetensors") | head.state_dict(prefix="score.")
    save_file({name: weight.clone() for name, weight in weights.items()}, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    write(tmp_path / "config.json", config | {"architectures": ["Qwen2ForProcessRewardModel"]})
    with torch.no_grad(), LLM(tmp_path) as llm:
        expected = head(model.model(torch.tensor([[5, 6, 0, 7, 0]])).last_hidden_state)[0, [2, 4]].softmax(-1)
        np.testing.assert_allclose(values(llm.classify([[5, 6, 0, 7, 0]], step_marker=MARKER)[0]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("texts", "options", "error", "cause"),
    [
        ("a", {}, ModelError, "give per_token=True for spans, or step_marker"),
        ([("a", "b")], {"per_token": True}, RequestError, "input 0 must be a string"),
        (["a " * 500_001], {"per_token": True}, RequestError, "per_token takes 1,000,000"),
        ("a", {"per_token": True, "truncate": 2}, RequestError, "no room"),
        ("a;", {"per_token": True, "step_marker": ";"}, RequestError, "step_marker and per_token"),
        ("a;", {"truncate": True, "step_marker": ";"}, RequestError, "step_marker and truncate"),
        (["a;", "b"], {"step_marker": ";"}, RequestError, "input 1 has no step_marker"),
        ("a", {"step_marker": ""}, RequestError, "has no tokens"),
        ("a;" * 100, {"step_marker": ";"}, ContextLengthError, "input 0 has 202 tokens"),
    ],
    ids=range(9),
)
def test_bad_requests(tagger, texts, options, error, cause):
    with pytest.raises(error, match=cause):
        tagger[0].classify(texts, **options)


@pytest.mark.parametrize("options", [{"per_token": True}, {"step_marker": ";"}])
def test_a_classifier_of_whole_texts_refuses_by_name(classifier_folder, options):
    with LLM(classifier_folder) as llm, pytest.raises(ModelError, match=f"{next(iter(options))} needs"):
        llm.classify("a;", **options)


def test_spans_and_vectors_share_a_batch(tagger):
    async def both():
        async with AsyncLLM(tagger[2]) as llm:
            return await asyncio.gather(llm.classify(TEXTS * 4, per_token=True), llm.embed(TEXTS * 4))

    spans, vectors = asyncio.run(both())
    assert [[s.text for s in own] for own in spans] == [
        [s.text for s in own] for own in tagger[0].classify(TEXTS * 4, per_token=True)
    ]
    np.testing.assert_allclose(vectors, tagger[0].embed(TEXTS * 4), atol=1e-4)


def test_on_the_server(tagger):
    llm, _, folder = tagger
    texts = [*TEXTS * 14, " ".join([PLAIN] * 20)]
    expected = [[pytest.approx(asdict(s), abs=1e-4) for s in own] for own in llm.classify(texts, per_token=True)]
    steps = values(llm.classify("a; b;", step_marker=";"))
    with serving(open_core(folder)) as served:
        data = served.http.post("/classify", json={"input": texts, "per_token": True}).json()["data"]
        assert [item["spans"] for item in data] == expected
        (item,) = served.http.post("/classify", json={"input": "a; b;", "step_marker": ";"}).json()["data"]
        np.testing.assert_allclose([step["probs"] for step in item["steps"]], steps, atol=1e-4)
        with LLM("m", base_url=str(served.http.base_url)) as remote:
            assert [list(map(asdict, own)) for own in remote.classify(texts, per_token=True)] == expected
            np.testing.assert_allclose(values(remote.classify("a; b;", step_marker=";")), steps, atol=1e-4)


@pytest.mark.slow
def test_names_in_a_long_text_with_a_real_model():
    paragraph = "On Monday, Angela Merkel flew from Zürich to New York. She met the board of Siemens there.\r\n\r\n"
    with LLM("dslim/bert-base-NER", quantization="int8", max_context=128) as llm:
        spans = llm.classify(text := paragraph * 40, per_token=True)
    names = [("PER", "Angela Merkel"), ("LOC", "Zürich"), ("LOC", "New York"), ("ORG", "Siemens")]
    assert [(span.label, text[span.start : span.end]) for span in spans] == names * 40
