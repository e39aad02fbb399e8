"""GGUF's block formats, taken apart into codes, scales and offsets. Each function gets blocks as [count, bytes]."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from treadle_engine.quantization.formats import CodedMatrix, Coding


class BlockFormat(NamedTuple):
    """One GGUF quantization type: the `weights` and the bytes (`size`) of a block, and how to unpack it."""

    weights: int
    size: int
    coding: Coding
    take_apart: Callable[[Tensor], CodedMatrix]  # with a block for a row

    def read(self, rows: Tensor) -> CodedMatrix:
        def by_row(part: Tensor) -> Tensor:
            return part.reshape(len(rows), -1, *part.shape[2:])

        codes, scales, offsets, _ = self.take_apart(rows.reshape(-1, self.size))
        return CodedMatrix(by_row(codes), by_row(scales), None if offsets is None else by_row(offsets))


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].flatten().clone().view(torch.float16)[:, None]


def _times(factors: Tensor, multiples: Tensor) -> Tensor:
    """A super-block's scales or offsets, as `CodedMatrix` holds them."""
    return torch.stack([factors.expand(multiples.shape), multiples.half()], 2)


def _fields(data: Tensor, run: int, bits: int) -> Tensor:
    """Each `run` bytes hold `run` codes in their lowest bits, the next `run` codes above those, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (torch.unflatten(data, 1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)


def _small(blocks: Tensor, bits: int, has_minimum: bool) -> CodedMatrix:
    codes, scales = _fields(blocks[:, -16:], 16, 4), _half(blocks, 0).float()
    if bits == 5:
        codes |= _fields(blocks[:, -20:-16], 1, 1) << 4
    return CodedMatrix(codes, scales, _half(blocks, 2) + scales * (1 << bits - 1) if has_minimum else None)


def _q8_0(blocks: Tensor) -> CodedMatrix:
    return CodedMatrix(blocks[:, 2:] ^ 128, _half(blocks, 0).float())


def _mxfp4(blocks: Tensor) -> CodedMatrix:
    return CodedMatrix(_fields(blocks[:, 1:], 16, 4), torch.exp2(blocks[:, :1].float() - 127))


def _q2_k(blocks: Tensor) -> CodedMatrix:
    """Sixteen groups have a 4-bit scale and a 4-bit minimum each."""
    scales, offsets = _times(_half(blocks, 80), blocks[:, :16] & 15), _times(-_half(blocks, 82), blocks[:, :16] >> 4)
    return CodedMatrix(_fields(blocks[:, 16:80], 32, 2), scales, offsets)


def _q3_k(blocks: Tensor) -> CodedMatrix:
    """Sixteen groups have a 6-bit scale each, with 32 for zero."""
    codes = _fields(blocks[:, 32:96], 32, 2) | _fields(blocks[:, :32], 32, 1) << 2
    scales = _fields(blocks[:, 96:104], 8, 4) | _fields(blocks[:, 104:108], 4, 2) << 4
    return CodedMatrix(codes, _times(_half(blocks, 108), scales.view(torch.int8) - 32))


def _k(blocks: Tensor, bits: int) -> CodedMatrix:
    """Eight groups have a 6-bit scale and a 6-bit minimum each, in twelve bytes."""
    first, second, shared = blocks[:, 4:16].chunk(3, 1)
    scales = torch.cat([first & 63, shared & 15 | first >> 6 << 4], 1)
    minimum = torch.cat([second & 63, shared >> 4 | second >> 6 << 4], 1)
    codes = _fields(blocks[:, -128:], 32, 4)
    if bits == 5:
        codes |= _fields(blocks[:, 16:48], 32, 1) << 4
    return CodedMatrix(codes, _times(_half(blocks, 0), scales), _times(-_half(blocks, 2), minimum))


def _q6_k(blocks: Tensor) -> CodedMatrix:
    codes = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
    return CodedMatrix(codes, _times(_half(blocks, 208), blocks[:, 192:208].view(torch.int8)))


def _iq4_xs(blocks: Tensor) -> CodedMatrix:
    """Eight groups have a 6-bit scale each, with 32 for zero."""
    scales = _fields(blocks[:, 4:8], 1, 4) | _fields(blocks[:, 2:4], 1, 2) << 4
    return CodedMatrix(_fields(blocks[:, 8:], 16, 4), _times(_half(blocks, 0), scales.view(torch.int8) - 32))


BLOCKS = {
    "Q4_0": BlockFormat(32, 18, Coding("integer", 4, 32), lambda blocks: _small(blocks, 4, False)),
    "Q4_1": BlockFormat(32, 20, Coding("integer", 4, 32, True), lambda blocks: _small(blocks, 4, True)),
    "Q5_0": BlockFormat(32, 22, Coding("integer", 5, 32), lambda blocks: _small(blocks, 5, False)),
    "Q5_1": BlockFormat(32, 24, Coding("integer", 5, 32, True), lambda blocks: _small(blocks, 5, True)),
    "Q8_0": BlockFormat(32, 34, Coding("integer", 8, 32), _q8_0),
    "Q2_K": BlockFormat(256, 84, Coding("natural", 2, 16, True, superblocks=True), _q2_k),
    "Q3_K": BlockFormat(256, 110, Coding("integer", 3, 16, superblocks=True), _q3_k),
    "Q4_K": BlockFormat(256, 144, Coding("natural", 4, 32, True, superblocks=True), lambda blocks: _k(blocks, 4)),
    "Q5_K": BlockFormat(256, 176, Coding("natural", 5, 32, True, superblocks=True), lambda blocks: _k(blocks, 5)),
    "Q6_K": BlockFormat(256, 210, Coding("integer", 6, 16, superblocks=True), _q6_k),
    "IQ4_NL": BlockFormat(32, 18, Coding("iq4", 4, 32), lambda blocks: _small(blocks, 4, False)),
    "IQ4_XS": BlockFormat(256, 136, Coding("iq4", 4, 32, superblocks=True), _iq4_xs),
    "MXFP4": BlockFormat(32, 17, Coding("fp4", 4, 32), _mxfp4),
}
