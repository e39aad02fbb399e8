"""A loaded speech model that takes windows from any thread, and decodes those of all requests in one batch."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from numpy.typing import NDArray

from treadle_engine.options import EngineOptions
from treadle_engine.runtime import compute, memory
from treadle_engine.runtime.engine import BaseEngine
from treadle_engine.speech.alignment import first_frames
from treadle_engine.speech.reading import Task, WindowDecode, WindowText
from treadle_engine.speech.vocabulary import SpeechVocabulary
from treadle_engine.speech.whisper import Steps, Whisper
from treadle_types.errors import ModelError, ServerError, TreadleError

log = logging.getLogger("treadle.engine")


class SpeechEngine(BaseEngine):
    def __init__(self, model: str, options: EngineOptions) -> None:
        options.refuse_chat_options(model, "speech")
        super().__init__(model, options)
        if self.checkpoint.config.get("model_type") != "whisper":
            raise ModelError(f"{model} is not a speech model; use a Whisper, such as openai/whisper-base")
        whisper = self._load_weights(partial(Whisper, self.checkpoint, options))
        self.backend_name, self.device = whisper.backend.name, str(whisper.backend.device)
        self.bands, self.frames = whisper.encoder.bands, whisper.encoder.positions
        self.max_context = whisper.decoder.positions
        self.vocabulary = SpeechVocabulary(
            self.checkpoint, whisper.decoder.vocabulary, self.max_context, options.trust_remote_code
        )
        self._memory_bytes = whisper.weight_bytes + whisper.slots * whisper.slot_bytes
        self._runner = SpeechRunner(whisper)

    @property
    def memory_bytes(self) -> int:
        return self._memory_bytes

    def submit(self, task: Task, mel: NDArray[Any], frames: int, language: str | None) -> Future[WindowText]:
        """`mel` is [2 * self.frames, bands], and its first `2 * frames` rows are sound. `task.cancelled` stops it."""
        if mel.shape != (2 * self.frames, self.bands) or not 0 < frames <= self.frames:
            raise ValueError(f"a window of shape {mel.shape} with {frames} frames does not fit this model")
        self.check_open()
        reading = WindowDecode(self.vocabulary, task, mel, frames, language, self.max_context)
        compute.thread.post(partial(self._runner.add, reading))
        return reading.result

    def _unload(self) -> None:
        compute.thread.finish(self._runner.close)


class SpeechRunner:
    """Encodes windows while there are slots for them, and otherwise decodes. Only the compute thread touches it."""

    def __init__(self, model: Whisper) -> None:
        self._model: Whisper | None = model
        self._free = set(range(model.slots))
        self._waiting: dict[Task, deque[WindowDecode]] = {}  # tasks take turns, so a long recording holds nobody up
        self._encoding: tuple[WindowDecode, Iterator[None]] | None = None
        self._decoding: list[WindowDecode] = []

    def add(self, reading: WindowDecode) -> None:
        self._waiting.setdefault(reading.task, deque()).append(reading)
        if self._model is None:
            self.close()
        else:
            compute.thread.wake(self)

    def step(self) -> bool:
        if (model := self._model) is None:
            return False
        self._fail([reading for reading in self._all() if reading.task.cancelled], ServerError("it was cancelled"))
        if self._encoding is None and self._waiting and self._free:
            self._admit(model)
        if self._encoding and self._most_urgent() <= min([r.task.priority for r in self._decoding], default=2**31):
            work, concerned = self._encode, [self._encoding[0]]
        else:
            work, concerned = partial(self._decode, model), list(self._decoding)
        try:
            work()
        except Exception as error:
            log.exception("a step failed")
            cause = " ".join(str(memory.explain(error, "step")).split())
            self._fail(concerned, ServerError(f"a step failed: {cause[:200]}"))
        return bool(self._waiting or self._encoding or self._decoding)

    def close(self) -> None:
        self._fail(self._all(), ServerError("the model is closed"))
        self._model = None

    def _all(self) -> list[WindowDecode]:
        encoding = [self._encoding[0]] if self._encoding else []
        return [*self._decoding, *encoding, *(reading for queue in self._waiting.values() for reading in queue)]

    def _most_urgent(self) -> int:
        assert self._encoding
        return min(task.priority for task in (self._encoding[0].task, *self._waiting))

    def _admit(self, model: Whisper) -> None:
        task = min(self._waiting, key=lambda task: task.priority)
        queue = self._waiting.pop(task)
        reading = queue.popleft()
        if queue:
            self._waiting[task] = queue
        reading.slot = min(self._free)  # memory is committed as it is used, so keep to the first slots
        self._free.remove(reading.slot)
        assert reading.mel is not None
        self._encoding, reading.mel = (reading, model.listen(reading.slot, reading.mel)), None

    def _encode(self) -> None:
        assert self._encoding
        reading, slices = self._encoding
        if next(slices, True):
            self._encoding = None
            self._decoding.append(reading)

    def _decode(self, model: Whisper) -> None:
        batch, rows = [], 0
        for reading in self._decoding:  # in order, since a window's language may follow from those before it
            if (rows := rows + sum(len(tokens) for _, tokens in reading.pending)) <= model.most_rows:
                batch.append(reading)
        if not batch:
            return
        logits = model.step([Steps(reading.slot, reading.computed, reading.pending) for reading in batch])
        for reading in batch:
            own, logits = logits[: len(reading.pending)], logits[len(reading.pending) :]
            try:
                reading.advance(own)
            except TreadleError as error:
                self._fail([reading], error)
            if reading.ending:
                attention = model.attention(reading.slot, reading.first_position, reading.best.lineage, reading.frames)
                text = reading.text(first_frames(attention))
                self._remove(reading)
                reading.result.set_result(text)

    def _fail(self, readings: list[WindowDecode], error: TreadleError) -> None:
        for reading in readings:
            if not reading.result.done():
                self._remove(reading)
                reading.result.set_exception(error)

    def _remove(self, reading: WindowDecode) -> None:
        if reading.slot < 0:
            self._waiting[reading.task].remove(reading)
            if not self._waiting[reading.task]:
                del self._waiting[reading.task]
            return
        self._free.add(reading.slot)
        if reading in self._decoding:
            self._decoding.remove(reading)
        else:
            self._encoding = None
