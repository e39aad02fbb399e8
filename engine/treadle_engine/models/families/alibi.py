"""BLOOM and MPT: ALiBi in place of rope, LayerNorm, and an MLP without a gate."""

from collections.abc import Mapping
from dataclasses import replace

from treadle_engine.backends.base import Heads
from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.families.common import with_mixers
from treadle_engine.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec
from treadle_types.errors import ModelError

BLOOM_CONTEXT = 8192  # most of its configs state none, as it has no positions to run out of
BLOOM_NAMES = {
    "embed_tokens": "word_embeddings",
    "embedding_norm": "word_embeddings_layernorm",
    "layers": "h",
    "self_attn": "self_attention",
    "qkv_proj": "query_key_value",
    "o_proj": "dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
    "norm": "ln_f",
}
MPT_NAMES = {
    "embed_tokens": "wte",
    "layers": "blocks",
    "input_layernorm": "norm_1",
    "self_attn": "attn",
    "qkv_proj": "Wqkv",
    "o_proj": "out_proj",
    "post_attention_layernorm": "norm_2",
    "mlp": "ffn",
    "norm": "norm_f",
}
# The only value that is supported for each of these keys of MPT's config, and of its `attn_config`.
MPT_FIXED = {"no_bias": True, "logit_scale": None}
MPT_ATTENTION_FIXED = {
    "alibi": True,
    "attn_type": "multihead_attention",
    "clip_qkv": None,
    "prefix_lm": False,
    "qk_ln": False,
}


def bloom(config: Config) -> DecoderSpec:
    _require("bloom", config, {"apply_residual_connection_post_layernorm": False})
    width = config.size("n_embed" if config.get("n_embed") else "hidden_size")
    heads = "num_attention_heads" if config.get("num_attention_heads") else "n_head"
    layers = "num_hidden_layers" if config.get("num_hidden_layers") else "n_layer"
    context = config.size("seq_length", BLOOM_CONTEXT, most=1 << 30)
    spec = _decoder(config, width, heads, layers, context, MlpSpec(4 * width, "gelu_tanh", bias=True, gated=False))
    spec = with_mixers(spec, qkv_bias=True, out_bias=True, qkv_by_head=True)
    return replace(spec, norm_bias=True, embedding_norm=True, names=BLOOM_NAMES)


def mpt(config: Config) -> DecoderSpec:
    """transformers ignores `alibi_bias_max`, but the checkpoints that set it were trained with it."""
    width, attention = config.size("d_model"), config.section("attn_config")
    _require("mpt", config, MPT_FIXED)
    _require("mpt", attention, MPT_ATTENTION_FIXED)
    if "rms" in str(config.get("norm_type")):
        raise Unsupported("norm_type in config.json must be a LayerNorm")
    mlp = MlpSpec(int(config.number("expansion_ratio", 4) * width), "gelu", gated=False)
    spec = _decoder(config, width, "n_heads", "n_layers", config.size("max_seq_len", 2048, most=1 << 30), mlp)
    if attention.get("softmax_scale") is not None:
        spec = with_mixers(spec, scale=attention.number("softmax_scale"))
    return replace(with_mixers(spec, alibi=attention.number("alibi_bias_max", 8)), names=MPT_NAMES)


def _decoder(config: Config, width: int, heads_key: str, layers_key: str, context: int, mlp: MlpSpec) -> DecoderSpec:
    count = config.size(heads_key, most=4096)
    if width % count:
        raise ModelError(f"{heads_key} in config.json must divide the hidden size")
    mixer = AttentionSpec(Heads(count, count, width // count), (width // count) ** -0.5, rope=None, alibi=8)
    return DecoderSpec(
        vocabulary=config.size("vocab_size"),
        width=width,
        layers=(LayerSpec(mixer, mlp),) * config.size(layers_key, most=4096),
        max_context=context,
        eps=config.number("layer_norm_epsilon", 1e-5),
        tied=config.flag("tie_word_embeddings", True),
        layer_norms=True,
    )


def _require(kind: str, config: Config, supported: Mapping[str, object]) -> None:
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise Unsupported(f"{kind} with {key}={config.get(key)!r:.40} is not supported")
