"""Runs a model's tower between its steps."""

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


class Encoder:
    """A worker of its own, so that streams keep their share of the compute thread while a picture is encoded.

    It encodes one item at a time, and only those that a running sequence did not find in the prefix cache.
    """

    def __init__(self, roster: RequestTracker, cache: EncoderCache) -> None:
        self._roster, self._cache = roster, cache
        self._model: Model | None = None
        self._work: _Work | None = None

    def wake(self, model: Model) -> None:
        self._model = model
        compute.thread.wake(self)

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
            for sequence in self._roster.scheduler.running.copy():
                if (pin := sequence.job.media.wanted(sequence.computed)) and pin.entry is entry:
                    self._roster.fail(sequence.job, explain(error, "media"))
        return True

    def close(self) -> None:
        self._model = self._work = None

    def _next(self) -> CachedEmbedding | None:
        """Hands finished items to the sequences that wait for them, and returns the item to encode next."""
        first = None
        for sequence in self._roster.scheduler.running.copy():
            job = sequence.job
            if job.inputs.missing:
                try:
                    if job.media.collect():
                        compute.thread.wake(job.worker)
                except Exception as error:
                    self._roster.fail(job, error)
                first = first or job.media.wanted(sequence.computed)
        return first.entry if first else None
