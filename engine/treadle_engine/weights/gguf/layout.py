"""From GGUF's names for sizes and tensors to transformers'."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle_types.errors import ModelError

ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "smollm3": "smollm3",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "granitehybrid": "granitemoehybrid",
    "phi3": "phi3",
    "gemma3": "gemma3_text",
}
# The converter of these makes rope's pairs neighbours.
INTERLEAVED_ROPE = ("llama", "mixtral", "smollm3", "granite", "granitemoe", "granitemoehybrid")
SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.rope_pattern": "no_rope_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}
SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
MODEL_TENSORS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_out": "mamba.out_proj",
}
# The converter gives some of these a second axis.
MAMBA_VECTORS = {"ssm_a": "A_log", "ssm_d": "D", "ssm_dt.bias": "dt_bias", "ssm_norm.weight": "norm.weight"}
DIFFERENCES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma3_text": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}


class TensorMapping(NamedTuple):
    """Where a tensor lies in the file, and how the converter changed it."""

    kind: str
    shape: list[int]
    offset: int  # in the file
    skipped_rows: int = 0  # rows, of the experts before this one
    paired_heads: int = 0
    plus_one: bool = False  # a norm's weight to which the converter added 1
    negated_exp: bool = False  # Mamba's `A_log`, of which the converter stored -exp


def model_config(
    fields: Mapping[str, Any], tensors: Mapping[str, TensorMapping], factors: Mapping[str, list[float]]
) -> dict[str, Any]:
    """The config.json that transformers would have for the model in this header."""
    architecture = str(fields.get("general.architecture"))
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"GGUF files of {architecture!r:.40} are not supported; those of {', '.join(ARCHITECTURES)} are"
        )

    def renamed(prefix: str, names: Mapping[str, str]) -> dict[str, Any]:
        return {
            ours: fields[key] for name, ours in names.items() if (key := f"{architecture}.{prefix}{name}") in fields
        }

    config, rope = renamed("", SIZES), renamed("rope.scaling.", SCALING)
    kind = "mixtral" if architecture == "llama" and config.get("num_local_experts") else ARCHITECTURES[architecture]
    width, heads = config["hidden_size"], config["num_attention_heads"]
    size = config.setdefault("head_dim", width // heads)
    key_heads = config.get("num_key_value_heads", heads)
    by_layer = key_heads if isinstance(key_heads, list) else [key_heads]  # 0 for a layer without attention
    if len(counts := set(by_layer) - {0}) > 1:
        raise ModelError("GGUF files whose layers differ in head_count_kv are not supported")
    config["num_key_value_heads"] = max(counts, default=heads)
    # Granite 4 without Mamba layers is filed under the older architectures.
    if kind == "granitemoehybrid" or (kind.startswith("granite") and config.get("shared_intermediate_size")):
        kind = "granitemoehybrid"
        config = _granite4(config, fields, tensors, by_layer)
    if "rope_freqs.weight" in factors:  # Llama 3's scaling, as what each frequency is divided by
        divisors = factors["rope_freqs.weight"]
        rope = {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}
    elif "rope_factors_long.weight" in factors:
        rope |= {
            "rope_type": "longrope",
            **{f"{one}_factor": factors[f"rope_factors_{one}.weight"] for one in ("short", "long")},
        }
    if kind == "gemma3_text":  # the 27B model alone scales by other than its head size, and its file does not say so
        config["query_pre_attn_scalar"] = width / heads if config["num_hidden_layers"] == 62 else size
    return config | {
        "model_type": kind,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith(".attn_q.bias") for name in tensors),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "norm_topk_prob": True,
        "partial_rotary_factor": fields.get(f"{architecture}.rope.dimension_count", size) / size,
        "rope_scaling": None if rope.get("rope_type", "none") == "none" else rope,
    }


def _granite4(
    config: dict[str, Any], fields: Mapping[str, Any], tensors: Mapping[str, TensorMapping], key_heads: list[int]
) -> dict[str, Any]:
    """The config with what Granite 4 adds. `key_heads` has an entry for each layer, or one for all."""
    architecture, layers = fields["general.architecture"], min(config["num_hidden_layers"], 4096)
    kinds = ["attention" if count else "mamba" for count in key_heads]
    # This flag has nothing to do with fine-tuning here: it is how the converter says whether there is rope.
    has_rope = fields.get(f"{architecture}.rope.scaling.finetuned", True)
    return {
        "num_local_experts": 0,
        "shared_intermediate_size": config["intermediate_size"],
        "attention_multiplier": config["head_dim"] ** -0.5,
        **config,
        "layer_types": kinds * layers if len(kinds) == 1 else kinds,
        "position_embedding_type": "rope" if has_rope else "nope",
        "mamba_expand": fields.get(f"{architecture}.ssm.inner_size", 0) // config["hidden_size"] or None,
        "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in tensors),
        "mamba_proj_bias": any(name.endswith(".ssm_in.bias") for name in tensors),
    }


def tensor_table(config: Mapping[str, Any], tensors: Mapping[str, TensorMapping]) -> dict[str, TensorMapping]:
    """The tensors by transformers' names. An unknown name is kept, so that the loader refuses it as unread."""
    kind, table = config["model_type"], {}
    inner = LAYER_TENSORS | DIFFERENCES.get(kind, {})
    heads = (
        {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
        if kind in INTERLEAVED_ROPE
        else {}
    )
    for name, entry in tensors.items():
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        layer, part, suffix = match.groups() if match else (None, name, "")
        entry = entry._replace(
            paired_heads=heads.get(part, 0), plus_one=kind == "gemma3_text" and part.endswith("norm")
        )
        if (part, suffix) == ("ssm_conv1d", "weight"):
            entry = entry._replace(shape=[entry.shape[0], 1, *entry.shape[1:]])
        if (vector := re.fullmatch(r"blk\.(\d+)\.(.+)", name)) and vector[2] in MAMBA_VECTORS:
            entry = entry._replace(shape=[math.prod(entry.shape)], negated_exp=vector[2] == "ssm_a")
            table[f"model.layers.{vector[1]}.mamba.{MAMBA_VECTORS[vector[2]]}"] = entry
        elif layer is None and part in MODEL_TENSORS:
            table[f"{MODEL_TENSORS[part]}.{suffix}"] = entry
        elif layer is not None and part in inner and part.endswith("_exps"):
            count, *shape = entry.shape
            for expert in range(min(count, 4097)):
                one = entry._replace(shape=shape, skipped_rows=expert * math.prod(shape[:-1]))
                table[f"model.layers.{layer}.{inner[part].format(expert)}.{suffix}"] = one
        elif layer is not None and part in inner:
            table[f"model.layers.{layer}.{inner[part]}.{suffix}"] = entry
        elif not name.startswith("rope_"):
            table[name] = entry
    return table
