"""Writes a safetensors checkpoint as GGUF, with the fields, names and changes of llama.cpp's converter."""

import json
import re

import gguf
import torch
from safetensors.torch import load_file

# A field, and the keys of config.json that it may come from.
FIELDS = {
    "block_count": "num_hidden_layers n_layer n_layers",
    "context_length": "max_position_embeddings max_seq_len",
    "embedding_length": "hidden_size d_model",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head n_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "n_routed_experts num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim conv_kernel mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim state_size mamba_d_state",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads time_step_rank mamba_dt_rank",
    "rope.freq_base": "rope_theta",
    "rope.dimension_sections": "mrope_section",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
SUFFIXES = {
    "e_score_correction_bias": "e_score_correction.bias",
    "expert_bias": "expert_bias.bias",
    "dt_bias": "dt_proj.bias",
    "sinks": "sinks.weight",
    "layer_scalar": "layer_scalar.weight",
}
GEMMA4_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def converted(folder, architecture):
    """The fields, by their names after the architecture's, and the tensors."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or {}
    config |= rope.get("full_attention", rope)
    fields = {
        field: config[key] for field, keys in FIELDS.items() for key in keys.split() if config.get(key) is not None
    }
    if config.get("rope_type") == "yarn":
        fields["rope.scaling.type"] = "yarn"
    if "sliding_attention" in rope:
        fields["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        fields["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    names, tensors = gguf.get_tensor_name_map(known[architecture], fields["block_count"]), {}
    for name, tensor in stacked(load_file(folder / "model.safetensors"), architecture).items():
        name = name.replace("language_model.", "").removeprefix("transformer." * (architecture == "bloom"))
        start, _, end = name.rpartition(".")
        if scale := re.fullmatch(r"model\.layers\.(\d+)\.(router\.\w*scale)", name):
            tensors[f"blk.{scale[1]}.{GEMMA4_SCALES[scale[2]]}"] = tensor
        else:
            tensors[names.get_name(f"{start}.{SUFFIXES.get(end, end)}", (".weight", ".bias"))] = tensor
    for name, tensor in tensors.items():
        if name.endswith("conv1d.weight") or "shortconv.conv" in name:
            tensors[name] = tensor.squeeze()
        elif name.endswith("ssm_a"):
            tensors[name] = -tensor.exp()
    CHANGES.get(architecture, lambda *_: None)(config, fields, tensors)
    return fields, tensors


def stacked(tensors, architecture):
    """With each layer's experts as one tensor for each projection, and outputs before inputs."""
    result = {}
    for name, tensor in tensors.items():
        if one := re.fullmatch(r"(.+)\.(mlp|feed_forward)\.experts\.(\d+)\.(.+)", name):
            module = f"{one[1]}.{one[2]}.experts"
            count = sum(other.startswith(module) and other.endswith(one[4]) for other in tensors)
            target = f"{one[1]}.mlp.experts.{one[4]}"
            if one[4].startswith("w"):
                target = f"{module.removeprefix('model.')}.{one[4]}"
            result[target] = torch.stack([tensors[f"{module}.{expert}.{one[4]}"] for expert in range(count)])
        elif whole := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?", name):
            suffix = "bias" if whole[3] else "weight"
            parts = {whole[2]: tensor.mT if architecture == "gpt-oss" and not whole[3] else tensor}
            if architecture == "gpt-oss" and whole[2] == "gate_up":
                parts = {"gate": parts["gate_up"][:, ::2], "up": parts["gate_up"][:, 1::2]}
            elif architecture == "qwen3vlmoe" and whole[2] == "gate_up":
                parts = dict(zip(("gate", "up"), tensor.chunk(2, 1), strict=True))
            result |= {f"{whole[1]}.{part}_proj.{suffix}": values for part, values in parts.items()}
        else:
            result[name] = tensor
    return result


def layers_with(tensors, name):
    """The prefixes of the layers that have this tensor."""
    return [key.removesuffix(name) for key in tensors if key.endswith(f".{name}")]


def mistral3(config, fields, tensors):
    fields["rope.scaling.yarn_log_multiplier"] = config["mscale_all_dim"]
    for name, tensor in tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            tensors[name] = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)


def bloom(config, fields, tensors):
    for name, tensor in tensors.items():
        if "attn_qkv" in name:
            tensors[name] = tensor.unflatten(0, (config["n_head"], 3, -1)).transpose(0, 1).flatten(0, 2)


def mpt(config, fields, tensors):
    fields["attention.max_alibi_bias"] = float(config["attn_config"]["alibi_bias_max"])


def norms_plus_one(config, fields, tensors):
    for name in tensors:
        if name.endswith("norm.weight") and "ssm_norm" not in name:
            tensors[name] = tensors[name] + 1


def gemma4(config, fields, tensors):
    layers = range(config["num_hidden_layers"])
    own = [config | config["per_layer_config"].get(str(layer), {}) for layer in layers]
    size = fields["attention.key_length"] = fields["rope.dimension_count"] = own[-1]["head_dim"]
    fields["attention.key_length_swa"] = config["head_dim"]
    fields["attention.head_count_kv"] = [one["num_key_value_heads"] for one in own]
    fields["feed_forward_length"] = [len(tensors[f"blk.{layer}.ffn_up.weight"]) for layer in layers]
    rotated = torch.arange(size // 2) < size * config["partial_rotary_factor"] // 2
    tensors["rope_freqs.weight"] = torch.where(rotated, 1.0, 1e30)


def glm4moe(config, fields, tensors):
    fields["rope.dimension_count"] = config["hidden_size"] // config["num_attention_heads"] // 2
    fields["expert_weights_norm"] = config["norm_topk_prob"]


def deepseek2(config, fields, tensors):
    key, value, rope = config["qk_nope_head_dim"], config["v_head_dim"], config["qk_rope_head_dim"]
    fields |= {"attention.key_length": config["kv_lora_rank"] + rope, "attention.value_length": config["kv_lora_rank"]}
    fields |= {"attention.key_length_mla": key + rope, "attention.value_length_mla": value}
    fields |= {"attention.head_count_kv": 1, "rope.dimension_count": rope}
    if config.get("norm_topk_prob"):
        fields["expert_weights_norm"] = True
    if "mscale_all_dim" in config:
        fields["rope.scaling.yarn_log_multiplier"] = 0.1 * config["mscale_all_dim"]
    for layer in layers_with(tensors, "attn_kv_b.weight"):
        keys, values = tensors.pop(f"{layer}attn_kv_b.weight").unflatten(0, (-1, key + value)).split([key, value], 1)
        tensors[f"{layer}attn_k_b.weight"], tensors[f"{layer}attn_v_b.weight"] = keys.mT, values


def gated_delta(config, fields, tensors):
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key, value = config["linear_key_head_dim"], config["linear_value_head_dim"]
    rotated = config.get("partial_rotary_factor", 0.25)
    fields |= {"ssm.inner_size": heads * value, "rope.dimension_count": int(config["head_dim"] * rotated)}
    norms_plus_one(config, fields, tensors)
    for layer in layers_with(tensors, "ssm_in.weight"):  # Qwen3-Next
        sizes = [key, key, heads // groups * value, heads // groups * value]
        fused = tensors.pop(f"{layer}ssm_in.weight").unflatten(0, (groups, -1))
        *qkv, gates = (part.flatten(0, 1) for part in fused.split(sizes, 1))
        tensors[f"{layer}attn_qkv.weight"], tensors[f"{layer}attn_gate.weight"] = torch.cat(qkv), gates

    def tiled(tensor):
        return tensor.unflatten(0, (groups, heads // groups, -1)).transpose(0, 1).flatten(0, 2)

    for layer in layers_with(tensors, "ssm_alpha.weight"):  # Qwen3.5
        for name in ("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"):
            tensors[layer + name] = tiled(tensors[layer + name])
        for name in ("attn_qkv.weight", "ssm_conv1d.weight"):
            keys, values = tensors[layer + name].tensor_split([2 * groups * key])
            tensors[layer + name] = torch.cat([keys, tiled(values)])
        tensors[f"{layer}ssm_out.weight"] = tiled(tensors[f"{layer}ssm_out.weight"].T).T


def lfm2(config, fields, tensors):
    fields["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
    recurrent_heads(config, fields, tensors)


def mamba(config, fields, tensors):
    fields |= {"ssm.inner_size": 2 * config["hidden_size"], "feed_forward_length": 0, "attention.head_count": 0}


def jamba(config, fields, tensors):
    fields["ssm.inner_size"] = config["mamba_expand"] * config["hidden_size"]
    recurrent_heads(config, fields, tensors)


def recurrent_heads(config, fields, tensors):
    attending = (f"blk.{layer}.attn_q.weight" in tensors for layer in range(config["num_hidden_layers"]))
    fields["attention.head_count_kv"] = [config["num_key_value_heads"] * attends for attends in attending]


CHANGES = {"lfm2": lfm2, "lfm2moe": lfm2, "mamba": mamba, "jamba": jamba, "bloom": bloom, "mpt": mpt}
CHANGES |= {
    "mistral3": mistral3,
    "gemma2": norms_plus_one,
    "gemma3": norms_plus_one,
    "gemma4": gemma4,
    "glm4moe": glm4moe,
    "deepseek2": deepseek2,
}
CHANGES |= dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), gated_delta)


def fuse(tensors, fused, *parts):
    """Joins tensors by row wherever a layer has them all, as the converter does for some models and on request."""
    for suffix in ("weight", "bias"):
        for layer in layers_with(tensors, f"{parts[0]}.{suffix}"):
            if all(f"{layer}{part}.{suffix}" in tensors for part in parts):
                joined = [tensors.pop(f"{layer}{part}.{suffix}") for part in parts]
                tensors[f"{layer}{fused}.{suffix}"] = torch.cat(joined, 1 if fused.endswith("_exps") else 0)


def write(file, architecture, fields, tensors, kind="F32"):
    """Matrices whose rows are whole blocks are written in `kind`."""
    writer, number = gguf.GGUFWriter(file, architecture), gguf.GGMLQuantizationType[kind]
    for name, value in fields.items():
        writer.add_key_value(f"{architecture}.{name}", value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values = tensor.contiguous().numpy()
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and name.endswith("weight") and "gate_inp" not in name:
            writer.add_tensor(name, gguf.quantize(values, number), raw_dtype=number)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
