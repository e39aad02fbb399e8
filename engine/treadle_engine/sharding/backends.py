"""Backends for ranks, whose recorded passes can include collectives."""

from typing import Protocol

from torch import Tensor

from treadle_engine.backends.base import Backend, Step
from treadle_engine.backends.cpu import native
from treadle_engine.backends.native import NativeBackend
from treadle_engine.backends.reference import ReferenceBackend
from treadle_engine.options import EngineOptions
from treadle_engine.platforms import Platform


class RankBackend(Backend, Protocol):
    """A backend that can call Python within a pass. Its buffers start as zeros, which the parallel layers rely on."""

    def host_call(self, call: Step, rows: int) -> None:
        """Makes a Python call at this point of a pass, with the number of rows in it."""


class NativeRank(NativeBackend):
    """Records a pass as C++ programs with Python calls between them."""

    _steps: list[Step]  # of the pass that is being recorded

    def record(self, step: Step, max_rows: int) -> Step:
        steps = self._steps = []
        self._begin()
        try:
            step(max_rows)
        finally:
            self._recording = None

        def replay(rows: int) -> None:
            for part in steps:
                part(rows)

        return replay

    def host_call(self, call: Step, rows: int) -> None:
        if self._recording is None:
            call(rows)
        else:
            self._steps.append(call)
            self._begin()

    def all_reduce(self, out: Tensor, x: Tensor, memory: Tensor, rank: int, ranks: int, accumulate: bool) -> None:
        self._call("all_reduce", out, x, memory, rank, ranks, accumulate)

    def _begin(self) -> None:
        self._recording = native.Program(self.isa, self._invariant)
        self._steps.append(self._recording.run)


class ReferenceRank(ReferenceBackend):
    """The reference backend as a rank uses it."""

    def buffer(self, rows: int, width: int, precise: bool = False) -> Tensor:
        return super().buffer(rows, width, precise).zero_()

    def host_call(self, call: Step, rows: int) -> None:
        call(rows)


def open_rank_backend(platform: Platform, options: EngineOptions) -> RankBackend:
    """Creates the rank's version of the platform's backend."""
    if platform.backend == "native":
        return NativeRank(invariant=options.deterministic)
    if platform.backend == "reference":
        return ReferenceRank(platform.device)
    from treadle_engine.sharding.triton_rank import TritonRank

    return TritonRank(platform, only_all_reduce=options.pipeline_parallel == 1 and not options.expert_parallel)
