"""examples/plugin, installed by pip and used through the SDK."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.tiny import tiny_checkpoint
from treadle import LLM
from treadle_engine import plugins
from treadle_engine.models.families.registry import family
from treadle_engine.models.model import Model
from treadle_types.errors import OutputError, RequestError, ServerError

GREEDY = {"temperature": 0, "max_tokens": 10, "ignore_eos": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("plugin")
    shutil.copytree(Path(__file__).parents[2] / "examples" / "plugin", root / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", root / "site", root / "source"]
    subprocess.run(command, check=True)
    reference = tiny_checkpoint(root / "model", "seed_oss", tokenizer=True, num_hidden_layers=1, head_dim=24)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root / "site")
        plugins._installed.cache_clear()
        with LLM(root / "model", dtype="float32") as llm:
            yield llm, reference
    plugins._installed.cache_clear()


@pytest.fixture
def llm(tiny):
    return tiny[0]


def test_a_model_plug_in_runs_on_our_own_decoder(tiny):
    (llm, reference), prompt = tiny, list(range(100, 130))
    with torch.no_grad():
        expected = reference(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(29), prompt[1:]]
    scores = llm.generate(prompt, prompt_logprobs=True, max_tokens=1).prompt_logprobs
    assert not llm.info.fallback and scores == pytest.approx(expected.tolist(), abs=0.01)


@pytest.mark.parametrize("beam_width", [1, 2])
def test_a_logits_processor_steers_each_token(llm, beam_width):
    options = GREEDY | {"logit_bias": {50: 90, 51: 60, 52: 30}, "beam_width": beam_width}
    assert llm.generate("Hi", **options).token_ids == [50] * 10
    steered = llm.generate("Hi", logits_processors={"no_repeats": {"within": 2}}, **options).token_ids
    assert all(sorted(steered[at : at + 3]) == [50, 51, 52] for at in range(8))


def test_input_and_output_processors_rewrite_text(llm):
    plain = llm.chat("Write to [email] today.", **GREEDY)
    options = GREEDY | {"input_processors": ["hide_emails"], "output_processors": {"signature": {"text": "!"}}}
    assert llm.chat("Write to a.b@example.com today.", **options).text == plain.text + "!"
    with llm.stream("Write to a.b@example.com today.", **options) as stream:
        assert "".join(event.text for event in stream) == plain.text + "!"


def test_a_rewritten_answer_is_validated_and_claims_no_more_confidence(llm):
    options = {"schema": tuple[bool, bool], "show_schema": False, "retries": 0}
    plain = llm.chat("Hi", **options)
    spaced = llm.chat("Hi", output_processors={"signature": {"text": " "}}, **options)
    assert spaced.parsed == plain.parsed
    assert max(spaced.confidence.values()) <= min(plain.confidence.values()) < 1
    assert isinstance(llm.chat("Hi", output_processors=["signature"], **options).error, OutputError)


def test_a_resolver_finds_an_adapter_whose_work_is_cached_apart(llm, tmp_path, monkeypatch):
    (tmp_path / "legal").mkdir()
    asked, numbers, forward = [], set(), Model.forward

    def plain_forward(model, plan, embeddings):
        for chunk in plan.chunks:
            numbers.add(chunk.adapter)
            chunk.adapter = 0
        forward(model, plan, embeddings)

    prompt = list(range(200, 240))
    llm.generate(prompt, **GREEDY)
    monkeypatch.setenv("ADAPTER_SHELF", str(tmp_path))
    monkeypatch.setattr(Model, "adapter", lambda _, name: asked.append(name) or 7)
    monkeypatch.setattr(Model, "forward", plain_forward)
    cached = [llm.generate(prompt, adapter=name, **GREEDY).usage.cached_tokens for name in ("legal", "legal", "a/b")]
    assert (cached, numbers) == ([0, 39, 0], {7})
    assert asked == [str(tmp_path / "legal")] * 2 + ["a/b"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"logits_processors": ["absent"]}, RequestError, "absent.*installed: no_repeats"),
        ({"output_processors": ["absent"]}, RequestError, "output_processors"),
        ({"input_processors": {"hide_emails": {"colour": 1}}}, RequestError, "hide_emails.*colour"),
        ({"logits_processors": {"no_repeats": {"within": 0}}}, RequestError, "at least 1"),
        ({"logits_processors": {"no_repeats": {"within": 1.5}}}, ServerError, "no_repeats' failed"),
        ({"logits_processors": [len]}, RequestError, "names of plug-ins"),
    ],
)
def test_a_plug_in_that_is_misused_fails_its_request_alone(llm, options, error, message):
    with pytest.raises(error, match=message):
        llm.generate("Hi", **options, **GREEDY)
    assert len(llm.generate("Hi", **GREEDY).token_ids) == 10


def test_a_built_in_family_cannot_be_replaced():
    with pytest.raises(ValueError, match="'llama' is already registered"):
        family("llama")
