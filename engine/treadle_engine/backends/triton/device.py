"""Queues work on a device without ever waiting for it: launches, pinned transfers, and the replay of steps as graphs.

Index tensors live on the host. An op turns one into a feed: a device tensor and the function that fills it. A graph
freezes its kernels' arguments, so all that changes between replays reaches them through feeds.
"""

from __future__ import annotations

import gc
import math
from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.base import Step
from treadle_engine.platforms.base import CAPTURING, Platform

Ints = NDArray[np.int32]
Fill = Callable[[int], Ints]  # from the number of rows that are not padding
Feeds = dict[Hashable, tuple[Tensor, Fill]]

OPTIONS = {"enable_fp_fusion": True}  # Triton's default for it differs by version


def buckets(max_rows: int) -> list[int]:
    """The row counts that get a CUDA graph. They are sparse up to about 128, where padding costs little."""
    sizes = [1, 2, 4, 8, 16]
    while sizes[-1] < max_rows:
        sizes.append(sizes[-1] + max(16, 1 << sizes[-1].bit_length() - (2 if sizes[-1] < 128 else 3)))
    return [*(size for size in sizes if size < max_rows), max_rows]


def strided(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """A matrix as the kernels take it: the tensor and its row stride."""
    if tensor is None:
        return None, 0
    if tensor.shape[1] > 1 and tensor.stride(1) != 1:
        raise ValueError("a row's columns are not adjacent")
    return tensor, tensor.stride(0)


def check_shape(tensor: Tensor, rows: int, width: int) -> None:
    """Checks a kernel's argument, as an access out of bounds would break every model on the device."""
    if len(tensor) < rows or tensor.shape[1] != width:
        raise ValueError(f"a tensor of {list(tensor.shape)} has the wrong width or too few rows for {[rows, width]}")


def host(indices: Tensor) -> Ints:
    """A NumPy view of an index tensor, so that a feed sees what the caller writes there later."""
    return indices.numpy(force=True)


def address_key(*tensors: Tensor | None) -> Hashable:
    """A key that identifies tensors by their memory, under which ops share a feed."""
    return tuple(None if tensor is None else tensor.data_ptr() for tensor in tensors)


@dataclass(slots=True)
class _Pass:
    """The state of one Python run of a step."""

    live_rows: int  # rows that are not padding
    static_feeds: dict[Hashable, Tensor] | None = None  # with graphs: the feeds' tensors, which all buckets share
    feeds: Feeds = field(default_factory=dict)


class Device:
    """Launches kernels and transfers on one accelerator, asynchronously."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.place = torch.device(platform.device)
        self._runtime = platform.runtime
        self._pass: _Pass | None = None
        self._capture_stream: Any = None
        self._first_graph: Any = None  # keeps the pool alive

    def select(self) -> None:
        """Makes this the thread's current device, since one thread steps the models of every device."""
        if self._runtime is not None:
            self._runtime.set_device(self.place)

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        if not math.prod(grid):
            return
        self.select()
        if self.platform.interpreted:
            with np.errstate(all="ignore"):  # lanes that a mask hides compute on infinities
                kernel[grid](*arguments, **constants)
        else:
            kernel[grid](*arguments, **constants, **OPTIONS)

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Starts a copy to the device through pinned memory. The caller may overwrite `array` at once."""
        self.select()
        source = torch.from_numpy(array)
        target = self.empty(source.dtype, *source.shape) if into is None else into[: len(source)]
        return target.copy_(source if self.place.type == "cpu" else source.pin_memory(), non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Starts a copy to the host, and returns a function that waits for that copy and not for later work."""
        copy = tensor.to("cpu", non_blocking=True, copy=True)
        if self._runtime is None:
            return copy.numpy
        self.select()
        done = self._runtime.Event()
        done.record()

        def wait() -> NDArray[Any]:
            done.synchronize()
            return copy.numpy()

        return wait

    def feed(self, key: Hashable, rows: int, size: int, fill: Fill) -> Tensor:
        """The device's copy of `fill(live rows)`, of at most `size` entries. A step's ops share it by key."""
        if (current := self._pass) is None:
            return self.upload(fill(rows))
        if (key := (key, size)) not in current.feeds:
            if current.static_feeds is None:
                tensor = self.upload(fill(rows))
            else:
                if key not in current.static_feeds:
                    current.static_feeds[key] = self.empty(torch.int32, size)
                self.upload(fill(current.live_rows), tensor := current.static_feeds[key])
            current.feeds[key] = tensor, fill
        return current.feeds[key][0]

    def run(self, step: Step, rows: int, current: _Pass) -> None:
        outer, self._pass = self._pass, current
        try:
            step(rows)
        finally:
            self._pass = outer

    def capture(self, work: Callable[[], None]) -> Any:
        """Captures `work` as a graph without running it. Unlike `torch.cuda.graph`, it does not wait for the device."""
        self._capture_stream = self._capture_stream or self._runtime.Stream()
        # Nothing that a graph allocates outlives its run, so all of them can share their memory, in any order.
        pool = None if self._first_graph is None else self._first_graph.pool()
        graph, collecting = self._runtime.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting a closed model's graphs now would spoil this one
        try:
            with self._runtime.stream(self._capture_stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")  # another thread may be loading a model
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        if pool is None:
            self._first_graph = graph
        return graph


class GraphReplay:
    """A recorded step. With graphs, each bucket's first run is eager, to compile its kernels, and is then captured."""

    def __init__(self, device: Device, step: Step, max_rows: int) -> None:
        self._device, self._step, self._buckets = device, step, buckets(max_rows)
        self._graphs: dict[int, tuple[Any, Feeds]] = {}
        self._static_feeds: dict[Hashable, Tensor] = {}

    def __call__(self, rows: int) -> None:
        if rows > self._buckets[-1]:
            raise ValueError("more rows than the step was recorded for")
        if rows and self._device.platform.graphs:
            self._run(self._buckets[bisect_left(self._buckets, rows)], rows)
        elif rows:
            self._device.run(self._step, rows, _Pass(rows))

    def warm_up(self) -> None:
        """Runs on nothing but padding, to compile, capture and take the working memory before requests come."""
        if self._device.platform.graphs:
            for bucket in reversed(self._buckets):  # the rest fit in the memory of the largest
                self._run(bucket, 0)
        else:
            self._device.run(self._step, self._buckets[-1], _Pass(0, {}))

    def _run(self, bucket: int, live_rows: int) -> None:
        device = self._device
        device.select()
        if bucket in self._graphs:
            graph, feeds = self._graphs[bucket]
            for tensor, fill in feeds.values():
                device.upload(fill(live_rows), tensor)
            graph.replay()
            return
        current = _Pass(live_rows, self._static_feeds)
        device.run(self._step, bucket, current)
        with CAPTURING:
            self._graphs[bucket] = device.capture(lambda: device.run(self._step, bucket, current)), current.feeds
