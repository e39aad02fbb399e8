"""Packs the inputs of every request in flight into batches, and runs them on the compute thread."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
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
    done: bool = False
    taken: int = 0
    results: list[Rows] = field(default_factory=list)

    def cancel(self) -> None:
        self.done = True

    def fail(self, error: Exception) -> None:
        if not self.done:
            self.done = True
            self.on_error(error)


class Batcher:
    """The `Steppable` of a pooling model. Only the compute thread calls it."""

    def __init__(self, model: PoolingModel, options: EngineOptions) -> None:
        self._model: PoolingModel | None = model
        self._options = options
        self._waiting: deque[PoolingTask] = deque()
        self._batch: list[PoolingTask] = []  # the task of each input in the current pass
        self._pass: Iterator[None] = iter(())
        self.forward_passes = self.computed_tokens = 0

    @property
    def memory_bytes(self) -> int:
        """Any thread may read it."""
        return model.memory_bytes if (model := self._model) else 0

    def step(self) -> bool:
        if all(task.done for task in self._batch):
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
            for task in self._batch:
                task.fail(ServerError(f"the model failed: {cause:.200}"))
        return True

    def close(self) -> None:
        for task in (*self._batch, *self._waiting):
            task.fail(ServerError("the model is closed"))
        self._model, self._pass, self._batch, self._waiting = None, iter(()), [], deque()

    def add(self, task: PoolingTask) -> None:
        if self._model is None:
            task.fail(ServerError("the model is closed"))
        else:
            self._waiting.append(task)
            compute.compute_thread.wake(self)

    def _take(self) -> tuple[list[PoolingTask], list[PoolingInput]]:
        """Form the next batch. Requests take turns, an input each, so that a large one never delays a small one."""
        live = [task for task in self._waiting if not task.done]
        urgent = min((task.priority for task in live), default=0)
        turns = deque(task for task in live if task.priority == urgent)
        owners: list[PoolingTask] = []
        inputs: list[PoolingInput] = []
        budget = self._options.step_tokens
        while turns and len(inputs) < self._options.max_sequences:
            tokens = turns[0].inputs[turns[0].taken]
            if inputs and len(tokens.ids) > budget:
                break
            task = turns.popleft()
            owners.append(task)
            inputs.append(tokens)
            budget, task.taken = budget - len(tokens.ids), task.taken + 1
            if task.taken < len(task.inputs):
                turns.append(task)
        self._waiting = turns + deque(task for task in live if task.priority != urgent)
        return owners, inputs

    def _run(self, inputs: list[PoolingInput]) -> Iterator[None]:
        assert self._model
        states, rows = yield from self._model.run(inputs)
        self.forward_passes += 1
        self.computed_tokens += len(states)
        on_host = states.cpu().numpy() if any(task.per_token for task in self._batch) else rows[0]
        bounds = list(accumulate((len(tokens.ids) for tokens in inputs), initial=0))
        for index, task in enumerate(self._batch):
            values = on_host[bounds[index] : bounds[index + 1]].copy() if task.per_token else rows[index]
            task.results.append(values)
            if len(task.results) == len(task.inputs) and not task.done:
                task.done = True
                task.on_result(task.results)
