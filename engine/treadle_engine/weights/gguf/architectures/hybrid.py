"""The configs of architectures with recurrent layers."""

from treadle_engine.weights.gguf.architectures.common import Config, ModelHeader, common, sizes
from treadle_engine.weights.gguf.architectures.sparse import qwen_moe
from treadle_types.errors import ModelError

DELTA = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
MAMBA = {
    "ssm.conv_kernel": "conv_kernel",
    "ssm.state_size": "state_size",
    "ssm.time_step_rank": "time_step_rank",
    "ssm.inner_size": "intermediate_size",
    "attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
}
LFM2 = {
    "expert_count": "num_experts",
    "shortconv.l_cache": "conv_L_cache",
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "leading_dense_block_count": "num_dense_layers",
}


def gated_delta(header: ModelHeader, model_type: str) -> Config:
    """Qwen3-Next and Qwen3.5."""
    config = qwen_moe(header, model_type) | header.renamed(DELTA)
    return config | {
        "linear_value_head_dim": header.fields["ssm.inner_size"] // config["linear_num_value_heads"],
        "layer_types": header.layer_types("ssm_conv1d.weight", "linear_attention"),
    }


def granite(header: ModelHeader, model_type: str) -> Config:
    """Granite 4 without Mamba layers is filed under the older architectures."""
    return granite4(header) if header.fields.get("expert_shared_feed_forward_length") else common(header, model_type)


def granite4(header: ModelHeader) -> Config:
    config = common(header, "granitemoehybrid")
    return {
        "num_local_experts": 0,
        "shared_intermediate_size": config["intermediate_size"],
        "attention_multiplier": config["head_dim"] ** -0.5,
        **config,
        **header.renamed({"ssm.group_count": "mamba_n_groups", "ssm.time_step_rank": "mamba_n_heads"}),
        **_mamba_layers(header),
        "layer_types": header.layer_types("ssm_conv1d.weight", "mamba"),
        # This flag has nothing to do with fine-tuning here: it is how the converter says whether there is rope.
        "position_embedding_type": "rope" if header.fields.get("rope.scaling.finetuned", True) else "nope",
    }


def lfm2(header: ModelHeader, model_type: str) -> Config:
    return {
        **common(header, model_type),
        **header.renamed(LFM2),
        "layer_types": header.layer_types("shortconv.conv.weight", "conv"),
        "block_auto_adjust_ff_dim": False,  # the converter has done it
        "conv_bias": bool(header.shape("shortconv.conv.bias")),
        "use_expert_bias": bool(header.shape("exp_probs_b.bias")),
    }


def mamba(header: ModelHeader) -> Config:
    if header.fields.get("ssm.dt_b_c_rms"):
        raise ModelError("GGUF files of FalconMamba are not supported; use its safetensors checkpoint")
    biases = {"use_conv_bias": bool(header.shape("ssm_conv1d.bias")), "use_bias": bool(header.shape("ssm_in.bias"))}
    return sizes(header, "mamba") | header.renamed(MAMBA) | biases


def jamba(header: ModelHeader) -> Config:
    config = common(header, "jamba") | _mamba_layers(header) | header.renamed({"ssm.time_step_rank": "mamba_dt_rank"})
    for kind, tensor in (("attn", "attn_output.weight"), ("expert", "ffn_gate_inp.weight")):
        chosen = [layer for layer, present in enumerate(header.layers_with(tensor)) if present] or [header.layer_count]
        config[f"{kind}_layer_offset"] = chosen[0]
        config[f"{kind}_layer_period"] = chosen[1] - chosen[0] if len(chosen) > 1 else header.layer_count + 1
    return config | {"num_experts": header.fields.get("expert_count") or 1}


def _mamba_layers(header: ModelHeader) -> Config:
    return {
        **header.renamed({"ssm.conv_kernel": "mamba_d_conv", "ssm.state_size": "mamba_d_state"}),
        "mamba_expand": header.fields.get("ssm.inner_size", 0) // header.fields["embedding_length"] or None,
        "mamba_conv_bias": bool(header.shape("ssm_conv1d.bias")),
        "mamba_proj_bias": bool(header.shape("ssm_in.bias")),
    }
