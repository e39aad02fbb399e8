"""Video files, through FFmpeg: the time of every frame from its packets, and chosen frames by seeking."""

import bisect
import contextlib
import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import av
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from treadle_multimodal.image.picture import Size
from treadle_multimodal.image.pixels import to_rgb
from treadle_multimodal.io.ffmpeg import DURATION_TOLERANCE, demux, open_container
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import MediaPolicy
from treadle_multimodal.video import TIME_EPSILON
from treadle_types.errors import MediaError

BROADCAST_FORMATS = ("mpegts", "mpeg")  # broadcast formats, which are meant to be cut anywhere and state no length
MAX_INDEX_FRAMES = 1 << 24  # in the index: three days at 60 a second
MAX_PROBE_PACKETS = 300  # packets in which to find a first frame that decodes


def index(content: Content, policy: MediaPolicy) -> Iterator[Any]:
    """Yields the header, the time of each frame, and the times of the key frames. Yields nothing for sound alone."""
    with _open_video(content, policy) as (container, stream):
        if stream is None:
            return
        if stream.codec_context.width:
            policy.check_pixels(stream.codec_context.width, stream.codec_context.height, content.name)
        times, keyframes, duration, has_sound = _timeline(container, stream, content.name)
    with _open_video(content, policy) as (container, stream):
        packets = itertools.islice(container.demux(stream), MAX_PROBE_PACKETS)
        if (frame := next((f for _, f in _decode(packets) if f), None)) is None:
            raise MediaError(f"{content.name} is damaged: its frames cannot be decoded")
        width, height = round(frame.width * min(max(stream.sample_aspect_ratio or 1, 0.25), 4)), frame.height
        width, height = (height, width) if _display_transform(frame)[0] else (width, height)
    policy.check_pixels(width, height, content.name)
    yield {"width": width, "height": height, "duration": duration, "has_sound": has_sound}
    yield times
    yield keyframes


def frames(
    content: Content, policy: MediaPolicy, times: Sequence[float], keyframes: Sequence[float], size: Size
) -> Iterator[Any]:
    """Yields upright uint8 [height, width, 3] pixels for each time, after `{"damaged": time}` if it met damage."""
    with _open_video(content, policy) as (container, stream):
        cursor = _FrameCursor(container, stream, keyframes)
        for time in times:
            if (found := cursor.nearest(time)) is None:
                raise MediaError(f"{content.name} is damaged: its frames cannot be decoded")
            if abs(found[0] - time) > TIME_EPSILON or cursor.decode_errors:
                cursor.decode_errors = 0
                yield {"damaged": time}
            yield _upright(found[1], size)


def _timeline(container: Any, stream: Any, name: str) -> tuple[NDArray[np.float64], NDArray[np.float64], float, bool]:
    """Returns the frames' times, the key frames' times, the duration and whether there is sound, from the packets."""
    origin, tick, period = _start_time(container), float(stream.time_base), _frame_duration(stream)
    times, keyframes = array("d"), array("d")
    has_pts, has_sound, is_truncated, end, video_end = True, False, False, 0.0, 0.0
    for packet in _packets(container):
        if not packet.size:
            continue
        is_truncated, stamp = packet.is_corrupt, packet.dts if packet.pts is None else packet.pts
        until = float((stamp + (packet.duration or 0)) * packet.time_base) - origin if stamp is not None else 0
        end = max(end, until)
        has_sound |= packet.stream.type == "audio"  # a recorder with no microphone leaves its track empty
        if packet.stream_index != stream.index:
            continue
        has_pts, video_end = has_pts and packet.pts is not None, max(video_end, until)
        time = (stamp or 0) * tick - origin
        if packet.is_keyframe:
            keyframes.append(time)
        if not packet.is_discard:  # an edit list has cut it out
            times.append(time)
        if len(times) > MAX_INDEX_FRAMES:
            raise MediaError(f"{name} has more than the limit of {MAX_INDEX_FRAMES:,} frames")
    if not times:
        raise MediaError(f"{name} is empty or truncated: it holds no frames")
    if container.format.name not in BROADCAST_FORMATS:
        # Some formats count their length from zero, and some from their first packet.
        stated = (container.duration or 0) / av.time_base - max(origin, 0) if end else 0
        if end < stated - DURATION_TOLERANCE - np.diff(np.sort(times)).max(initial=period):
            raise MediaError(f"{name} is truncated: it holds {end:.1f} of its {stated:.1f} seconds")
        if is_truncated:
            raise MediaError(f"{name} is truncated: it ends in the middle of a frame")
    is_in_decoding_order = container.format.name == "avi" and stream.codec_context.has_b_frames
    if not has_pts or is_in_decoding_order:  # such frames can only be counted from the start
        return np.arange(len(times)) * period, np.zeros(0), len(times) * period, has_sound
    ordered = np.unique(times)
    duration = video_end if video_end > ordered[-1] + TIME_EPSILON else float(ordered[-1] + period)
    return ordered, np.unique([ordered[0], *keyframes]), duration, has_sound


class _FrameCursor:
    """Goes forward through the frames, and seeks where that skips some."""

    _behind: tuple[float, Any] | None
    _ahead: tuple[float, Any] | None

    def __init__(self, container: Any, stream: Any, keyframes: Sequence[float]) -> None:
        self._container, self._stream, self._starts = container, stream, keyframes
        self._origin, self.decode_errors = _start_time(container), 0
        # After a seek in an MPEG program stream, stamps are a frame out until the next key frame.
        self._preroll = container.format.name == "mpeg"
        self._restart()

    def nearest(self, time: float) -> tuple[float, Any] | None:
        place = bisect.bisect(self._starts, time + TIME_EPSILON) - 1 - self._preroll
        rewind = 0
        while place > 0 and (rewind or not self._ahead or self._starts[place] > self._ahead[0] + TIME_EPSILON):
            self._seek(self._starts[place - rewind] if rewind < place else -math.inf)
            # A seek can overshoot, and a key frame can be damaged.
            if rewind >= place or (self._ahead and self._ahead[0] <= time + TIME_EPSILON):
                break
            rewind = 2 * rewind + 1
        while self._ahead and self._ahead[0] < time - TIME_EPSILON:
            self._behind, self._ahead = self._ahead, next(self._frames, None)
        return min(filter(None, (self._behind, self._ahead)), key=lambda found: abs(found[0] - time), default=None)

    def _seek(self, time: float) -> None:
        stamp = round((max(time, min(self._starts[0], 0) - 1) + self._origin) / self._stream.time_base)
        with contextlib.suppress(av.FFmpegError):  # with no index to seek by, decoding goes on from here
            self._container.seek(stamp, stream=self._stream)
            self._restart()

    def _restart(self) -> None:
        self._frames = self._timed()
        self._behind = None
        self._ahead = next(self._frames, None)

    def _timed(self) -> Iterator[tuple[float, Any]]:
        tick, period = float(self._stream.time_base), _frame_duration(self._stream)
        first, count = math.inf, 0
        for packet, frame in _decode(_packets(self._container, self._stream)):
            if frame is None:
                self.decode_errors += (packet.pts or 0) > first  # just after a seek, frames may lack what they refer to
                count += 1
            elif not self._starts:
                yield count * period, frame
                count += 1
            elif frame.pts is not None:
                first = min(first, frame.pts)
                yield frame.pts * tick - self._origin, frame


def _packets(container: Any, *streams: Any) -> Iterator[Any]:
    """Yields packets up to the first that cannot be read."""
    with contextlib.suppress(av.FFmpegError, IndexError):  # PyAV's IndexError is for a stream that appears midway
        yield from demux(container, *streams)


def _decode(packets: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
    """Each frame, or None for a damaged one, with the packet that brought it out."""
    for packet in packets:
        try:
            decoded = packet.decode()
        except av.error.MemoryError:
            raise
        except av.FFmpegError:
            decoded = [None]
        yield from ((packet, None if frame is None or frame.is_corrupt else frame) for frame in decoded)


def _start_time(container: Any) -> float:
    return float((container.start_time or 0) / av.time_base)


def _frame_duration(stream: Any) -> float:
    return 1 / float(stream.guessed_rate or stream.average_rate or 25)


def _display_transform(frame: Any) -> tuple[bool, bool, bool]:
    """By the display matrix: whether to swap the axes, and then to mirror left to right, and top to bottom."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def _upright(frame: Any, size: Size) -> NDArray[np.uint8]:
    swap, mirror, flip = _display_transform(frame)
    width, height = size[::-1] if swap else size
    scaling = {} if (width, height) == (frame.width, frame.height) else {"interpolation": "AREA"}
    is_layer = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    pixels = frame.to_ndarray(width=width, height=height, format="rgba" if is_layer else "rgb24", **scaling)
    pixels = np.asarray(to_rgb(PIL.Image.fromarray(pixels))) if is_layer else pixels
    pixels = pixels.swapaxes(0, 1) if swap else pixels
    return np.ascontiguousarray(pixels[:: -1 if flip else 1, :: -1 if mirror else 1])


@contextlib.contextmanager
def _open_video(content: Content, policy: MediaPolicy) -> Iterator[tuple[Any, Any]]:
    with open_container(content) as container:
        moving = (s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic)
        stream: Any = max(moving, key=lambda s: bool(s.disposition & av.stream.Disposition.default), default=None)
        if container.format.name.endswith("_pipe") or container.format.name in ("tty", "bin", "image2", "ico"):
            raise MediaError(f"{content.name} is a picture of a format that is not supported")
        if stream is not None:
            if stream.codec_context is None:
                raise MediaError(f"{content.name} holds video in a codec that cannot be decoded")
            # A damaged frame must fail rather than be smeared over.
            max_pixels = str(min(policy.max_pixels, 2**31 - 1))
            stream.codec_context.options = {"max_pixels": max_pixels, "err_detect": "explode"}
        yield container, stream
