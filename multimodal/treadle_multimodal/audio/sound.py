"""A recording, as a model with an audio tower takes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from treadle_multimodal.audio.recording import notices_by_digest, open_audio
from treadle_multimodal.io.content import Content
from treadle_multimodal.io.policy import TRUSTING, MediaPolicy


@dataclass(frozen=True)
class Sound:
    content: Content = field(repr=False)
    duration: float
    channels: int = 1
    channel: int | None = None  # the one to hear; None is the mix of all
    policy: MediaPolicy = field(default=TRUSTING, repr=False)

    def length(self, rate: int) -> int:
        return max(round(self.duration * rate), 1)

    def samples(self, rate: int) -> NDArray[np.float32]:
        """Mono, and exactly `length(rate)` of them."""
        samples, filled = np.zeros(self.length(rate), np.float32), 0
        for block in open_audio(self.content, self.policy).blocks(rate, apart=self.channel is not None):
            piece = block[: len(samples) - filled, self.channel or 0]
            samples[filled : filled + len(piece)] = piece
            filled += len(piece)
        return samples

    def speakers(self, names: Sequence[str]) -> dict[int, str | None]:
        """As `Recording.speakers` gives them."""
        return open_audio(self.content, self.policy).speakers(names)


def read_sound(content: Content, policy: MediaPolicy) -> Sound:
    recording = open_audio(content, policy)
    return Sound(content, recording.duration, recording.channels, policy=policy)


def missed(content: Content) -> list[str]:
    """What was left out of a file's sound when it was decoded, now or for a transcript or embedding that is cached."""
    return [f"{content.name} {words}" for words in sorted(notices_by_digest.get(content.digest) or ())]
