"""Samples a video's frames for a model, from the file's index and without decoding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from treadle_multimodal.image.picture import Picture, Size, picture_format
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.isolation import run_decoder
from treadle_multimodal.io.memo import ContentCache, cached_probe
from treadle_multimodal.io.policy import DEFAULT_POLICY, MediaPolicy
from treadle_multimodal.video import TIME_EPSILON
from treadle_types.errors import MediaError

DOWNSCALE_MIN_PIXELS = 1_000_000  # pixels, above which frames are scaled down as they are decoded
THUMBNAIL_SIZE = 128, 128
MAX_PIXEL_NOISE = 16  # two frames are alike if no pixel of their thumbnails differs by more

_damaged_frames = ContentCache(4 << 20)  # the frames that could not be decoded, by file and time


@dataclass(frozen=True)
class Clip:
    """Some frames of a video, and the second at which each is shown. `width` and `height` are upright."""

    content: Content = field(repr=False)
    width: int
    height: int
    duration: float
    times: Sequence[float]
    has_sound: bool = False
    keyframes: Sequence[float] = field(default=(), repr=False)  # the times from which decoding can start
    policy: MediaPolicy = field(default=DEFAULT_POLICY, repr=False)

    def frames(self, at_least: Size | None = None) -> Iterator[PIL.Image.Image]:
        """Yields an RGB picture for each of `times`. `at_least` allows smaller ones, as in `Picture.decode`."""
        shrink = 1
        if at_least and self.width * self.height > DOWNSCALE_MIN_PIXELS:
            shrink = max(int(min(self.width / at_least[0], self.height / at_least[1]) / 2), 1)
        size, name = (self.width // shrink, self.height // shrink), self.content.name
        arguments = self.content, self.policy, list(self.times), list(self.keyframes), size
        for found in run_decoder(self.policy, name, _decoder_module(self.content).frames, *arguments):
            if isinstance(found, np.ndarray):
                yield PIL.Image.fromarray(found)
            else:
                _damaged_frames.put((self.content.digest, found["damaged"]), True)

    def damaged(self) -> list[float]:
        """Returns the times at or just before which decoding met damage, in this request or an earlier one."""
        return [time for time in self.times if _damaged_frames.get((self.content.digest, time))]

    def at_rate(self, fps: float) -> Clip:
        """Keeps the frames that are on screen at each tick of `fps`."""
        times, fps = np.asarray(self.times), min(fps, 1 / TIME_EPSILON)
        ticks = np.ceil((times - times[0] - TIME_EPSILON) * fps)  # the first that finds each frame shown
        last = max(math.ceil((self.duration - times[0] - TIME_EPSILON) * fps), 1)
        return replace(self, times=times[np.diff(ticks, append=last) > 0].tolist())

    def spread(self, count: int) -> Clip:
        """Keeps at most `count` frames, evenly spaced from the first to the last."""
        if count >= len(self.times):
            return self
        times = np.asarray(self.times)
        shown = np.searchsorted(times, np.linspace(times[0], times[-1], count) + TIME_EPSILON) - 1
        # Where frames are sparse, several moments find the same one; its neighbours make up the number.
        steps = np.arange(count)
        shown = np.minimum(np.maximum.accumulate(shown - steps), len(times) - count) + steps
        return replace(self, times=times[shown].tolist())

    def distinct(self) -> Clip:
        """Drops each frame that looks like the last one kept. This decodes the frames."""
        kept = cached_probe(_distinct, self.content, self.policy, tuple(self.times), tuple(self.keyframes))
        return replace(self, times=list(itertools.compress(self.times, kept)))

    def pictures(self) -> list[Picture]:
        """Returns the frames as pictures, for a model that takes no video."""
        decoder = _SequentialDecoder(self)
        size = self.width, self.height
        return [
            _Frame(self.content, round(time * 1e6), *size, decoder=decoder, position=index)
            for index, time in enumerate(self.times)
        ]


class _SequentialDecoder:
    """Decodes a clip's frames in one pass, as long as they are requested in order."""

    def __init__(self, clip: Clip) -> None:
        self._clip, self._next = clip, -1
        self._frames: Iterator[PIL.Image.Image] = iter(())

    def frame(self, position: int, at_least: Size | None) -> PIL.Image.Image:
        if position != self._next:
            self._frames = replace(self._clip, times=self._clip.times[position:]).frames(at_least)
        image, self._next = next(self._frames), position + 1
        if self._next == len(self._clip.times):
            next(self._frames, None)  # lets the decoder finish
        return image


@dataclass(frozen=True, kw_only=True)
class _Frame(Picture):
    """A video frame that acts as a `Picture`."""

    decoder: _SequentialDecoder
    position: int

    def decode(self, at_least: Size | None = None) -> PIL.Image.Image:
        return self.decoder.frame(self.position, at_least)


def read_clip(content: Content, policy: MediaPolicy) -> Clip | None:
    """Reads a video's index into a clip of all its frames. Returns None for a file that has only sound."""
    if not (found := cached_probe(_decoder_module(content).index, content, policy)):
        return None
    header, times, keyframes = found
    return Clip(content, times=times, keyframes=keyframes.tolist(), policy=policy, **header)


def sample_frames(
    clip: Clip, fps: float | None, frames: int | None, default_fps: float, default_max_frames: int
) -> Clip:
    """Samples by rate, by count, or else by the model's defaults. Raises `MediaError` above `max_pages` frames."""
    if fps is not None:
        clip = clip.at_rate(fps)
    if fps is None and frames is None:
        frames = max(min(round(default_fps * clip.duration), default_max_frames, clip.policy.max_pages), 1)
    clip = clip.spread(frames or len(clip.times))
    if len(clip.times) > clip.policy.max_pages:
        raise MediaError(
            f"{clip.content.name} would give {len(clip.times):,} frames, over the limit of {clip.policy.max_pages:,};"
            " ask for fewer"
        )
    return replace(clip, times=tuple(map(float, clip.times)))


def _decoder_module(content: Content) -> Any:
    """The module with this kind of file's `index` and `frames`."""
    if picture_format(content.head):
        from treadle_multimodal.video import animation

        return animation
    from treadle_multimodal.video import movie

    return movie


def _distinct(
    content: Content, policy: MediaPolicy, times: Sequence[float], keyframes: Sequence[float]
) -> Iterator[bool]:
    """Yields whether to keep each frame. One answer a frame keeps a long still scene within the decode timeout."""
    found = _decoder_module(content).frames(content, policy, times, keyframes, THUMBNAIL_SIZE)
    last: NDArray[np.int16] | None = None
    for pixels in (item for item in found if isinstance(item, np.ndarray)):
        if is_new := bool(last is None or np.abs(pixels - last).max() > MAX_PIXEL_NOISE):
            last = pixels.astype(np.int16)
        yield is_new
