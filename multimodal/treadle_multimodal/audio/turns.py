"""Finds the turns of speech in sound that is still arriving."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from treadle_multimodal.audio.mel import SAMPLE_RATE
from treadle_multimodal.audio.samples import Resampler, Samples
from treadle_multimodal.audio.voice import (
    FRAME,
    FRAMES_A_SECOND,
    LAG,
    RISE,
    SURROUNDINGS,
    band_powers,
    quietest,
    voiced,
)

STEP = 5  # frames judged at a time
LONGEST = 28 * FRAMES_A_SECOND  # a turn that goes on is cut at its best pause


@dataclass(frozen=True, slots=True)
class Started:
    start: float  # seconds since the first sample


@dataclass(frozen=True, slots=True)
class SpeechTurn:
    start: float
    samples: Samples  # at 16 kHz

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / SAMPLE_RATE


class Turns:
    """The same turns however the samples arrive. Its settings may change between two feeds."""

    def __init__(self, rate: int) -> None:
        self.silence: float | None = 0.5  # seconds that end a turn; with None, only `take` does
        self.prefix = 0.3  # seconds kept before a turn's first voice
        self.rise = RISE
        self.speaking = False
        self._rate, self._resample = rate, Resampler(rate, SAMPLE_RATE)
        self._held = bytearray()  # float32 samples from frame `_first` on
        self._powers = band_powers(np.zeros((0, FRAME), np.float32))  # of the frames before `_measured`
        self._first = self._measured = self._last_voice = 0

    @property
    def held_seconds(self) -> float:
        return len(self._held) / 4 / SAMPLE_RATE

    @property
    def seconds(self) -> float:
        return self._first / FRAMES_A_SECOND + self.held_seconds

    def set_rate(self, rate: int) -> None:
        self._held += self._resample(np.zeros(0, np.float32), last=True).tobytes()
        self._rate, self._resample = rate, Resampler(rate, SAMPLE_RATE)

    def feed(self, samples: Samples) -> Iterator[Started | SpeechTurn]:
        self._held += self._resample(samples).tobytes()
        while self._measured + STEP <= self._first + len(self._held) // (4 * FRAME):
            new = band_powers(self._samples(self._measured, self._measured + STEP).reshape(-1, FRAME))
            self._powers = np.concatenate([self._powers[-LONGEST:], new])
            self._measured += STEP
            if self.silence is not None and self._measured >= STEP + LAG:
                yield from self._judge(round(self.silence * FRAMES_A_SECOND))

    def take(self) -> SpeechTurn:
        """All that is held, whether or not a turn has ended."""
        self.set_rate(self._rate)
        self._held += bytes(-len(self._held) % (4 * FRAME))
        self._measured = self._first + len(self._held) // (4 * FRAME)
        self.speaking = False
        return self._cut(self._measured)

    def _judge(self, silence: int) -> Iterator[Started | SpeechTurn]:
        now = self._measured - LAG
        voice = voiced(self._powers[-2 * SURROUNDINGS - LAG :], self.rise)[-STEP - LAG : -LAG]
        heard = [frame for frame in (now - STEP + voice.nonzero()[0]).tolist() if frame >= self._first]
        if not self.speaking:
            # At first there is nothing to tell speech from, and it may have begun at once.
            onset = (heard or [now])[0] if now > SURROUNDINGS // 2 else 0
            self._cut(onset - round(self.prefix * FRAMES_A_SECOND))
            if heard:
                self.speaking = True
                yield Started(self._first / FRAMES_A_SECOND)
        self._last_voice = heard[-1] + 1 if heard else self._last_voice
        if self.speaking and now - self._last_voice >= max(silence, 1):
            self.speaking = False
            yield self._cut(self._last_voice + silence)
        elif self.speaking and now - self._first >= LONGEST:
            recent = self._powers[-LONGEST // 2 :]
            yield self._cut(self._measured - len(recent) + quietest(recent, 0, len(recent) - LAG))
            yield Started(self._first / FRAMES_A_SECOND)

    def _samples(self, start: int, end: int) -> Samples:
        return np.frombuffer(
            self._held[4 * FRAME * (start - self._first) : 4 * FRAME * (end - self._first)], np.float32
        )

    def _cut(self, end: int) -> SpeechTurn:
        end = max(end, self._first)
        turn = SpeechTurn(self._first / FRAMES_A_SECOND, self._samples(self._first, end))
        del self._held[: 4 * FRAME * (end - self._first)]
        self._first = end
        return turn
