"""BLOOM and MPT: ALiBi in place of rope, LayerNorm, and an MLP without a gate."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from treadle_engine.backends.base import Heads
from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.families.common import with_mixers
from treadle_engine.models.families.registry import family
from treadle_engine.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec
from treadle_engine.weights.module_names import BLOOM_NAMES, MPT_NAMES
from treadle_types.errors import ModelError

BLOOM_CONTEXT = 8192  # most of its configs state none, as it has no positions to run out of
# The only value that is supported for each of these keys of llm-foundry's. transformers ignores them all.
MPT_FIXED = {
    "attention_bias": False,
    "block_overrides": None,
    "final_logit_softcapping": None,
    "logit_scale": None,
    "no_bias": True,
    "norm_eps": 1e-5,
    "attn_config.alibi": True,
    "attn_config.attn_logit_softcapping": None,
    "attn_config.attn_temperature_tuning.attn_scale": 0,
    "attn_config.attn_type": "multihead_attention",
    "attn_config.fused_qkv": True,
    "attn_config.prefix_lm": False,
    "attn_config.qk_gn": False,
    "attn_config.qk_ln": False,
    "attn_config.rope": False,
    "attn_config.sliding_window_size": -1,
    "ffn_config.ffn_act_fn.approximate": "none",
    "ffn_config.ffn_act_fn.name": "gelu",
    "ffn_config.ffn_type": "mptmlp",
}


@family("bloom")
def bloom(config: Config) -> DecoderSpec:
    _require("bloom", config, {"apply_residual_connection_post_layernorm": False})
    width = config.size("n_embed" if config.get("n_embed") else "hidden_size")
    heads = "num_attention_heads" if config.get("num_attention_heads") else "n_head"
    layers = "num_hidden_layers" if config.get("num_hidden_layers") else "n_layer"
    context = config.size("seq_length", BLOOM_CONTEXT, maximum=1 << 30)
    spec = _decoder(config, width, heads, layers, context, MlpSpec(4 * width, "gelu_tanh", bias=True, gated=False))
    spec = with_mixers(spec, qkv_bias=True, out_bias=True, qkv_by_head=True)
    return replace(spec, norm_bias=True, embedding_norm=True, names=BLOOM_NAMES)


@family("mpt")
def mpt(config: Config) -> DecoderSpec:
    """transformers ignores `alibi_bias_max`, but the checkpoints that set it were trained with it."""
    width, attention = config.size("d_model"), config.section("attn_config")
    refuse_mpt_variants(config)
    _require("mpt", config, {"attn_config.clip_qkv": None})
    inner = config.section("ffn_config").size("ffn_hidden_size", int(config.number("expansion_ratio", 4) * width))
    mlp = MlpSpec(inner, "gelu", gated=False)
    spec = _decoder(config, width, "n_heads", "n_layers", config.size("max_seq_len", 2048, maximum=1 << 30), mlp)
    if attention.get("softmax_scale") is not None:
        spec = with_mixers(spec, scale=attention.number("softmax_scale"))
    return replace(with_mixers(spec, alibi=attention.number("alibi_bias_max", 8)), names=MPT_NAMES)


def refuse_mpt_variants(config: Config) -> None:
    """Raises `Unsupported` for what only the checkpoint's own code computes, and neither we nor transformers."""
    _require("mpt", config, MPT_FIXED)
    if "rms" in str(config.get("norm_type")):
        raise Unsupported("norm_type in config.json must be a LayerNorm")


def _decoder(config: Config, width: int, heads_key: str, layers_key: str, context: int, mlp: MlpSpec) -> DecoderSpec:
    count = config.size(heads_key, maximum=4096)
    if width % count:
        raise ModelError(f"{heads_key} in config.json must divide the hidden size")
    mixer = AttentionSpec(Heads(count, count, width // count), (width // count) ** -0.5, rope=None, alibi=8)
    return DecoderSpec(
        vocabulary=config.size("vocab_size"),
        width=width,
        layers=(LayerSpec(mixer, mlp),) * config.size(layers_key, maximum=4096),
        max_context=context,
        eps=config.number("layer_norm_epsilon", 1e-5),
        tied=config.flag("tie_word_embeddings", True),
        layer_norms=True,
    )


def _require(kind: str, config: Config, supported: Mapping[str, object]) -> None:
    for path, value in supported.items():
        *sections, key = path.split(".")
        if (found := reduce(Config.section, sections, config).get(key, value)) != value:
            raise Unsupported(f"{kind} with {path}={found!r:.40} is not supported")
