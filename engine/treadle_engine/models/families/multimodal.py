"""The families that see or hear. Their decoders are those of other families, perhaps with another rope."""

from dataclasses import replace
from typing import Any

from treadle_engine.models.config import Config
from treadle_engine.models.families import dense, hybrid, sparse
from treadle_engine.models.families.common import with_mixers
from treadle_engine.models.families.registry import Family, decoder_spec, family
from treadle_engine.models.rope import with_axes
from treadle_engine.models.spec import AttentionSpec, DecoderSpec


def nested(default: str, *, bidirectional: bool = False, unused: tuple[str, ...] = ()) -> Family:
    """A multimodal model, whose decoder is described by its `text_config`, or in older files by the config itself."""

    def spec_of(config: Config) -> DecoderSpec:
        text = config.section("text_config").values
        kind = str(text.get("model_type", default))
        kind = default if kind == config.get("model_type") else kind
        spec = decoder_spec(Config({**(text or config.values), "model_type": kind}))
        tied = spec.tied or config.flag("tie_word_embeddings")
        return replace(spec, tied=tied, bidirectional_media=bidirectional, unused=spec.unused + unused)

    return spec_of


def multimodal_rope(plain: Family, theta: float, sections: list[int], interleaved: bool = True) -> Family:
    """The family `plain`, with rope over time, height and width (M-RoPE)."""

    def spec_of(config: Config) -> DecoderSpec:
        spec = plain(Config({"rope_theta": theta, **config.values}))
        ropes = [layer.mixer.rope for layer in spec.layers if isinstance(layer.mixer, AttentionSpec)]
        return (
            with_mixers(spec, rope=with_axes(ropes[0], config, sections, interleaved)) if ropes and ropes[0] else spec
        )

    return spec_of


_GEMMA4_TOWERS = ("model.vision_", "model.audio_", "model.embed_vision.", "model.embed_audio.")


@family("gemma4")
@family("gemma4_unified")
def _gemma4(config: Config) -> DecoderSpec:
    """The larger models see a picture in both directions."""
    kind, text = f"{config.get('model_type')}_text", config.section("text_config").values
    bidirectional = text.get("use_bidirectional_attention", "vision" if "unified" in kind else None) == "vision"
    return nested(kind, bidirectional=bidirectional, unused=_GEMMA4_TOWERS)(config)


def _register_qwen_vl(model_type: str, text: Family, **defaults: Any) -> None:
    family(f"{model_type}_text", dense.QWEN, **defaults)(text)
    family(model_type)(nested(f"{model_type}_text"))


_QWEN2_VL = multimodal_rope(dense.qwen2, 1e6, [16, 24, 24], interleaved=False)
_register_qwen_vl("qwen2_vl", _QWEN2_VL, rms_norm_eps=1e-5)
_register_qwen_vl("qwen2_5_vl", _QWEN2_VL, rms_norm_eps=1e-5)
_register_qwen_vl("qwen3_vl", multimodal_rope(dense.qwen3, 5e5, [24, 20, 20]), max_position_embeddings=128000)
_QWEN3_VL_MOE = multimodal_rope(sparse.qwen3_vl_moe, 5e5, [24, 20, 20])
_register_qwen_vl("qwen3_vl_moe", _QWEN3_VL_MOE, max_position_embeddings=128000, num_experts_per_tok=4)
_register_qwen_vl("qwen3_5", multimodal_rope(hybrid.qwen3_5, 1e4, [11, 11, 10]))
_register_qwen_vl("qwen3_5_moe", multimodal_rope(hybrid.qwen3_5_moe, 1e4, [11, 11, 10]), num_experts_per_tok=8)
family("idefics3")(nested("llama"))
family("smolvlm")(nested("llama"))
family("llava")(nested("llama"))
family("mistral3")(nested("mistral"))
family("lighton_ocr")(nested("qwen3"))
family("qwen2_audio")(nested("qwen2"))
family("gemma3")(nested("gemma3_text", bidirectional=True))
