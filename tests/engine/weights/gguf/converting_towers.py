"""Writes a vision checkpoint as a GGUF model and its mmproj file, with the changes of llama.cpp's converter."""

import json
import re

import gguf
import torch
from safetensors.torch import load_file, save_file

from tests.engine.weights.gguf.converting import converted

TOWER = re.compile(r"vision|visual|audio|connector|multi_modal_projector")
# A field after "clip.vision.", and the keys of the configs that it may come from.
FIELDS = {
    "image_size": "image_size",
    "patch_size": "patch_size",
    "embedding_length": "hidden_size embed_dim",
    "block_count": "num_hidden_layers depth",
    "attention.head_count": "num_attention_heads num_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "projector.scale_factor": "scale_factor pooling_kernel_size",
    "spatial_merge_size": "spatial_merge_size",
    "window_size": "window_size",
}
RENAMED = {
    r"^model\.visual": "visual",
    r"^model\.vision_tower\.encoder\.": "vision_model.model.",
    r"^model\.audio_tower": "conformer",
    r"^model\.vision_encoder": "vision_tower",
    r"^model\.vision_projection": "multi_modal_projector",
    r"^vision_tower\.(?=embeddings|encoder|post_)": "vision_tower.vision_model.",
    r"\.linear\.weight$|_weight$": ".weight",
    r"(per_dim_scale|position_embedding_table)$": r"\1.weight",
    r"^visual\.merger\.norm": "visual.merger.ln_q",
    r"^visual\.merger\.linear_fc(\d)": lambda found: f"visual.merger.mlp.{2 * int(found[1]) - 2}",
}
ENDINGS = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")


def write(file, architecture, fields, tensors, kind="F32"):
    """Matrices whose rows are whole blocks are written in `kind`."""
    writer, number = gguf.GGUFWriter(file, architecture), gguf.GGMLQuantizationType[kind]
    for name, value in fields.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values = tensor.float().contiguous().numpy()
        if tensor.ndim == 2 and tensor.shape[-1] % 32 == 0:
            writer.add_tensor(name, gguf.quantize(values, number), raw_dtype=number)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def paired(tensor, size):
    return tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


def decoder(folder, architecture, tokenizer, template):
    """The fields and tensors of the model's own file."""
    config = json.loads((folder / "config.json").read_text())["text_config"]
    (text := folder / "decoder").mkdir()
    (text / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    own = {name.replace("text_model.", ""): one.clone() for name, one in weights.items() if not TOWER.search(name)}
    save_file(own, text / "model.safetensors")
    fields, tensors = converted(text, architecture)
    for name, tensor in tensors.items():
        if architecture == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            tensors[name] = paired(tensor, config["head_dim"])
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    if not (merges := json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]):
        tokens, merges = [*tokens, "~~"], [("~", "~")]  # GGUF has no empty lists
    vocabulary = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": [{"<|pad|>": "<pad>", "<image_soft_token>": "<unused>"}.get(token, token) for token in tokens],
        "token_type": [3 if number in tokenizer.added_tokens_decoder else 1 for number in range(len(tokens))],
        "eos_token_id": tokenizer.eos_token_id,
    }
    vocabulary["merges"] = [" ".join(pair) for pair in merges]
    fields = {f"{architecture}.{name}": value for name, value in fields.items()}
    fields |= {f"tokenizer.ggml.{name}": value for name, value in vocabulary.items()}
    return fields | {"tokenizer.chat_template": template}, tensors


def tower(folder, projector, images):
    """The fields and tensors of the mmproj file. `images` is transformers' image processor."""
    config = json.loads((folder / "config.json").read_text())
    vision = {"image_size": 560, "layer_norm_eps": 1e-6} | config | config["vision_config"]
    own = {field: vision[key] for field, keys in FIELDS.items() for key in keys.split() if key in vision}
    own |= {key: [float(one) for one in getattr(images, key)] for key in ("image_mean", "image_std")}
    if projector == "idefics3":
        own["preproc_image_size"] = images.size["longest_edge"]
    elif projector == "gemma3":
        own["projector.scale_factor"] = (
            own["image_size"] // own["patch_size"] // int(config["mm_tokens_per_image"] ** 0.5)
        )
    elif projector == "qwen2.5vl_merger":
        own["n_wa_pattern"] = vision["fullatt_block_indexes"][0] + 1
    fields = {f"clip.vision.{name}": value for name, value in own.items()}
    fields |= {"clip.projector_type": projector, "clip.use_silu": vision.get("hidden_act") == "silu"}
    if audio := config.get("audio_config"):
        sizes = ("embedding_length", "block_count", "attention.head_count")
        fields |= {f"clip.audio.{field}": audio[FIELDS[field].split()[0]] for field in sizes}
        fields |= {
            "clip.vision.projector_type": fields.pop("clip.projector_type"),
            "clip.audio.projector_type": "gemma4a",
        }
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 128), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if TOWER.search(name) and "vision_model.head." not in name and not name.startswith("vision_tower.head."):
            for pattern, replacement in RENAMED.items():
                name = re.sub(pattern, replacement, name)
            tensors |= {names.get_name(one, ENDINGS) or one: values for one, values in changed(name, tensor, vision)}
    if projector == "pixtral":
        tensors["v.token_embd.img_break"] = torch.zeros(config["text_config"]["hidden_size"])
    return fields, tensors


def changed(name, tensor, vision):
    """The tensors that the converter makes of one."""
    if tap := re.fullmatch(r"visual\.deepstack_merger_list\.(\d+)\.(?:linear_)?(.+)", name):
        return [(f"v.deepstack.{vision['deepstack_visual_indexes'][int(tap[1])]}.{tap[2]}", tensor)]
    if ".qkv." in name and "deepstack_visual_indexes" not in vision:
        return [(name.replace("qkv", part), rows) for part, rows in zip("qkv", tensor.chunk(3), strict=True)]
    if tensor.ndim == 5:
        return [("v.patch_embd.weight", tensor[:, :, 0]), ("v.patch_embd.weight.1", tensor[:, :, 1])]
    if name.endswith(("attention.q_proj.weight", "attention.k_proj.weight")):
        tensor = paired(tensor, vision["head_dim"])
    elif "soft_emb_norm" in name:
        tensor = tensor + 1
    elif "patch_embedder.input_proj" in name:
        tensor = tensor.unflatten(1, (vision["patch_size"], -1, 3)).permute(0, 3, 1, 2)
    elif "per_dim_scale" in name:
        tensor = torch.nn.functional.softplus(tensor)
    elif "depthwise_conv1d" in name:
        tensor = tensor[:, 0]
    return [(name, torch.atleast_1d(tensor))]
