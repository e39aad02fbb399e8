"""From the names of each tower's tensors in an mmproj file to transformers'. See `MmprojFamily.tensors`."""

from collections.abc import Mapping

ATTENTION = {f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")}
GATED = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}


def under(stored: str, ours: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{stored}.{theirs}": f"{ours}.{name}" for theirs, name in names.items()}


def _vit(prefix: str, others: Mapping[str, str]) -> dict[str, str]:
    layer = ATTENTION | {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    outer = {"patch_embd": "embeddings.patch_embedding", "position_embd": "embeddings.position_embedding", **others}
    return under("v", prefix, outer | under("blk.{}", "encoder.layers.{}", layer))


def siglip(prefix: str) -> dict[str, str]:
    return _vit(prefix, {"post_ln": "post_layernorm"})


def llava() -> dict[str, str]:
    tower = _vit("vision_tower", {"class_embd": "embeddings.class_embedding", "pre_ln": "pre_layrnorm"})
    return tower | under("mm", "multi_modal_projector", {"0": "linear_1", "2": "linear_2"})


def qwen2_audio() -> dict[str, str]:
    layer = ATTENTION | {"ln1": "self_attn_layer_norm", "ln2": "final_layer_norm", "ffn_up": "fc1", "ffn_down": "fc2"}
    outer = {"conv1d.1": "conv1", "conv1d.2": "conv2", "position_embd": "embed_positions", "post_ln": "layer_norm"}
    tower = under("a", "audio_tower", outer | under("blk.{}", "layers.{}", layer))
    return tower | {"mm.a.fc": "multi_modal_projector.linear"}


def qwen(mlp: Mapping[str, str], merger: tuple[str, str, str]) -> dict[str, str]:
    """Tensors that get one name are joined."""
    layer = {f"attn_{part}": "attn.qkv" for part in ("q", "k", "v", "qkv")}
    layer |= {"attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2", **mlp}
    outer = {"patch_embd": "patch_embed.proj", "position_embd": "pos_embed", "post_ln": f"merger.{merger[0]}"}
    taps = under("deepstack.{}", "deepstack_merger_list.{}", dict(zip(("norm", "fc1", "fc2"), merger, strict=True)))
    projector = under("mm", "visual.merger", {"0": merger[1], "2": merger[2]})
    return under("v", "visual", outer | taps | under("blk.{}", "blocks.{}", layer)) | projector


def pixtral() -> dict[str, str]:
    layer = {f"attn_{part}": f"attention.{part[0]}_proj" for part in ("q", "k", "v", "out")}
    layer |= {f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")}
    layer |= {"ln1": "attention_norm", "ln2": "ffn_norm"}
    tower = {"patch_embd": "patch_conv", "pre_ln": "ln_pre", **under("blk.{}", "transformer.layers.{}", layer)}
    projector = {"input_norm": "norm", "patch_merger": "patch_merger.merging_layer", "1": "linear_1", "2": "linear_2"}
    return under("v", "vision_tower", tower) | under("mm", "multi_modal_projector", projector)


def _clipped(names: Mapping[str, str]) -> dict[str, str]:
    """Gemma 4's linear layers keep their weight in an inner module, and their bounds beside that."""
    return {**names, **{f"{theirs}.weight": f"{ours}.linear.weight" for theirs, ours in names.items()}}


def gemma4_vision() -> dict[str, str]:
    layer = _clipped({f"attn_{part}": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "out")} | GATED)
    layer |= {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
    layer |= {"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"}
    layer |= {"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"}
    tower = {"patch_embd": "patch_embedder.input_proj", "std_bias": "std_bias", "std_scale": "std_scale"}
    tower["position_embd.weight"] = "patch_embedder.position_embedding_table"
    names = under("v", "model.vision_tower", tower | under("blk.{}", "encoder.layers.{}", layer))
    return names | {"mm.input_projection": "model.embed_vision.embedding_projection"}


def gemma4_unified() -> dict[str, str]:
    norms = {"patch_norm.1": "patch_ln1", "patch_norm.2": "patch_ln2", "patch_norm.3": "pos_norm"}
    names = under("v", "model.vision_embedder", norms | {"patch_embd": "patch_dense"})
    return names | {
        "v.position_embd.weight": "model.vision_embedder.pos_embedding",
        "mm.input_projection": "model.embed_vision.embedding_projection",
        "mm.a.input_projection": "model.embed_audio.embedding_projection",
    }


def gemma4_audio() -> dict[str, str]:
    layer = _clipped({f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"} | {"attn_out": "self_attn.post"})
    layer |= {"attn_k_rel": "self_attn.relative_k_proj", "per_dim_scale.weight": "self_attn.per_dim_scale"}
    layer |= {"attn_pre_norm": "norm_pre_attn", "attn_post_norm": "norm_post_attn", "ln2": "norm_out"}
    layer |= _clipped({"conv_pw1": "lconv1d.linear_start", "conv_pw2": "lconv1d.linear_end"})
    layer |= {"conv_norm": "lconv1d.pre_layer_norm", "norm_conv": "lconv1d.conv_norm"}
    layer["conv_dw"] = "lconv1d.depthwise_conv1d"
    for end, ours in (("", "feed_forward1"), ("_1", "feed_forward2")):
        layer |= _clipped({f"ffn_up{end}": f"{ours}.ffw_layer_1", f"ffn_down{end}": f"{ours}.ffw_layer_2"})
        layer |= {f"ffn_norm{end}": f"{ours}.pre_layer_norm", f"ffn_post_norm{end}": f"{ours}.post_layer_norm"}
    first = "subsample_conv_projection"
    tower = {"input_projection": f"{first}.input_proj_linear", "pre_encode.out": "output_proj"}
    for i in (0, 1):
        tower |= {f"conv1d.{i}": f"{first}.layer{i}.conv", f"conv1d.{i}.norm": f"{first}.layer{i}.norm"}
    names = under("a", "model.audio_tower", tower | under("blk.{}", "layers.{}", layer))
    return names | {"mm.a.input_projection": "model.embed_audio.embedding_projection"}
