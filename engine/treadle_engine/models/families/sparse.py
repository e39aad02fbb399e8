"""Mixtures of experts."""

from dataclasses import replace
from typing import Any

from treadle_engine.backends.base import Latent, Routing
from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.families.common import windowed, with_layers, with_mixers
from treadle_engine.models.families.dense import MISTRAL, QWEN, attention, granite, llama, mlp, qwen_window, stack
from treadle_engine.models.families.registry import family
from treadle_engine.models.rope import read_rope, rope_section, yarn_gain
from treadle_engine.models.spec import DecoderSpec, LatentSpec, LayerSpec, MoeSpec
from treadle_types.errors import ModelError


def moe(config: Config, width: str = "intermediate_size", **changes: Any) -> MoeSpec:
    """A mixture of gated MLPs, whose intermediate size is under the key `width`. `changes` are `MoeSpec` fields."""
    count_key = next((key for key in ("n_routed_experts", "num_experts") if config.get(key)), "num_local_experts")
    experts, expert = config.size(count_key, 8, maximum=4096), mlp(config, width)
    top_k = config.size("top_k_experts" if config.get("top_k_experts") else "num_experts_per_tok", 2, maximum=experts)
    return MoeSpec(expert.width, expert.activation, experts, top_k, **changes)


@family("granitemoe")
def granite_moe(config: Config) -> DecoderSpec:
    return with_layers(granite(config), feed_forward=moe(config))


@family("mixtral", MISTRAL)
def mixtral(config: Config) -> DecoderSpec:
    spec = with_layers(llama(config, theta=1e6), feed_forward=moe(config))
    return windowed(replace(spec, eps=config.number("rms_norm_eps", 1e-5)), config, config.get("sliding_window"))


def qwen_moe(config: Config, normalize: bool, shared: bool = False) -> MoeSpec:
    routing = Routing(normalize=config.flag("norm_topk_prob", normalize))
    always = mlp(config, "shared_expert_intermediate_size") if shared else None
    return moe(config, "moe_intermediate_size", routing=routing, shared=always, shared_gate=shared)


def with_qwen_experts(spec: DecoderSpec, config: Config, experts: MoeSpec) -> DecoderSpec:
    """Puts `experts` in the layers that `decoder_sparse_step` and `mlp_only_layers` make sparse."""
    sparse_interval, dense = config.size("decoder_sparse_step", 1), config.numbers("mlp_only_layers", default=[])
    return with_layers(
        spec, [i not in dense and (i + 1) % sparse_interval == 0 for i in range(len(spec.layers))], feed_forward=experts
    )


@family("qwen2_moe", QWEN, num_experts_per_tok=4)
def qwen2_moe(config: Config) -> DecoderSpec:
    spec = with_mixers(llama(config), qkv_bias=config.flag("qkv_bias", True), out_bias=False)
    last = config.count("max_window_layers", 28)
    spec = windowed(spec, config, qwen_window(config), [i % 2 == 0 and i < last for i in range(len(spec.layers))])
    return with_qwen_experts(spec, config, qwen_moe(config, normalize=False, shared=True))


@family("qwen3_moe", QWEN, num_experts_per_tok=8)
def qwen3_moe(config: Config, normalize: bool = False) -> DecoderSpec:
    spec = windowed(with_mixers(llama(config), head_norms=True), config, qwen_window(config))
    return with_qwen_experts(spec, config, qwen_moe(config, normalize))


def qwen3_vl_moe(config: Config) -> DecoderSpec:
    return qwen3_moe(config, normalize=True)


@family("gpt_oss", max_position_embeddings=131072, num_experts_per_tok=4)
def gpt_oss(config: Config) -> DecoderSpec:
    if (config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702)) != (7, 1.702):
        raise Unsupported("a swiglu_limit other than 7, or a swiglu_alpha other than 1.702, is not supported")
    if not rope_section(config).values:
        rope = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
        config = Config({**config.values, "rope_scaling": rope})
    bias = config.flag("attention_bias", True)
    mixer = replace(attention(config, 150_000, 64), sinks=True, qkv_bias=bias, out_bias=bias)
    experts = replace(moe(config, bias=True, alternating=True), activation="clamped_silu")
    spec = replace(stack(config, LayerSpec(mixer, experts)), eps=config.number("rms_norm_eps", 1e-5))
    return windowed(spec, config, config.get("sliding_window", 128), [i % 2 == 0 for i in range(len(spec.layers))])


@family("glm4_moe", max_position_embeddings=131072, num_experts_per_tok=8, first_k_dense_replace=1)
def glm4_moe(config: Config) -> DecoderSpec:
    mixer = replace(attention(config, rotary_fraction=0.5), head_norms=config.flag("use_qk_norm"), out_bias=False)
    spec = replace(stack(config, LayerSpec(mixer, mlp(config))), eps=config.number("rms_norm_eps", 1e-5))
    return _with_grouped_experts(spec, config, Routing(sigmoid=True, normalize=config.flag("norm_topk_prob", True)))


@family("deepseek_v2", n_shared_experts=2)
def deepseek_v2(config: Config) -> DecoderSpec:
    method = config.get("topk_method", "greedy")
    if method not in ("greedy", "group_limited_greedy"):
        raise Unsupported(f"topk_method {method!r:.40} is not supported")
    return _with_grouped_experts(_latent(config, True), config, Routing(normalize=False), grouped=method != "greedy")


@family("kimi_k2")
@family(
    "deepseek_v3",
    max_position_embeddings=4096,
    num_experts_per_tok=8,
    first_k_dense_replace=3,
    routed_scaling_factor=2.5,
    n_group=8,
    topk_group=4,
)
def deepseek_v3(config: Config) -> DecoderSpec:
    routing = Routing(sigmoid=True, normalize=config.flag("norm_topk_prob", True))
    return _with_grouped_experts(_latent(config, config.flag("rope_interleave", True)), config, routing)


@family(
    "glm4_moe_lite",
    max_position_embeddings=202752,
    rms_norm_eps=1e-5,
    num_experts_per_tok=4,
    routed_scaling_factor=1.8,
    q_lora_rank=768,
    qk_nope_head_dim=192,
    v_head_dim=256,
)
def glm4_moe_lite(config: Config) -> DecoderSpec:
    spec = deepseek_v3(Config({**config.values, "first_k_dense_replace": 0}))
    kinds = config.per_layer("mlp_layer_types", ["dense"] + ["sparse"] * (len(spec.layers) - 1))
    return with_layers(spec, [kind == "dense" for kind in kinds], feed_forward=mlp(config))


def _latent(config: Config, neighbour_pairs: bool) -> DecoderSpec:
    """A dense decoder with latent attention."""
    sizes = {
        "num_attention_heads": None,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    }
    heads, rank, rope_dim, nope_dim, value_size = (
        config.size(key, default, maximum=4096) for key, default in sizes.items()
    )
    scale, scaling = (nope_dim + rope_dim) ** -0.5, rope_section(config)
    if scaling.get("mscale_all_dim") and scaling.get("factor"):
        scale *= yarn_gain(scaling.number("factor"), scaling.number("mscale_all_dim")) ** 2
    query_rank = config.size("q_lora_rank", 1536) if config.values.get("q_lora_rank", 1536) else 0
    rope, bias = read_rope(config, rope_dim, 10_000), config.flag("attention_bias")
    if rope.width != rope_dim:
        raise ModelError("partial_rotary_factor in config.json does not apply to latent attention")
    mixer = LatentSpec(
        Latent(heads, rank, rope_dim), scale, rope, query_rank, nope_dim, value_size, neighbour_pairs, bias
    )
    return stack(config, LayerSpec(mixer, mlp(config)))


def _with_grouped_experts(spec: DecoderSpec, config: Config, routing: Routing, grouped: bool = True) -> DecoderSpec:
    """Gives all but the first few layers DeepSeek's experts: routed by group, beside a shared one."""
    experts = moe(config, "moe_intermediate_size", scale=config.number("routed_scaling_factor", 1))
    groups = config.size("n_group", 1) if grouped else 1
    top_groups = config.size("topk_group", groups, maximum=groups) if grouped else 1
    group_size = experts.experts // groups
    if experts.experts % groups or experts.top_k > top_groups * group_size or group_size < 1 + routing.sigmoid:
        raise ModelError("n_group and topk_group in config.json do not fit the number of experts")
    shared = mlp(config, "moe_intermediate_size")
    shared = replace(shared, width=shared.width * config.count("n_shared_experts", 1))
    routing = routing._replace(groups=groups, top_groups=top_groups)
    experts = replace(experts, routing=routing, choice_bias=routing.sigmoid, shared=shared if shared.width else None)
    first, count = config.count("first_k_dense_replace", 0), len(spec.layers)
    spec = replace(spec, unused=(f"layers.{count}.",))  # the draft head
    return with_layers(spec, [i >= first for i in range(count)], feed_forward=experts)
