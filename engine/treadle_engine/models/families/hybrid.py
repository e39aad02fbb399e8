"""Families in which most layers mix tokens by a recurrence or a short convolution, in place of attention."""

import math
from dataclasses import replace

from treadle_engine.backends.base import Routing
from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.families.common import layers_of_type, with_layers, with_mixers
from treadle_engine.models.families.dense import QWEN, attention, granite, llama, mlp, stack
from treadle_engine.models.families.registry import family
from treadle_engine.models.families.sparse import moe, qwen_moe, with_qwen_experts
from treadle_engine.models.spec import DecoderSpec, LayerSpec, MambaSpec, MlpSpec, MoeSpec, RecurrentSpec, ShortConvSpec
from treadle_engine.quantization.formats import round_up
from treadle_engine.weights.module_names import JAMBA_NAMES, LFM2_NAMES, MAMBA_NAMES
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


@family("qwen3_next", QWEN, num_experts_per_tok=10)
def qwen3_next(config: Config) -> DecoderSpec:
    return with_qwen_experts(qwen3_5(config), config, qwen_moe(config, normalize=True, shared=True))


@family("granitemoehybrid", shared_intermediate_size=1024)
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


@family("mamba", max_position_embeddings=1 << 20)  # it has no limit of its own, and names none
def mamba(config: Config) -> DecoderSpec:
    channels = config.size("intermediate_size", config.size("expand", 2) * config.size("hidden_size"))
    sizes = _mamba_sizes(config, "state_size", "time_step_rank", "conv_kernel")
    mixer = MambaSpec(channels, *sizes, config.flag("use_conv_bias", True), config.flag("use_bias"))
    spec = stack(config, LayerSpec(mixer, None), tied=True)
    return replace(spec, eps=config.number("layer_norm_epsilon", 1e-5), names=MAMBA_NAMES)


@family("jamba", max_position_embeddings=262144, num_experts=16)
def jamba(config: Config) -> DecoderSpec:
    spec = replace(with_mixers(llama(config), rope=None), names=JAMBA_NAMES)

    def chosen(kind: str, period: int, offset: int) -> list[bool]:
        period, offset = config.size(f"{kind}_layer_period", period), config.count(f"{kind}_layer_offset", offset)
        return [i % period == offset for i in range(len(spec.layers))]

    if config.size("num_experts") > 1:
        spec = with_layers(spec, chosen("expert", 2, 1), feed_forward=moe(config, routing=Routing(normalize=False)))
    sizes = _mamba_sizes(config, "mamba_d_state", "mamba_dt_rank", "mamba_d_conv")
    biases = config.flag("mamba_conv_bias", True), config.flag("mamba_proj_bias")
    mixer = MambaSpec(config.size("mamba_expand", 2) * spec.width, *sizes, *biases, inner_norms=True)
    return with_layers(spec, [not attends for attends in chosen("attn", 8, 4)], mixer=mixer)


def _mamba_sizes(config: Config, state_key: str, rank_key: str, taps_key: str) -> tuple[int, int, int]:
    """The state's size, the steps' rank and the convolution's kernel size, which the two families name differently."""
    if config.activation("hidden_act", "silu") != "silu":
        raise Unsupported("recurrent layers with a hidden_act other than silu are not supported")
    if (taps := config.size(taps_key, 4, maximum=4096)) < 2:
        raise ModelError(f"{taps_key} in config.json must be at least 2")
    rank = -(-config.size("hidden_size") // 16) if config.get(rank_key, "auto") == "auto" else config.size(rank_key)
    return config.size(state_key, 16, maximum=4096), rank, taps


@family("lfm2", max_position_embeddings=128000, num_key_value_heads=8)
def lfm2(config: Config) -> DecoderSpec:
    width = config.size("block_ff_dim" if config.get("block_ff_dim") else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        width = int(config.number("block_ffn_dim_multiplier", 1) * (2 * width // 3))
        width = round_up(width, config.size("block_multiple_of", 256))
    return _lfm2_decoder(config, width)


@family("lfm2_moe", max_position_embeddings=128000, num_key_value_heads=8, num_experts=32, num_experts_per_tok=4)
def lfm2_moe(config: Config) -> DecoderSpec:
    spec = _lfm2_decoder(config, config.size("intermediate_size"))
    routing = Routing(sigmoid=True, normalize=config.flag("norm_topk_prob", True))
    experts = moe(config, "moe_intermediate_size", routing=routing, scale=config.number("routed_scaling_factor", 1))
    experts = replace(experts, choice_bias=config.flag("use_expert_bias", True))
    first = config.count("num_dense_layers", 2)
    return with_layers(spec, [i >= first for i in range(len(spec.layers))], feed_forward=experts)


def _lfm2_decoder(config: Config, mlp_width: int) -> DecoderSpec:
    layer = LayerSpec(replace(attention(config, 1e6), head_norms=True), MlpSpec(mlp_width, "silu"))
    spec = stack(config, layer, tied=True)
    spec = replace(
        spec, eps=config.number("norm_eps", 1e-5), tied=config.flag("tie_embedding", spec.tied), names=LFM2_NAMES
    )
    mixer = ShortConvSpec(config.size("conv_L_cache", 3, maximum=4096), config.flag("conv_bias"))
    if mixer.taps < 2:
        raise ModelError("conv_L_cache in config.json must be at least 2")
    layers = list(range(len(spec.layers)))
    attending = config.numbers("full_attn_idxs", default=layers)
    return with_layers(spec, layers_of_type(config, [i not in attending for i in layers], "conv"), mixer=mixer)
