"""Reads an mmproj file's header into the settings and tensor names that a transformers checkpoint would have."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from treadle_engine.weights.gguf.mmproj.families import FAMILIES, MmprojFamily, MmprojHeader, Settings, deepstack_layers
from treadle_engine.weights.gguf.reader import UNREADABLE, read_gguf
from treadle_engine.weights.gguf.transforms import TensorMapping
from treadle_types.errors import ModelError

UNUSED = "v.token_embd.img_break"  # a copy of one of the decoder's embeddings


class TensorOrigin(NamedTuple):
    """The stored tensors that make up one of transformers', and how the converter changed them."""

    parts: list[str]
    change: str


@dataclass(frozen=True, eq=False)
class Projector:
    """An mmproj file that fits its model."""

    file: Path
    json_files: Mapping[str, Settings]  # these take the place of the model's own, config.json among them
    stored: Mapping[str, TensorMapping]  # by the file's names
    origins: Mapping[str, TensorOrigin]  # by transformers' names


def read_header(file: Path) -> MmprojHeader:
    with _header_errors():
        contents = read_gguf(file)
    if contents.is_big_endian:
        raise ModelError("it is big-endian")
    fields = {re.sub(r"^clip\.(vision\.)?", "", name): value for name, value in contents.fields.items()}
    return MmprojHeader(fields, contents.tensors, {name: tensor.shape for name, tensor in contents.tensors.items()})


def family_of(header: MmprojHeader) -> MmprojFamily:
    """Raises `ModelError` for a kind of projector that we do not run. LLaVA's first files name none, for "mlp"."""
    kind = str(header.fields.get("projector_type", header.fields.get("audio.projector_type", "mlp")))
    if kind not in FAMILIES:
        raise ModelError(f"its projector {kind!r:.40} is not supported; these are: {', '.join(FAMILIES)}")
    return FAMILIES[kind]


def read_projector(file: Path, text_config: Mapping[str, Any]) -> Projector:
    """Raises `ModelError` if the file is damaged, unsupported, or made for another decoder than `text_config`'s."""
    header = read_header(file)
    family, kind, width = family_of(header), text_config["model_type"], text_config["hidden_size"]
    with _header_errors():
        config, pictures = family.describe(header)
        if kind not in family.decoders or header.shapes[family.output[0]][family.output[1]] != width:
            raise ModelError(f"it was not made for a {kind} model of width {width}")
        colours = {key: header.fields[key] for key in ("image_mean", "image_std") if "vision_config" in config}
        files = {name: colours | settings for name, settings in family.files.items()}
        files["preprocessor_config.json"] = colours | pictures
        if family.decoders[kind] == "llava":
            files["processor_config.json"] = {"image_token": text_config["placeholder_token"] or "<image>"}
        if kind == "gemma4_text" and not text_config["hidden_size_per_layer_input"]:  # which neither header says
            text_config = {**text_config, "use_bidirectional_attention": "vision"}
        if family.decoders[kind] == "gemma4_unified":  # all of its layers see a picture in both directions
            text_config = {**text_config, "model_type": "gemma4_unified_text"}
        files["config.json"] = {"model_type": family.decoders[kind], "text_config": text_config, **config}
        stored = dict(header.tensors)
        for name, tensor in header.tensors.items():
            if family.paired_rope and name.endswith((".attn_q.weight", ".attn_k.weight")):
                stored[name] = tensor._replace(paired_heads=header.fields["attention.head_count"])
        return Projector(file, files, stored, _origins(header, family))


def _origins(header: MmprojHeader, family: MmprojFamily) -> dict[str, TensorOrigin]:
    names, first_up = dict(family.tensors), header.shapes.get("v.blk.0.ffn_up.weight")
    if first_up and first_up[1] != header.fields["embedding_length"]:  # older converters had these two names swapped
        up, down = "v.blk.{}.ffn_up", "v.blk.{}.ffn_down"
        names[up], names[down] = names[down], names[up]
    origins: dict[str, TensorOrigin] = {}
    taps = deepstack_layers(header)
    for stored in sorted(header.shapes.keys() - {UNUSED}, key=_join_order):
        pattern = re.sub(r"(?<=blk\.)\d+|(?<=deepstack\.)\d+", "{}", stored.removesuffix(".1"))
        layer, _, ending = pattern.rpartition(".")
        if pattern not in names and layer not in names:
            raise ModelError(f"it has the unknown tensor {stored!r:.80}")
        name = names.get(pattern) or f"{names[layer]}.{ending}"
        if "{}" in pattern:
            number = int(stored.split(".")[2])
            name = name.replace("{}", str(taps.index(number) if "deepstack" in stored else number))
        change = next((change for end, change in family.changes.items() if pattern.endswith(end)), "")
        origins.setdefault(name, TensorOrigin([], change)).parts.append(stored)
    return origins


def _join_order(stored: str) -> tuple[bool, str]:
    """Queries, keys and values; or a kernel's first frame, and then its second, whose name ends in ".1"."""
    return ".attn_q." not in stored, stored


@contextmanager
def _header_errors() -> Iterator[None]:
    try:
        yield
    except UNREADABLE as error:
        raise ModelError(f"it is damaged, cut short or incomplete: {' '.join(repr(error).split())[:160]}") from error
