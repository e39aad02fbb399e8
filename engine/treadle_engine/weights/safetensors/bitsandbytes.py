"""Reads bitsandbytes' 4-bit matrices, NF4 and FP4, without that package.

A matrix is flattened, and stored two codes to a byte, the first in the high bits. Each block of codes has a scale,
`absmax`. With nested quantization those scales are themselves 8-bit codes in blocks, around their mean.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from treadle_engine.quantization.formats import CodedMatrix, Coding
from treadle_engine.weights.safetensors.tensors import SafetensorsReader
from treadle_engine.weights.source import FLOATS, Shape, StoredMatrix
from treadle_types.errors import ModelError

# By the end of the name of a matrix's description, which is JSON stored as a tensor of bytes.
LEVELS: dict[str, Literal["nf4", "bnb_fp4"]] = {
    ".quant_state.bitsandbytes__nf4": "nf4",
    ".quant_state.bitsandbytes__fp4": "bnb_fp4",
}
STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}  # training with FSDP stores the bytes as floats


def is_quantized(tensors: SafetensorsReader, name: str) -> bool:
    return any(name + suffix in tensors for suffix in LEVELS)


def read_matrix(tensors: SafetensorsReader, name: str, shape: Shape, inputs: int) -> StoredMatrix:
    suffix = next(suffix for suffix in LEVELS if name + suffix in tensors)
    state, count = _read_state(tensors, name + suffix), math.prod(shape)
    if state.get("shape") != list(shape):
        raise ModelError(
            f"{name} of {tensors.owner} has shape {state.get('shape')!r:.60}, but its config says {list(shape)}"
        )
    item_bytes = STORAGE_BYTES.get(tensors.describe(name)[0], 1)
    packed = tensors.claim(name, (-(-count // (2 * item_bytes)), 1), STORAGE_BYTES)
    tensors.claim(f"{name}.quant_map", (16,))  # bitsandbytes too takes the levels from the type's name
    block = _block_size(tensors, name, state, "blocksize")
    block_scales = _scales(tensors, name, state, -(-count // block))
    # Blocks run on from one row into the next, so a row's groups may have to be smaller than a block.
    coding = Coding(LEVELS[suffix], 4, math.gcd(block, inputs))

    def read() -> CodedMatrix:
        pairs = packed().view(torch.uint8).flatten()
        codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[:count].view(-1, inputs)
        return CodedMatrix(codes, block_scales()[torch.arange(0, count, coding.group) // block].view(len(codes), -1))

    if coding.group % 16:  # too small for the kernels, as in a few towers' MLPs
        return StoredMatrix(lambda: read().values(coding))
    return StoredMatrix(read, coding)


def _read_state(tensors: SafetensorsReader, name: str) -> dict[str, Any]:
    try:
        state = json.loads(tensors.claim(name, None, ["U8"])().numpy().tobytes())
    except (ValueError, RecursionError):
        state = None
    if not isinstance(state, dict):
        raise ModelError(f"{name} of {tensors.owner} is not a JSON object")
    return state


def _block_size(tensors: SafetensorsReader, name: str, state: Mapping[str, Any], key: str) -> int:
    size = state.get(key)
    if type(size) is not int or not 0 < size <= 1 << 22:
        raise ModelError(f"{name} of {tensors.owner} has the {key} {size!r:.40}")
    return size


def _scales(tensors: SafetensorsReader, name: str, state: Mapping[str, Any], blocks: int) -> Callable[[], Tensor]:
    """A function that reads the blocks' scales, as float32 [blocks]."""
    if f"{name}.nested_absmax" not in tensors:
        plain = tensors.claim(f"{name}.absmax", (blocks,), FLOATS)
        return lambda: plain().float()
    size, mean = _block_size(tensors, name, state, "nested_blocksize"), state.get("nested_offset")
    if not isinstance(mean, float):
        raise ModelError(f"{name} of {tensors.owner} has the nested_offset {mean!r:.40}")
    codes = tensors.claim(f"{name}.absmax", (blocks,), ["U8"])
    levels = tensors.claim(f"{name}.nested_quant_map", (256,))
    scales = tensors.claim(f"{name}.nested_absmax", (-(-blocks // size),))
    return lambda: levels().float()[codes().long()] * scales().float()[torch.arange(blocks) // size] + mean
