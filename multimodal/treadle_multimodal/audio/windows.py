"""Cuts one channel into the windows that a speech model reads: long silences left out, and every cut at a pause."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle_multimodal.audio.samples import Samples
from treadle_multimodal.audio.voice import (
    FRAME,
    FRAMES_PER_SECOND,
    LOOKAHEAD_FRAMES,
    NOISE_FLOOR_FRAMES,
    Flags,
    band_powers,
    best_pause,
    dilate,
    voiced,
)

LONG_SILENCE, MARGIN = 100, 25  # frames: the shortest silence that is left out, and what is kept of each of its ends
CONTEXT = LONG_SILENCE + NOISE_FLOOR_FRAMES + LOOKAHEAD_FRAMES  # on either side, which decide whether a frame is kept
STRIDE = 1000  # frames decided at a time
LEAD = 40  # frames kept before the first voice of a window
LATENESS = 0.1  # prefers late cuts, since a full window costs no more than a short one


@dataclass(frozen=True, slots=True)
class AudioWindow:
    """Frames of a recording, not all of them consecutive."""

    frames: Samples  # [frames, FRAME]
    powers: Samples  # [frames, bands]
    voiced: Flags  # [frames]
    places: NDArray[np.int64]  # [frames]: each one's index in the recording

    @classmethod
    def of(cls, samples: Samples, first: int = 0) -> AudioWindow:
        frames = samples.reshape(-1, FRAME)
        return cls(frames, band_powers(frames), np.ones(len(frames), bool), np.arange(first, first + len(frames)))

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, selection: slice | Flags) -> AudioWindow:
        return AudioWindow(
            self.frames[selection], self.powers[selection], self.voiced[selection], self.places[selection]
        )

    def __add__(self, later: AudioWindow) -> AudioWindow:
        return AudioWindow(*(np.concatenate([getattr(self, name), getattr(later, name)]) for name in self.__slots__))

    def seconds(self, start: int, end: int) -> tuple[float, float]:
        """Where in the recording the frames from `start` up to `end` lie."""
        start = min(start, len(self) - 1)
        last = min(max(end - 1, start), len(self) - 1)
        return int(self.places[start]) / FRAMES_PER_SECOND, (int(self.places[last]) + 1) / FRAMES_PER_SECOND

    def trimmed(self) -> AudioWindow:
        """Drops the frames up to shortly before the first speech. The result is empty if there is no speech."""
        return self[max(0, int(self.voiced.argmax()) - LEAD) :] if self.voiced.any() else self[:0]


class WindowSplitter:
    """Splits a stream into windows of at most `frames`, independently of its chunk sizes."""

    def __init__(self, frames: int, detect_voice: bool = True) -> None:
        self._size, self._detect = frames, detect_voice
        self._leftover = np.zeros(0, np.float32)  # less than a frame
        self._recent = self._speech = AudioWindow.of(self._leftover)
        self._decided = self._count = 0  # frames of `_recent` that are only context; frames in all

    def feed(self, samples: Samples, last: bool = False) -> Iterator[AudioWindow]:
        """Takes more samples, and yields the windows that are complete. `last` ends the stream."""
        samples = np.concatenate([self._leftover, samples])
        samples = np.pad(samples, (0, -len(samples) % FRAME if last else 0))
        framed, self._leftover = np.split(samples, [len(samples) // FRAME * FRAME])
        self._recent += AudioWindow.of(framed, self._count)
        self._count += len(framed) // FRAME
        while len(self._recent) >= self._decided + STRIDE + CONTEXT:
            self._decide(self._decided + STRIDE)
        if last:
            self._decide(len(self._recent))
        # A few seconds are held back, so that no window is left with a lone word.
        margin = self._size // 6
        while len(self._speech) > (0 if last else self._size + margin):
            speech, cut = self._speech, len(self._speech)
            if cut > self._size:
                latest = min(self._size, cut - margin)
                cut = best_pause(speech.powers[: self._size + margin], max(1, 2 * self._size // 3), latest, LATENESS)
            self._speech = speech[cut:]
            if len(window := speech[:cut].trimmed()):
                yield window

    def _decide(self, end: int) -> None:
        """Moves the recent frames up to `end` into the speech, without their long silences."""
        recent, new = self._recent[: end + CONTEXT], slice(self._decided, end)
        if self._detect:
            voice = voiced(recent.powers)
            near = dilate(np.pad(voice, LONG_SILENCE), LONG_SILENCE // 2)
            kept = ~dilate(~near, LONG_SILENCE // 2 - MARGIN)[LONG_SILENCE:-LONG_SILENCE]
            self._speech += AudioWindow(recent.frames, recent.powers, voice, recent.places)[new][kept[new]]
        else:
            self._speech += recent[new]
        self._decided = min(end, CONTEXT)
        self._recent = self._recent[end - self._decided :]
