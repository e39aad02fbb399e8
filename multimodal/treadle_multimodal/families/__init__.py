"""Each model family's preprocessor, held to transformers' processor by tests."""

import importlib

from treadle_multimodal.preprocess import Preprocessor, ReadJson

_QWEN_2 = (f"{__name__}.qwen_vl", "Qwen2Vl")
_QWEN_3 = (f"{__name__}.qwen_vl", "Qwen3Vl")

# config.json's model_type: the module and the class, which is built from a `ReadJson`.
PREPROCESSORS = {
    "idefics3": (f"{__name__}.idefics3", "Idefics3"),
    "smolvlm": (f"{__name__}.smolvlm", "SmolVlm"),
    "qwen2_vl": _QWEN_2,
    "qwen2_5_vl": _QWEN_2,
    "qwen3_vl": _QWEN_3,
    "qwen3_vl_moe": _QWEN_3,
    "qwen3_5": _QWEN_3,
    "qwen3_5_moe": _QWEN_3,
    "gemma3": (f"{__name__}.gemma3", "Gemma3"),
    **dict.fromkeys(("mistral3", "lighton_ocr"), (f"{__name__}.pixtral", "Pixtral")),
    "gemma4": (f"{__name__}.gemma4", "Gemma4"),
    "gemma4_unified": (f"{__name__}.gemma4", "Gemma4Unified"),
    "llava": (f"{__name__}.llava", "Llava"),
    "qwen2_audio": (f"{__name__}.qwen2_audio", "Qwen2Audio"),
}


def preprocessor_for(read_json: ReadJson) -> Preprocessor | None:
    """Builds the preprocessor for a checkpoint's `model_type`. Returns None for a model that takes only text."""
    if (entry := PREPROCESSORS.get(str(read_json("config.json").get("model_type")))) is None:
        return None
    preprocessor: Preprocessor = getattr(importlib.import_module(entry[0]), entry[1])(read_json)
    return preprocessor
