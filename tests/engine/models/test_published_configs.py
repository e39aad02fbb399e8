"""The configs of much-used checkpoints, as published but for their sizes, load and generate as in transformers.

`published_configs.json` has each one's config.json under its name on the hub, less the keys that only training reads.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.driving import ask, load
from tests.tiny import randomize_vectors
from treadle_types.errors import ModelError

CONFIGS = json.loads(Path(__file__).with_name("published_configs.json").read_text())
ON_FALLBACK = {"nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"}
REFUSED = [name for name in CONFIGS if name.startswith("mlx-community/")]
VOCABULARY, FIRST_SPECIAL, LAYERS, FP8_SCALE = 300, 250, 6, 2.0**-8
LARGEST = {
    key: size
    for size, keys in {
        1: "num_global_key_value_heads linear_num_key_heads n_groups",
        2: "num_attention_heads num_heads linear_num_value_heads depth attn_layer_offset",
        LAYERS: "num_hidden_layers",
        8: "mamba_n_heads mamba_num_heads",
        16: "num_experts num_local_experts n_routed_experts block_multiple_of mamba_chunk_size chunk_size",
        20: "sliding_window",
        32: "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank",
        64: "intermediate_size block_ff_dim moe_shared_expert_intermediate_size position_embedding_size",
        224: "image_size",
        VOCABULARY: "vocab_size vocab_size_per_layer_input",
    }.items()
    for key in keys.split()
}


def shrunk(config):
    """Fewer layers, heads, experts and tokens. A head keeps its size, which the settings of rope depend on."""
    small = {key: shrunk_value(key, value) for key, value in config.items()}
    heads = config.get("num_attention_heads", config.get("num_heads"))
    if "hidden_size" in config:
        sets_head_size = heads and not {"head_dim", "kv_lora_rank"} & config.keys()
        small["hidden_size"] = 2 * config["hidden_size"] // heads if sets_head_size else 64
    if "num_key_value_heads" in config:
        small["num_key_value_heads"] = 2 if config["num_key_value_heads"] == heads else 1
    if "expand" in config:
        small["intermediate_size"] = config["expand"] * small["hidden_size"]
    if "text_config" in config:
        small["text_config"] = {"vocab_size": VOCABULARY} | small["text_config"]
    if "out_hidden_size" in config.get("vision_config", {}):
        small["vision_config"]["out_hidden_size"] = small["text_config"]["hidden_size"]
    return small


def shrunk_value(key, value):
    if key in ("text_config", "vision_config"):
        return shrunk(value)
    if key in ("layer_types", "no_rope_layers", "hybrid_override_pattern"):
        return value[:LAYERS]
    if key.endswith("_indexes"):  # of a tower's layers
        return list(range(min(len(value), LARGEST["depth"])))
    if isinstance(value, list):
        return [shrunk_value(key, one) for one in value]
    if value and key.endswith(("_token_id", "_token_index")) and value >= FIRST_SPECIAL:
        return FIRST_SPECIAL + value % (VOCABULARY - FIRST_SPECIAL)
    return min(value, LARGEST[key]) if value and key in LARGEST else value


def save(folder, config):
    """Random weights from transformers, beside `config` itself and not the one that transformers would write."""
    import transformers

    plain = json.loads(json.dumps({key: config[key] for key in config.keys() - {"quantization_config", "auto_map"}}))
    kind = plain.pop("model_type").replace("kimi_k2", "deepseek_v3")  # its own code is a copy of DeepSeek's
    theirs = transformers.AutoConfig.for_model(kind, **plain)
    theirs.get_text_config().initializer_range = 0.08
    auto = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = randomize_vectors(auto.from_config(theirs).float())
    if is_fp8 := (quantization := config.get("quantization_config", {})).get("quant_method") == "fp8":
        for weight in (weight.data for weight in model.parameters() if weight.ndim > 1):
            weight.copy_(fp8_codes(weight).float() * FP8_SCALE)
    model.save_pretrained(folder)
    if is_fp8:
        store_in_fp8(folder / "model.safetensors", quantization["weight_block_size"])
    (folder / "config.json").write_text(json.dumps(config))
    return model


def fp8_codes(weight):
    return (weight / FP8_SCALE).to(torch.float8_e4m3fn)


def store_in_fp8(file, block):
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in [name for name in weights if name.endswith("_proj.weight") and "vision" not in name]:
        grid = [-(-size // side) for size, side in zip(weights[name].shape, block, strict=True)] if block else []
        weights |= {name: fp8_codes(weights[name]), f"{name}_scale_inv": torch.full(grid, FP8_SCALE)}
    save_file(weights, file)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_generates_as_in_transformers(tmp_path, name):
    """One that is refused is taken without its quantization, as the refusal advises."""
    config = shrunk(CONFIGS[name])
    if name in REFUSED:
        config = {key: value for key, value in config.items() if not key.startswith("quantization")}
    theirs, prompt = save(tmp_path, config), list(range(100, 130))
    with load(tmp_path, kv_cache_size=1 << 24, step_tokens=64, max_sequences=2) as engine:
        assert engine.fallback == (name in ON_FALLBACK)
        options = {"logit_bias": dict.fromkeys([10, *range(FIRST_SPECIAL, VOCABULARY)], -100.0), "ignore_eos": True}
        answer = ask(engine, prompt, max_tokens=4, logprobs=0, prompt_logprobs=True, **options)
    tokens = torch.tensor([prompt + answer.token_ids])
    with torch.no_grad():
        expected = theirs(tokens[:, :-1]).logits[0].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
    ours = [*answer.last.prompt_logprobs, *(entry.logprob for entry in answer.logprobs)]
    assert len(answer.token_ids) == 4 and ours == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("name", REFUSED)
def test_an_mlx_checkpoint_is_refused_before_its_weights_are_needed(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    with pytest.raises(ModelError, match="quantized with mlx are not supported"):
        load(tmp_path)
