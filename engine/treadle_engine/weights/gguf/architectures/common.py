"""What the headers of all architectures say in the same way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from treadle_engine.weights.gguf.transforms import TensorMapping
from treadle_types.errors import ModelError

Config = dict[str, Any]

SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_weights_scale": "routed_scaling_factor",
    "attention.head_count": "num_attention_heads",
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
}
SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}


@dataclass(frozen=True)
class ModelHeader:
    """A file's header, from which an architecture's function makes a config."""

    fields: Mapping[str, Any]  # by their names after the architecture's
    tensors: Mapping[str, TensorMapping]
    factors: Mapping[str, list[float]]  # the values of the tensors that scale rope

    @property
    def layer_count(self) -> int:
        """Without the draft head's layers, which come last."""
        return int(self.fields["block_count"] - self.fields.get("nextn_predict_layers", 0))

    @property
    def layers(self) -> range:
        return range(min(self.layer_count, len(self.tensors)))

    def renamed(self, names: Mapping[str, str]) -> Config:
        return {ours: self.fields[name] for name, ours in names.items() if name in self.fields}

    def per_layer(self, name: str) -> list[Any]:
        """A field that has one value for all layers, or one for each."""
        value = self.fields[name]
        return [value[layer] if isinstance(value, list) else value for layer in self.layers]

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{layer}.{tensor}" in self.tensors for layer in self.layers]

    def shape(self, tensor: str) -> list[int]:
        """Of this tensor in the first layer that has it, or []."""
        present = self.layers_with(tensor)
        return self.tensors[f"blk.{present.index(True)}.{tensor}"].shape if any(present) else []

    def layer_types(self, tensor: str, kind: str) -> list[str]:
        """`kind` for each layer that has this tensor, and full attention for the others."""
        return [kind if present else "full_attention" for present in self.layers_with(tensor)]


Architecture = Callable[[ModelHeader], Config]


def common(header: ModelHeader, model_type: str) -> Config:
    """The config of a model that differs from Llama only as its `model_type` says."""
    config, tensors = sizes(header, model_type), header.tensors
    heads = config["num_attention_heads"]
    size = config.setdefault("head_dim", config["hidden_size"] // heads)
    counts = set(header.per_layer("attention.head_count_kv")) if "attention.head_count_kv" in header.fields else set()
    if len(counts := counts - {0}) > 1 and model_type != "gemma4_text":  # a layer without attention has 0
        raise ModelError("GGUF files whose layers differ in head_count_kv are not supported")
    if experts := header.shape("ffn_down_exps.weight"):
        config["moe_intermediate_size"] = experts[-1]
    return config | {
        "num_key_value_heads": max(counts, default=heads),
        "attention_bias": model_type != "phi3" and bool(header.shape("attn_q.bias") or header.shape("attn_qkv.bias")),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "norm_topk_prob": header.fields.get("expert_weights_norm", True),
        "partial_rotary_factor": header.fields.get("rope.dimension_count", size) / size,
        "rope_scaling": _rope_scaling(header),
    }


def sizes(header: ModelHeader, model_type: str) -> Config:
    """The part of a config that needs no key heads or rope."""
    return header.renamed(SIZES) | {
        "model_type": model_type,
        "num_hidden_layers": header.layer_count,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }


def _rope_scaling(header: ModelHeader) -> Config:
    rope, factors = header.renamed(SCALING), header.factors
    if "rope_freqs.weight" in factors:  # Llama 3's scaling, as what each frequency is divided by
        divisors = factors["rope_freqs.weight"]
        rope = {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}
    elif "rope_factors_long.weight" in factors:
        rope["rope_type"] = "longrope"
        rope |= {f"{length}_factor": factors[f"rope_factors_{length}.weight"] for length in ("short", "long")}
    elif rope.get("rope_type", "none") == "none":
        rope = {}
    if sections := header.fields.get("rope.dimension_sections"):
        rope["mrope_section"] = sections[:3]
    return rope
