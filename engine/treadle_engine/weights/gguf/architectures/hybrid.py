"""The configs of architectures with recurrent layers."""

from treadle_engine.weights.gguf.architectures.common import Config, Header, common
from treadle_engine.weights.gguf.architectures.sparse import qwen_moe

DELTA = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
MAMBA2 = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}


def gated_delta(header: Header, model_type: str) -> Config:
    """Qwen3-Next and Qwen3.5."""
    config = qwen_moe(header, model_type) | header.renamed(DELTA)
    return config | {
        "linear_value_head_dim": header.fields["ssm.inner_size"] // config["linear_num_value_heads"],
        "layer_types": header.layer_types("ssm_conv1d.weight", "linear_attention"),
    }


def granite(header: Header, model_type: str) -> Config:
    """Granite 4 without Mamba layers is filed under the older architectures."""
    return granite4(header) if header.fields.get("expert_shared_feed_forward_length") else common(header, model_type)


def granite4(header: Header) -> Config:
    config = common(header, "granitemoehybrid")
    return {
        "num_local_experts": 0,
        "shared_intermediate_size": config["intermediate_size"],
        "attention_multiplier": config["head_dim"] ** -0.5,
        **config,
        **header.renamed(MAMBA2),
        **_mamba_layers(header),
        "layer_types": header.layer_types("ssm_conv1d.weight", "mamba"),
        # This flag has nothing to do with fine-tuning here: it is how the converter says whether there is rope.
        "position_embedding_type": "rope" if header.fields.get("rope.scaling.finetuned", True) else "nope",
    }


def _mamba_layers(header: Header) -> Config:
    return {
        "mamba_expand": header.fields.get("ssm.inner_size", 0) // header.fields["embedding_length"] or None,
        "mamba_conv_bias": bool(header.shape("ssm_conv1d.bias")),
        "mamba_proj_bias": bool(header.shape("ssm_in.bias")),
    }
