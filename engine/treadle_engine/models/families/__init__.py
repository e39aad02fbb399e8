"""The registry of decoder families, each written as its differences from Llama.

To add one, write a function from a `Config` to a `DecoderSpec` (see `dense.py`), and list it in `FAMILIES` under its
`model_type`. Keys that its config may leave out go in `defaults.py`.
"""

from collections.abc import Callable
from dataclasses import replace

from treadle_engine import plugins
from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.families import alibi, dense, gemma, hybrid, lfm2, mamba, phi3_small, sparse
from treadle_engine.models.families.common import with_mixers
from treadle_engine.models.families.defaults import DEFAULTS
from treadle_engine.models.rope import with_axes
from treadle_engine.models.spec import AttentionSpec, DecoderSpec

Family = Callable[[Config], DecoderSpec]


def nested(default: str, *, bidirectional: bool = False, unused: tuple[str, ...] = ()) -> Family:
    """A multimodal model, whose decoder is described by its `text_config`, or in older files by the config itself."""

    def family(config: Config) -> DecoderSpec:
        text = config.section("text_config").values
        kind = str(text.get("model_type", default))
        kind = default if kind == config.get("model_type") else kind
        spec = decoder_spec(Config({**(text or config.values), "model_type": kind}))
        tied = spec.tied or config.flag("tie_word_embeddings")
        return replace(spec, tied=tied, bidirectional_media=bidirectional, unused=spec.unused + unused)

    return family


def multimodal_rope(plain: Family, theta: float, sections: list[int], interleaved: bool = True) -> Family:
    """The family `plain`, with rope over time, height and width (M-RoPE)."""

    def family(config: Config) -> DecoderSpec:
        spec = plain(Config({"rope_theta": theta, **config.values}))
        ropes = [layer.mixer.rope for layer in spec.layers if isinstance(layer.mixer, AttentionSpec)]
        return (
            with_mixers(spec, rope=with_axes(ropes[0], config, sections, interleaved)) if ropes and ropes[0] else spec
        )

    return family


_GEMMA4_TOWERS = ("model.vision_", "model.audio_", "model.embed_vision.", "model.embed_audio.")


def _gemma4(config: Config) -> DecoderSpec:
    """The larger models see a picture in both directions."""
    kind, text = f"{config.get('model_type')}_text", config.section("text_config").values
    bidirectional = text.get("use_bidirectional_attention", "vision" if "unified" in kind else None) == "vision"
    return nested(kind, bidirectional=bidirectional, unused=_GEMMA4_TOWERS)(config)


FAMILIES: dict[str, Family] = {
    "llama": dense.llama,
    "mistral": dense.mistral,
    "ministral3": dense.ministral3,
    "olmo2": dense.olmo2,
    "olmo3": dense.olmo3,
    "qwen2": dense.qwen2,
    "qwen3": dense.qwen3,
    "smollm3": dense.smollm3,
    "granite": dense.granite,
    "phi3": dense.phi3,
    "phi3small": phi3_small.phi3_small,
    "bloom": alibi.bloom,
    "mpt": alibi.mpt,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4,
    "granitemoe": sparse.granite_moe,
    "mixtral": sparse.mixtral,
    "qwen2_moe": sparse.qwen2_moe,
    "qwen3_moe": sparse.qwen3_moe,
    "glm4_moe": sparse.glm4_moe,
    "glm4_moe_lite": sparse.glm4_moe_lite,
    "gpt_oss": sparse.gpt_oss,
    "deepseek_v2": sparse.deepseek_v2,
    "deepseek_v3": sparse.deepseek_v3,
    "kimi_k2": sparse.deepseek_v3,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "mamba": mamba.mamba,
    "jamba": mamba.jamba,
    "granitemoehybrid": hybrid.granite_hybrid,
    "qwen3_next": hybrid.qwen3_next,
    "qwen2_vl_text": multimodal_rope(dense.qwen2, 1e6, [16, 24, 24], interleaved=False),
    "qwen2_5_vl_text": multimodal_rope(dense.qwen2, 1e6, [16, 24, 24], interleaved=False),
    "qwen3_vl_text": multimodal_rope(dense.qwen3, 5e5, [24, 20, 20]),
    "qwen3_vl_moe_text": multimodal_rope(sparse.qwen3_vl_moe, 5e5, [24, 20, 20]),
    "qwen3_5_text": multimodal_rope(hybrid.qwen3_5, 1e4, [11, 11, 10]),
    "qwen3_5_moe_text": multimodal_rope(hybrid.qwen3_5_moe, 1e4, [11, 11, 10]),
    **{
        kind: nested(f"{kind}_text")
        for kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    },
    "idefics3": nested("llama"),
    "smolvlm": nested("llama"),
    "llava": nested("llama"),
    "mistral3": nested("mistral"),
    "lighton_ocr": nested("qwen3"),
    "qwen2_audio": nested("qwen2"),
    "gemma3": nested("gemma3_text", bidirectional=True),
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4,
}


def decoder_spec(config: Config) -> DecoderSpec:
    """The spec of the family that `model_type` names, built in or from a plug-in. Raises `Unsupported` if none."""
    kind = str(config.get("model_type"))
    family = FAMILIES.get(kind) or plugins.find("models", kind)
    if family is None:
        raise Unsupported(f"model type {kind!r:.60} is not supported by Treadle's own decoder")
    return family(Config({**DEFAULTS.get(kind, {}), **config.values}))
