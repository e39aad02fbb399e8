"""Runs a model's vision or audio encoder between its steps."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, NamedTuple

from treadle_engine.generation.media.encoder_cache import CachedEmbedding, EncoderCache
from treadle_engine.generation.request_tracker import RequestTracker
from treadle_engine.runtime import compute
from treadle_engine.runtime.memory import explain

if TYPE_CHECKING:
    from torch import Tensor

    from treadle_engine.models.model import Model


class _Work(NamedTuple):
    entry: CachedEmbedding
    slices: Generator[None, None, Tensor]


class MediaEncoder:
    """Encodes media as a separate `Steppable`, so that decoding keeps its share of the compute thread.

    It encodes one item at a time, and only those that a running sequence did not find in the prefix cache.
    """

    def __init__(self, tracker: RequestTracker, cache: EncoderCache) -> None:
        self._tracker, self._cache = tracker, cache
        self._model: Model | None = None
        self._work: _Work | None = None

    def wake(self, model: Model) -> None:
        self._model = model
        compute.compute_thread.wake(self)

    def step(self) -> bool:
        if self._work and not self._work.entry.pins:  # its requests were cancelled
            self._work = None
        entry = self._work.entry if self._work else self._next()
        if entry is None:
            return False
        try:
            assert self._model is not None and entry.tensors is not None
            self._work = self._work or _Work(entry, self._model.encode(entry.tensors))
            next(self._work.slices)
        except StopIteration as done:
            self._work = None
            self._cache.store(entry, done.value)
            self._next()
        except BaseException as error:
            self._work = None
            for sequence in self._tracker.scheduler.running.copy():
                if (pin := sequence.state.media.wanted(sequence.computed)) and pin.entry is entry:
                    self._tracker.fail(sequence.state, explain(error, "media"))
        return True

    def close(self) -> None:
        self._model = self._work = None

    def _next(self) -> CachedEmbedding | None:
        """Hands finished items to the sequences that wait for them, and returns the item to encode next."""
        first = None
        for sequence in self._tracker.scheduler.running.copy():
            state = sequence.state
            if state.inputs.unencoded:
                try:
                    if state.media.collect():
                        compute.compute_thread.wake(state.worker)
                except Exception as error:
                    self._tracker.fail(state, error)
                first = first or state.media.wanted(sequence.computed)
        return first.entry if first else None
