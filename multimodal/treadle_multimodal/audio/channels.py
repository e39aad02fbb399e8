"""Finds channels that hold the same sound, as in a mono recording that was saved as stereo."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from treadle_multimodal.audio.container import Header, decode
from treadle_multimodal.io.policy import MediaPolicy
from treadle_multimodal.io.sources import Content

SAME = 0.98  # the share of one channel's energy that another explains, if they differ only by gain and a lossy codec
UNRELATED, AUDIBLE = 0.5, 1e-4  # a share, and a mean square, at which two channels plainly differ
ECHO = 0.1  # a copy with less than this share of the energy has only leaked from the other channel


def compare_channels(content: Content, policy: MediaPolicy, header: Header) -> Iterator[list[int]]:
    """For each distinct sound, the channels that hold it. One that has only a faint copy of it is in no list."""
    products, count = np.zeros((header.channels, header.channels)), 0
    is_pair = ~np.eye(header.channels, dtype=bool)
    explained = products
    for block in decode(content, header, policy):
        if isinstance(block, str):
            continue
        centred = block - block.mean(0, dtype=np.float64)
        products, count = products + centred.T @ centred, count + len(block)
        energies = products.diagonal()
        explained = products**2 / np.maximum(np.outer(energies, energies), 1e-30)
        if energies.min() > AUDIBLE * count and explained[is_pair].max(initial=0) < UNRELATED:
            break
    energies, left = products.diagonal(), list(range(header.channels))
    while left:
        copies = [other for other in left if other == left[0] or explained[left[0], other] > SAME]
        left = [other for other in left if other not in copies]
        yield [channel for channel in copies if energies[channel] >= ECHO * energies[copies].max()]


def same_sound(channels: Sequence[int]) -> str:
    """A notice, in words to follow the file's name."""
    numbers = " and ".join(str(channel + 1) for channel in channels)
    return f"has the same sound in channels {numbers}, so it is heard once and given to no speaker"
