"""Whole models on the Triton backend against transformers: on the GPU if there is one, otherwise interpreted."""

import os

import pytest
import torch

from tests.engine.models.test_families import CASES, TOKENS, load, their_logprobs
from tests.engine.models.test_towers import encoded, sample
from tests.tiny import tiny_checkpoint
from tests.tiny_media import built
from treadle import LLM
from treadle_engine.options import EngineOptions
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_engine.speech.whisper import Whisper
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "auto"
SLOW = pytest.mark.slow


def errors(folder, case, **options):
    """At every position of a prompt, a second chunk and two single tokens."""
    family, config = CASES[case]
    expected = their_logprobs(tiny_checkpoint(folder, family, **config), TOKENS[:42])
    model, results = load(folder, backend="triton", device=DEVICE, **options), []
    for start, end in ((0, 29), (29, 40), (40, 41), (41, 42)):
        model.forward(StepPlan([Chunk(TOKENS[start:end], start, [5, 2, 7])]))
        results.append(model.head(range(end - start)).log_softmax(-1).cpu())
    return (torch.cat(results) - expected).abs()


@pytest.mark.parametrize("case", ["llama", "mistral", "qwen3_moe"])
def test_generation_matches_transformers(tmp_path, case):
    family, config = CASES[case]
    theirs, prompt = tiny_checkpoint(tmp_path, family, **config, num_hidden_layers=2), TOKENS[:33]
    with LLM(tmp_path, backend="triton", device=DEVICE, dtype="float32", kv_cache_size="1MiB") as llm:
        assert llm.info.backend == "triton"
        reply = llm.generate(prompt, max_tokens=4, temperature=0, ignore_eos=True, logprobs=True, prompt_logprobs=True)
        plain = llm.generate(prompt, max_tokens=4, temperature=0, ignore_eos=True)  # overlapped, from the prefix cache
    tokens = prompt + list(reply.token_ids)
    expected = their_logprobs(theirs, tokens)[:-1]
    assert list(plain.token_ids) == list(reply.token_ids) == expected[-4:].argmax(-1).tolist()
    got = [*reply.prompt_logprobs, *(entry.logprob for entry in reply.logprobs)]
    assert got == pytest.approx(expected[range(len(expected)), tokens[1:]].tolist(), abs=1e-3)


@SLOW
@pytest.mark.parametrize(
    "case",
    ["gpt_oss", "deepseek_v3", "qwen3_next", "granite4", "gemma4-small", "gemma2", "bloom", "mpt"]
    if INTERPRETED
    else CASES,
)
def test_family_matches_transformers(tmp_path, case):
    assert errors(tmp_path, case, dtype="float32").max() < 1e-3


@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"dtype": "bfloat16"}, 0.05),
        pytest.param({"dtype": "float16"}, 0.006, marks=SLOW),
        pytest.param({"dtype": "float16", "quantization": "int8", "kv_dtype": "int8"}, 0.06, marks=SLOW),
        pytest.param({"dtype": "bfloat16", "quantization": "fp8", "kv_dtype": "int8"}, 0.25, marks=SLOW),
        pytest.param({"dtype": "bfloat16", "quantization": "int4"}, 0.4, marks=SLOW),
    ],
    ids=str,
)
def test_lower_precision_stays_close(tmp_path, options, bound):
    assert bound / 30 < errors(tmp_path, "qwen3", **options).mean() < bound


def test_the_interpreter_is_never_given_bfloat16(tmp_path, interpreter):
    tiny_checkpoint(tmp_path).bfloat16().save_pretrained(tmp_path)
    assert load(tmp_path, backend="triton", device="cpu").dtype == "float32"
    with pytest.raises(ModelError, match="bfloat16"):
        load(tmp_path, backend="triton", device="cpu", dtype="bfloat16")


def loud_gemma(folder):
    """Stored in float16, as GGUF and AWQ files are. Its residual passes 65,504, as the real model's does."""
    family, config = CASES["gemma3"]
    theirs = tiny_checkpoint(folder, family, **config)
    for layer in theirs.model.layers:
        layer.post_feedforward_layernorm.weight.data.fill_(40_000)
    theirs.half().save_pretrained(folder)
    return theirs.float()


@pytest.mark.usefixtures("bfloat16")
def test_gemma_never_computes_in_float16(tmp_path):
    expected = their_logprobs(loud_gemma(tmp_path), TOKENS[:5])
    for options, dtype in (({"backend": "triton", "device": DEVICE}, "bfloat16"), ({"device": "cpu"}, "float16")):
        model = load(tmp_path, **options)  # the CPU's activations are float32 whatever the weights are
        model.forward(StepPlan([Chunk(TOKENS[:5], 0, [0])]))
        assert (model.head(range(5)).log_softmax(-1).cpu() - expected).abs().mean() < 0.05
        assert model.dtype == dtype
    with pytest.raises(ModelError, match=r"overflow float16.*bfloat16"):
        load(tmp_path, backend="triton", device=DEVICE, dtype="float16")


def test_nor_does_it_through_transformers(tmp_path):
    expected = their_logprobs(loud_gemma(tmp_path), TOKENS[:5])[-1]
    with LLM(tmp_path, fallback=True, device="cpu") as llm:
        reply = llm.generate(TOKENS[:5], max_tokens=1, temperature=0, ignore_eos=True, logprobs=True)
    assert reply.logprobs[0].logprob == pytest.approx(float(expected.max()), abs=0.1)
    with pytest.raises(ModelError, match="overflow float16"):
        LLM(tmp_path, fallback=True, device="cpu", dtype="float16")


@SLOW
def test_adapters_and_guesses_give_what_peft_does(tmp_path):
    pytest.importorskip("peft")
    from tests.engine.models.test_adapters import adapted

    base, prompt = tiny_checkpoint(tmp_path, num_hidden_layers=1), TOKENS[:5] * 3
    tuned = adapted(base, tmp_path / "adapter")
    options = {"backend": "triton", "device": DEVICE, "dtype": "float32", "kv_cache_size": "1MiB", "step_tokens": 32}
    with LLM(tmp_path, speculation="lookup", **options) as llm:
        for theirs, adapter in ((tuned, str(tmp_path / "adapter")), (base, None)):
            tokens = list(llm.generate(prompt, max_tokens=6, temperature=0, ignore_eos=True, adapter=adapter).token_ids)
            assert tokens == their_logprobs(theirs, prompt + tokens)[-7:-1].argmax(-1).tolist()


@SLOW
def test_a_tower_in_half_precision(tmp_path_factory):
    folder = built("qwen2_5_vl", tmp_path_factory.getbasetemp())[0]
    ours, exact = (
        encoded(load(folder, **options).encode, sample("qwen2_5_vl"))[0].float().cpu()
        for options in (
            {"backend": "triton", "device": DEVICE, "dtype": "float16"},
            {"backend": "reference", "device": "cpu"},
        )
    )
    assert 0 < (ours - exact).norm() < 0.01 * exact.norm()


@SLOW
def test_whisper_in_half_precision(tmp_path):
    pytest.importorskip("av")  # absent, like the hub, from a bare machine with a card
    from tests.engine.speech.test_whisper import largest_difference, random_whisper

    theirs = random_whisper(tmp_path, decoder_layers=1, encoder_layers=1)
    ours = Whisper(Checkpoint.open(tmp_path), EngineOptions(backend="triton", device=DEVICE, dtype="float16"))
    mels = torch.randn(2, 300, 80).numpy()
    assert largest_difference(ours, theirs, list(mels), torch.randint(51000, (2, 5)).tolist()) < 0.05
