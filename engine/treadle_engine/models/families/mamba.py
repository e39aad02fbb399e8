"""Mamba, whose layers are Mamba-1 mixers alone, and Jamba, which adds attention, MLPs and experts."""

from dataclasses import replace

from treadle_engine.backends.base import Routing
from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.families.common import with_layers, with_mixers
from treadle_engine.models.families.dense import llama, stack
from treadle_engine.models.families.sparse import moe
from treadle_engine.models.spec import DecoderSpec, LayerSpec, MambaSpec
from treadle_engine.weights.module_names import JAMBA_NAMES, MAMBA_NAMES
from treadle_types.errors import ModelError


def mamba(config: Config) -> DecoderSpec:
    channels = config.size("intermediate_size", config.size("expand", 2) * config.size("hidden_size"))
    sizes = _sizes(config, "state_size", "time_step_rank", "conv_kernel")
    mixer = MambaSpec(channels, *sizes, config.flag("use_conv_bias", True), config.flag("use_bias"))
    spec = stack(config, LayerSpec(mixer, None), tied=True)
    return replace(spec, eps=config.number("layer_norm_epsilon", 1e-5), names=MAMBA_NAMES)


def jamba(config: Config) -> DecoderSpec:
    spec = replace(with_mixers(llama(config), rope=None), names=JAMBA_NAMES)

    def chosen(kind: str, period: int, offset: int) -> list[bool]:
        period, offset = config.size(f"{kind}_layer_period", period), config.count(f"{kind}_layer_offset", offset)
        return [i % period == offset for i in range(len(spec.layers))]

    if config.size("num_experts") > 1:
        spec = with_layers(spec, chosen("expert", 2, 1), feed_forward=moe(config, routing=Routing(normalize=False)))
    sizes = _sizes(config, "mamba_d_state", "mamba_dt_rank", "mamba_d_conv")
    biases = config.flag("mamba_conv_bias", True), config.flag("mamba_proj_bias")
    mixer = MambaSpec(config.size("mamba_expand", 2) * spec.width, *sizes, *biases, inner_norms=True)
    return with_layers(spec, [not attends for attends in chosen("attn", 8, 4)], mixer=mixer)


def _sizes(config: Config, state_key: str, rank_key: str, taps_key: str) -> tuple[int, int, int]:
    """The state's size, the steps' rank and the convolution's kernel size, which the two families name differently."""
    if config.activation("hidden_act", "silu") != "silu":
        raise Unsupported("recurrent layers with a hidden_act other than silu are not supported")
    if (taps := config.size(taps_key, 4, maximum=4096)) < 2:
        raise ModelError(f"{taps_key} in config.json must be at least 2")
    rank = -(-config.size("hidden_size") // 16) if config.get(rank_key, "auto") == "auto" else config.size(rank_key)
    return config.size(state_key, 16, maximum=4096), rank, taps
