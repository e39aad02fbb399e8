"""The config, tensors and vocabulary of T5, and of its encoder alone."""

import re
from collections.abc import Mapping
from typing import Any

from treadle_engine.weights.gguf.architectures.common import Config, ModelHeader
from treadle_engine.weights.gguf.transforms import TensorMapping
from treadle_types.errors import ModelError

SIZES = {
    "context_length": "n_positions",
    "embedding_length": "d_model",
    "feed_forward_length": "d_ff",
    "block_count": "num_layers",
    "decoder_block_count": "num_decoder_layers",
    "decoder_start_token_id": "decoder_start_token_id",
    "attention.head_count": "num_heads",
    "attention.key_length": "d_kv",
    "attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
}
STACKS = {"enc": "encoder", "dec": "decoder"}
OUTER_TENSORS = {
    "token_embd.weight": "shared.weight",
    "output.weight": "lm_head.weight",
    "enc.output_norm.weight": "encoder.final_layer_norm.weight",
    "dec.output_norm.weight": "decoder.final_layer_norm.weight",
}
SENTINELS = 100  # <extra_id_99> down to <extra_id_0>, which follow SentencePiece's own tokens
CONTROL, UNUSED = 3, 5


def t5(header: ModelHeader) -> Config:
    """The header leaves out the version. T5 has ReLU and a tied, scaled head; T5 1.1 a gated GELU and its own head."""
    config = header.renamed(SIZES) | {"model_type": "t5", "vocab_size": header.tensors["token_embd.weight"].shape[0]}
    if "enc.blk.1.attn_rel_b.weight" in header.tensors:
        raise ModelError("GGUF files of UMT5, whose layers each have a bias by distance, are not supported")
    is_gated = "enc.blk.0.ffn_gate.weight" in header.tensors
    return config | {
        "is_encoder_decoder": True,
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        # A tied head is stored too, if its checkpoint had a copy.
        "scale_decoder_outputs": not (is_gated and "output.weight" in header.tensors),
    }


def t5_encoder(header: ModelHeader) -> Config:
    return t5(header) | {"is_encoder_decoder": False, "architectures": ["T5EncoderModel"]}


def t5_table(config: Mapping[str, Any], tensors: Mapping[str, TensorMapping]) -> dict[str, TensorMapping]:
    """The tensors by transformers' names. An encoder may leave weights unread, so an unknown one is refused here."""
    up = "wi" if config["feed_forward_proj"] == "relu" else "wi_1"
    self_attention = _attention("attn", 0, "SelfAttention")
    layers = {
        "enc": self_attention | _mlp(1, up),
        "dec": self_attention | _attention("cross_attn", 1, "EncDecAttention") | _mlp(2, up),
    }
    table = {}
    for stored, entry in tensors.items():
        match = re.fullmatch(r"(enc|dec)\.blk\.(\d+)\.(\w+)\.weight", stored)
        if match and (name := layers[match[1]].get(match[3])):
            table[f"{STACKS[match[1]]}.block.{match[2]}.{name}.weight"] = entry
        elif stored in OUTER_TENSORS:
            table[OUTER_TENSORS[stored]] = entry
        else:
            raise ModelError(f"GGUF files of T5 with the tensor {stored!r:.80} are not supported")
    return table


def _attention(stored: str, index: int, kind: str) -> dict[str, str]:
    parts = {part: part for part in "qkvo"} | {"rel_b": "relative_attention_bias"}
    names = {f"{stored}_{theirs}": f"layer.{index}.{kind}.{ours}" for theirs, ours in parts.items()}
    return names | {f"{stored}_norm": f"layer.{index}.layer_norm"}


def _mlp(index: int, up: str) -> dict[str, str]:
    parts = {"ffn_gate": "wi_0", "ffn_up": up, "ffn_down": "wo"}
    names = {theirs: f"layer.{index}.DenseReluDense.{ours}" for theirs, ours in parts.items()}
    return names | {"ffn_norm": f"layer.{index}.layer_norm"}


def t5_vocabulary(vocab: Mapping[str, Any]) -> dict[str, Any]:
    """The tokenizer's fields as the checkpoint has them: the converter writes sentinels and spare ids as [PAD32000]."""
    kinds = vocab.get("token_type", ())
    count = next((end for end in range(len(kinds), 0, -1) if kinds[end - 1] != UNUSED), len(vocab["tokens"]))
    has_room = len(kinds) - count >= SENTINELS and "<extra_id_0>" not in vocab["tokens"]
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(SENTINELS * has_room))]
    added: dict[str, list[Any]] = {"tokens": sentinels, "scores": [0.0] * len(sentinels)}
    added["token_type"] = [CONTROL] * len(sentinels)
    lists = {name: [*vocab[name][:count], *additions] for name, additions in added.items() if name in vocab}
    return {"add_bos_token": False, "add_eos_token": True, "eos_token_id": 1, **vocab, **lists}
