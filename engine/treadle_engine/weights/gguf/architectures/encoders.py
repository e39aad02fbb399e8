"""The configs and tensors of encoders like BERT."""

import re
from collections.abc import Mapping
from typing import Any

from treadle_engine.weights.gguf.architectures.common import Config, ModelHeader, sizes
from treadle_engine.weights.gguf.architectures.pooling import POOLING_MODES, RANK
from treadle_engine.weights.gguf.transforms import TensorMapping
from treadle_types.errors import ModelError


def _bert_tensors(layer: str, qkv: str, others: str, head: str) -> dict[str, str]:
    """`qkv` and `others` are a layer's names, between spaces, in the order of `stored`."""
    stored = "attn_q attn_k attn_v attn_output attn_output_norm ffn_up ffn_down layer_output_norm"
    ours = [f"{layer}.{{}}.{name}" for name in f"{qkv} {others}".split()]
    return {
        "token_embd": "embeddings.word_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        **{f"blk.{{}}.{theirs}": name for theirs, name in zip(stored.split(), ours, strict=True)},
        "blk.{}.attn_qkv": " ".join(ours[:3]),
        "cls": head,
        "cls.output": "classifier",
    }


# From stored names to transformers', with {} for a layer's number. A tensor with several names is split among them.
TENSORS = {
    "bert": _bert_tensors(
        "encoder.layer",
        "attention.self.query attention.self.key attention.self.value",
        "attention.output.dense attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm",
        "bert.pooler.dense",
    ),
    "distilbert": _bert_tensors(
        "transformer.layer",
        "attention.q_lin attention.k_lin attention.v_lin",
        "attention.out_lin sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm",
        "pre_classifier",
    ),
    "modernbert": {
        "token_embd": "embeddings.tok_embeddings",
        "token_embd_norm": "embeddings.norm",
        "output_norm": "final_norm",
        "blk.{}.attn_norm": "layers.{}.attn_norm",
        "blk.{}.attn_qkv": "layers.{}.attn.Wqkv",
        "blk.{}.attn_output": "layers.{}.attn.Wo",
        "blk.{}.ffn_norm": "layers.{}.mlp_norm",
        "blk.{}.ffn_up": "layers.{}.mlp.Wi",
        "blk.{}.ffn_down": "layers.{}.mlp.Wo",
        "cls": "head.dense",
        "cls.norm": "head.norm",
        "cls.output": "classifier",
    },
}


def bert(header: ModelHeader) -> Config:
    """Also RoBERTa and XLM-RoBERTa, whose positions the converter makes start at 0, and DistilBERT."""
    if header.fields.get("attention.causal", False):
        raise ModelError("GGUF files of BERT with causal attention are not supported")
    config = {"max_position_embeddings": header.tensors["position_embd.weight"].shape[0]} | _classifier(header, "Bert")
    if types := header.tensors.get("token_types.weight"):
        eps = header.fields["attention.layer_norm_epsilon"]
        return sizes(header, "bert") | config | {"type_vocab_size": _rows(types), "layer_norm_eps": eps}
    names = {"embedding_length": "dim", "attention.head_count": "n_heads", "feed_forward_length": "hidden_dim"}
    return sizes(header, "distilbert") | config | header.renamed(names | {"block_count": "n_layers"})


def modernbert(header: ModelHeader) -> Config:
    names = {
        "attention.layer_norm_epsilon": "norm_eps",
        "attention.sliding_window": "local_attention",
        "attention.sliding_window_pattern": "global_attn_every_n_layers",
        "rope.freq_base": "global_rope_theta",
        "rope.freq_base_swa": "local_rope_theta",
        "hidden_activation": "hidden_activation",
        "classifier.activation": "classifier_activation",
    }
    return {
        **sizes(header, "modernbert"),
        **header.renamed(names),
        **_classifier(header, "ModernBert"),
        "classifier_pooling": POOLING_MODES.get(header.fields.get("classifier.pooling_type", 1), "mean"),
        "classifier_bias": "cls.bias" in header.tensors,
        "norm_bias": "output_norm.bias" in header.tensors,
        "attention_bias": bool(header.shape("attn_qkv.bias")),
        "mlp_bias": bool(header.shape("ffn_up.bias")),
    }


def _classifier(header: ModelHeader, family: str) -> Config:
    """Nothing for an embedding model."""
    if not (output := header.tensors.get("cls.output.weight")):
        if header.fields.get("pooling_type") == RANK:
            raise ModelError("this GGUF file of a reranker lacks cls.output; use the safetensors checkpoint")
        return {}
    if "cls.weight" not in header.tensors:
        raise ModelError(
            "this GGUF file lacks its classifier's first layer (llama.cpp's converter drops BERT's pooler), "
            "so its scores would be wrong; use the safetensors checkpoint"
        )
    labels = header.fields.get("classifier.output_labels", ())
    return {
        "architectures": [f"{family}ForSequenceClassification"],
        "num_labels": _rows(output),
        "id2label": {str(number): label for number, label in enumerate(labels)},
    }


def _rows(matrix: TensorMapping) -> int:
    return matrix.shape[0] if len(matrix.shape) > 1 else 1


def encoder_table(config: Mapping[str, Any], tensors: Mapping[str, TensorMapping]) -> dict[str, TensorMapping]:
    """The tensors by transformers' names. An encoder may leave weights unread, so an unknown one is refused here."""
    names = TENSORS[config["model_type"]]
    table: dict[str, TensorMapping] = {}
    for stored, entry in tensors.items():
        module, _, suffix = stored.rpartition(".")
        number = "".join(re.findall(r"^blk\.(\d+)\.", module))
        if (pattern := module.replace(f"blk.{number}.", "blk.{}.")) not in names:
            raise ModelError(f"GGUF encoders with the tensor {stored!r:.80} are not supported")
        if suffix == "weight" and len(entry.shape) == 1 and module in ("token_types", "cls.output"):
            entry = entry._replace(shape=[1, *entry.shape])  # a file may drop an axis of length 1
        parts = names[pattern].split()
        entries = entry.split(*[entry.shape[0] // len(parts)] * len(parts)) if parts[1:] else [entry]
        table |= {f"{part.format(number)}.{suffix}": entry for part, entry in zip(parts, entries, strict=True)}
    return table
