"""BLOOM and MPT beyond what every family is tested for."""

import json
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from tests.engine.models.test_families import CASES, TOKENS, load, our_logprobs, their_logprobs
from tests.tiny import tiny_checkpoint
from treadle import LLM, ModelError
from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.families import decoder_spec


def test_bloom_loads_as_it_was_published(tmp_path):
    """With the config's older keys, and no prefix before the weights' names."""
    theirs = tiny_checkpoint(tmp_path, "bloom", **CASES["bloom"][1])
    config = {"model_type": "bloom", "n_embed": 96, "n_layer": 4, "num_attention_heads": 6, "vocab_size": 301}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = load_file(file := tmp_path / "model.safetensors")
    save_file({name.removeprefix("transformer."): tensor.clone() for name, tensor in weights.items()}, file)
    assert (our_logprobs(load(tmp_path), TOKENS) - their_logprobs(theirs, TOKENS)).abs().max() < 1e-3


def test_mpt_honours_alibi_bias_max(tmp_path):
    theirs = tiny_checkpoint(tmp_path, "mpt", attn_config={"alibi_bias_max": 16})
    theirs.transformer.build_mpt_alibi_tensor = partial(theirs.transformer.build_mpt_alibi_tensor, alibi_bias_max=16)
    assert (our_logprobs(load(tmp_path), TOKENS) - their_logprobs(theirs, TOKENS)).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("kind", "changes", "key"),
    [
        ("mpt", {"attn_config": {"clip_qkv": 6}}, "clip_qkv"),
        ("mpt", {"attn_config": {"alibi": False}}, "alibi"),
        ("mpt", {"norm_type": "rmsnorm"}, "norm_type"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
    ],
)
def test_a_variant_that_our_layers_lack_is_named(kind, changes, key):
    with pytest.raises(Unsupported, match=key):
        decoder_spec(Config({"model_type": kind, "d_model": 8} | changes))


def change_config(folder, changes):
    config = json.loads((file := folder / "config.json").read_text())
    file.write_text(json.dumps(config | changes))


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"attn_config": {"sliding_window_size": 8}}, "sliding_window_size"),
        ({"attn_config": {"rope": True}}, "rope"),
        ({"attn_config": {"attn_logit_softcapping": 1.0}}, "attn_logit_softcapping"),
        ({"attn_config": {"attn_temperature_tuning": {"attn_scale": 0.1}}}, "attn_temperature_tuning"),
        ({"attn_config": {"alibi": False, "clip_qkv": 6}}, "alibi"),
        ({"ffn_config": {"ffn_act_fn": {"name": "relu"}}}, "ffn_act_fn"),
        ({"ffn_config": {"ffn_type": "mptglu"}}, "ffn_type"),
        ({"final_logit_softcapping": 2.0}, "final_logit_softcapping"),
        ({"block_overrides": {"order": [{"name": "default"}]}}, "block_overrides"),
        ({"norm_eps": 1e-3}, "norm_eps"),
    ],
)
def test_what_transformers_would_ignore_too_is_refused(tmp_path, changes, key, fallback):
    tiny_checkpoint(tmp_path, "mpt")
    change_config(tmp_path, changes)
    with pytest.raises(ModelError, match=f"mpt with .*{key}"):
        LLM(tmp_path, fallback=fallback)


@pytest.mark.parametrize("clip_qkv", [None, 6.0])
def test_mpt_loads_with_the_defaults_of_llm_foundry(tmp_path, clip_qkv):
    tiny_checkpoint(tmp_path, "mpt")
    attention = {"alibi": True, "clip_qkv": clip_qkv, "rope": False, "sliding_window_size": -1, "fused_qkv": True}
    attention |= {"attn_temperature_tuning": {"floor_scale": 8192, "attn_scale": 0.0}}
    ffn = {"ffn_type": "mptmlp", "fc_type": "torch", "ffn_act_fn": {"name": "gelu", "approximate": "none"}}
    change_config(tmp_path, {"attn_config": attention, "ffn_config": ffn, "norm_eps": 1e-5, "attention_bias": None})
    with LLM(tmp_path) as llm:
        assert llm.info.fallback == bool(clip_qkv)


@pytest.mark.parametrize("tied", [False, True])
def test_mpt_honours_tie_word_embeddings_and_ffn_hidden_size(tmp_path, tied):
    theirs = tiny_checkpoint(tmp_path, "mpt", tie_word_embeddings=tied)
    change_config(tmp_path, {"expansion_ratio": 1, "ffn_config": {"ffn_hidden_size": 4 * theirs.config.d_model}})
    assert (our_logprobs(load(tmp_path), TOKENS) - their_logprobs(theirs, TOKENS)).abs().max() < 1e-3


def test_the_fallback_refuses_an_alibi_bias_max_that_it_would_ignore(tmp_path):
    tiny_checkpoint(tmp_path, "mpt")
    change_config(tmp_path, {"attn_config": {"clip_qkv": 6, "alibi_bias_max": 16}})
    with pytest.raises(ModelError, match="alibi_bias_max"):
        LLM(tmp_path)
