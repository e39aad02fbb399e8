"""Which frames of a video a model sees. Choosing them takes the index of the file, and decodes nothing."""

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
from treadle_multimodal.io.content import Content
from treadle_multimodal.io.isolation import decoded
from treadle_multimodal.io.memo import ContentCache, survey
from treadle_multimodal.io.policy import TRUSTING, MediaPolicy
from treadle_multimodal.video.timing import INSTANT
from treadle_types.errors import MediaError

LARGE = 1_000_000  # pixels, above which frames are scaled down as they are decoded
THUMBNAIL, NOISE = (128, 128), 16  # frames are alike if, at this size, no pixel differs by more than this

_damage = ContentCache(4 << 20)  # the frames that could not be decoded, by file and time


@dataclass(frozen=True)
class Clip:
    """Some frames of a video, and the second at which each is shown. `width` and `height` are upright."""

    content: Content = field(repr=False)
    width: int
    height: int
    duration: float
    times: Sequence[float]
    has_sound: bool = False
    starts: Sequence[float] = field(default=(), repr=False)  # the frames from which decoding can start
    policy: MediaPolicy = field(default=TRUSTING, repr=False)

    def frames(self, at_least: Size | None = None) -> Iterator[PIL.Image.Image]:
        """An RGB picture for each of `times`. As in `Picture.decode`, they may be smaller if that will do."""
        shrink = 1
        if at_least and self.width * self.height > LARGE:
            shrink = max(int(min(self.width / at_least[0], self.height / at_least[1]) / 2), 1)
        size, name = (self.width // shrink, self.height // shrink), self.content.name
        arguments = self.content, self.policy, list(self.times), list(self.starts), size
        for found in decoded(self.policy, name, _reader(self.content).frames, *arguments):
            if isinstance(found, np.ndarray):
                yield PIL.Image.fromarray(found)
            else:
                _damage.put((self.content.digest, found["damaged"]), True)

    def damaged(self) -> list[float]:
        """The times at or just before which decoding met damage, now or for an embedding that is cached."""
        return [time for time in self.times if _damage.get((self.content.digest, time))]

    def at_rate(self, fps: float) -> Clip:
        times = np.asarray(self.times)
        ticks = np.ceil((times - times[0] - INSTANT) * min(fps, 1 / INSTANT))  # the first that finds each frame shown
        last = max(math.ceil((self.duration - times[0] - INSTANT) * min(fps, 1 / INSTANT)), 1)
        return replace(self, times=times[np.diff(ticks, append=last) > 0].tolist())

    def spread(self, count: int) -> Clip:
        """At most `count` frames, evenly from the first to the last."""
        if count >= len(self.times):
            return self
        times = np.asarray(self.times)
        shown = np.searchsorted(times, np.linspace(times[0], times[-1], count) + INSTANT) - 1
        # Where frames are sparse, several moments find the same one; its neighbours make up the number.
        steps = np.arange(count)
        shown = np.minimum(np.maximum.accumulate(shown - steps), len(times) - count) + steps
        return replace(self, times=times[shown].tolist())

    def distinct(self) -> Clip:
        """Without the frames that look like the last one kept. This decodes them."""
        kept = survey(_distinct, self.content, self.policy, tuple(self.times), tuple(self.starts))
        return replace(self, times=list(itertools.compress(self.times, kept)))

    def pictures(self) -> list[Picture]:
        """The frames for a model that takes only pictures."""
        reel = _Reel(self)
        size = self.width, self.height
        return [
            _Frame(self.content, round(time * 1e6), *size, reel=reel, place=at) for at, time in enumerate(self.times)
        ]


class _Reel:
    """Frames that are asked for in their order are decoded in one pass."""

    def __init__(self, clip: Clip) -> None:
        self._clip, self._next = clip, -1
        self._frames: Iterator[PIL.Image.Image] = iter(())

    def frame(self, place: int, at_least: Size | None) -> PIL.Image.Image:
        if place != self._next:
            self._frames = replace(self._clip, times=self._clip.times[place:]).frames(at_least)
        image, self._next = next(self._frames), place + 1
        if self._next == len(self._clip.times):
            next(self._frames, None)  # lets the decoder finish
        return image


@dataclass(frozen=True, kw_only=True)
class _Frame(Picture):
    reel: _Reel
    place: int

    def decode(self, at_least: Size | None = None) -> PIL.Image.Image:
        return self.reel.frame(self.place, at_least)


def read_clip(content: Content, policy: MediaPolicy) -> Clip | None:
    """A clip of every frame, or None for a file that has only sound."""
    if not (found := survey(_reader(content).index, content, policy)):
        return None
    header, times, starts = found
    return Clip(content, times=times, starts=starts.tolist(), policy=policy, **header)


def sampled(clip: Clip, fps: float | None, frames: int | None, usual_fps: float, usual_most: int) -> Clip:
    if fps is not None:
        clip = clip.at_rate(fps)
    if fps is None and frames is None:
        frames = max(min(round(usual_fps * clip.duration), usual_most, clip.policy.max_pages), 1)
    clip = clip.spread(frames or len(clip.times))
    if len(clip.times) > clip.policy.max_pages:
        raise MediaError(
            f"{clip.content.name} would give {len(clip.times):,} frames, over the limit of {clip.policy.max_pages:,};"
            " ask for fewer"
        )
    return replace(clip, times=tuple(map(float, clip.times)))


def _reader(content: Content) -> Any:
    """The module with this kind of file's `index` and `frames`."""
    if picture_format(content.head):
        from treadle_multimodal.video import animation

        return animation
    from treadle_multimodal.video import movie

    return movie


def _distinct(content: Content, policy: MediaPolicy, times: Sequence[float], starts: Sequence[float]) -> Iterator[bool]:
    """Whether to keep each frame. An answer for each keeps a long, still stretch from passing for a hung decoder."""
    found = _reader(content).frames(content, policy, times, starts, THUMBNAIL)
    last: NDArray[np.int16] | None = None
    for pixels in (item for item in found if isinstance(item, np.ndarray)):
        if is_new := bool(last is None or np.abs(pixels - last).max() > NOISE):
            last = pixels.astype(np.int16)
        yield is_new
