"""How llama.cpp's converter fuses, splits and reorders a layer's tensors, and the mappings that undo it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Runs = Sequence[tuple[int, int]]  # each is a first index and a count

# The converter of these makes rope's pairs neighbours.
INTERLEAVED_ROPE = ("llama", "mixtral", "ministral3", "smollm3", "granite", "granitemoe", "granitemoehybrid")
GATED_DELTA = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")


class TensorMapping(NamedTuple):
    """Where a tensor lies in the file, and how the converter changed it. Each element of a vector counts as a row."""

    kind: str
    shape: list[int]  # as transformers has it
    offset: int  # in the file
    skipped_rows: int = 0  # of the experts or other parts that the file's tensor has before this one
    paired_heads: int = 0
    plus_one: bool = False  # a norm's weight to which the converter added 1
    negated_exp: bool = False  # `A_log`, of which the converter stored -exp
    rows: Runs = ()  # the file's rows in transformers' order, if that is another
    columns: Runs = ()  # likewise
    as_floats: bool = False  # a table that the model cannot use quantized
    keys: Any = None  # in latent attention's `kv_b_proj`, the mapping of the keys' part; the rest are the values

    @property
    def width(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1]) if len(self.shape) > 1 else math.prod(self.shape)

    def split(self, *counts: int) -> list["TensorMapping"]:
        """Parts with these numbers of rows."""
        if min(counts) <= 0 or sum(counts) != self.shape[0]:
            raise ValueError(f"a fused tensor of shape {self.shape} does not have parts of {counts} rows")
        return [
            self._replace(shape=[count, *self.shape[1:]], skipped_rows=self.skipped_rows + sum(counts[:i]))
            for i, count in enumerate(counts)
        ]


Layer = dict[str, TensorMapping]  # by GGUF's names within a layer


def restored_layer(config: Mapping[str, Any], stored: Layer) -> Layer:
    """A layer's tensors with transformers' shapes and orders, still under names like GGUF's."""
    kind, layer = config["model_type"], dict(stored)
    if kind in GATED_DELTA and "ssm_conv1d.weight" in layer:
        _restore_delta(config, layer)
    elif kind == "bloom":
        _group_qkv_by_head(layer, config["num_attention_heads"])
    elif kind not in ("phi3", "mpt"):  # whose checkpoints have it fused too
        _split_qkv(layer, gated=kind in GATED_DELTA)
    if "attn_k_b.weight" in layer:
        keys, values = layer.pop("attn_k_b.weight"), layer.pop("attn_v_b.weight")
        (heads, rank, key_size), value_size = keys.shape, values.shape[1]
        if values.shape != [heads, value_size, rank]:
            raise ValueError(f"attn_v_b of shape {values.shape} does not fit attn_k_b of shape {keys.shape}")
        shape = [heads * (key_size + value_size), rank]
        layer["attn_kv_b.weight"] = values._replace(shape=shape, keys=keys)
    for name, entry in layer.items():
        if kind in INTERLEAVED_ROPE and name.startswith(("attn_q.", "attn_k.")):
            heads = config["num_attention_heads" if name.startswith("attn_q") else "num_key_value_heads"]
            entry = entry._replace(paired_heads=heads)
        elif name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
            entry = entry._replace(shape=[entry.shape[0], 1, *entry.shape[1:]])
        elif name == "ffn_gate_inp_shexp.weight":
            entry = entry._replace(shape=[1, entry.shape[-1]])
        elif kind == "granitemoehybrid" and name in ("ssm_a", "ssm_d", "ssm_norm.weight"):
            entry = entry._replace(shape=[math.prod(entry.shape)])
        layer[name] = entry._replace(negated_exp=name == "ssm_a")
    return layer


def _split_qkv(layer: Layer, gated: bool) -> None:
    """If `gated`, each query has a gate beside it."""
    for suffix in ("weight", "bias"):
        if fused := layer.pop(f"attn_qkv.{suffix}", None):
            queries = layer["attn_output.weight"].width * (2 if gated else 1)
            keys = (fused.shape[0] - queries) // 2
            layer |= zip((f"attn_{part}.{suffix}" for part in "qkv"), fused.split(queries, keys, keys), strict=True)


def _group_qkv_by_head(layer: Layer, heads: int) -> None:
    """The file has all queries, then all keys, then all values."""
    for name in ("attn_qkv.weight", "attn_qkv.bias"):
        size, rest = divmod(layer[name].shape[0], 3 * heads)
        if rest or size <= 0:
            raise ValueError(f"{name} of shape {layer[name].shape} does not fit {heads} heads")
        rows = [((part * heads + head) * size, size) for head in range(heads) for part in range(3)]
        layer[name] = layer[name]._replace(rows=rows)


def _restore_delta(config: Mapping[str, Any], layer: Layer) -> None:
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if [heads] != layer["ssm_a"].shape or not 0 < groups <= heads:
        raise ValueError("the numbers of recurrent heads do not fit the tensors")
    keys, size, repeats = (2 * groups * config["linear_key_head_dim"], config["linear_value_head_dim"], heads // groups)
    if fused := layer.pop("attn_qkv_gate.weight", None):
        layer["attn_qkv.weight"], layer["attn_gate.weight"] = fused.split(keys + heads * size, heads * size)
    if fused := layer.pop("ssm_beta_alpha.weight", None):
        layer["ssm_beta.weight"], layer["ssm_alpha.weight"] = fused.split(heads, heads)
    if config["model_type"] == "qwen3_next":
        if "attn_qkv.weight" in layer:  # it is then laid out as Qwen3.5's checkpoints are, but for these gates
            both = layer.pop("ssm_ba.weight").split(heads, heads)[0]
            for name, first in (("ssm_beta.weight", 0), ("ssm_alpha.weight", repeats)):
                layer[name] = both._replace(rows=[(2 * repeats * group + first, repeats) for group in range(groups)])
    elif repeats > 1:
        _group_value_heads(layer, groups, repeats, keys, size)


def _group_value_heads(layer: Layer, groups: int, repeats: int, keys: int, size: int) -> None:
    """Qwen3.5's file has the first value head of every key head, then the second of each, and so on."""

    def runs(first: int, size: int) -> Runs:
        return [(first + (head * groups + group) * size, size) for group in range(groups) for head in range(repeats)]

    orders = {
        **dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), ((0, keys), *runs(keys, size))),
        **dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"), runs(0, 1)),
        "attn_gate.weight": runs(0, size),
    }
    layer |= {name: layer[name]._replace(rows=rows) for name, rows in orders.items()}
    layer["ssm_out.weight"] = layer["ssm_out.weight"]._replace(columns=runs(0, size))
