"""Tiny random-weight checkpoints of every family against transformers, at every position."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.tiny import SIZES, randomize_vectors, tiny_checkpoint
from treadle_engine.model import Model
from treadle_engine.options import EngineOptions
from treadle_engine.plan import Chunk, StepPlan
from treadle_engine.weights.checkpoint import Checkpoint

WINDOW = {"use_sliding_window": True, "sliding_window": 20}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.3, "logits_scaling": 0.7}
STRETCH = {"rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH}
CASES = {
    "llama": ("llama", {}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 40}),
    "llama-3-rope": ("llama", {"rope_parameters": LLAMA3}),
    "llama-linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "mistral-unwindowed": ("mistral", {"sliding_window": None, "hidden_act": "gelu"}),
    "qwen2": ("qwen2", {**WINDOW, "max_window_layers": 2}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **STRETCH}}),
    "qwen3": ("qwen3", {**WINDOW, "max_window_layers": 1, "head_dim": 32}),
    "smollm3": ("smollm3", {**WINDOW, "no_rope_layer_interval": 2}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", {**GRANITE, "num_local_experts": 6, "num_experts_per_tok": 3}),
}
TOKENS = torch.randint(3, 300, (90,), generator=torch.Generator().manual_seed(1)).tolist()


def load(folder, **options):
    model = Model(Checkpoint.open(folder), EngineOptions(**options))
    model.allocate(8)
    return model


def our_logprobs(model, tokens, embeddings=()):
    """Two chunks of prefill, then a token at a time."""
    edges, results = [0, 37, 60, *range(61, len(tokens) + 1)], []
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        model.forward(StepPlan([Chunk(tokens[start:end], start, [5, 2, 7, 0, 3, 6])]), embeddings if start == 0 else ())
        results.append(model.head(range(end - start)).log_softmax(-1))
    return torch.cat(results)


def their_logprobs(model, tokens, **inputs):
    with torch.no_grad():
        return model(torch.tensor([tokens]), **inputs).logits[0].log_softmax(-1)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_family_matches_transformers(tmp_path, case, backend):
    family, config = CASES[case]
    expected = their_logprobs(tiny_checkpoint(tmp_path, family, **config), TOKENS)
    assert (our_logprobs(load(tmp_path, backend=backend), TOKENS) - expected).abs().max() < 1e-3


def test_a_config_written_by_transformers_4_means_the_same(tmp_path):
    expected = their_logprobs(tiny_checkpoint(tmp_path, rope_parameters=LLAMA3), TOKENS)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (our_logprobs(load(tmp_path), TOKENS) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"dtype": "float16"}, 0.003),
        ({"dtype": "bfloat16"}, 0.02),
        ({"quantization": "int8"}, 0.05),
        ({"quantization": "int4"}, 0.4),
    ],
    ids=str,
)
def test_lower_precision_stays_close(tmp_path, backend, options, bound):
    expected = their_logprobs(tiny_checkpoint(tmp_path), TOKENS)
    error = (our_logprobs(load(tmp_path, backend=backend, **options), TOKENS) - expected).abs().mean()
    assert bound / 30 < error < bound


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantizing_does_not_shift_the_logits(tmp_path, quantization):
    """A shift leaves probabilities alone, but changes what the repetition penalty does."""
    theirs = tiny_checkpoint(tmp_path)
    theirs.lm_head.weight.data += torch.randn(96) / 4
    theirs.save_pretrained(tmp_path)
    ours = load(tmp_path, quantization=quantization)
    ours.forward(StepPlan([Chunk(TOKENS[:16], 0, [0])]))
    expected = theirs(torch.tensor([TOKENS[:16]])).logits[0].mean(1)
    assert (ours.head(range(16)).mean(1) - expected).norm() < 0.4 * expected.norm()


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_smolvlm_matches_transformers(tmp_path, family, backend):
    torch.manual_seed(0)
    vision = {"hidden_size": 60, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 3}
    vision |= {"image_size": 56, "patch_size": 7, "initializer_range": 0.08}
    config = AutoConfig.for_model(
        family, text_config=dict(SIZES), vision_config=vision, scale_factor=2, image_token_id=300, pad_token_id=0
    )
    theirs = randomize_vectors(AutoModelForImageTextToText.from_config(config))
    theirs.save_pretrained(tmp_path)
    pixels, tokens = torch.randn(2, 3, 56, 56), list(TOKENS)
    places = [*range(2, 18), *range(20, 36)]
    for place in places:
        tokens[place] = 300

    ours = load(tmp_path, backend=backend)
    got = our_logprobs(ours, tokens, [(places, ours.encode({"pixels": pixels.numpy()}))])
    assert (got - their_logprobs(theirs, tokens, pixel_values=pixels[None])).abs().max() < 1e-3
