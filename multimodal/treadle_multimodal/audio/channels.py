"""Finds channels that hold the same sound, as in a mono recording that was saved as stereo."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from treadle_multimodal.audio.container import AudioHeader, decode
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import MediaPolicy

# Squared correlations. Copies differ only by gain and by a lossy codec's noise, which is uneven over time.
MIN_FILE_CORRELATION, MIN_WINDOW_CORRELATION = 0.98, 0.9
MAX_BALANCE_SHIFT = 0.2  # between any two windows, in one channel's share of a pair's energy
AUDIBLE_POWER = 1e-5  # mean square: -50 dBFS
CROSSTALK = 0.1  # a copy with less than this share of the energy has only leaked from the other channel


def compare_channels(content: Content, policy: MediaPolicy, header: AudioHeader) -> Iterator[list[int]]:
    """Yields, for each distinct sound, the channels that hold it. A channel with only crosstalk is in no list.

    Channels are copies if they agree over the file and in every audible second, since minutes of shared hold music
    would outweigh a few seconds of speech.
    """
    total = np.zeros((header.channels, header.channels))  # every matrix here is [channels, channels]
    min_balance, max_balance, differ = total + 1, total, total > 0
    for products in _window_products(content, policy, header):
        total, energies = total + products, products.diagonal()
        audible = energies > AUDIBLE_POWER * header.rate
        balance = energies[:, None] / np.maximum(energies[:, None] + energies, 1e-30)
        min_balance = np.where(audible[:, None] | audible, np.minimum(min_balance, balance), min_balance)
        max_balance = np.where(audible[:, None] | audible, np.maximum(max_balance, balance), max_balance)
        differ |= max_balance - min_balance > MAX_BALANCE_SHIFT
        differ |= audible[:, None] & audible & (_squared_correlation(products) < MIN_WINDOW_CORRELATION)
        if differ.sum() == header.channels * (header.channels - 1):
            break
    differ |= _squared_correlation(total) <= MIN_FILE_CORRELATION
    energies, remaining = total.diagonal(), list(range(header.channels))
    while remaining:
        copies = [other for other in remaining if other == remaining[0] or not differ[remaining[0], other]]
        remaining = [other for other in remaining if other not in copies]
        yield [channel for channel in copies if energies[channel] >= CROSSTALK * energies[copies].max()]


def _window_products(content: Content, policy: MediaPolicy, header: AudioHeader) -> Iterator[NDArray[np.float64]]:
    """Yields the [channels, channels] inner products of each window of about a second, with DC offsets removed."""
    zeros, step = np.zeros((header.channels, header.channels)), header.rate // 4
    products, count = zeros, 0
    for block in decode(content, header, policy):
        for piece in () if isinstance(block, str) else np.split(block, range(step, len(block), step)):
            centred = piece - piece.mean(0, dtype=np.float64)
            products, count = products + centred.T @ centred, count + len(piece)
            if count >= header.rate:
                yield products
                products, count = zeros, 0
    yield products


def _squared_correlation(products: NDArray[np.float64]) -> NDArray[np.float64]:
    energies = products.diagonal()
    return np.asarray(products**2 / np.maximum(np.outer(energies, energies), 1e-30))
