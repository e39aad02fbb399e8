"""Granite 4 in GGUF, laid out as llama.cpp's converter does it, against transformers."""

import gguf
import pytest
import torch

from tests.engine.models.test_families import GRANITE, MAMBA, TOKENS, load, our_logprobs, their_logprobs
from tests.tiny import tiny_checkpoint
from treadle_types.errors import ModelError

SIZES = MAMBA | {"intermediate_size": 32, "shared_intermediate_size": 64, "mamba_n_groups": 2, "num_experts_per_tok": 2}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
NO_MAMBA = {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"}


def converted(name, weight, config):
    """A module's parameter as the file has it, by its name within a layer."""
    shared = "_shexp" if config.num_local_experts else ""
    if name.endswith(("input_linear.weight", "gate_up_proj")):
        gate, up = weight.chunk(2, -2)
        kind = shared if "shared" in name else "_exps"
        return {f"ffn_gate{kind}.weight": gate, f"ffn_up{kind}.weight": up}
    if name.endswith(("output_linear.weight", "down_proj")):
        return {f"ffn_down{shared if 'shared' in name else '_exps'}.weight": weight}
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        weight = weight.view(-1, 2, 12, 96).transpose(1, 2).reshape(weight.shape)
    if "router" in name:
        return {"ffn_gate_inp.weight": weight}
    match name.removeprefix("mamba."):
        case "A_log":
            return {"ssm_a": -weight.exp()[:, None]}
        case "D":
            return {"ssm_d": weight[:, None]}
        case "dt_bias":
            return {"ssm_dt.bias": weight}
        case "norm.weight":
            return {"ssm_norm.weight": weight.view(2, -1)}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_HYBRID, 1)
    return {names.get_name(f"model.layers.0.{name}", (".weight", ".bias")).removeprefix("blk.0."): weight.squeeze()}


def write(file, model, architecture, **changes):
    config, writer = model.config, gguf.GGUFWriter(file, architecture)
    fields = {
        "block_count": 4,
        "context_length": 512,
        "embedding_length": 96,
        "feed_forward_length": 32,
        "expert_shared_feed_forward_length": 64,
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "head_count": 4,
        "head_count_kv": [0 if layer.mamba else 2 for layer in model.model.layers],
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": 1e4,
        "rope_scaling_finetuned": config.position_embedding_type == "rope",
        "attention_scale": GRANITE["attention_multiplier"],
        "embedding_scale": GRANITE["embedding_multiplier"],
        "residual_scale": GRANITE["residual_multiplier"],
        "logit_scale": GRANITE["logits_scaling"],
        "ssm_conv_kernel": 4,
        "ssm_state_size": 10,
        "ssm_group_count": 2,
        "ssm_inner_size": 192,
        "ssm_time_step_rank": 8,
    }
    for key, value in (fields | changes).items():
        getattr(writer, f"add_{key}")(value)
    outer = {"token_embd": model.model.embed_tokens, "output_norm": model.model.norm, "output": model.lm_head}
    tensors = {f"{name}.weight": module.weight.data for name, module in outer.items()}
    for index, layer in enumerate(model.model.layers):
        for name, weight in layer.state_dict().items():
            tensors |= {f"blk.{index}.{key}": one for key, one in converted(name, weight, config).items()}
    for name, tensor in tensors.items():
        if name.endswith(("ssm_in.weight", "ssm_out.weight", "_shexp.weight")):
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, data := gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
            tensor.copy_(torch.from_numpy(gguf.dequantize(data, kind)))  # a view of the model's weight
        else:
            writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("granitehybrid", {"num_local_experts": 5}), ("granitehybrid", DENSE), ("granite", DENSE | NO_MAMBA)],
    ids=["h-tiny", "h-micro", "micro"],
)
def test_granite4_matches_transformers(tmp_path, architecture, config):
    theirs = tiny_checkpoint(tmp_path, "granitemoehybrid", **SIZES | config)
    file = write(tmp_path / "model.gguf", theirs, architecture)
    assert (our_logprobs(load(file, dtype="float32"), TOKENS) - their_logprobs(theirs, TOKENS)).abs().max() < 1e-3


def test_layers_that_differ_in_their_key_heads_are_refused_by_name(tmp_path):
    theirs = tiny_checkpoint(tmp_path, "granitemoehybrid", **SIZES | DENSE | NO_MAMBA)
    with pytest.raises(ModelError, match="differ in head_count_kv"):
        load(write(tmp_path / "model.gguf", theirs, "granite", head_count_kv=[2, 2, 4, 2]))
