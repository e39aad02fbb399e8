"""Phi-3-small against a plain model with a dense mask, at every position and however it is scheduled."""

import json
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.engine import driving
from tests.engine.backends.accelerated import triton_backend
from tests.engine.driving import Call, ask, assert_idle, random_prompt, together
from tests.engine.generation.speculation.test_speculation import with_and_without
from tests.engine.models.plain_phi3_small import CONFIG, distance, phi3_small_checkpoint
from tests.engine.models.test_families import TOKENS, load, our_logprobs, their_logprobs
from tests.engine.test_tiktoken_files import SIZE, write_phi
from treadle import LLM
from treadle_engine.backends.base import BlockSparsity, Heads
from treadle_engine.models.config import Config
from treadle_engine.models.families import decoder_spec
from treadle_types.errors import ModelError

FACTORS = {"short_factor": [1 + i / 50 for i in range(12)], "long_factor": [1 + i / 2 for i in range(12)]}
LONG = {"type": "su", "original_max_position_embeddings": 64, **FACTORS}
SCALES = {"short_mscale": 1.1, "long_mscale": 1.4}
VARIANTS = {
    "as published": {},
    "heads alike": {"blocksparse_homo_head_pattern": True, "dense_attention_every_n_layers": None},
    "a stride above the heads": {"blocksparse_vert_stride": 8, "blocksparse_num_local_blocks": 1},
    "no muP": {"mup_use_scaling": False, "mup_embedding_multiplier": None, "mup_width_multiplier": 0},
    "scaled positions": {"rope_position_scale": 0.5},
    "long": {"rope_scaling": LONG | SCALES},
    "long with no scales": {"rope_scaling": LONG},
    "short": {"rope_scaling": LONG | SCALES | {"original_max_position_embeddings": 128}},
}
PROMPTS = [random_prompt(seed, length) for seed, length in enumerate((100, 45, 70))]
SCORED = {"max_tokens": 30, "ignore_eos": True, "logprobs": 1, "temperature": 1, "seed": 0}


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_matches_the_plain_model(tmp_path, variant, backend):
    expected = their_logprobs(phi3_small_checkpoint(tmp_path, **VARIANTS[variant]), TOKENS)
    assert distance(our_logprobs(load(tmp_path, backend=backend), TOKENS), expected) < 1e-3


def test_the_pattern_matters_to_these_weights(tmp_path):
    cases = {}, {"dense_attention_every_n_layers": 1}, {"blocksparse_homo_head_pattern": True}
    sparse, *others = (their_logprobs(phi3_small_checkpoint(tmp_path, **case), TOKENS) for case in cases)
    assert all((sparse - other).nan_to_num().abs().max() > 0.02 for other in others)


def test_it_matches_on_triton(tmp_path):
    changes = {"num_hidden_layers": 1, "blocksparse_num_local_blocks": 1, "rope_scaling": LONG | SCALES}
    expected = their_logprobs(phi3_small_checkpoint(tmp_path, **changes), TOKENS[:66])
    ours = load(tmp_path, backend="triton", device=triton_backend().device.type, dtype="float32")
    assert distance(our_logprobs(ours, TOKENS[:66], prefill=(0, 64)).cpu(), expected) < 1e-3


@pytest.mark.parametrize(
    ("options", "bound"),
    [({"kv_dtype": "int8"}, 0.02), ({"kv_dtype": "fp8"}, 0.1), ({"quantization": "int8"}, 0.05)],
    ids=str,
)
def test_lower_precision_stays_close(tmp_path, options, bound):
    """The bounds are those of Llama's test, on the same mean."""
    expected = their_logprobs(phi3_small_checkpoint(tmp_path), TOKENS)
    assert 0 < distance(our_logprobs(load(tmp_path, **options), TOKENS), expected, torch.mean) < bound


def test_an_adapter_matches_peft(tmp_path):
    modules = ["query_key_value", "dense", "up_proj", "down_proj"]
    config = LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, target_modules=modules)
    theirs = get_peft_model(phi3_small_checkpoint(tmp_path), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    ours = load(tmp_path)
    adapter = ours.adapter(str(tmp_path / "adapter"))
    assert distance(our_logprobs(ours, TOKENS, adapter), their_logprobs(theirs, TOKENS)) < 1e-3


def assert_true(plain, prompt, answer):
    rows = their_logprobs(plain, prompt + answer.token_ids[:-1])[len(prompt) - 1 :]
    expected = rows[range(SCORED["max_tokens"]), answer.token_ids]
    assert [entry.logprob for entry in answer.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("way", ["batched", "chunked", "preempted"])
def test_results_do_not_depend_on_scheduling_or_the_prefix_cache(tmp_path, way):
    plain = phi3_small_checkpoint(tmp_path)
    options = {"chunked": {"step_tokens": 23}, "preempted": {"kv_cache_size": 17 * load(tmp_path).page_bytes}}
    with driving.load(tmp_path, **options.get(way, {})) as engine:
        with together():
            calls = [Call(engine, prompt, **SCORED) for prompt in PROMPTS]
        for prompt, call in zip(PROMPTS, calls, strict=True):
            assert_true(plain, prompt, call.wait())
        assert (engine.stats.preemptions > 0) == (way == "preempted")
        again = ask(engine, longer := PROMPTS[2] + PROMPTS[1], **SCORED)
        assert again.last.cached_tokens >= 64 or way == "preempted"
        assert_true(plain, longer, again)
        assert_idle(engine)


def test_short_and_long_sequences_share_a_batch(tmp_path):
    plain = phi3_small_checkpoint(tmp_path, rope_scaling=LONG | SCALES | {"original_max_position_embeddings": 80})
    with driving.load(tmp_path) as engine:
        with together():
            calls = [Call(engine, prompt, **SCORED) for prompt in PROMPTS[:2]]
        for prompt, call in zip(PROMPTS, calls, strict=False):
            assert_true(plain, prompt, call.wait())


def test_drafts_change_nothing(tmp_path):
    phi3_small_checkpoint(tmp_path)
    greedy = {"max_tokens": 60, "ignore_eos": True, "seed": 0}
    with driving.load(tmp_path, speculation="lookup") as engine:
        without, drafted = with_and_without(engine, PROMPTS[:2], [greedy, greedy | {"temperature": 1}])
    assert drafted == without


def test_it_chats_on_our_own_layers_with_no_remote_code(tmp_path):
    phi3_small_checkpoint(tmp_path, vocab_size=SIZE + 96, dummy_token_indices=[SIZE])
    theirs, end = write_phi(tmp_path), SIZE + 10
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [SIZE + 1, end]}))
    with LLM(tmp_path) as llm:
        assert not llm.info.fallback
        reply = llm.chat("ab 12", logit_bias={SIZE: 100, end: 50}, max_tokens=5)
        assert list(reply.token_ids) == [end]
        prompt = "<|endoftext|><|user|>\nab 12<|end|>\n<|assistant|>\n"
        assert reply.usage.prompt_tokens == len(theirs.encode(prompt, allowed_special="all"))


def test_the_defaults_are_the_published_model():
    spec = decoder_spec(Config({"model_type": "phi3small"}))
    first = spec.layers[0]
    assert [layer.mixer.sparsity for layer in spec.layers] == [BlockSparsity(64, 16, 8, 1, 1), None] * 16
    assert (first.mixer.heads, first.mixer.scale, first.feed_forward.width) == (Heads(32, 8, 128), 1 / 128, 14336)
    assert (spec.embedding_scale, spec.logit_scale, spec.tied, len(spec.dummy_tokens)) == (10, 1 / 8, True, 91)
    assert math.isclose(first.mixer.rope.frequencies[0][32], 1e-3)
    by_multiplier = {"model_type": "phi3small", "ff_intermediate_size": None, "ff_dim_multiplier": 4}
    assert decoder_spec(Config(by_multiplier)).layers[0].feed_forward.width == 11008


@pytest.mark.parametrize(
    "change",
    [
        {"blocksparse_block_size": 24},
        {"blocksparse_num_local_blocks": 0},
        {"blocksparse_vert_stride": 0},
        {"dummy_token_indices": [301]},
        {"gegelu_limit": 10},
        {"gegelu_limit": None},
        {"hidden_act": "silu"},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(change):
    with pytest.raises(ModelError, match=next(iter(change))):
        decoder_spec(Config(CONFIG | change))


@pytest.mark.parametrize("options", [{}, {"speculation": "lookup"}], ids=str)
@pytest.mark.parametrize("change", [{"gegelu_limit": 10}, {"blocksparse_block_size": 24}], ids=str)
def test_the_name_reaches_the_user(tmp_path, change, options):
    phi3_small_checkpoint(tmp_path, auto_map={"AutoConfig": "configuration_phi3_small.Phi3SmallConfig"}, **change)
    with pytest.raises(ModelError, match=next(iter(change))):
        LLM(tmp_path, **options)
