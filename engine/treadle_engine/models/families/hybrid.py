"""Families in which most layers are recurrent."""

import math
from dataclasses import replace

from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.families.common import layers_of_type, with_layers, with_mixers
from treadle_engine.models.families.dense import attention, granite, mlp, stack
from treadle_engine.models.families.sparse import moe, qwen_moe, with_qwen_experts
from treadle_engine.models.spec import DecoderSpec, LayerSpec, MlpSpec, MoeSpec, RecurrentSpec
from treadle_types.errors import ModelError


def qwen3_5(config: Config, feed_forward: MlpSpec | MoeSpec | None = None) -> DecoderSpec:
    mixer = replace(attention(config, head_size=256, rotary_fraction=0.25), head_norms=True, gated=True)
    spec = replace(stack(config, LayerSpec(mixer, feed_forward or mlp(config))), norm_offset=1.0, unused=("mtp.",))
    sizes = {
        "num_key_heads": 16,
        "num_value_heads": 32,
        "key_head_dim": 128,
        "value_head_dim": 128,
        "conv_kernel_dim": 4,
    }
    groups, heads, key, value, taps = (
        config.size(f"linear_{name}", size, maximum=4096) for name, size in sizes.items()
    )
    interval = config.size("full_attention_interval", 4)
    recurrent = layers_of_type(config, [(i + 1) % interval > 0 for i in range(len(spec.layers))], "linear_attention")
    return with_layers(spec, recurrent, mixer=_checked(RecurrentSpec(True, groups, heads, key, value, taps), config))


def qwen3_5_moe(config: Config) -> DecoderSpec:
    return qwen3_5(config, qwen_moe(config, normalize=True, shared=True))


def qwen3_next(config: Config) -> DecoderSpec:
    return with_qwen_experts(qwen3_5(config), config, qwen_moe(config, normalize=True, shared=True))


def granite_hybrid(config: Config) -> DecoderSpec:
    shared = mlp(config, "shared_intermediate_size")
    spec = with_layers(
        granite(config), feed_forward=moe(config, shared=shared) if config.count("num_local_experts", 8) else shared
    )
    if config.get("position_embedding_type") != "rope":
        spec = with_mixers(spec, rope=None)
    if config.get("time_step_limit") not in (None, [0, math.inf], [0, {"__float__": "Infinity"}]):
        raise Unsupported("a time_step_limit is not supported")
    heads, width = config.size("mamba_n_heads", 128, maximum=4096), spec.width * config.size("mamba_expand", 2)
    groups, size, taps = (
        config.size(f"mamba_{key}", default, maximum=4096)
        for key, default in (("n_groups", 1), ("d_state", 256), ("d_conv", 4))
    )
    biases = config.flag("mamba_conv_bias", True), config.flag("mamba_proj_bias")
    mixer = _checked(RecurrentSpec(False, groups, heads, size, width // heads, taps, *biases), config)
    return with_layers(
        spec, layers_of_type(config, [True] * len(spec.layers), "mamba", "linear_attention"), mixer=mixer
    )


def _checked(spec: RecurrentSpec, config: Config) -> RecurrentSpec:
    if spec.value_heads % spec.key_heads or not 0 < spec.value_size <= 4096 or spec.taps < 2:
        raise ModelError("the recurrent layers' sizes in config.json do not fit each other")
    if config.activation("hidden_act", "silu") != "silu":
        raise Unsupported("recurrent layers with a hidden_act other than silu are not supported")
    return spec
