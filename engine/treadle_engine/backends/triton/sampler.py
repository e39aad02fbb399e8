"""The launches of sampling. The tokens stay on the device for the next step, and come to the host when first read."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import chain, repeat
from operator import getitem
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
MAX_ADDED = 32  # repeated ids a row, on average; when more are new to the device, all are sent again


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
    rows: dict[int, int]  # by the `id` of each array
    bounds: Ints  # [rows + 1, 2]: where each row starts and ends in `ids`; the last, for any other array, is empty
    tails: list[slice]  # of what each row's array has gained since
    arrays: Sequence[Sequence[int]]  # so that no other object gets the `id` of one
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
        # As `zip(*draws)`, whose iterator for each row would set off the garbage collector.
        fields: list[Any] = list(chain.from_iterable(draws))
        columns = (fields[index :: len(SampleInput._fields)] for index in range(len(SampleInput._fields)))
        *filters, uniforms, penalties, repeated, bias_ids, biases, allowed = columns
        self._penalize(logits, repeated, penalties)
        self._add_biases(logits, bias_ids, biases)
        masks, mask_rows = _masks(allowed, vocabulary)
        table = np.empty((rows, 6), np.float32)
        values = chain.from_iterable(map(_filter_settings, *filters, repeat(vocabulary)))
        table[:, :4] = np.fromiter(values, np.float32, 4 * rows).reshape(rows, 4)
        table[:, 4], table[:, 5] = np.where(table[:, 0], np.fromiter(uniforms, np.float32, rows), 0), mask_rows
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

    def _penalize(self, logits: Tensor, repeated: Sequence[Sequence[int]], penalties: Sequence[float]) -> None:
        if any(map(len, repeated)):
            amounts = self._device.upload(np.fromiter(penalties, np.float32, len(penalties)))
            for ids, bounds in self._repeated_ids(repeated, logits.shape[1]):
                self._launch_edits(logits, ids, bounds, amounts, repeated=True)

    def _add_biases(self, logits: Tensor, ids: Sequence[Sequence[int]], biases: Sequence[Sequence[float]]) -> None:
        if any(counts := list(map(len, ids))):
            if list(map(len, biases)) != counts:
                raise ValueError("each biased id needs one bias")
            amounts = self._device.upload(_joined("d", biases, sum(counts)).astype(np.float32))
            self._launch_edits(logits, *self._upload_ids(ids, logits.shape[1]), amounts, repeated=False)

    def _repeated_ids(self, parts: Sequence[Sequence[int]], vocabulary: int) -> list[tuple[Tensor, Ints]]:
        """The rows' ids on the device, in one piece, or as those that were kept and those added since."""
        if (kept := self._kept) and kept.vocabulary == vocabulary:
            rows = list(map(kept.rows.get, map(id, parts), repeat(-1)))
            added = list(map(getitem, parts, map(kept.tails.__getitem__, rows)))
            if (count := sum(map(len, added))) <= MAX_ADDED * len(parts):
                return [(kept.ids, kept.bounds[rows]), *([self._upload_ids(added, vocabulary)] if count else [])]
        ids, bounds = self._upload_ids(parts, vocabulary)
        by_array = {id(part): row for row, part in enumerate(parts) if type(part) is array}
        tails = [slice(len(part), None) for part in (*parts, ())]
        self._kept = _KeptIds(ids, by_array, np.pad(bounds, ((0, 1), (0, 0))), tails, parts, vocabulary)
        return [(ids, bounds)]

    def _upload_ids(self, parts: Sequence[Sequence[int]], vocabulary: int) -> tuple[Tensor, Ints]:
        """The parts end to end, and [parts, 2] where each starts and ends."""
        counts = np.fromiter(map(len, parts), np.int32, len(parts))
        ends = counts.cumsum(dtype=np.int32)
        ids = _joined("i", parts, int(ends[-1]))
        if ids.view(np.uint32).max() >= vocabulary:  # one pass, which finds negative ids too
            raise ValueError("id out of range")
        return self._device.upload(ids), np.stack([ends - counts, ends], 1)

    def _launch_edits(self, logits: Tensor, ids: Tensor, bounds: Ints, amounts: Tensor, repeated: bool) -> None:
        arguments = *strided(logits), self._device.upload(bounds), ids, amounts, repeated, 512
        self._device.launch(kernels.edit_logits, (len(bounds),), *arguments)


@lru_cache(1024)
def _filter_settings(temperature: float, top_k: int, top_p: float, min_p: float, vocabulary: int) -> tuple[float, ...]:
    """The first four columns of the kernels' `settings`. The others are the uniform draw and the row of its mask."""
    if temperature == 0:
        return 0, 0, 1, math.inf
    cutoff = min(abs(temperature * math.log(min_p)), 1e38) if min_p > 0 else math.inf
    inverse = 1 / temperature if 1e-30 < temperature < 1e30 else min(max(1 / temperature, 1e-30), 1e30)
    return inverse, top_k if 0 < top_k < vocabulary else 0, top_p, cutoff


def _masks(allowed: Sequence[Ints | None], vocabulary: int) -> tuple[list[Ints], Ints]:
    """The draws' masks, cut to the vocabulary, and the index of each draw's among them, or -1."""
    words = -(-vocabulary // 32)
    masks = {row: mask[:words] for row, mask in enumerate(allowed) if mask is not None}
    if any(len(mask) < words for mask in masks.values()):
        raise ValueError("a mask does not cover the row")
    indexes = np.full(len(allowed), -1, np.int32)
    indexes[list(masks)] = np.arange(len(masks))
    return list(masks.values()), indexes


def _joined(typecode: str, parts: Sequence[Any], count: int) -> NDArray[Any]:
    """The parts' `count` values end to end. Arrays of this type, such as the engine's, are copied whole."""
    if set(map(type, parts)) == {array}:
        data = bytearray().join(parts)
        if len(data) == count * array(typecode).itemsize:
            return np.frombuffer(data, typecode)
    return np.fromiter(chain.from_iterable(parts), typecode, count)
