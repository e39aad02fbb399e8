"""LFM2 and LFM2.5, dense and sparse: most layers mix tokens by a short convolution."""

from dataclasses import replace

from treadle_engine.backends.base import Routing
from treadle_engine.models.config import Config
from treadle_engine.models.families.common import layers_of_type, with_layers
from treadle_engine.models.families.dense import attention, stack
from treadle_engine.models.families.sparse import moe
from treadle_engine.models.spec import DecoderSpec, LayerSpec, MlpSpec, ShortConvSpec
from treadle_engine.quantization.formats import round_up
from treadle_engine.weights.module_names import LFM2_NAMES
from treadle_types.errors import ModelError


def lfm2(config: Config) -> DecoderSpec:
    width = config.size("block_ff_dim" if config.get("block_ff_dim") else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        width = int(config.number("block_ffn_dim_multiplier", 1) * (2 * width // 3))
        width = round_up(width, config.size("block_multiple_of", 256))
    return _convolving(config, width)


def lfm2_moe(config: Config) -> DecoderSpec:
    spec = _convolving(config, config.size("intermediate_size"))
    routing = Routing(sigmoid=True, normalize=config.flag("norm_topk_prob", True))
    experts = moe(config, "moe_intermediate_size", routing=routing, scale=config.number("routed_scaling_factor", 1))
    experts = replace(experts, choice_bias=config.flag("use_expert_bias", True))
    first = config.count("num_dense_layers", 2)
    return with_layers(spec, [i >= first for i in range(len(spec.layers))], feed_forward=experts)


def _convolving(config: Config, mlp_width: int) -> DecoderSpec:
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
