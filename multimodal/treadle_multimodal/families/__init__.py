"""Each model family's preprocessor, held to transformers' processor by tests."""

from treadle_multimodal.families.gemma3 import Gemma3
from treadle_multimodal.families.gemma4 import Gemma4, Gemma4Unified
from treadle_multimodal.families.idefics3 import Idefics3
from treadle_multimodal.families.llava import Llava
from treadle_multimodal.families.pixtral import Pixtral
from treadle_multimodal.families.qwen2_audio import Qwen2Audio
from treadle_multimodal.families.qwen_vl import Qwen2Vl, Qwen3Vl
from treadle_multimodal.families.smolvlm import SmolVlm
from treadle_multimodal.preprocess import Preprocessor, ReadJson
from treadle_types.errors import ModelError

# By config.json's model_type.
PREPROCESSORS: dict[str, type[Preprocessor]] = {
    "idefics3": Idefics3,
    "smolvlm": SmolVlm,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), Qwen2Vl),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3Vl),
    "gemma3": Gemma3,
    **dict.fromkeys(("mistral3", "lighton_ocr"), Pixtral),
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "llava": Llava,
    "qwen2_audio": Qwen2Audio,
}


def preprocessor_for(read_json: ReadJson) -> Preprocessor | None:
    """Builds the preprocessor for a checkpoint's `model_type`. Returns None for a model that takes only text."""
    if (family := PREPROCESSORS.get(str(read_json("config.json").get("model_type")))) is None:
        return None
    try:
        return family(read_json)
    except (AttributeError, TypeError, ValueError, ArithmeticError) as error:
        raise ModelError(f"the checkpoint's media settings are unusable: {error}") from error
