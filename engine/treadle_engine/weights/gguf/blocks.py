"""GGUF's block formats, taken apart into codes, scales and offsets. Each function gets blocks as [count, bytes]."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from treadle_engine.quantization.formats import Coded, Coding

Pieces = tuple[Tensor, Tensor, Tensor | None]  # weight = scale * code + minimum, if there is one


class BlockFormat(NamedTuple):
    """One GGUF quantization type: the `weights` and the bytes (`size`) of a block, and how to unpack it."""

    weights: int
    size: int
    coding: Coding
    take_apart: Callable[[Tensor], Pieces]

    def read(self, rows: Tensor) -> Coded:
        codes, scales, minimum = self.take_apart(rows.reshape(-1, self.size))
        offsets = None if minimum is None else (minimum + scales * (1 << self.coding.bits - 1)).view(len(rows), -1)
        return Coded(codes.reshape(len(rows), -1), scales.reshape(len(rows), -1), offsets)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].flatten().clone().view(torch.float16)[:, None].float()


def _fields(data: Tensor, run: int, bits: int) -> Tensor:
    """Each `run` bytes hold `run` codes in their lowest bits, the next `run` codes above those, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (torch.unflatten(data, 1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)


def _small(blocks: Tensor, bits: int, has_minimum: bool) -> Pieces:
    codes = _fields(blocks[:, -16:], 16, 4)
    if bits == 5:
        codes |= _fields(blocks[:, -20:-16], 1, 1) << 4
    return codes, _half(blocks, 0), _half(blocks, 2) if has_minimum else None


def _q8_0(blocks: Tensor) -> Pieces:
    return blocks[:, 2:] ^ 128, _half(blocks, 0), None


def _k(blocks: Tensor, bits: int) -> Pieces:
    """Eight groups have a 6-bit scale and a 6-bit minimum each, in twelve bytes."""
    first, second, shared = blocks[:, 4:16].chunk(3, 1)
    scales = torch.cat([first & 63, shared & 15 | first >> 6 << 4], 1)
    minimum = torch.cat([second & 63, shared >> 4 | second >> 6 << 4], 1)
    codes = _fields(blocks[:, -128:], 32, 4)
    if bits == 5:
        codes |= _fields(blocks[:, 16:48], 32, 1) << 4
    return codes, _half(blocks, 0) * scales, -_half(blocks, 2) * minimum


def _q6_k(blocks: Tensor) -> Pieces:
    codes = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
    return codes, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8), None


BLOCKS = {
    "Q4_0": BlockFormat(32, 18, Coding("integer", 4, 32), lambda blocks: _small(blocks, 4, False)),
    "Q4_1": BlockFormat(32, 20, Coding("integer", 4, 32, True), lambda blocks: _small(blocks, 4, True)),
    "Q5_0": BlockFormat(32, 22, Coding("integer", 5, 32), lambda blocks: _small(blocks, 5, False)),
    "Q5_1": BlockFormat(32, 24, Coding("integer", 5, 32, True), lambda blocks: _small(blocks, 5, True)),
    "Q8_0": BlockFormat(32, 34, Coding("integer", 8, 32), _q8_0),
    "Q4_K": BlockFormat(256, 144, Coding("integer", 4, 32, True), lambda blocks: _k(blocks, 4)),
    "Q5_K": BlockFormat(256, 176, Coding("integer", 5, 32, True), lambda blocks: _k(blocks, 5)),
    "Q6_K": BlockFormat(256, 210, Coding("integer", 6, 16), _q6_k),
}
