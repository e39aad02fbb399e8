"""The sentence-transformers files that say how a GGUF model's states become an embedding or a reranker's score."""

import re
from collections.abc import Mapping
from typing import Any

from treadle_engine.weights.gguf.architectures.common import Config, ModelHeader
from treadle_types.errors import ModelError

POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by llama.cpp's numbers
RANK = 4  # the pooling type of a reranker
ENCODERS = ("bert", "modern-bert", "t5encoder")
RERANK_TEMPLATE = "tokenizer.chat_template.rerank"  # not Jinja, but text with {query} and {document} in it
# That template's `pieces` are text and the names of roles by turns.
FILL_PIECES = (
    "{% for piece in pieces %}{% if loop.index is odd %}{{ piece }}{% else %}"
    "{% for message in messages if message.role == piece %}{{ message.content }}{% endfor %}"
    "{% endif %}{% endfor %}"
)


def check_decoder_reranker(header: ModelHeader) -> None:
    """Its `cls.output` must be the rows of its language model's head for "yes" and "no", as Qwen3-Reranker's is."""
    head = header.tensors.get("cls.output.weight")
    if not head or head.shape[:-1] != [2] or header.fields.get("classifier.output_labels") != ["yes", "no"]:
        raise ModelError('a GGUF decoder can rerank only by "yes" and "no"; use the safetensors checkpoint')
    if not all(name in header.fields.get(RERANK_TEMPLATE, "") for name in ("{query}", "{document}")):
        raise ModelError("this GGUF file of a reranker lacks its rerank template; use the safetensors checkpoint")


def pooling_files(fields: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Nothing for a classifier or a model that generates. Vectors get unit length, as they do in llama.cpp."""
    architecture = fields["general.architecture"]
    kind = fields.get(f"{architecture}.pooling_type", 0)
    if "id2label" in config:
        return {}
    if kind == RANK:
        pieces = re.split(r"\{(query|document)\}", fields[RERANK_TEMPLATE])
        return {
            "modules.json": _modules(LogitScore="score"),
            "score/config.json": {"true_token_id": 0, "false_token_id": 1},
            "chat_template.json": {"chat_template": FILL_PIECES},
            "sentence_bert_config.json": {
                "modality_config": {"message": {"format": "flat"}},
                "processing_kwargs": {"chat_template": {"pieces": pieces}},
            },
        }
    if mode := POOLING_MODES.get(kind, "mean" if architecture in ENCODERS else None):
        return {
            "modules.json": _modules(Pooling="pooling", Normalize="normalize"),
            "pooling/config.json": {"pooling_mode": mode},
        }
    return {}


def _modules(**folders: str) -> list[dict[str, str]]:
    modules = {"Transformer": "", **folders}
    return [{"type": f"sentence_transformers.{kind}", "path": path} for kind, path in modules.items()]
