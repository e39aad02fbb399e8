"""The configs of mixtures of experts."""

from treadle_engine.weights.gguf.architectures.common import Config, ModelHeader, common
from treadle_types.errors import ModelError

GROUPED = {
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
}


def qwen_moe(header: ModelHeader, model_type: str) -> Config:
    config = common(header, model_type)
    if shared := header.shape("ffn_down_shexp.weight"):
        config["shared_expert_intermediate_size"] = shared[-1]
    sparse = header.layers_with("ffn_gate_inp.weight")
    return config | {"mlp_only_layers": [layer for layer in header.layers if not sparse[layer]]}


def qwen2_moe(header: ModelHeader) -> Config:
    config = qwen_moe(header, "qwen2_moe")
    return config | {"norm_topk_prob": False, "qkv_bias": config["attention_bias"]}


def gpt_oss(header: ModelHeader) -> Config:
    config = common(header, "gpt_oss")
    rope = {"rope_type": "default", "truncate": False} | config["rope_scaling"]
    return config | {"intermediate_size": config["moe_intermediate_size"], "rope_scaling": rope}


def glm4_moe(header: ModelHeader) -> Config:
    return _grouped(header, "glm4_moe") | {"use_qk_norm": bool(header.shape("attn_q_norm.weight"))}


def deepseek2(header: ModelHeader) -> Config:
    """DeepSeek V2, or with a bias in the router V3, Kimi K2 and GLM-4.7-Flash."""
    fields, has_bias = header.fields, bool(header.shape("exp_probs_b.bias"))
    config = _grouped(header, "deepseek_v3" if has_bias else "deepseek_v2")
    if fields.get("attention.temperature_scale") or (config["norm_topk_prob"] and not has_bias):
        raise ModelError("deepseek2 GGUF files with a temperature_scale or a normalized softmax are not supported")
    if (multiplier := fields.get("rope.scaling.yarn_log_multiplier")) and config["rope_scaling"]:
        config["rope_scaling"] |= dict.fromkeys(("mscale", "mscale_all_dim"), multiplier / 0.1)
    # Newer files give the latent's sizes under the plain names.
    key_size, value_size = (
        fields.get(f"attention.{part}_length_mla", fields[f"attention.{part}_length"]) for part in ("key", "value")
    )
    return config | {
        "q_lora_rank": fields.get("attention.q_lora_rank"),
        "kv_lora_rank": fields["attention.kv_lora_rank"],
        "qk_rope_head_dim": fields["rope.dimension_count"],
        "qk_nope_head_dim": key_size - fields["rope.dimension_count"],
        "v_head_dim": value_size,
        "partial_rotary_factor": 1,
        "attention_bias": bool(header.shape("attn_kv_a_mqa.bias")),
        "topk_method": "group_limited_greedy" if config["n_group"] > 1 else "greedy",
    }


def _grouped(header: ModelHeader, model_type: str) -> Config:
    """With DeepSeek's experts. What a file leaves out is off, whatever transformers' default is."""
    neutral = dict.fromkeys(("first_k_dense_replace", "n_shared_experts"), 0)
    neutral |= dict.fromkeys(("n_group", "topk_group", "routed_scaling_factor"), 1)
    normalizes = header.fields.get("expert_weights_norm", False)
    return neutral | common(header, model_type) | header.renamed(GROUPED) | {"norm_topk_prob": normalizes}
