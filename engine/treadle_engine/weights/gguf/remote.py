"""Refuses a GGUF model on the hub before it is downloaded, from the list of files and the start of each part."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from treadle_engine.options import EngineOptions
from treadle_engine.progress import format_size
from treadle_engine.weights import hub
from treadle_engine.weights.gguf.names import label, models_among
from treadle_engine.weights.gguf.reader import UNREADABLE, padded_file, read_gguf
from treadle_engine.weights.gguf.transforms import TensorMapping
from treadle_types.errors import ModelError

HEADER_BYTES = 16 << 20  # enough for a vocabulary of 260,000 tokens. Of a longer header nothing is concluded
SMALL_BYTES = 4 * HEADER_BYTES  # a smaller model is downloaded as quickly as it is checked
MAX_LIST = 4096  # a longer list in a header is the vocabulary's, which is slow to read and not checked
FLOAT_KINDS = ("F32", "F16", "BF16")
BITS = {"int8": 8, "fp8": 8, "int4": 4, "float32": 32}  # without scales; any other choice takes 16 or more
SUGGESTED_SHARE = 0.75


class LoadPlan(NamedTuple):
    """How a model is to be loaded once it is downloaded."""

    options: EngineOptions
    memory: int | None = None  # the most that the device could hold, if that is known

    @property
    def float_bits(self) -> int:
        """The least that a weight stored as a float takes once loaded."""
        return BITS.get(self.options.quantization or self.options.dtype, 16)

    def fits_well(self, size: float) -> bool:
        """Whether weights of this size leave room for the KV cache and other programs, and so can be suggested."""
        return self.memory is None or size <= SUGGESTED_SHARE * self.memory

    def check_memory(self, name: str, needed: int, other_choice: str) -> None:
        if self.memory is not None and needed > self.memory:
            raise ModelError(
                f"{name} needs at least {format_size(needed)} of memory, and there is {format_size(self.memory)}; "
                f"use {other_choice or 'a smaller model'}"
            )


Planner = Callable[[], LoadPlan]  # called only before a download, as it starts the device


def check_before_download(
    repository: str,
    revision: str | None,
    parts: Sequence[str],
    files: Mapping[str, hub.ListedFile],
    planner: Planner | None,
) -> None:
    """Raises `ModelError` if the model in `parts` cannot be stored or loaded, naming another file that could."""
    name = f"{repository}/{parts[0]}"
    if missing := [part for part in parts if part not in files]:
        raise ModelError(f"{repository} lacks {missing[0]}, a part of its model")
    listed = [files[part] for part in parts]
    if all(file.is_cached for file in listed):
        return
    plan = planner() if planner else LoadPlan(EngineOptions())
    if plan.options.fallback:
        raise ModelError("fallback=True was given, and a GGUF file cannot run through transformers")
    other = _other_choice(repository, parts[0], files, plan)
    hub.check_disk(name, listed, other and f"use {other}, ")
    if sum(file.size for file in listed) < SMALL_BYTES:
        return
    from treadle_engine.weights.gguf.blocks import BLOCKS

    headers = [_read_header(repository, revision, part, files[part].size) for part in parts]
    tensors = {key: tensor for _, part_tensors in headers for key, tensor in part_tensors.items()}
    if first := headers[0][0]:
        _check_header(first, tensors if all(fields for fields, _ in headers) else {})
    kinds = {tensor.kind for tensor in tensors.values()}
    if unknown := kinds - {*BLOCKS, *FLOAT_KINDS}:
        remedy = f"use {other}" if other else f"these are supported: {', '.join(BLOCKS)}"
        raise ModelError(f"{name} holds {', '.join(sorted(unknown))}, which cannot be read; {remedy}")
    if plan.options.quantization and kinds & BLOCKS.keys():
        raise ModelError(f"{name} is already quantized (gguf); leave quantization unset")
    bits = {kind: 8 * BLOCKS[kind].size / BLOCKS[kind].weights if kind in BLOCKS else plan.float_bits for kind in kinds}
    layers = (tensor for key, tensor in tensors.items() if "blk." in key)  # tables of embeddings may stay on disk
    plan.check_memory(name, int(sum(math.prod(tensor.shape) * bits[tensor.kind] // 8 for tensor in layers)), other)


def _check_header(fields: Mapping[str, Any], tensors: Mapping[str, TensorMapping]) -> None:
    """Raises what opening the whole file would. Nothing is concluded from a field or tensor that was not read."""
    from treadle_engine.weights.gguf.architectures import model_config
    from treadle_engine.weights.gguf.vocabulary import check_tokenizer

    with suppress(*UNREADABLE):
        model_config(fields, tensors, {})
    check_tokenizer(fields)


def _other_choice(repository: str, refused: str, files: Mapping[str, hub.ListedFile], plan: LoadPlan) -> str:
    """The name of the best other model that is supported and fits, or ""."""
    models, free = models_among(files), hub.free_disk()
    for model in models:
        if model.file != refused and files.keys() >= set(model.parts) and model.is_supported:
            size = sum(files[part].size for part in model.parts)
            if (free is None or size <= free) and plan.fits_well(size):
                return f"{repository}:{label(model, models)} ({format_size(size)})"
    return ""


def _read_header(
    repository: str, revision: str | None, file: str, size: int
) -> tuple[dict[str, Any], dict[str, TensorMapping]]:
    """A part's fields and tensors, or nothing if they cannot be had."""
    with suppress(ModelError, *UNREADABLE):
        with padded_file(hub.read_start(repository, revision, file, HEADER_BYTES), size) as copy:
            contents = read_gguf(copy, MAX_LIST)
        if contents.header_bytes <= HEADER_BYTES:
            return contents.fields, contents.tensors
    return {}, {}
