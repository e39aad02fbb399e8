"""Audio as the input of a model with an audio tower."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from treadle_multimodal.audio.recording import decode_notices, open_audio
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import DEFAULT_POLICY, MediaPolicy


@dataclass(frozen=True)
class Sound:
    """One channel of a recording, or the mix of all, not yet decoded."""

    content: Content = field(repr=False)
    duration: float
    channels: int = 1
    channel: int | None = None  # the channel to use; None mixes them all
    policy: MediaPolicy = field(default=DEFAULT_POLICY, repr=False)

    def length(self, rate: int) -> int:
        return max(round(self.duration * rate), 1)

    def window_edges(self, rate: int, max_samples: int) -> tuple[int, ...]:
        """The first sample of each of the fewest equal windows that are short enough, and then the end."""
        length = self.length(rate)
        windows = -(-length // max_samples)
        return tuple(length * window // windows for window in range(windows + 1))

    def samples(self, rate: int) -> NDArray[np.float32]:
        """Decodes exactly `length(rate)` mono samples."""
        samples, filled = np.zeros(self.length(rate), np.float32), 0
        for block in open_audio(self.content, self.policy).blocks(rate, split_channels=self.channel is not None):
            piece = block[: len(samples) - filled, self.channel or 0]
            samples[filled : filled + len(piece)] = piece
            filled += len(piece)
        return samples

    def speakers(self, names: Sequence[str]) -> dict[int, str | None]:
        """Maps each channel to use to its speaker's name; see `Recording.speakers`."""
        return open_audio(self.content, self.policy).speakers(names)


def read_sound(content: Content, policy: MediaPolicy) -> Sound:
    recording = open_audio(content, policy)
    return Sound(content, recording.duration, recording.channels, policy=policy)


def audio_notices(content: Content) -> list[str]:
    """Returns the notices from decoding a file's audio, in this request or an earlier one whose result is cached."""
    return [f"{content.name} {words}" for words in sorted(decode_notices.get(content.digest) or ())]
