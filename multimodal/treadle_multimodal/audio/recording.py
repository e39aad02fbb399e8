"""A recording: its header when a request is made, and its sound a block at a time."""

from __future__ import annotations

import io
import logging
import os
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from treadle_multimodal.audio import container
from treadle_multimodal.audio.channels import compare_channels, same_sound
from treadle_multimodal.audio.container import Header
from treadle_multimodal.audio.samples import Resampler, Samples, mixed
from treadle_multimodal.audio.sound import note_missed
from treadle_multimodal.content import locate_item
from treadle_multimodal.io.isolation import decoded
from treadle_multimodal.io.memo import survey
from treadle_multimodal.io.policy import TRUSTING, MediaPolicy
from treadle_multimodal.io.sources import Content
from treadle_types.errors import MediaError
from treadle_types.media import Audio

log = logging.getLogger("treadle")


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
            note_missed(self.content, words)


def open_audio(source: Any, policy: MediaPolicy = TRUSTING, rate: int | None = None) -> Recording:
    """Takes any source of an `Audio`, a video included. A file on disk is never read into memory."""
    if isinstance(source, io.BufferedReader) and policy.for_source(trusted=True).files is True:
        with suppress(OSError, ValueError, AttributeError):
            if isinstance(source.name, str) and os.path.samestat(os.fstat(source.fileno()), os.lstat(source.name)):
                source = source.name
    content = locate_item(Audio(source, rate=rate), policy)
    if not (headers := survey(container.read_header, content, policy)):
        raise MediaError(f"{content.name} has no sound")
    return Recording(content, Header(*headers[0]), policy)
