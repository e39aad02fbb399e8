"""Phi-3-small: block-sparse attention between dense layers, GeGELU, and muP's scales.

transformers has no module for it, so this follows the code that comes with its checkpoints.
"""

from dataclasses import replace

from treadle_engine.backends.base import CLAMP_LIMITS, BlockSparsity
from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.families.common import with_mixers
from treadle_engine.models.families.dense import SEVEN_BILLION, attention, stack
from treadle_engine.models.families.registry import family
from treadle_engine.models.rope import rope_kind, rope_section
from treadle_engine.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec
from treadle_engine.quantization.formats import round_up
from treadle_engine.scheduling.plan import PAGE_TOKENS
from treadle_types.errors import ModelError

NAMES = {"qkv_proj": "query_key_value", "o_proj": "dense", "gate_up_proj": "up_proj", "norm": "final_layernorm"}
# The ids after cl100k_base's, but for the end of text, the three roles and the end of a turn.
DUMMY_TOKENS = [token for token in range(100256, 100352) if token not in (100257, 100261, 100262, 100263, 100266)]
_DEFAULTS = SEVEN_BILLION | {  # from its own configuration class
    "vocab_size": 100352,
    "max_position_embeddings": 8192,
    "num_key_value_heads": 8,
    "ff_intermediate_size": 14336,
    "gegelu_limit": 20.0,
    "dense_attention_every_n_layers": 2,
    "mup_use_scaling": True,
    "mup_embedding_multiplier": 10.0,
    "mup_width_multiplier": 8.0,
}


@family("phi3small", _DEFAULTS)
def phi3_small(config: Config) -> DecoderSpec:
    mixer = _attention(config)
    spec = stack(config, LayerSpec(mixer, _mlp(config)), tied=True)
    dense_interval = config.count("dense_attention_every_n_layers", 0)
    is_sparse = [not dense_interval or (i + 1) % dense_interval > 0 for i in range(len(spec.layers))]
    return replace(
        with_mixers(spec, is_sparse, sparsity=_pattern(config, mixer.heads.queries)),
        eps=config.number("layer_norm_epsilon", 1e-5),
        embedding_scale=_multiplier(config, "mup_embedding_multiplier"),
        logit_scale=1 / _multiplier(config, "mup_width_multiplier"),
        dummy_tokens=_dummy_tokens(config, spec.vocabulary),
        layer_norms=True,
        norm_bias=True,
        names=NAMES,
    )


def _attention(config: Config) -> AttentionSpec:
    """Its projections have biases, though the published configs say `"attention_bias": false`."""
    scaling = rope_section(config)
    if not scaling.values:
        rope = {"rope_type": "linear", "factor": 1 / config.number("rope_position_scale", 1)}
    elif rope_kind(config) in ("su", "longrope", "default"):  # its code takes a scaling with no type for LongRoPE
        rope = {**scaling.values, "rope_type": "longrope", "attention_factor": scaling.get("long_mscale")}
    else:
        raise Unsupported(f"phi3small with the rope scaling {rope_kind(config)!r:.40} is not supported")
    spec = attention(Config({**config.values, "rope_scaling": rope}), config.number("rope_embedding_base", 1e6))
    if scaling.values and spec.rope:  # unlike Phi-3, it scales short and long sequences differently
        short = scaling.number("short_mscale", 1)
        spec = replace(spec, rope=replace(spec.rope, scale=short, long_gain=spec.rope.scale / short))
    scale = config.number("mup_attn_multiplier", 1) / spec.heads.size if config.flag("mup_use_scaling") else spec.scale
    return replace(spec, scale=scale, qkv_bias=True, out_bias=True, qkv_by_head=True)


def _pattern(config: Config, heads: int) -> BlockSparsity:
    block = config.size("blocksparse_block_size", 64, maximum=4096)
    if block % PAGE_TOKENS:
        raise Unsupported(f"blocksparse_block_size in config.json must be a multiple of {PAGE_TOKENS}, not {block}")
    stride = config.size("blocksparse_vert_stride", 8, maximum=4096)
    step = 0 if config.flag("blocksparse_homo_head_pattern") else max(1, stride // heads)
    return BlockSparsity(block, config.size("blocksparse_num_local_blocks", 16), stride, 1 % stride, step % stride)


def _mlp(config: Config) -> MlpSpec:
    for key, value in (("hidden_act", "gegelu"), ("gegelu_limit", CLAMP_LIMITS["gegelu"])):
        if config.values.get(key, value) != value:
            raise Unsupported(f"phi3small with {key}={config.get(key)!r:.40} is not supported; {value!r} is")
    if config.get("ff_intermediate_size") is not None:
        width = config.size("ff_intermediate_size")
    else:
        width = config.size("ff_dim_multiplier", maximum=64) * (config.size("hidden_size") // 3) * 2
        width = round_up(width, 256) if config.flag("gegelu_pad_to_256", True) else width
    return MlpSpec(width, "gegelu", bias=True, alternating=True)


def _multiplier(config: Config, key: str) -> float:
    return config.number(key) if config.get(key) else 1.0


def _dummy_tokens(config: Config, vocabulary: int) -> tuple[int, ...]:
    ids = config.numbers("dummy_token_indices", default=[token for token in DUMMY_TOKENS if token < vocabulary])
    if not all(type(token) is int and token < vocabulary for token in ids):
        raise ModelError("dummy_token_indices in config.json must be ids below vocab_size")
    return tuple(ids)
