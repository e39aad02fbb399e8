"""Gemma 2, 3 and 4: a norm on both sides of each block, and windowed layers, from 3 on with a rope of their own."""

from dataclasses import replace
from typing import Any

from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.families.common import layers_of_type, windowed
from treadle_engine.models.families.dense import attention, mlp, stack
from treadle_engine.models.families.registry import family
from treadle_engine.models.families.sparse import moe
from treadle_engine.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec, MoeSpec
from treadle_types.errors import ModelError

_GEMMA = {
    "max_position_embeddings": 131072,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
_GEMMA2 = _GEMMA | {"vocab_size": 256000, "num_hidden_layers": 26, "max_position_embeddings": 8192}
_GEMMA4 = _GEMMA | {"vocab_size": 262144, "num_hidden_layers": 30}


@family("gemma2", _GEMMA2, sliding_window=4096, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
def gemma2(config: Config) -> DecoderSpec:
    cap = config.number("attn_logit_softcapping") if config.get("attn_logit_softcapping") else 0.0
    config = _checked_config(Config({**config.values, "attn_logit_softcapping": None}))
    mixer = replace(attention(config), scale=config.number("query_pre_attn_scalar", 256) ** -0.5, score_cap=cap)
    count = config.size("num_hidden_layers", maximum=4096)
    spec = replace(_gemma(config, [LayerSpec(mixer, mlp(config))] * count), norm_offset=1.0)
    return windowed(spec, config, config.get("sliding_window"), [i % 2 == 0 for i in range(count)])


@family("gemma3_text", _GEMMA, vocab_size=262208, num_hidden_layers=26, sliding_window=4096)
def gemma3(config: Config) -> DecoderSpec:
    config = _checked_config(config)
    local = {"rope_theta": config.number("rope_local_base_freq", 1e4)}
    global_rope = {"rope_theta": config.number("rope_theta", 1e6), **config.section("rope_scaling").values}
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    mixers = {
        slides: replace(_attention(config, slides, local if slides else global_rope), scale=scale)
        for slides in (False, True)
    }
    return replace(
        _gemma(config, [LayerSpec(mixers[slides], mlp(config)) for slides in _sliding(config)]), norm_offset=1.0
    )


@family("gemma4_text", _GEMMA4, sliding_window=512)
@family(
    "gemma4_unified_text", _GEMMA4, sliding_window=1024, max_position_embeddings=262144, hidden_size_per_layer_input=0
)
def gemma4(config: Config) -> DecoderSpec:
    config = _checked_config(config)
    sliding, keys_are_values = [*_sliding(config)[:-1], False], config.flag("attention_k_eq_v")
    own_cache_layers = len(sliding) - config.count("num_kv_shared_layers", 0)
    kv_source = {slides: i for i, slides in enumerate(sliding[: max(own_cache_layers, 0)])}
    if len(kv_source) < len(set(sliding)):
        raise ModelError("num_kv_shared_layers in config.json leaves some layers no keys to share")
    global_rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    layers = []
    for i, slides in enumerate(sliding):
        sized = Config({**config.values, **_layer_sizes(config, i, slides)})
        mixer = _attention(sized, slides, {"rope_theta": 1e4} if slides else global_rope)
        borrows = kv_source[slides] if i >= own_cache_layers else None
        mixer = replace(
            mixer, scale=1.0, value_norm=True, keys_are_values=keys_are_values and not slides, borrows=borrows
        )
        dense = mlp(config)
        if i >= own_cache_layers and config.flag("use_double_wide_mlp"):
            dense = replace(dense, width=2 * dense.width)
        feed_forward: MlpSpec | MoeSpec = dense
        if config.flag("enable_moe_block"):
            feed_forward = moe(config, "moe_intermediate_size", shared=dense)
        layers.append(LayerSpec(mixer, feed_forward))
    spec = _gemma(config, layers)
    inputs = config.count("vocab_size_per_layer_input", 262144), config.count("hidden_size_per_layer_input", 256)
    if inputs[1] and (inputs[0] < spec.vocabulary or mlp(config).activation != "gelu_tanh"):
        raise Unsupported("per-layer inputs with a smaller vocabulary or another activation are not supported")
    if inputs[1]:
        spec = replace(spec, layer_inputs=inputs, media_token=config.count("pad_token_id", 0) % spec.vocabulary)
    return replace(spec, scaled_layers=True, causal_full_layers=config.get("model_type") == "gemma4_text")


def _checked_config(config: Config) -> Config:
    if config.get("attn_logit_softcapping") or config.get("use_bidirectional_attention") in (True, "all"):
        raise Unsupported("attn_logit_softcapping and use_bidirectional_attention are not supported")
    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    return Config({**config.values, "hidden_act": activation})


def _sliding(config: Config) -> list[bool]:
    interval, count = config.size("sliding_window_pattern", 6), config.size("num_hidden_layers", maximum=4096)
    return layers_of_type(config, [(i + 1) % interval > 0 for i in range(count)], "sliding_attention")


def _attention(config: Config, slides: bool, default_rope: dict[str, Any]) -> AttentionSpec:
    named = config.section("rope_parameters").section("sliding_attention" if slides else "full_attention").values
    rope = {"rope_theta": default_rope["rope_theta"], **(named or default_rope)}
    mixer = attention(Config({**config.values, "rope_scaling": rope}))
    return replace(mixer, head_norms=True, window=config.size("sliding_window", maximum=1 << 30) if slides else 0)


def _layer_sizes(config: Config, index: int, slides: bool) -> dict[str, Any]:
    if config.get("per_layer_config") is not None:
        named = config.section("per_layer_config")
        return next(
            (dict(named.section(key).values) for key in named.values if key.isdecimal() and int(key) == index), {}
        )
    if slides:
        return {}
    keys = config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads")
    return {
        "head_dim": config.get("global_head_dim", 512),
        "num_key_value_heads": keys or config.get("num_key_value_heads"),
    }


def _gemma(config: Config, layers: list[LayerSpec]) -> DecoderSpec:
    spec = stack(config, layers[0], tied=True)
    cap = config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else 0.0
    return replace(spec, layers=tuple(layers), embedding_scale=spec.width**0.5, sandwich=True, logit_cap=cap)
