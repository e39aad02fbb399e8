"""Each supported decoder family, as its differences from Llama. Defaults are those of transformers' configs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from treadle_engine.backends.base import Heads
from treadle_engine.models.config import Config
from treadle_engine.models.rope import read_rope
from treadle_engine.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec, MoeSpec
from treadle_types.errors import ModelError


def llama(config: Config, *, theta: float = 10_000, head_size: int | None = None, tied: bool = False) -> DecoderSpec:
    width, queries = config.size("hidden_size"), config.size("num_attention_heads", most=4096)
    size = config.size("head_dim", head_size or width // queries, most=4096)
    heads = Heads(queries, config.size("num_key_value_heads", queries), size)
    if heads.queries % heads.keys:
        raise ModelError("num_attention_heads in config.json must be a multiple of num_key_value_heads")
    bias = config.flag("attention_bias")
    layer = LayerSpec(
        AttentionSpec(heads, size**-0.5, read_rope(config, size, theta), qkv_bias=bias, out_bias=bias),
        MlpSpec(config.size("intermediate_size"), config.activation("hidden_act", "silu"), config.flag("mlp_bias")),
    )
    return DecoderSpec(
        vocabulary=config.size("vocab_size"),
        width=width,
        layers=(layer,) * config.size("num_hidden_layers", most=4096),
        max_context=config.size("max_position_embeddings", 2048, most=1 << 30),
        eps=config.number("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings", tied),
    )


def mistral(config: Config) -> DecoderSpec:
    spec = llama(config)
    return _windowed(spec, config, config.values.get("sliding_window", 4096), [True] * len(spec.layers))


def qwen2(config: Config) -> DecoderSpec:
    return _qwen_windows(_with_attention(llama(config), qkv_bias=True, out_bias=False), config)


def qwen3(config: Config) -> DecoderSpec:
    return _qwen_windows(_with_attention(llama(config, head_size=128), head_norms=True), config)


def smollm3(config: Config) -> DecoderSpec:
    spec = llama(config, theta=2_000_000, tied=True)
    interval = config.size("no_rope_layer_interval", 4)
    # Despite its name, the list is true where a layer has rope.
    rotates = config.per_layer("no_rope_layers", [(i + 1) % interval for i in range(len(spec.layers))])
    spec = _with_attention(spec, where=[not has_rope for has_rope in rotates], rope=None)
    window = config.flag("use_sliding_window") and config.get("sliding_window")
    return _windowed(spec, config, window, [not has_rope for has_rope in rotates])


def granite(config: Config) -> DecoderSpec:
    return replace(
        _with_attention(llama(config), scale=config.number("attention_multiplier", 1)),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def granite_moe(config: Config) -> DecoderSpec:
    spec = granite(config)
    mlp, experts = spec.layers[0].feed_forward, config.size("num_local_experts", 8, most=4096)
    moe = MoeSpec(mlp.width, mlp.activation, experts, config.size("num_experts_per_tok", 2, most=experts))
    return replace(spec, layers=tuple(replace(layer, feed_forward=moe) for layer in spec.layers))


def smolvlm(config: Config) -> DecoderSpec:
    text = config.section("text_config")
    spec = decoder_spec(Config({**text.values, "model_type": text.get("model_type", "llama")}))
    return replace(spec, prefix="model.text_model", tied=config.flag("tie_word_embeddings"))


FAMILIES: dict[str, Callable[[Config], DecoderSpec]] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "smollm3": smollm3,
    "granite": granite,
    "granitemoe": granite_moe,
    "idefics3": smolvlm,
    "smolvlm": smolvlm,
}


def decoder_spec(config: Config) -> DecoderSpec:
    kind = str(config.get("model_type"))
    if kind not in FAMILIES:
        raise ModelError(f"model type {kind!r} is not supported; these are: {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method", "a quantization_config")
        raise ModelError(f"checkpoints quantized with {method} are not supported; quantize the original on load")
    return FAMILIES[kind](config)


def _with_attention(spec: DecoderSpec, where: Sequence[bool] | None = None, **changes: Any) -> DecoderSpec:
    layers = (
        replace(layer, mixer=replace(layer.mixer, **changes)) if where is None or where[i] else layer
        for i, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=tuple(layers))


def _windowed(spec: DecoderSpec, config: Config, window: Any, by_default: Sequence[bool]) -> DecoderSpec:
    if not window:
        return spec
    kinds = config.per_layer("layer_types", ["sliding_attention" if slides else "" for slides in by_default])
    size = config.size("sliding_window", window, most=1 << 30)
    return _with_attention(spec, where=[kind == "sliding_attention" for kind in kinds], window=size)


def _qwen_windows(spec: DecoderSpec, config: Config) -> DecoderSpec:
    window = config.flag("use_sliding_window") and config.values.get("sliding_window", 4096)
    first = 0 if config.get("max_window_layers") == 0 else config.size("max_window_layers", 28)
    return _windowed(spec, config, window, [i >= first for i in range(len(spec.layers))])
