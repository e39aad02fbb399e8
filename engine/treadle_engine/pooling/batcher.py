"""Packs the inputs of every request in flight into batches, and runs them on the compute thread."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from treadle_engine.options import EngineOptions
from treadle_engine.pooling.trunk import PoolingInput, Rows
from treadle_engine.runtime import compute, memory
from treadle_types.errors import ServerError

if TYPE_CHECKING:
    from treadle_engine.pooling.model import PoolingModel

_log = logging.getLogger("treadle.engine")


@dataclass(eq=False, slots=True)
class PoolingTask:
    """One request, of at least one input. Its callbacks run on the compute thread; at most one of them is called."""

    inputs: Sequence[PoolingInput]
    on_result: Callable[[list[Rows]], None]
    on_error: Callable[[Exception], None]
    per_token: bool = False
    priority: int = 0  # lower goes first
    over: bool = False
    taken: int = 0
    results: list[Rows] = field(default_factory=list)

    def cancel(self) -> None:
        self.over = True

    def fail(self, error: Exception) -> None:
        if not self.over:
            self.over = True
            self.on_error(error)


class Batcher:
    def __init__(self, model: PoolingModel, options: EngineOptions) -> None:
        self._model: PoolingModel | None = model
        self._options = options
        self._waiting: deque[PoolingTask] = deque()
        self._batch: list[PoolingTask] = []  # the owner of each input under way
        self._pass: Iterator[None] = iter(())
        self.forward_passes = self.computed_tokens = 0

    def step(self) -> bool:
        if all(work.over for work in self._batch):
            self._batch, inputs = self._take()
            self._pass = self._run(inputs)
            if not inputs:
                return False
        try:
            next(self._pass)
        except StopIteration:
            self._batch = []
        except Exception as error:
            _log.exception("a pooling step failed")
            cause = " ".join(str(memory.explain(error, "step")).split())
            for work in self._batch:
                work.fail(ServerError(f"the model failed: {cause:.200}"))
        return True

    def close(self) -> None:
        for work in (*self._batch, *self._waiting):
            work.fail(ServerError("the model is closed"))
        self._model, self._pass, self._batch, self._waiting = None, iter(()), [], deque()

    def add(self, work: PoolingTask) -> None:
        if self._model is None:
            work.fail(ServerError("the model is closed"))
        else:
            self._waiting.append(work)
            compute.thread.wake(self)

    def _take(self) -> tuple[list[PoolingTask], list[PoolingInput]]:
        """Requests take turns, an input each, so that a large one never holds up a small one."""
        live = [work for work in self._waiting if not work.over]
        urgent = min((work.priority for work in live), default=0)
        turns = deque(work for work in live if work.priority == urgent)
        owners: list[PoolingTask] = []
        inputs: list[PoolingInput] = []
        room = self._options.step_tokens
        while turns and len(inputs) < self._options.max_sequences:
            tokens = turns[0].inputs[turns[0].taken]
            if inputs and len(tokens.ids) > room:
                break
            work = turns.popleft()
            owners.append(work)
            inputs.append(tokens)
            room, work.taken = room - len(tokens.ids), work.taken + 1
            if work.taken < len(work.inputs):
                turns.append(work)
        self._waiting = turns + deque(work for work in live if work.priority != urgent)
        return owners, inputs

    def _run(self, inputs: list[PoolingInput]) -> Iterator[None]:
        assert self._model
        states, rows = yield from self._model.run(inputs)
        self.forward_passes += 1
        self.computed_tokens += sum(map(len, states))
        for index, work in enumerate(self._batch):
            work.results.append(states[index].copy() if work.per_token else rows[index : index + 1])
            if len(work.results) == len(work.inputs) and not work.over:
                work.over = True
                work.on_result(work.results)
