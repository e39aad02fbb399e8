"""Transcribes one recording: cuts it into windows, keeps a few at the engine, and emits segments in order."""

from collections import Counter, deque
from concurrent.futures import Future
from contextlib import closing
from functools import cache
from typing import NamedTuple

import numpy as np

from treadle.cores.speech.phrases import interpret
from treadle.cores.speech.request import SpeechRequest, TranscriptUpdate
from treadle.cores.speech.transcript import moved
from treadle.types.job import Job
from treadle_engine import SpeechEngine, SpeechTask, WindowText
from treadle_multimodal import MediaPolicy
from treadle_multimodal.audio import SAMPLE_RATE, Samples, log_mel, open_audio
from treadle_multimodal.audio.samples import MAX_FLOAT_PEAK
from treadle_multimodal.audio.voice import FRAME
from treadle_multimodal.audio.windows import AudioWindow, WindowSplitter
from treadle_types.errors import MediaError, RequestError

MAX_PENDING_WINDOWS = 8  # enough for a full batch; it bounds a request's memory
CANNOT_TRANSLATE = "whisper-large-v3-turbo"  # asked to, it answers in the language that was spoken
LIKELY_SECONDS = 10.0  # the weight of `likely_language`
MIN_PEAK = 0.1  # a window whose peak is lower is raised to this
# Whisper was trained on microphones and errs on digital silence, so a little noise is added.
NOISE_LEVEL = 0.01  # of a window's standard deviation


@cache
def _noise(frames: int) -> Samples:
    return np.random.default_rng(0).standard_normal(frames * FRAME, np.float32)


class _PendingWindow(NamedTuple):
    """A window that the engine has been given."""

    window: AudioWindow
    channel: str | None
    text: Future[WindowText]
    splits: int  # how many times its sound has been split and retried
    in_repetition: bool = False  # the window that it was split from seemed to repeat one phrase


class Transcription:
    """One request's work. It runs on a thread of its own, and puts `TranscriptUpdate`s in the job."""

    def __init__(self, engine: SpeechEngine, request: SpeechRequest, job: Job) -> None:
        for language in (request.language, *request.languages):
            engine.vocabulary.check(language, request.translate)
        if request.translate and (name := engine.checkpoint.name).rstrip("/").endswith(CANNOT_TRANSLATE):
            raise RequestError(f"{name} was not trained to translate; use one such as openai/whisper-large-v3")
        self._engine, self._request, self._job = engine, request, job
        votes = {request.likely_language: LIKELY_SECONDS} if request.likely_language else {}
        prompt_ids = engine.vocabulary.prompt_ids(request.prompt)
        self._notices: list[str] = []
        shown = len(prompt_ids) - 2  # less the special tokens before and after the prompt
        if request.prompt.strip() and shown < len(engine.vocabulary.tokenizer.encode(" " + request.prompt.strip())):
            self._notices.append(f"only the last {shown} tokens of the prompt fit")
        settings = request.translate, request.temperature, request.beams, request.priority, request.languages
        self._task = SpeechTask(prompt_ids, *settings, votes)
        self._pending: deque[_PendingWindow] = deque()
        self._spoken: Counter[str | None] = Counter({request.language: 0})  # frames of each language
        self._duration = 0.0

    def run(self, policy: MediaPolicy) -> None:
        """Transcribe the recording. This blocks until the job has its last item."""
        self._job.on_cancel(self._stop)
        try:
            self._read(policy)
        finally:
            self._stop()

    def _stop(self) -> None:
        self._task.cancelled = True

    def _read(self, policy: MediaPolicy) -> None:
        audio = self._request.audio
        recording = open_audio(audio.source, policy, audio.rate)
        if audio.channels and len(audio.channels) != recording.channels:
            channel_count = "one channel" if recording.channels == 1 else f"{recording.channels} channels"
            raise MediaError(f"{recording.name} has {channel_count}, but channels names {len(audio.channels)}")
        self._duration = round(recording.duration, 3)
        self._job.put(TranscriptUpdate(self._duration))
        names = recording.speakers(audio.channels) if audio.channels else {0: None}
        cutters = [WindowSplitter(self._engine.frames, self._request.voice_detection) for _ in names]

        def feed(block: Samples, last: bool = False) -> None:
            for (channel, name), cutter in zip(names.items(), cutters, strict=True):
                for window in cutter.feed(block[:, channel], last):
                    self._collect(MAX_PENDING_WINDOWS - 1)
                    self._pending.append(self._submit(window, name, self._request.language))

        with closing(recording.blocks(SAMPLE_RATE, split_channels=bool(audio.channels))) as blocks:
            for block in blocks:
                if self._task.cancelled:
                    return
                feed(block)
        feed(np.zeros((0, recording.channels), np.float32), last=True)
        self._collect(0)
        language, notices = self._spoken.most_common(1)[0][0], self._notices + recording.notices
        self._job.put(TranscriptUpdate(self._duration, (), language, last=True, notices=notices), last=True)

    def _submit(
        self, window: AudioWindow, channel: str | None, language: str | None, splits: int = 0, repeats: bool = False
    ) -> _PendingWindow:
        samples = window.frames.ravel()
        if 0 < (peak := float(np.abs(samples).max())) < MIN_PEAK:
            samples = samples * np.float32(MIN_PEAK / peak)
        elif peak > MAX_FLOAT_PEAK:
            samples = samples / np.float32(peak)
        samples = samples + NOISE_LEVEL * samples.std() * _noise(self._engine.frames)[: len(samples)]
        mel = log_mel(samples, self._engine.bands, 2 * self._engine.frames)
        return _PendingWindow(
            window, channel, self._engine.submit(self._task, mel, len(window), language), splits, repeats
        )

    def _collect(self, max_pending: int) -> None:
        """Emit finished windows in order, retrying doubtful parts, until at most `max_pending` are left."""
        while len(self._pending) > max_pending or (self._pending and self._pending[0].text.done()):
            window, channel, future, splits, in_repetition = self._pending.popleft()
            text = future.result()
            segments, retry_parts, repeats = interpret(
                window, text, channel, self._engine.vocabulary, splits, in_repetition
            )
            retries = [self._submit(part, channel, text.language, splits + 1, repeats) for part in retry_parts]
            self._pending.extendleft(reversed(retries))
            if segments:
                self._spoken[text.language] += len(window)
                segments = [moved(segment, 0, self._duration) for segment in segments]
                self._job.put(TranscriptUpdate(self._duration, segments, self._spoken.most_common(1)[0][0]))
