"""transformers' default for each key that a config may leave out, as a `text_config` often does.

Defaults that a family shares with those built on it are in its own function.
"""

from typing import Any

_SEVEN_BILLION = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
_QWEN = {"max_position_embeddings": 32768}
_DENSE_QWEN = _SEVEN_BILLION | _QWEN | {"intermediate_size": 22016, "vocab_size": 151936}
_LONG = {"max_position_embeddings": 131072}
_QWEN_VL = _QWEN | {"rms_norm_eps": 1e-5}
_QWEN3_VL = {"max_position_embeddings": 128000}
_MISTRAL = _SEVEN_BILLION | _LONG | {"intermediate_size": 14336, "num_key_value_heads": 8}
_GEMMA = _LONG | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
_GEMMA4 = _GEMMA | {"vocab_size": 262144, "num_hidden_layers": 30}
_OLMO = _SEVEN_BILLION | {"intermediate_size": 11008, "vocab_size": 50304, "rms_norm_eps": 1e-5}
_LFM2 = {"max_position_embeddings": 128000, "num_key_value_heads": 8}
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}

DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _SEVEN_BILLION | {"intermediate_size": 11008},
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL,
    "ministral3": _MISTRAL
    | {"vocab_size": 131072, "num_hidden_layers": 34, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5},
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "qwen2": _DENSE_QWEN,
    "qwen3": _DENSE_QWEN,
    "smollm3": {"max_position_embeddings": 32768},
    "phi3": {"max_position_embeddings": 4096},
    "gemma2": _GEMMA
    | {"vocab_size": 256000, "num_hidden_layers": 26, "max_position_embeddings": 8192, "sliding_window": 4096}
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096},
    "gemma4_text": _GEMMA4 | {"sliding_window": 512},
    "gemma4_unified_text": _GEMMA4
    | {"sliding_window": 1024, "max_position_embeddings": 262144, "hidden_size_per_layer_input": 0},
    "qwen2_moe": _QWEN | {"num_experts_per_tok": 4},
    "qwen3_moe": _QWEN | {"num_experts_per_tok": 8},
    "qwen3_next": _QWEN | {"num_experts_per_tok": 10},
    "qwen2_vl_text": _QWEN_VL,
    "qwen2_5_vl_text": _QWEN_VL,
    "qwen3_vl_text": _QWEN3_VL,
    "qwen3_vl_moe_text": _QWEN3_VL | {"num_experts_per_tok": 4},
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN | {"num_experts_per_tok": 8},
    "glm4_moe": _LONG | {"num_experts_per_tok": 8, "first_k_dense_replace": 1},
    "glm4_moe_lite": {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
    },
    "phi3small": _SEVEN_BILLION  # these are from its own configuration class
    | {
        "vocab_size": 100352,
        "max_position_embeddings": 8192,
        "num_key_value_heads": 8,
        "ff_intermediate_size": 14336,
        "gegelu_limit": 20.0,
        "dense_attention_every_n_layers": 2,
        "mup_use_scaling": True,
        "mup_embedding_multiplier": 10.0,
        "mup_width_multiplier": 8.0,
    },
    "gpt_oss": _LONG | {"num_experts_per_tok": 4},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2 | {"num_experts": 32, "num_experts_per_tok": 4},
    "mamba": {"max_position_embeddings": 1 << 20},  # it has no limit of its own, and names none
    "jamba": {"max_position_embeddings": 262144, "num_experts": 16},
    "granitemoehybrid": {"shared_intermediate_size": 1024},
    "deepseek_v2": {"n_shared_experts": 2},
    "deepseek_v3": {
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
    },
}
