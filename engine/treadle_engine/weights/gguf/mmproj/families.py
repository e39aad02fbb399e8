"""For each kind of projector, what llama.cpp's converter did to transformers' names, tensors and settings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle_engine.weights.gguf.mmproj import tensor_names
from treadle_engine.weights.gguf.transforms import TensorMapping
from treadle_types.errors import ModelError

Settings = dict[str, Any]


class MmprojHeader(NamedTuple):
    """An mmproj file's header. The keys of `fields` have lost their "clip." or "clip.vision."."""

    fields: Mapping[str, Any]
    tensors: Mapping[str, TensorMapping]
    shapes: Mapping[str, list[int]]  # of those

    @property
    def sizes(self) -> Settings:
        """Under the names that most vision configs have. The stored `feed_forward_length` is wrong for Qwen2-VL."""
        width = self.fields["embedding_length"]
        return {
            "hidden_size": width,
            "intermediate_size": math.prod(self.shapes["v.blk.0.ffn_up.weight"]) // width,
            "num_hidden_layers": self.fields["block_count"],
            "num_attention_heads": self.fields["attention.head_count"],
            "image_size": self.fields["image_size"],
            "patch_size": self.fields["patch_size"],
            "layer_norm_eps": self.fields["attention.layer_norm_epsilon"],
        }


@dataclass(frozen=True)
class MmprojFamily:
    """`tensors` maps stored names to transformers', without their endings, and with {} for a layer's number."""

    decoders: Mapping[str, str]  # from the `model_type` of a decoder that it can serve, to that of the two together
    tensors: Mapping[str, str]
    describe: Callable[
        [MmprojHeader], tuple[Settings, Settings]
    ]  # what it adds to the config, and its picture settings
    output: tuple[str, int] = ("mm.2.weight", 0)  # the tensor and axis that have the decoder's width
    paired_rope: bool = False  # the converter made rope's pairs neighbours
    changes: Mapping[str, str] = field(default_factory=dict)  # by the end of a stored name; see `source.UNDO`
    files: Mapping[str, Settings] = field(default_factory=dict)  # more of the checkpoint's JSON files


def _describe_gemma4(header: MmprojHeader) -> tuple[Settings, Settings]:
    fields, shapes, heads = header.fields, header.shapes, header.fields["attention.head_count"]
    vision = header.sizes | {"num_key_value_heads": heads, "head_dim": fields["embedding_length"] // heads}
    vision |= {"standardize": "v.std_bias" in shapes, "use_clipped_linears": "v.blk.0.attn_q.input_min" in shapes}
    vision["pooling_kernel_size"] = fields.get("projector.scale_factor", 3)
    vision["position_embedding_size"] = shapes["v.position_embd.weight"][1]
    if "mm.a.input_projection.weight" not in shapes:
        return {"vision_config": vision}, {}
    audio = {
        "hidden_size": fields["audio.embedding_length"],
        "num_hidden_layers": fields["audio.block_count"],
        "num_attention_heads": fields["audio.attention.head_count"],
        "subsampling_conv_channels": [shapes[f"a.conv1d.{i}.weight"][0] for i in (0, 1)],
        "conv_kernel_size": shapes["a.blk.0.conv_dw.weight"][-1],
        "output_proj_dims": shapes["a.pre_encode.out.weight"][0],
        "use_clipped_linears": "a.blk.0.attn_q.input_min" in shapes,
    }
    return {"vision_config": vision, "audio_config": audio}, {}


def _describe_gemma4_unified(header: MmprojHeader) -> tuple[Settings, Settings]:
    shapes, patch = header.shapes, header.fields["patch_size"]
    width, values = shapes["v.patch_embd.weight"]
    vision = {"patch_size": patch, "pooling_kernel_size": math.isqrt(values // 3) // patch, "mm_embed_dim": width}
    vision["mm_posemb_size"] = shapes["v.position_embd.weight"][1]
    if not (audio := shapes.get("mm.a.input_projection.weight")):
        return {"vision_config": vision}, {}
    config = {"vision_config": vision, "audio_config": {"audio_embed_dim": audio[1]}}
    return config, {"audio_samples_per_token": audio[1]}


def _describe_llava(header: MmprojHeader) -> tuple[Settings, Settings]:
    """The converter drops the layers after the last whose rows are used."""
    if "model.image_newline" in header.shapes:
        raise ModelError("it is LLaVA-NeXT's (1.6), which cuts a picture into tiles and is not supported")
    vision, is_clip = header.sizes, "v.class_embd" in header.shapes
    vision["model_type"] = "clip_vision_model" if is_clip else "siglip_vision_model"
    if header.fields.get("use_gelu"):  # or else the activation is the usual one for that encoder
        vision["hidden_act"] = "gelu"
    side, strategy = vision["image_size"], "default" if is_clip else "full"
    config: Settings = {"vision_config": vision, "vision_feature_select_strategy": strategy}
    config["vision_feature_layer"] = header.fields.get("feature_layer", -1)
    config["multimodal_projector_bias"] = "mm.0.bias" in header.shapes
    return config, {"size": {"shortest_edge": side} if is_clip else {"height": side, "width": side}}


def _describe_qwen2_audio(header: MmprojHeader) -> tuple[Settings, Settings]:
    audio = {
        "d_model": header.fields["audio.embedding_length"],
        "encoder_layers": header.fields["audio.block_count"],
        "encoder_attention_heads": header.fields["audio.attention.head_count"],
        "encoder_ffn_dim": header.shapes["a.blk.0.ffn_up.weight"][0],
        "num_mel_bins": header.fields["audio.num_mel_bins"],
        "max_source_positions": header.shapes["a.position_embd.weight"][0],
    }
    return {"audio_config": audio}, {}


def _describe_idefics3(header: MmprojHeader) -> tuple[Settings, Settings]:
    config = {"vision_config": header.sizes, "scale_factor": header.fields["projector.scale_factor"]}
    longest = header.fields.get("preproc_image_size", 4 * header.fields["image_size"])
    return config, {"size": {"longest_edge": longest}}


def _describe_gemma3(header: MmprojHeader) -> tuple[Settings, Settings]:
    side = header.fields["image_size"] // header.fields["patch_size"] // header.fields.get("projector.scale_factor", 4)
    return {"vision_config": header.sizes, "mm_tokens_per_image": side**2}, {}


def _describe_pixtral(header: MmprojHeader) -> tuple[Settings, Settings]:
    """Pixtral 12B is Mistral 3 without the patch merger."""
    merge = header.fields.get("spatial_merge_size", 2) if "mm.patch_merger.weight" in header.shapes else 1
    vision = header.sizes | {"hidden_act": "silu" if header.fields.get("use_silu") else "gelu"}
    config = {"vision_config": vision, "spatial_merge_size": merge}
    config["multimodal_projector_bias"] = "mm.1.bias" in header.shapes
    return config, {"size": {"longest_edge": vision["image_size"]}, "patch_size": merge * vision["patch_size"]}


def _qwen_sizes(header: MmprojHeader) -> Settings:
    sizes, merge = header.sizes, header.fields.get("spatial_merge_size", 2)
    names = {"depth": sizes["num_hidden_layers"], "num_heads": sizes["num_attention_heads"]}
    return sizes | names | {"spatial_merge_size": merge}


def _describe_qwen2(header: MmprojHeader) -> tuple[Settings, Settings]:
    """The header lacks the bounds on pixels and the tokens a second, so those are as Qwen publishes them."""
    vision = _qwen_sizes(header)
    vision |= {"embed_dim": vision["hidden_size"], "mlp_ratio": vision["intermediate_size"] / vision["hidden_size"]}
    if interval := header.fields.get("n_wa_pattern"):
        vision["fullatt_block_indexes"] = list(range(interval - 1, min(vision["depth"], 4096), interval))
        vision |= {"window_size": header.fields.get("window_size"), "tokens_per_second": 2}
    return {"vision_config": vision}, {"min_pixels": 3136, "max_pixels": 12845056}


def _describe_qwen3(header: MmprojHeader) -> tuple[Settings, Settings]:
    vision = _qwen_sizes(header) | {"num_position_embeddings": header.shapes["v.position_embd.weight"][0]}
    vision["deepstack_visual_indexes"] = deepstack_layers(header)
    return {"vision_config": vision}, {"min_pixels": 65536, "max_pixels": 16777216}


def deepstack_layers(header: MmprojHeader) -> list[int]:
    return sorted({int(name.split(".")[2]) for name in header.shapes if name.startswith("v.deepstack.")})


_MERGER_2, _FRAMES = ("ln_q", "mlp.0", "mlp.2"), {"patch_embd.weight": "a kernel for each frame"}
_GEMMA3 = {"input_projection.weight": "mm_input_projection_weight", "soft_emb_norm": "mm_soft_emb_norm"}

# By `clip.projector_type`.
FAMILIES = {
    "idefics3": MmprojFamily(
        {"llama": "idefics3"},
        tensor_names.siglip("model.vision_model") | {"mm.model.fc": "model.connector.modality_projection.proj"},
        _describe_idefics3,
        ("mm.model.fc.weight", 0),
    ),
    "gemma3": MmprojFamily(
        {"gemma3_text": "gemma3"},
        tensor_names.siglip("vision_tower") | tensor_names.under("mm", "multi_modal_projector", _GEMMA3),
        _describe_gemma3,
        ("mm.input_projection.weight", 1),
        changes={"soft_emb_norm.weight": "plus one"},
        # The converter drops <image_soft_token>. Any special token can hold a picture's places.
        files={"processor_config.json": {"image_token": "<pad>"}},
    ),
    "gemma4v": MmprojFamily(
        {"gemma4_text": "gemma4"},
        tensor_names.gemma4_vision() | tensor_names.gemma4_audio(),
        _describe_gemma4,
        ("mm.input_projection.weight", 0),
        changes={"patch_embd.weight": "channels first", "conv_dw.weight": "squeezed", "dim_scale.weight": "softplus"}
        | dict.fromkeys(("put_min", "put_max"), "a scalar as a vector"),
    ),
    "gemma4uv": MmprojFamily(
        {"gemma4_text": "gemma4_unified"},
        tensor_names.gemma4_unified(),
        _describe_gemma4_unified,
        ("mm.input_projection.weight", 0),
        changes=dict.fromkeys(("patch_embd.weight", "norm.1.weight", "norm.1.bias"), "flat, channels first")
        | {"position_embd.weight": "axes first"},
    ),
    "mlp": MmprojFamily(
        dict.fromkeys(("llama", "mixtral", "phi3", "qwen2", "qwen3", "gemma2", "granite"), "llava"),
        tensor_names.llava(),
        _describe_llava,
    ),
    "qwen2a": MmprojFamily(
        {"qwen2": "qwen2_audio"},
        tensor_names.qwen2_audio(),
        _describe_qwen2_audio,
        ("mm.a.fc.weight", 0),
        changes=dict.fromkeys(("conv1d.1.bias", "conv1d.2.bias"), "a vector as a column"),
    ),
    "pixtral": MmprojFamily(
        dict.fromkeys(("llama", "mistral", "ministral3"), "mistral3"),
        tensor_names.pixtral(),
        _describe_pixtral,
        paired_rope=True,
    ),
    "lightonocr": MmprojFamily({"qwen3": "lighton_ocr"}, tensor_names.pixtral(), _describe_pixtral, paired_rope=True),
    "qwen2vl_merger": MmprojFamily(
        dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), "qwen2_vl"),
        tensor_names.qwen({"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}, _MERGER_2),
        _describe_qwen2,
        changes=_FRAMES,
    ),
    "qwen2.5vl_merger": MmprojFamily(
        dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), "qwen2_5_vl"),
        tensor_names.qwen(tensor_names.GATED, _MERGER_2),
        _describe_qwen2,
        changes=_FRAMES,
    ),
    "qwen3vl_merger": MmprojFamily(
        {f"{kind}_text": kind for kind in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")},
        tensor_names.qwen(
            {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}, ("norm", "linear_fc1", "linear_fc2")
        ),
        _describe_qwen3,
        changes=_FRAMES,
        files={"video_preprocessor_config.json": {"min_pixels": 4096, "max_pixels": 25165824}},
    ),
}
