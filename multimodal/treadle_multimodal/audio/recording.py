"""A recording: its header when a request is made, and its sound a block at a time."""

import io
import logging
import os
import re
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from treadle_multimodal.audio import container
from treadle_multimodal.audio.channels import compare_channels
from treadle_multimodal.audio.container import AudioHeader
from treadle_multimodal.audio.samples import Resampler, Samples, downmix, to_wav
from treadle_multimodal.io.ffmpeg import AUDIO_SIGNATURE, VIDEO_SIGNATURE
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.isolation import run_decoder
from treadle_multimodal.io.memo import ContentCache, cached_probe
from treadle_multimodal.io.policy import DEFAULT_POLICY, MediaPolicy
from treadle_multimodal.sources import fetch, is_array, locate
from treadle_types.errors import MediaError
from treadle_types.media import Audio

log = logging.getLogger("treadle")
decode_notices = ContentCache(1 << 20)  # without file names, which belong to the caller that gave them


@dataclass(frozen=True, slots=True)
class Recording:
    """An audio file whose header has been read. Its samples are decoded on demand."""

    content: Content
    header: AudioHeader
    policy: MediaPolicy = field(repr=False)
    notices: list[str] = field(default_factory=list, compare=False)  # problems met in decoding so far

    @property
    def name(self) -> str:
        return self.content.name

    @property
    def duration(self) -> float:
        return self.header.duration

    @property
    def channels(self) -> int:
        return self.header.channels

    def blocks(self, rate: int, split_channels: bool = False) -> Generator[Samples, None, None]:
        """Yields a few seconds at a time, at `rate`: [samples, channels] if split, or a [samples, 1] mix."""
        channels = self.channels if split_channels else 1
        resample = Resampler(self.header.rate, rate, channels)
        items = run_decoder(self.policy, self.name, container.decode, self.content, self.header, self.policy)
        with closing(cast(Generator[Any, None, None], items)):
            for item in items:
                if isinstance(item, str):
                    self._add_notice(item)
                else:
                    yield resample(item if split_channels else downmix(item)[:, None])
        yield resample(np.zeros((0, channels), np.float32), last=True)

    def samples(self, rate: int) -> Samples:
        """Decodes the whole recording to mono [samples] at `rate`."""
        return np.concatenate([block[:, 0] for block in self.blocks(rate)])

    def channel_groups(self) -> list[list[int]]:
        """Groups the channels that are copies of each other."""
        return cached_probe(compare_channels, self.content, self.policy, self.header)

    def speakers(self, names: Sequence[str]) -> dict[int, str | None]:
        """Maps each channel to transcribe to its speaker's name. Of several copies, one is kept, with no name."""
        speakers: dict[int, str | None] = {}
        for first, *copies in self.channel_groups():
            speakers[first] = None if copies else names[first]
            if copies:
                named = " and ".join(str(channel + 1) for channel in (first, *copies))
                self._add_notice(f"has the same sound in channels {named}, so it is heard once and given to no speaker")
        return speakers

    def _add_notice(self, words: str) -> None:
        if (notice := f"{self.name} {words}") not in self.notices:
            self.notices.append(notice)
            log.warning("%s", notice)
            digest = self.content.digest
            decode_notices.put(digest, {*(decode_notices.get(digest) or ()), words})


def locate_audio(source: Any, policy: MediaPolicy, rate: int | None) -> Content:
    """Like `locate`, but an array of samples, or headerless PCM with a `rate`, becomes a WAV file."""
    if is_array(source):
        source = Content("the given samples", to_wav(source, rate))
    content = locate(source, policy)
    if rate and not re.match(AUDIO_SIGNATURE + b"|" + VIDEO_SIGNATURE, content.head, re.DOTALL):
        return Content(content.name, to_wav(fetch(content, policy).data, rate))
    return content


def open_audio(source: Any, policy: MediaPolicy = DEFAULT_POLICY, rate: int | None = None) -> Recording:
    """Opens any source that `Audio` takes, or a video. A file on disk is never read into memory.

    `rate` is that of samples in memory. Raises `MediaError` for a file that is damaged or has no audio.
    """
    if isinstance(source, io.BufferedReader) and policy.for_source(trusted=True).files is True:
        with suppress(OSError, ValueError, AttributeError):
            if isinstance(source.name, str) and os.path.samestat(os.fstat(source.fileno()), os.lstat(source.name)):
                source = source.name
    content = locate_audio(source, policy, Audio(source, rate=rate).rate)  # Audio validates the rate
    if not (headers := cached_probe(container.read_header, content, policy)):
        raise MediaError(f"{content.name} has no sound")
    return Recording(content, AudioHeader(*headers[0]), policy)
