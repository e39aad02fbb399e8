"""The launches of sampling. The tokens stay on the device for the next step, and come to the host when first read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.backends.triton import tiles
from treadle_engine.backends.triton.device import Device, Ints, strided
from treadle_engine.backends.triton.kernels import sampling as kernels
from treadle_engine.backends.triton.worklist import check_range

MAX_ROWS = 1 << 16
CHUNK = 128


class PendingSamples(Sequence[SampleOutput]):
    """Sampled tokens that are still on the device. Reading one waits for them."""

    def __init__(self, rows: int, wait: Callable[[], NDArray[Any]]) -> None:
        self._rows, self._wait = rows, wait

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: Any) -> Any:
        return self._outputs[index]

    @cached_property
    def _outputs(self) -> list[SampleOutput]:
        found = self._wait()
        return list(map(SampleOutput, found[:, 0].tolist(), found.view(np.float32)[:, 1].tolist()))


class TritonSampler:
    """Samples from logits [rows, vocabulary] without waiting for the device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # [MAX_ROWS, 2], never reallocated, as graphs hold its address.
        self.sampled = device.empty(torch.int32, MAX_ROWS, 2).zero_()

    def __call__(self, logits: Tensor, draws: Sequence[SampleInput]) -> Sequence[SampleOutput]:
        device, (rows, vocabulary) = self._device, logits.shape
        if rows != len(draws) or rows > MAX_ROWS:
            raise ValueError(f"each of at most {MAX_ROWS} rows needs a draw")
        if not rows:
            return []
        logits = logits.float()
        self._edit(logits, draws)
        masks: list[Ints] = []
        table = np.empty((rows, 6), np.float32)
        table[:] = [_settings(draw, vocabulary, masks) for draw in draws]
        settings = device.upload(table)
        words = device.upload(np.stack(masks)) if masks else None

        chunks = -(-vocabulary // CHUNK)
        all_chunks = tiles.power_of_two(chunks)
        chunk_tile = min(2 * tiles.elements(device.platform) // CHUNK, all_chunks)
        grid, stats = (rows, -(-chunks // chunk_tile)), device.empty(torch.float32, rows, 3, chunks)
        inputs = stats, *strided(logits), settings
        device.launch(kernels.chunk_stats, grid, *inputs, words, None, vocabulary, chunks, chunk_tile)
        limits = None
        if (table[:, 1:4] != (0, 1, math.inf)).any():
            limits, lists = device.empty(torch.float32, rows, 2), device.empty(torch.int32, rows, chunks)
            tile = min(tiles.elements(device.platform), device.platform.shared_memory // 128, CHUNK * all_chunks)
            sizes = vocabulary, chunks, all_chunks, 1 << tile.bit_length() - 1
            device.launch(kernels.find_cutoffs, (rows,), limits, lists, *inputs, *sizes, num_warps=8, num_stages=1)
            device.launch(kernels.chunk_stats, grid, *inputs, None, limits, vocabulary, chunks, chunk_tile)
        device.launch(kernels.sample, (rows,), self.sampled, *inputs, limits, vocabulary, chunks, all_chunks)
        return PendingSamples(rows, device.download(self.sampled[:rows]))

    def warm_up(self, vocabulary: int) -> None:
        mask = np.full(-(-vocabulary // 32), -1, np.int32)
        for draw in (SampleInput(), SampleInput(1.0, top_p=0.5, repeated=[0], bias_ids=[0], bias=[1.0], mask=mask)):
            self(self._device.empty(torch.float32, 1, vocabulary).zero_(), [draw])

    def _edit(self, logits: Tensor, draws: Sequence[SampleInput]) -> None:
        repeats, biases = [], []
        for row, draw in enumerate(draws):
            if len(draw.repeated):
                repeats.append(_edits(row, draw.repeated, draw.repetition_penalty))
            if len(draw.bias_ids) == 1:
                biases.append(_edits(row, draw.bias_ids, draw.bias[0]))
            elif len(draw.bias_ids):
                tokens, which = np.unique(draw.bias_ids, return_inverse=True)
                biases.append(_edits(row, tokens, np.bincount(which, draw.bias)))
        for repeated, parts in ((True, repeats), (False, biases)):
            if parts:
                edits = np.concatenate(parts)
                check_range(edits[:, 1], 0, logits.shape[1], "id")
                arguments = *strided(logits), self._device.upload(edits), len(edits), repeated, 512
                self._device.launch(kernels.edit_logits, (-(-len(edits) // 512),), *arguments)


def _settings(draw: SampleInput, vocabulary: int, masks: list[Ints]) -> tuple[float, ...]:
    """A row of the kernels' `settings`. The draw's mask joins `masks`."""
    mask = -1
    if draw.mask is not None:
        mask, words = len(masks), -(-vocabulary // 32)
        if len(draw.mask) < words:
            raise ValueError("a mask does not cover the row")
        masks.append(draw.mask[:words])
    if draw.temperature == 0:
        return 0, 0, 1, math.inf, 0, mask
    cutoff = min(abs(draw.temperature * math.log(draw.min_p)), 1e38) if draw.min_p > 0 else math.inf
    top_k = draw.top_k if 0 < draw.top_k < vocabulary else 0
    return min(max(1 / draw.temperature, 1e-30), 1e30), top_k, draw.top_p, cutoff, draw.uniform, mask


def _edits(row: int, tokens: Sequence[int] | NDArray[Any], amounts: float | NDArray[Any]) -> Ints:
    edits = np.empty((len(tokens), 3), np.int32)
    edits[:, 0], edits[:, 1], edits.view(np.float32)[:, 2] = row, tokens, amounts
    return edits
