"""The configs of architectures with attention and an MLP in every layer."""

from treadle_engine.weights.gguf.architectures.common import Config, ModelHeader, common, sizes

UNROTATED = 1e29  # the converter stops a frequency by dividing it by more than this


def llama(header: ModelHeader) -> Config:
    return common(header, "mixtral" if header.fields.get("expert_count") else "llama")


def mistral3(header: ModelHeader) -> Config:
    """Ministral 3 has YaRN. Mistral Small 3 does not, and is then a Llama."""
    config = common(header, "llama")
    if (rope := config["rope_scaling"]).get("rope_type") != "yarn":
        return config
    names = {
        "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
        "attention.temperature_scale": "llama_4_scaling_beta",
    }
    return config | {"model_type": "ministral3", "rope_scaling": rope | {"mscale": 1.0} | header.renamed(names)}


def olmo2(header: ModelHeader) -> Config:
    """OLMo 3 is the one with a sliding window."""
    config = common(header, "olmo3" if header.fields.get("attention.sliding_window") else "olmo2")
    config["rope_scaling"] |= header.renamed({"rope.scaling.yarn_attn_factor": "attention_factor"})
    if config["model_type"] == "olmo3":
        config["rope_scaling"]["sliding_attention"] = header.renamed({"rope.freq_base_swa": "rope_theta"})
        config["layer_types"] = _sliding_layer_types(header)
    return config


def bloom(header: ModelHeader) -> Config:
    names = {"context_length": "seq_length", "attention.layer_norm_epsilon": "layer_norm_epsilon"}
    return sizes(header, "bloom") | header.renamed(names)


def mpt(header: ModelHeader) -> Config:
    names = {"context_length": "max_seq_len", "embedding_length": "d_model", "attention.head_count": "n_heads"}
    names |= {"block_count": "n_layers", "attention.layer_norm_epsilon": "layer_norm_epsilon"}
    attention = header.renamed({"attention.max_alibi_bias": "alibi_bias_max", "attention.clamp_kqv": "clip_qkv"})
    return {
        **sizes(header, "mpt"),
        **header.renamed(names),
        "expansion_ratio": header.shape("ffn_up.weight")[0] / header.fields["embedding_length"],
        "attn_config": attention | {"alibi": bool(attention.get("alibi_bias_max"))},
    }


def gemma(header: ModelHeader, model_type: str) -> Config:
    """Gemma 2 and 3."""
    config = common(header, model_type) | header.renamed({"attn_logit_softcapping": "attn_logit_softcapping"})
    # The 27B models alone scale by other than their head size, and their files do not say so.
    is_27b = header.layer_count == (46 if model_type == "gemma2" else 62)
    scalar = config["hidden_size"] / config["num_attention_heads"] if is_27b else config["head_dim"]
    if model_type == "gemma3_text":  # with no window, as in Rnj-1, every layer has full attention
        config["layer_types"] = _sliding_layer_types(header, 6 if config.get("sliding_window") else 1)
    return config | {"query_pre_attn_scalar": scalar}


def gemma4(header: ModelHeader) -> Config:
    config, kinds = common(header, "gemma4_text"), _sliding_layer_types(header)
    head_sizes = {"full_attention": config["head_dim"], "sliding_attention": header.fields["attention.key_length_swa"]}
    key_heads, widths = header.per_layer("attention.head_count_kv"), header.per_layer("feed_forward_length")
    divisors = header.factors["rope_freqs.weight"]
    rotated = sum(divisor < UNROTATED for divisor in divisors) / len(divisors)
    first_full = f"blk.{kinds.index('full_attention')}"
    table = header.tensors.get("per_layer_token_embd.weight")
    return config | {
        "layer_types": kinds,
        "per_layer_config": {
            str(layer): {"head_dim": head_sizes[kind], "num_key_value_heads": key_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": header.fields.get("attention.shared_kv_layers", 0),
        "attention_k_eq_v": all(f"{first_full}.attn_{name}.weight" not in header.tensors for name in ("v", "qkv")),
        "enable_moe_block": "moe_intermediate_size" in config,
        "hidden_size_per_layer_input": header.fields.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else 0,
        "rope_scaling": None,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": rotated}
            | header.renamed({"rope.freq_base": "rope_theta"}),
            "sliding_attention": header.renamed({"rope.freq_base_swa": "rope_theta"}),
        },
    }


def _sliding_layer_types(header: ModelHeader, default: int = 4) -> list[str]:
    """The pattern is a flag for each layer, or how often a layer has full attention."""
    pattern = header.fields.get("attention.sliding_window_pattern", default)
    slides = [pattern[layer] if isinstance(pattern, list) else (layer + 1) % pattern for layer in header.layers]
    return ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides]
