"""BLOOM and MPT beyond what every family is tested for."""

import json
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from tests.engine.models.test_families import CASES, TOKENS, load, our_logprobs, their_logprobs
from tests.tiny import tiny_checkpoint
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
