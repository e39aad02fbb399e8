"""Llama, and the dense families closest to it."""

from dataclasses import replace

from treadle_engine.backends.base import Heads
from treadle_engine.models.config import Config
from treadle_engine.models.families.common import layers_of_type, windowed, with_mixers
from treadle_engine.models.families.registry import family
from treadle_engine.models.rope import longest_context, read_rope, rope_kind, rope_section
from treadle_engine.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec
from treadle_types.errors import ModelError

# Defaults that several families have.
SEVEN_BILLION = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
MISTRAL = SEVEN_BILLION | {"max_position_embeddings": 131072, "intermediate_size": 14336, "num_key_value_heads": 8}
QWEN = {"max_position_embeddings": 32768}
_DENSE_QWEN = SEVEN_BILLION | QWEN | {"intermediate_size": 22016, "vocab_size": 151936}
_OLMO = SEVEN_BILLION | {"intermediate_size": 11008, "vocab_size": 50304, "rms_norm_eps": 1e-5}

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def attention(
    config: Config, theta: float = 10_000, head_size: int | None = None, rotary_fraction: float = 1
) -> AttentionSpec:
    """Llama's attention. The arguments are defaults for keys that the config lacks."""
    queries = config.size("num_attention_heads", maximum=4096)
    size = config.size("head_dim", head_size or config.size("hidden_size") // queries, maximum=4096)
    heads = Heads(queries, config.size("num_key_value_heads", queries), size)
    if heads.queries % heads.keys:
        raise ModelError("num_attention_heads in config.json must be a multiple of num_key_value_heads")
    bias = config.flag("attention_bias")
    return AttentionSpec(
        heads, size**-0.5, read_rope(config, size, theta, rotary_fraction), qkv_bias=bias, out_bias=bias
    )


def mlp(config: Config, key: str = "intermediate_size") -> MlpSpec:
    """Llama's gated MLP, whose intermediate size is under `key`."""
    return MlpSpec(config.size(key), config.activation("hidden_act", "silu"), config.flag("mlp_bias"))


def stack(config: Config, layer: LayerSpec, tied: bool = False) -> DecoderSpec:
    """A decoder that repeats `layer`, with the sizes that all families name alike."""
    return DecoderSpec(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=(layer,) * config.size("num_hidden_layers", maximum=4096),
        max_context=longest_context(config),
        eps=config.number("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings", tied),
    )


@family("llama", SEVEN_BILLION, intermediate_size=11008)
def llama(config: Config, *, theta: float = 10_000, head_size: int | None = None, tied: bool = False) -> DecoderSpec:
    """Llama's decoder, from which most families start. The keywords are defaults for keys that the config lacks."""
    return stack(config, LayerSpec(attention(config, theta, head_size), mlp(config)), tied)


@family("mistral", MISTRAL)
def mistral(config: Config) -> DecoderSpec:
    return windowed(llama(config), config, config.values.get("sliding_window", 4096))


@family(
    "ministral3", MISTRAL, vocab_size=131072, num_hidden_layers=34, max_position_embeddings=262144, rms_norm_eps=1e-5
)
def ministral3(config: Config) -> DecoderSpec:
    if not rope_section(config).values:
        config = Config({**config.values, "rope_parameters": _MINISTRAL3_ROPE})
    spec = windowed(llama(config, head_size=128), config, config.get("sliding_window"))
    rope = rope_section(config)
    if not rope.get("llama_4_scaling_beta"):
        return spec
    if spec.max_context > 1 << 24:  # the decoder keeps a scale for each position
        raise ModelError(f"the context in config.json must be at most {1 << 24} tokens, not {spec.max_context}")
    growth = rope.number("llama_4_scaling_beta"), rope.size("original_max_position_embeddings", maximum=1 << 30)
    return replace(spec, query_growth=growth)


@family("olmo2", _OLMO)
def olmo2(config: Config, theta: float = 10_000) -> DecoderSpec:
    return replace(with_mixers(llama(config, theta=theta), joint_norms=True), post_norm=True)


@family("olmo3", _OLMO)
def olmo3(config: Config) -> DecoderSpec:
    """Rope's scaling is for the full-attention layers alone, also where the config has one rope for all."""
    rope = rope_section(config)
    full = rope.section("full_attention").values or rope.values
    theta = rope.number("rope_theta", config.number("rope_theta", 5e5))
    local = {"rope_theta": theta, **rope.section("sliding_attention").values}
    spec = olmo2(Config({**config.values, "rope_scaling": full}), theta)
    slides = [(i + 1) % 4 > 0 for i in range(len(spec.layers))]
    local_rope = attention(Config({**config.values, "rope_scaling": local})).rope
    spec = with_mixers(spec, layers_of_type(config, slides, "sliding_attention"), rope=local_rope)
    return windowed(spec, config, config.values.get("sliding_window", 4096), slides)


@family("phi3", max_position_embeddings=4096)
def phi3(config: Config) -> DecoderSpec:
    if rope_kind(config) in ("su", "yarn"):  # what the first checkpoints called LongRoPE
        config = Config({**config.values, "rope_scaling": {**rope_section(config).values, "rope_type": "longrope"}})
    spec = with_mixers(llama(config), qkv_bias=False, out_bias=False)
    return windowed(replace(spec, eps=config.number("rms_norm_eps", 1e-5)), config, config.get("sliding_window"))


@family("qwen2", _DENSE_QWEN)
def qwen2(config: Config) -> DecoderSpec:
    return _qwen_windows(with_mixers(llama(config), qkv_bias=True, out_bias=False), config)


@family("qwen3", _DENSE_QWEN)
def qwen3(config: Config) -> DecoderSpec:
    return _qwen_windows(with_mixers(llama(config, head_size=128), head_norms=True), config)


@family("smollm3", max_position_embeddings=32768)
def smollm3(config: Config) -> DecoderSpec:
    spec = llama(config, theta=2_000_000, tied=True)
    interval = config.size("no_rope_layer_interval", 4)
    # Despite its name, the list is true where a layer has rope.
    rotates = config.per_layer("no_rope_layers", [(i + 1) % interval for i in range(len(spec.layers))])
    spec = with_mixers(spec, where=[not has_rope for has_rope in rotates], rope=None)
    window = config.flag("use_sliding_window") and config.get("sliding_window")
    return windowed(spec, config, window, [not has_rope for has_rope in rotates])


@family("granite")
def granite(config: Config) -> DecoderSpec:
    return replace(
        with_mixers(llama(config), scale=config.number("attention_multiplier", 1)),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def qwen_window(config: Config) -> object:
    """The sliding window's size, or a falsy value if it is switched off."""
    return config.flag("use_sliding_window") and config.values.get("sliding_window", 4096)


def _qwen_windows(spec: DecoderSpec, config: Config) -> DecoderSpec:
    first = config.count("max_window_layers", 28)
    return windowed(spec, config, qwen_window(config), [i >= first for i in range(len(spec.layers))])
