"""From a GGUF header to the config.json that transformers would have. Each architecture is a function."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from treadle_engine.weights.gguf.architectures import dense, encoders, hybrid, pooling, sparse, t5
from treadle_engine.weights.gguf.architectures.common import Architecture, Config, ModelHeader, common
from treadle_engine.weights.gguf.transforms import TensorMapping
from treadle_types.errors import ModelError

# By llama.cpp's names.
ARCHITECTURES: dict[str, Architecture] = {
    "llama": dense.llama,
    "mistral3": dense.mistral3,
    "olmo2": dense.olmo2,
    "bloom": dense.bloom,
    "mpt": dense.mpt,
    "gemma2": partial(dense.gemma, model_type="gemma2"),
    "gemma3": partial(dense.gemma, model_type="gemma3_text"),
    "gemma4": dense.gemma4,
    **{name: partial(common, model_type=name) for name in ("smollm3", "phi3", "qwen2", "qwen3")},
    "qwen2vl": partial(common, model_type="qwen2_vl_text"),  # also Qwen2.5-VL, whose decoder is the same
    "qwen3vl": partial(common, model_type="qwen3_vl_text"),
    "qwen2moe": sparse.qwen2_moe,
    "qwen3moe": partial(sparse.qwen_moe, model_type="qwen3_moe"),
    "qwen3vlmoe": partial(sparse.qwen_moe, model_type="qwen3_vl_moe_text"),
    "gpt-oss": sparse.gpt_oss,
    "glm4moe": sparse.glm4_moe,
    "deepseek2": sparse.deepseek2,
    "qwen3next": partial(hybrid.gated_delta, model_type="qwen3_next"),
    "qwen35": partial(hybrid.gated_delta, model_type="qwen3_5_text"),
    "qwen35moe": partial(hybrid.gated_delta, model_type="qwen3_5_moe_text"),
    **{name: partial(hybrid.granite, model_type=name) for name in ("granite", "granitemoe")},
    "granitehybrid": hybrid.granite4,
    "lfm2": partial(hybrid.lfm2, model_type="lfm2"),
    "lfm2moe": partial(hybrid.lfm2, model_type="lfm2_moe"),
    "mamba": hybrid.mamba,
    "jamba": hybrid.jamba,
    "bert": encoders.bert,
    "modern-bert": encoders.modernbert,
    "t5": t5.t5,
    "t5encoder": t5.t5_encoder,
}
# Families that load from safetensors, and for which llama.cpp has no architecture.
WITHOUT_GGUF = {"bart": "BART", "mpnet": "MPNet", "whisper": "Whisper"}


def model_config(
    fields: Mapping[str, Any], tensors: Mapping[str, TensorMapping], factors: Mapping[str, list[float]]
) -> Config:
    """The config of the model in this header. `factors` has the values of the tensors that scale rope."""
    architecture = str(fields.get("general.architecture"))
    if family := WITHOUT_GGUF.get(architecture):
        raise ModelError(
            f"llama.cpp has no GGUF format for {family}, so this file is another program's. "
            "Use the safetensors checkpoint that it was converted from"
        )
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"GGUF files of {architecture!r:.40} are not supported; those of {', '.join(ARCHITECTURES)} are. "
            "Use the safetensors checkpoint that it was converted from"
        )
    model_fields = {name.removeprefix(f"{architecture}."): value for name, value in fields.items()}
    header, is_decoder = ModelHeader(model_fields, tensors, factors), architecture not in pooling.ENCODERS
    if is_decoder and not model_fields.get("attention.causal", True):
        raise ModelError("GGUF decoders with bidirectional attention are not supported")
    config = ARCHITECTURES[architecture](header)
    if is_decoder and model_fields.get("pooling_type") == pooling.RANK:
        pooling.check_decoder_reranker(header)
        config["reranks"] = True
    return config
