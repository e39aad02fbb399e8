"""The Triton backend as a rank uses it."""

from dataclasses import replace

from torch import Tensor

from treadle_engine.backends.base import Step
from treadle_engine.backends.triton.backend import TritonBackend
from treadle_engine.backends.triton.device import GraphReplay
from treadle_engine.platforms import Platform


class TritonRank(TritonBackend):
    def __init__(self, platform: Platform, only_all_reduce: bool) -> None:
        """Uses graphs only if `only_all_reduce`: other collectives have sizes that the host must first read."""
        super().__init__(replace(platform, graphs=platform.graphs and only_all_reduce))

    def buffer(self, rows: int, width: int, precise: bool = False) -> Tensor:
        return super().buffer(rows, width, precise).zero_()

    def host_call(self, call: Step, rows: int) -> None:
        if self.platform.graphs:
            call(rows)
        else:  # as a step of its own: the ops of one step share a count of rows, and those of `call` have another
            GraphReplay(self._queue, call, rows)(rows)
