"""Detects turns of speech in live audio."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from treadle_multimodal.audio.mel import SAMPLE_RATE
from treadle_multimodal.audio.samples import Resampler, Samples
from treadle_multimodal.audio.voice import (
    FRAME,
    FRAMES_PER_SECOND,
    LOOKAHEAD_FRAMES,
    NOISE_FLOOR_FRAMES,
    SPEECH_THRESHOLD_DB,
    band_powers,
    best_pause,
    voiced,
)

FRAME_BYTES = 4 * FRAME
STEP_FRAMES = 5  # classified at a time
MAX_TURN_FRAMES = 28 * FRAMES_PER_SECOND  # a turn that goes on is cut at its best pause


@dataclass(frozen=True, slots=True)
class SpeechStarted:
    """The event that speech has begun."""

    start: float  # seconds since the first sample


@dataclass(frozen=True, slots=True)
class SpeechTurn:
    """The audio of one finished turn, and the second at which it starts."""

    start: float
    samples: Samples  # at 16 kHz

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / SAMPLE_RATE


class TurnDetector:
    """Splits a stream into turns, independently of its chunk sizes. Settings may change between calls of `feed`."""

    def __init__(self, rate: int) -> None:
        self.silence: float | None = 0.5  # seconds that end a turn; with None, only `take` does
        self.prefix = 0.3  # seconds kept before a turn's first voice
        self.rise = SPEECH_THRESHOLD_DB
        self.speaking = False
        self._rate, self._resample = rate, Resampler(rate, SAMPLE_RATE)
        self._buffer = bytearray()  # float32 samples from frame `_first` on
        self._powers = band_powers(np.zeros((0, FRAME), np.float32))  # [frames, bands], up to `_measured`
        self._first = self._measured = self._last_voice = 0

    @property
    def held_seconds(self) -> float:
        return len(self._buffer) / 4 / SAMPLE_RATE

    @property
    def seconds(self) -> float:
        return self._first / FRAMES_PER_SECOND + self.held_seconds

    def set_rate(self, rate: int) -> None:
        self._buffer += self._resample(np.zeros(0, np.float32), last=True).tobytes()
        self._rate, self._resample = rate, Resampler(rate, SAMPLE_RATE)

    def feed(self, samples: Samples) -> Iterator[SpeechStarted | SpeechTurn]:
        """Takes more samples, and yields the starts and the finished turns that they show."""
        self._buffer += self._resample(samples).tobytes()
        while self._measured + STEP_FRAMES <= self._first + len(self._buffer) // FRAME_BYTES:
            new = band_powers(self._samples(self._measured, self._measured + STEP_FRAMES).reshape(-1, FRAME))
            self._powers = np.concatenate([self._powers[-MAX_TURN_FRAMES:], new])
            self._measured += STEP_FRAMES
            if self.silence is not None and self._measured >= STEP_FRAMES + LOOKAHEAD_FRAMES:
                yield from self._detect(round(self.silence * FRAMES_PER_SECOND))

    def take(self) -> SpeechTurn:
        """Ends the turn now, and returns all the buffered audio."""
        self.set_rate(self._rate)
        self._buffer += bytes(-len(self._buffer) % FRAME_BYTES)
        self._measured = self._first + len(self._buffer) // FRAME_BYTES
        self.speaking = False
        return self._cut(self._measured)

    def _detect(self, silence: int) -> Iterator[SpeechStarted | SpeechTurn]:
        now = self._measured - LOOKAHEAD_FRAMES
        recent = self._powers[-2 * NOISE_FLOOR_FRAMES - LOOKAHEAD_FRAMES :]
        voice = voiced(recent, self.rise)[-STEP_FRAMES - LOOKAHEAD_FRAMES : -LOOKAHEAD_FRAMES]
        voiced_frames = [frame for frame in (now - STEP_FRAMES + voice.nonzero()[0]).tolist() if frame >= self._first]
        if not self.speaking:
            # At first there is nothing to tell speech from, and it may have begun at once.
            onset = (voiced_frames or [now])[0] if now > NOISE_FLOOR_FRAMES // 2 else 0
            self._cut(onset - round(self.prefix * FRAMES_PER_SECOND))
            if voiced_frames:
                self.speaking = True
                yield SpeechStarted(self._first / FRAMES_PER_SECOND)
        self._last_voice = voiced_frames[-1] + 1 if voiced_frames else self._last_voice
        if self.speaking and now - self._last_voice >= max(silence, 1):
            self.speaking = False
            yield self._cut(self._last_voice + silence)
        elif self.speaking and now - self._first >= MAX_TURN_FRAMES:
            recent = self._powers[-MAX_TURN_FRAMES // 2 :]
            yield self._cut(self._measured - len(recent) + best_pause(recent, 0, len(recent) - LOOKAHEAD_FRAMES))
            yield SpeechStarted(self._first / FRAMES_PER_SECOND)

    def _samples(self, start: int, end: int) -> Samples:
        stored = self._buffer[FRAME_BYTES * (start - self._first) : FRAME_BYTES * (end - self._first)]
        return np.frombuffer(stored, np.float32)

    def _cut(self, end: int) -> SpeechTurn:
        """Removes the buffered audio before frame `end`, and returns it."""
        end = max(end, self._first)
        turn = SpeechTurn(self._first / FRAMES_PER_SECOND, self._samples(self._first, end))
        del self._buffer[: FRAME_BYTES * (end - self._first)]
        self._first = end
        return turn
