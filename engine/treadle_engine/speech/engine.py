"""The engine for speech models. It takes 30-second windows, and decodes those of all requests in one batch."""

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
from treadle_engine.runtime.device_check import checked_options
from treadle_engine.runtime.engine import BaseEngine
from treadle_engine.speech.alignment import first_frames
from treadle_engine.speech.vocabulary import SpeechVocabulary
from treadle_engine.speech.whisper import SlotStep, Whisper
from treadle_engine.speech.window_decode import SpeechTask, WindowDecode, WindowText
from treadle_types.errors import ModelError, ServerError, TreadleError

log = logging.getLogger("treadle.engine")


class SpeechEngine(BaseEngine):
    """Loads a Whisper, and queues windows for it from any thread."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        super().__init__(model, options)
        if self.checkpoint.config.get("model_type") != "whisper":
            raise ModelError(f"{model} is not a speech model; use a Whisper, such as openai/whisper-base")
        self.options = options = checked_options(self.checkpoint, options)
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

    def submit(self, task: SpeechTask, mel: NDArray[Any], frames: int, language: str | None) -> Future[WindowText]:
        """Queue a window for transcription. Setting `task.cancelled` stops it.

        `mel` is [2 * self.frames, bands]; its first `2 * frames` rows are sound, and the rest is padding.
        """
        if mel.shape != (2 * self.frames, self.bands) or not 0 < frames <= self.frames:
            raise ValueError(f"a window of shape {mel.shape} with {frames} frames does not fit this model")
        self.check_open()
        window = WindowDecode(self.vocabulary, task, mel, frames, language, self.max_context)
        compute.compute_thread.post(partial(self._runner.add, window))
        return window.result

    def _unload(self) -> None:
        compute.compute_thread.finish(self._runner.close)


class SpeechRunner:
    """Encodes windows while there are slots for them, and otherwise decodes. Only the compute thread touches it."""

    def __init__(self, model: Whisper) -> None:
        self._model: Whisper | None = model
        self._free = set(range(model.slots))
        self._waiting: dict[SpeechTask, deque[WindowDecode]] = {}  # tasks take turns, for fairness
        self._encoding: tuple[WindowDecode, Iterator[None]] | None = None
        self._decoding: list[WindowDecode] = []

    def add(self, window: WindowDecode) -> None:
        self._waiting.setdefault(window.task, deque()).append(window)
        if self._model is None:
            self.close()
        else:
            compute.compute_thread.wake(self)

    def step(self) -> bool:
        if (model := self._model) is None:
            return False
        self._fail([window for window in self._all() if window.task.cancelled], ServerError("it was cancelled"))
        if self._encoding is None and self._waiting and self._free:
            self._admit(model)
        if self._encoding and self._most_urgent() <= min([r.task.priority for r in self._decoding], default=2**31):
            work, affected = self._encode, [self._encoding[0]]
        else:
            work, affected = partial(self._decode, model), list(self._decoding)
        try:
            work()
        except Exception as error:
            log.exception("a step failed")
            cause = " ".join(str(memory.explain(error, "step")).split())
            self._fail(affected, ServerError(f"a step failed: {cause[:200]}"))
        return bool(self._waiting or self._encoding or self._decoding)

    def close(self) -> None:
        self._fail(self._all(), ServerError("the model is closed"))
        self._model = None

    def _all(self) -> list[WindowDecode]:
        encoding = [self._encoding[0]] if self._encoding else []
        return [*self._decoding, *encoding, *(window for queue in self._waiting.values() for window in queue)]

    def _most_urgent(self) -> int:
        assert self._encoding
        return min(task.priority for task in (self._encoding[0].task, *self._waiting))

    def _admit(self, model: Whisper) -> None:
        task = min(self._waiting, key=lambda task: task.priority)
        queue = self._waiting.pop(task)
        window = queue.popleft()
        if queue:
            self._waiting[task] = queue
        window.slot = min(self._free)  # memory is committed as it is used, so keep to the first slots
        self._free.remove(window.slot)
        assert window.mel is not None
        self._encoding, window.mel = (window, model.encode(window.slot, window.mel)), None

    def _encode(self) -> None:
        assert self._encoding
        window, slices = self._encoding
        if next(slices, True):  # each slice yields None, so this is the end
            self._encoding = None
            self._decoding.append(window)

    def _decode(self, model: Whisper) -> None:
        batch, rows = [], 0
        for window in self._decoding:  # in order, since a window's language may follow from those before it
            if (rows := rows + sum(len(tokens) for _, tokens in window.pending)) <= model.max_rows:
                batch.append(window)
        if not batch:
            return
        logits = model.step([SlotStep(window.slot, window.computed, window.pending) for window in batch])
        for window in batch:
            window_logits, logits = logits[: len(window.pending)], logits[len(window.pending) :]
            try:
                window.advance(window_logits)
            except TreadleError as error:
                self._fail([window], error)
            if window.ending:
                attention = model.attention(window.slot, window.first_position, window.best.parents, window.frames)
                text = window.text(first_frames(attention))
                self._remove(window)
                window.result.set_result(text)

    def _fail(self, windows: list[WindowDecode], error: TreadleError) -> None:
        for window in windows:
            if not window.result.done():
                self._remove(window)
                window.result.set_exception(error)

    def _remove(self, window: WindowDecode) -> None:
        if window.slot < 0:
            self._waiting[window.task].remove(window)
            if not self._waiting[window.task]:
                del self._waiting[window.task]
            return
        self._free.add(window.slot)
        if window in self._decoding:
            self._decoding.remove(window)
        else:
            self._encoding = None
