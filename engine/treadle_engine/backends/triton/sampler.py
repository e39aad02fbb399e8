"""The launches of sampling. The tokens stay on the device for the next step, and come to the host when first read."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.backends.triton import tiles
from treadle_engine.backends.triton.device import Device, Ints, strided
from treadle_engine.backends.triton.kernels import sampling as kernels

MAX_ROWS = 1 << 16
CHUNK = 128
MAX_ADDED_SHARE = 0.25  # of the repeated ids; when more are new to the device, all are sent again

Bounds = list[tuple[int, int]]  # where each row's ids start and end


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
        pairs = zip(found[:, 0].tolist(), found.view(np.float32)[:, 1].tolist(), strict=True)
        return list(map(tuple.__new__, repeat(SampleOutput), pairs))


class _KeptIds(NamedTuple):
    """The repeated ids of an earlier call, on the device. With long prompts they are megabytes, and seldom change."""

    ids: Tensor
    bounds: dict[int, tuple[int, int]]  # in `ids`, by the `id` of each array
    arrays: list[Sequence[int]]  # so that no other object gets the `id` of one
    vocabulary: int  # that they were checked against


class TritonSampler:
    """Samples from logits [rows, vocabulary] without waiting for the device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # [MAX_ROWS, 2], never reallocated, as graphs hold its address.
        self.sampled = device.empty(torch.int32, MAX_ROWS, 2).zero_()
        self._kept: _KeptIds | None = None

    def __call__(self, logits: Tensor, draws: Sequence[SampleInput]) -> Sequence[SampleOutput]:
        device, (rows, vocabulary) = self._device, logits.shape
        if rows != len(draws) or rows > MAX_ROWS:
            raise ValueError(f"each of at most {MAX_ROWS} rows needs a draw")
        if not rows:
            return []
        logits = logits.float()
        self._edit(logits, draws)
        masks: list[Ints] = []
        values = chain.from_iterable([_settings(draw, vocabulary, masks) for draw in draws])
        table = np.fromiter(values, np.float32, 6 * rows).reshape(rows, 6)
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
        repeated, bias_ids = [draw.repeated for draw in draws], [draw.bias_ids for draw in draws]
        if any(map(len, repeated)):
            penalties = self._device.upload(np.array([draw.repetition_penalty for draw in draws], np.float32))
            for ids, bounds in self._repeated_ids(repeated, logits.shape[1]):
                self._launch_edits(logits, ids, bounds, penalties, repeated=True)
        if any(counts := list(map(len, bias_ids))):
            biases = [draw.bias for draw in draws]
            if list(map(len, biases)) != counts:
                raise ValueError("each biased id needs one bias")
            amounts = self._device.upload(_joined("d", biases, sum(counts)).astype(np.float32))
            self._launch_edits(logits, *self._upload_ids(bias_ids, logits.shape[1]), amounts, repeated=False)

    def _repeated_ids(self, parts: list[Sequence[int]], vocabulary: int) -> list[tuple[Tensor, Bounds]]:
        """The rows' ids on the device, in one piece, or as those that were kept and those added since."""
        if (kept := self._kept) and kept.vocabulary == vocabulary:
            bounds = list(map(kept.bounds.get, map(id, parts), repeat((0, 0))))
            added = [part[end - start :] for part, (start, end) in zip(parts, bounds, strict=True)]
            if (count := sum(map(len, added))) <= MAX_ADDED_SHARE * sum(map(len, parts)):
                return [(kept.ids, bounds), *([self._upload_ids(added, vocabulary)] if count else [])]
        ids, bounds = self._upload_ids(parts, vocabulary)
        by_array = {id(part): own for part, own in zip(parts, bounds, strict=True) if type(part) is array}
        self._kept = _KeptIds(ids, by_array, parts, vocabulary)
        return [(ids, bounds)]

    def _upload_ids(self, parts: list[Sequence[int]], vocabulary: int) -> tuple[Tensor, Bounds]:
        starts = list(accumulate(map(len, parts), initial=0))
        ids = _joined("i", parts, starts[-1])
        if ids.view(np.uint32).max() >= vocabulary:  # one pass, which finds negative ids too
            raise ValueError("id out of range")
        return self._device.upload(ids), list(pairwise(starts))

    def _launch_edits(self, logits: Tensor, ids: Tensor, bounds: Bounds, amounts: Tensor, repeated: bool) -> None:
        on_device = self._device.upload(np.fromiter(chain.from_iterable(bounds), np.int32, 2 * len(bounds)))
        arguments = *strided(logits), on_device, ids, amounts, repeated, 512
        self._device.launch(kernels.edit_logits, (len(bounds),), *arguments)


def _settings(draw: SampleInput, vocabulary: int, masks: list[Ints]) -> tuple[float, ...]:
    """A row of the kernels' `settings`. The draw's mask joins `masks`."""
    temperature, top_k, top_p, min_p, uniform, _, _, _, _, allowed = draw
    mask = -1
    if allowed is not None:
        mask, words = len(masks), -(-vocabulary // 32)
        if len(allowed) < words:
            raise ValueError("a mask does not cover the row")
        masks.append(allowed[:words])
    if temperature == 0:
        return 0, 0, 1, math.inf, 0, mask
    cutoff = min(abs(temperature * math.log(min_p)), 1e38) if min_p > 0 else math.inf
    inverse = 1 / temperature if 1e-30 < temperature < 1e30 else min(max(1 / temperature, 1e-30), 1e30)
    return inverse, top_k if 0 < top_k < vocabulary else 0, top_p, cutoff, uniform, mask


def _joined(typecode: str, parts: Sequence[Any], count: int) -> NDArray[Any]:
    """The parts' `count` values end to end. Arrays of this type, such as the engine's, are copied whole."""
    if set(map(type, parts)) == {array}:
        data = bytearray().join(parts)
        if len(data) == count * array(typecode).itemsize:
            return np.frombuffer(data, typecode)
    return np.fromiter(chain.from_iterable(parts), typecode, count)
