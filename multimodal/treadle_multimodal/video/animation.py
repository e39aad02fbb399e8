"""Animated GIF, WebP, PNG and AVIF, with the same `index` and `frames` as `movie`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageSequence

from treadle_multimodal.image.picture import Size, open_image, upright_size
from treadle_multimodal.image.pixels import to_rgb
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import MediaPolicy
from treadle_multimodal.video import TIME_EPSILON
from treadle_types.errors import MediaError

DEFAULT_FRAME_MILLISECONDS = 100  # as browsers show a frame that gives no delay


def index(content: Content, policy: MediaPolicy) -> Iterator[Any]:
    """Yields the header, the time of each frame, and no key frames: each frame is drawn over those before it."""
    with open_image(content) as image:
        width, height = upright_size(image, content, policy)
        if getattr(image, "n_frames", 1) > policy.max_pages:
            raise MediaError(f"{content.name} has more than the limit of {policy.max_pages:,} frames")
        if image.format == "GIF" and not content.data.rstrip(b"\0\r\n").endswith(b";"):
            raise EOFError("its end is missing")
        spans = np.array(list(_spans(image, content, policy)))
    yield {"width": width, "height": height, "duration": float(spans[-1, 1])}
    yield spans[:, 0]
    yield np.zeros(0)


def frames(
    content: Content, policy: MediaPolicy, times: Sequence[float], keyframes: Sequence[float], size: Size
) -> Iterator[Any]:
    """Yields uint8 [height, width, 3] pixels for each of `times`."""
    with open_image(content) as image:
        spans = _spans(image, content, policy)
        for time in times:
            next(start for start, _ in spans if start > time - TIME_EPSILON)
            yield np.asarray(to_rgb(image).resize(size, PIL.Image.Resampling.BOX))


def _spans(image: PIL.Image.Image, content: Content, policy: MediaPolicy) -> Iterator[tuple[float, float]]:
    """Moves `image` to each frame in turn, and gives the seconds from which and until which it is shown."""
    start = 0.0
    for frame in PIL.ImageSequence.Iterator(image):
        policy.check_pixels(*frame.size, content.name)
        frame.load()
        end = start + (frame.info.get("duration") or DEFAULT_FRAME_MILLISECONDS) / 1000
        yield start, end
        start = end
