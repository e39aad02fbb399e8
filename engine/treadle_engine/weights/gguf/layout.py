"""From GGUF's names for tensors to transformers'."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from treadle_engine.weights.gguf.architectures import encoders, t5
from treadle_engine.weights.gguf.transforms import GATED_DELTA, Layer, TensorMapping, restored_layer
from treadle_engine.weights.module_names import BLOOM_NAMES, JAMBA_NAMES, LFM2_NAMES, MAMBA_NAMES, MPT_NAMES, translated

MAX_EXPERTS = 4096
NORMS_PLUS_ONE = ("gemma2", "gemma3_text", *GATED_DELTA)
# The tables below give Llama's names, which these then translate.
FAMILY_NAMES = {"bloom": BLOOM_NAMES, "mpt": MPT_NAMES, "mamba": MAMBA_NAMES, "jamba": JAMBA_NAMES}
FAMILY_NAMES |= dict.fromkeys(("lfm2", "lfm2_moe"), LFM2_NAMES)
MLP_PARTS = ("gate", "up", "down")
MODEL_TENSORS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# A key is a whole name, or that of a module with a weight and perhaps a bias. An expert's number goes in the braces.
LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}_a_norm": f"self_attn.{part}_a_layernorm" for part in ("q", "kv")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_output": "self_attn.o_proj",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in MLP_PARTS},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in MLP_PARTS},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in MLP_PARTS},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"nextn.{part}": part for part in ("enorm", "hnorm", "eh_proj", "embed_tokens")},
    **{f"nextn.shared_head_{part}": f"shared_head.{part}" for part in ("norm", "head")},
}
QWEN_DRAFT_HEAD = {
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.eh_proj": "mtp.fc",
    "nextn.shared_head_norm": "mtp.norm",
}
_RECURRENT = {"ssm_conv1d": "conv1d", "ssm_a": "A_log", "ssm_d": "D", "ssm_norm": "norm", "ssm_out": "out_proj"}
_MAMBA2 = _RECURRENT | {"ssm_in": "in_proj", "ssm_dt.bias": "dt_bias"}
_MAMBA = _RECURRENT | {
    **{f"ssm_{part}": f"{part}_proj" for part in ("in", "x", "dt")},
    **{f"ssm_{part}_norm": f"{part}_layernorm" for part in ("dt", "b", "c")},
}
_LFM2 = {
    "token_embd_norm": "model.norm",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "exp_probs_b.bias": "mlp.e_score_correction_bias",
}
_DELTA = _RECURRENT | {
    "ssm_dt.bias": "dt_bias",
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_alpha": "in_proj_a",
    "ssm_beta": "in_proj_b",
    "ssm_in": "in_proj_qkvz",
    "ssm_ba": "in_proj_ba",
}
DIFFERENCES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "bloom": {"token_embd_norm": "model.embedding_norm"},
    **{kind: {"ffn_norm": "pre_feedforward_layernorm"} for kind in ("gemma2", "gemma3_text")},
    "gemma4_text": {
        "ffn_norm": "pre_feedforward_layernorm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in (1, 2)},
        **{f"ffn_{part}_exps": f"experts.{{}}.{part}_proj" for part in MLP_PARTS},
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "mamba": {theirs: f"mamba.{ours}" for theirs, ours in _MAMBA.items()},
    "jamba": {"ffn_gate_inp": "mlp.router"} | {theirs: f"mamba.{ours}" for theirs, ours in _MAMBA.items()},
    "granitemoehybrid": {theirs: f"mamba.{ours}" for theirs, ours in _MAMBA2.items()},
    **{kind: {theirs: f"linear_attn.{ours}" for theirs, ours in _DELTA.items()} for kind in GATED_DELTA},
}


def tensor_table(config: Mapping[str, Any], tensors: Mapping[str, TensorMapping]) -> dict[str, TensorMapping]:
    """The tensors by transformers' names. An unknown name is kept, so that the loader refuses it as unread."""
    kind, table = config["model_type"], {}
    if kind in encoders.TENSORS:
        return encoders.encoder_table(config, tensors)
    if kind == "t5":
        return t5.t5_table(config, tensors)
    names = MODEL_TENSORS | DIFFERENCES.get(kind, {})
    if config.get("reranks"):  # its head is the two rows that it scores by
        tensors = {name: entry for name, entry in tensors.items() if name != "output.weight"}
        names["cls.output"] = "lm_head"
    layers: dict[int, Layer] = {}
    for name, entry in tensors.items():
        module, _, suffix = name.rpartition(".")
        if module.endswith("norm") and not module.endswith("ssm_norm") and kind in NORMS_PLUS_ONE:
            entry = entry._replace(plus_one=True)
        if match := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
            layers.setdefault(int(match[1]), {})[match[2]] = entry
        elif module in names:
            table[f"{names[module]}.{suffix}"] = entry._replace(as_floats=module == "per_layer_token_embd")
        elif not name.startswith("rope_"):
            table[name] = entry
    for layer, layer_tensors in layers.items():
        table |= _named(config, layer, restored_layer(config, layer_tensors))
    return {translated(name, FAMILY_NAMES.get(kind, {})): entry for name, entry in table.items()}


def _named(config: Mapping[str, Any], layer: int, tensors: Layer) -> Iterator[tuple[str, TensorMapping]]:
    kind = config["model_type"]
    names, prefix = LAYER_TENSORS | DIFFERENCES.get(kind, {}), f"model.layers.{layer}."
    if is_qwen_draft := kind in GATED_DELTA and layer >= config["num_hidden_layers"]:
        prefix = f"mtp.layers.{layer - config['num_hidden_layers']}."
    for name, entry in tensors.items():
        module, _, suffix = name.rpartition(".")
        if is_qwen_draft and module in QWEN_DRAFT_HEAD:
            yield f"{QWEN_DRAFT_HEAD[module]}.{suffix}", entry
        elif name in names:
            yield prefix + names[name], entry
        elif stacked := re.fullmatch(r"ffn_(gate|up|down|gate_up)_exps\.(weight|bias)", name):
            parts = (f"ffn_{part}_exps" for part in stacked[1].split("_"))
            yield from _experts([f"{prefix}{names[part]}.{suffix}" for part in parts], entry)
        elif module in names:
            yield f"{prefix}{names[module]}.{suffix}", entry
        else:
            yield f"blk.{layer}.{name}", entry


def _experts(names: list[str], stack: TensorMapping) -> Iterator[tuple[str, TensorMapping]]:
    """Each expert's share of a stacked tensor, which holds a part for each of `names`."""
    count, *shape = stack.shape
    for expert in range(min(count, MAX_EXPERTS + 1)):
        tensor = stack._replace(shape=shape, skipped_rows=expert * shape[0])
        for name, entry in zip(names, tensor.split(*[shape[0] // len(names)] * len(names)), strict=True):
            yield name.format(expert), entry
