"""Decodes the audio of any file that FFmpeg knows, and detects truncation."""

import contextlib
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from treadle_multimodal.audio.parts import split_parts
from treadle_multimodal.audio.samples import MAX_CHANNELS, RATES, Samples
from treadle_multimodal.io.ffmpeg import DURATION_TOLERANCE, Pieces, demux, open_container
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import MediaPolicy
from treadle_types.errors import MediaError

BLOCK_VALUES = 1 << 17
MAX_DAMAGED_SHARE = 0.2  # the share of a recording that may be replaced by silence
AAC_HEADER = 7  # bytes before each frame of a bare stream, which give its size
AAC_RATES = 96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350  # by their codes
EXACT_DURATION_FORMATS = ("flac", "mov", "matroska", "wv", "tta", "ape")  # other formats' lengths are estimates


class AudioHeader(NamedTuple):
    """A recording's duration in seconds, its sample rate and its number of channels."""

    duration: float
    rate: int
    channels: int


def read_header(content: Content, policy: MediaPolicy) -> Iterator[AudioHeader]:
    """Yields the header, or nothing if there is no audio. Packets are counted but not decoded, which is quick."""
    parts = split_parts(content)
    if (header := _part_header(content, parts[0], policy)) is None:
        return
    for part in parts[1:]:
        if later := _part_header(content, part, policy):
            header = header._replace(duration=header.duration + later.duration)
            policy.check_seconds(header.duration - DURATION_TOLERANCE, content.name)
    yield header


def _part_header(content: Content, part: Pieces | None, policy: MediaPolicy) -> AudioHeader | None:
    name = content.name
    with _open_audio_stream(content, part) as (container, stream):
        if stream is None:
            return None
        rate, channels = stream.codec_context.sample_rate, stream.codec_context.channels
        if rate not in RATES or not 0 < channels <= MAX_CHANNELS:
            raise MediaError(
                f"{name} is damaged, truncated or not supported: it has {channels} channels at {rate:,} Hz"
            )
        stated = _declared_duration(container, stream, content)
        policy.check_seconds(stated - DURATION_TOLERANCE, name)
        is_plain_wav = stream.codec_context.name.startswith("pcm_") and container.format.name == "wav" and part is None
        duration = float((stream.duration or 0) * stream.time_base) if is_plain_wav else 0
        duration = duration or _measured_duration(container, stream, name, policy)
        is_joined_flac = container.format.name == "flac" and 0 < stated < duration - DURATION_TOLERANCE
    if is_joined_flac:  # the packets at a join have no true length
        blocks = decode(content, AudioHeader(0, rate, channels), policy)
        duration = sum(len(block) for block in blocks if not isinstance(block, str)) / rate
    policy.check_seconds(duration - DURATION_TOLERANCE, name)
    if duration < stated - DURATION_TOLERANCE:
        raise MediaError(f"{name} is truncated: it holds {duration:.1f} of its {stated:.1f} seconds")
    if duration <= 0:
        raise MediaError(f"{name} is empty or truncated: it holds no sound")
    return AudioHeader(duration, rate, channels)


def decode(content: Content, header: AudioHeader, policy: MediaPolicy) -> Iterator[Samples | str]:
    """Yields float32 [samples, channels] blocks, and then notices, each worded to follow the file's name.

    Gaps and damaged packets become silence, so that timestamps stay correct.
    """
    name, size = content.name, BLOCK_VALUES // header.channels
    pending: list[Samples] = []
    notices: list[str] = []
    yielded = buffered = 0
    for part in split_parts(content):
        with _open_audio_stream(content, part) as (container, stream):
            start = yielded + buffered
            for time, samples in _frames(container, stream, name, header, notices) if stream else ():
                gap = start + round(time * header.rate) - yielded - buffered
                gap = gap if gap > DURATION_TOLERANCE / 2 * header.rate else 0
                end = yielded + buffered + gap + len(samples)
                policy.check_seconds(end / header.rate - 2 * DURATION_TOLERANCE, name)
                silence = (np.zeros((min(size, gap - i), header.channels), np.float32) for i in range(0, gap, size))
                for piece in chain(silence, [samples]):
                    pending.append(piece)
                    if (buffered := buffered + len(piece)) >= size:
                        yield _concatenate(pending)
                        pending, yielded, buffered = [], yielded + buffered, 0
    if pending:
        yield _concatenate(pending)
    yield from dict.fromkeys(notices)


def _concatenate(pieces: list[Samples]) -> Samples:
    return np.nan_to_num(np.concatenate(pieces), copy=False, posinf=0, neginf=0).clip(-1e6, 1e6)


def _frames(
    container: Any, stream: Any, name: str, header: AudioHeader, notices: list[str]
) -> Iterator[tuple[float, Samples]]:
    """Yields each frame's time and its [samples, channels] values, and appends to `notices`."""
    import av

    origin = (container.start_time or 0) / av.time_base
    layout, form, converter = stream.codec_context.layout, None, None
    if layout.nb_channels != header.channels:  # a later part of a joined file
        layout = av.AudioLayout(f"{header.channels}c")
    packets = damaged = 0
    for packet in demux(container, stream):
        packets += packet.size > 0
        try:
            frames = packet.decode()
        except av.FFmpegError:
            damaged += 1
            continue
        for frame in frames:
            # Recordings that were joined end to end change their form midway.
            if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)) or converter is None:
                wanted = frame.layout if frame.layout.nb_channels == header.channels else layout
                converter = av.AudioResampler("flt", wanted, header.rate)
            time = (frame.time or 0) - origin
            for converted in converter.resample(frame):
                plane: Any = converted.planes[0]
                values = np.frombuffer(plane, np.float32, converted.samples * header.channels)
                yield time, values.reshape(-1, header.channels)
    if damaged > MAX_DAMAGED_SHARE * packets:
        raise MediaError(f"{name} is damaged: {damaged:,} of its {packets:,} packets cannot be decoded")
    if damaged:
        notices.append(f"is damaged: {damaged:,} of its {packets:,} packets were taken as silence")
    if len(tracks := list(container.streams.audio)) > 1:
        notices.append(f"has {len(tracks)} sound tracks, and only track {tracks.index(stream) + 1} is heard")


@contextlib.contextmanager
def _open_audio_stream(content: Content, part: Pieces | None) -> Iterator[tuple[Any, Any]]:
    with open_container(content, part) as container:
        stream = container.streams.best("audio") or next(iter(container.streams.audio), None)
        if stream is not None and stream.codec_context is None:
            raise MediaError(f"{content.name} holds sound in a codec that cannot be decoded")
        yield container, stream


def _declared_duration(container: Any, stream: Any, content: Content) -> float:
    """The seconds of sound that the file says it has, or 0."""
    kind = container.format.name.split(",")[0]
    if kind not in EXACT_DURATION_FORMATS and not (kind == "mp3" and _has_frame_count(content)):
        return 0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    has_one_stream = container.duration and len(container.streams) == 1
    return float(container.duration - max(0, container.start_time or 0)) / 1e6 if has_one_stream else 0


def _measured_duration(container: Any, stream: Any, name: str, policy: MediaPolicy) -> float:
    ticks, end, tick, last = 0, 0, float(stream.time_base), None
    first_rate = 0
    for packet in demux(container, stream):
        length, last = packet.duration or 0, packet if packet.size else last
        if container.format.name == "aac" and packet.size > AAC_HEADER:
            # Streams that were joined may differ in rate, and FFmpeg times every frame by the first.
            rate = AAC_RATES[min(bytes(packet)[2] >> 2 & 15, len(AAC_RATES) - 1)]
            first_rate = first_rate or rate
            length = length * first_rate / rate
        ticks, end = ticks + length, max(end, (packet.pts or 0) + length)
        policy.check_seconds(ticks * tick - DURATION_TOLERANCE, name)
    if container.format.name == "aac" and last is not None:
        stated, left = int.from_bytes(bytes(last)[3:6]) >> 5 & 0x1FFF, container.size - last.pos
        if left < stated or 0 < left - stated <= AAC_HEADER:
            raise MediaError(f"{name} is truncated: it ends in the middle of a frame")
    return max(ticks * tick, end * tick - (container.start_time or 0) / 1e6)


def _has_frame_count(mp3: Content) -> bool:
    tag = mp3.head[:10]
    with mp3.open() as file:
        file.seek(10 + sum(byte << 7 * i for i, byte in enumerate(tag[:5:-1])) if tag.startswith(b"ID3") else 0)
        first_frame = file.read(64)
    return any(mark in first_frame for mark in (b"Xing", b"Info", b"VBRI"))
