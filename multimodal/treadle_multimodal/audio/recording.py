"""A recording: its header when a request is made, and its sound a block at a time."""

from __future__ import annotations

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
from treadle_multimodal.audio.channels import compare_channels, same_sound
from treadle_multimodal.audio.container import Header
from treadle_multimodal.audio.samples import Resampler, Samples, mixed, to_wav
from treadle_multimodal.io.content import Content
from treadle_multimodal.io.ffmpeg import AUDIO_SIGNATURE, VIDEO_SIGNATURE
from treadle_multimodal.io.isolation import decoded
from treadle_multimodal.io.memo import ContentCache, survey
from treadle_multimodal.io.policy import TRUSTING, MediaPolicy
from treadle_multimodal.sources import fetch, is_array, locate
from treadle_types.errors import MediaError
from treadle_types.media import Audio

log = logging.getLogger("treadle")
notices_by_digest = ContentCache(1 << 20)  # without file names, which belong to the caller that gave them


@dataclass(frozen=True, slots=True)
class Recording:
    content: Content
    header: Header
    policy: MediaPolicy = field(repr=False)
    notices: list[str] = field(default_factory=list, compare=False)  # what has been missed in reading it so far

    @property
    def name(self) -> str:
        return self.content.name

    @property
    def duration(self) -> float:
        return self.header.duration

    @property
    def channels(self) -> int:
        return self.header.channels

    def blocks(self, rate: int, apart: bool = False) -> Generator[Samples, None, None]:
        """A few seconds at a time, as [time, channels] when `apart` and otherwise as [time, 1]."""
        channels = self.channels if apart else 1
        resample = Resampler(self.header.rate, rate, channels)
        items = decoded(self.policy, self.name, container.decode, self.content, self.header, self.policy)
        with closing(cast(Generator[Any, None, None], items)):
            for item in items:
                if isinstance(item, str):
                    self._note(item)
                else:
                    yield resample(item if apart else mixed(item)[:, None])
        yield resample(np.zeros((0, channels), np.float32), last=True)

    def samples(self, rate: int) -> Samples:
        """All of it, in one channel."""
        return np.concatenate([block[:, 0] for block in self.blocks(rate)])

    def channel_groups(self) -> list[list[int]]:
        """For each distinct sound, the channels that hold it."""
        return survey(compare_channels, self.content, self.policy, self.header)

    def speakers(self, names: Sequence[str]) -> dict[int, str | None]:
        """The channels to hear, each with its name. Of several with the same sound, one is heard, and has no name."""
        heard: dict[int, str | None] = {}
        for first, *copies in self.channel_groups():
            heard[first] = None if copies else names[first]
            if copies:
                self._note(same_sound([first, *copies]))
        return heard

    def _note(self, words: str) -> None:
        if (notice := f"{self.name} {words}") not in self.notices:
            self.notices.append(notice)
            log.warning("%s", notice)
            digest = self.content.digest
            notices_by_digest.put(digest, {*(notices_by_digest.get(digest) or ()), words})


def locate_audio(source: Any, policy: MediaPolicy, rate: int | None) -> Content:
    """Like `locate`, but an array of samples, or headerless PCM with a `rate`, becomes a WAV file."""
    if is_array(source):
        source = Content("the given samples", to_wav(source, rate))
    content = locate(source, policy)
    if rate and not re.match(AUDIO_SIGNATURE + b"|" + VIDEO_SIGNATURE, content.head, re.DOTALL):
        return Content(content.name, to_wav(fetch(content, policy).data, rate))
    return content


def open_audio(source: Any, policy: MediaPolicy = TRUSTING, rate: int | None = None) -> Recording:
    """Takes any source of an `Audio`, a video included. A file on disk is never read into memory."""
    if isinstance(source, io.BufferedReader) and policy.for_source(trusted=True).files is True:
        with suppress(OSError, ValueError, AttributeError):
            if isinstance(source.name, str) and os.path.samestat(os.fstat(source.fileno()), os.lstat(source.name)):
                source = source.name
    content = locate_audio(source, policy, Audio(source, rate=rate).rate)  # Audio validates the rate
    if not (headers := survey(container.read_header, content, policy)):
        raise MediaError(f"{content.name} has no sound")
    return Recording(content, Header(*headers[0]), policy)
