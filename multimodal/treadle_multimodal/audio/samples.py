"""Sound in memory: arrays, raw PCM, and changes of rate."""

import struct
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle_types.errors import MediaError

Samples: TypeAlias = NDArray[np.float32]  # from -1 to 1
Encoding: TypeAlias = Literal["pcm16", "g711_ulaw", "g711_alaw"]

RATES = range(1000, 768_001)
MAX_CHANNELS = 64
MAX_FLOAT_PEAK = 16  # floats above this are taken for unscaled integer samples
DEFAULT_RATE = 16000  # of an array that comes with none


def to_wav(source: Any, rate: int | None = None) -> bytes:
    """Encodes samples as a float32 WAV file. It takes an array, PCM bytes, a pair with a rate, or a datasets row."""
    if isinstance(source, Mapping):
        source, rate = source.get("array"), rate or source.get("sampling_rate")
    elif isinstance(source, tuple) and len(source) == 2 and np.isscalar(source[0]) != np.isscalar(source[1]):
        source, paired = source[::-1] if np.isscalar(source[0]) else source
        rate = rate or paired
    rate = rate or DEFAULT_RATE
    if rate not in RATES:
        raise MediaError(f"the given samples have a rate of {rate!r:.40}; it must be from 1,000 to 768,000")
    samples = as_floats(source, is_whole=True)
    channels = samples.shape[1]
    if samples.nbytes > 0xFFFF0000:
        raise MediaError("the given samples are larger than the limit of 4 GiB")
    form = struct.pack("<IHHIIHH", 16, 3, channels, int(rate), 4 * channels * int(rate), 4 * channels, 32)
    sizes = [struct.pack("<I", samples.nbytes + header_bytes) for header_bytes in (36, 0)]
    return b"".join([b"RIFF", sizes[0], b"WAVEfmt ", form, b"data", sizes[1], samples.tobytes()])


def as_floats(source: Any, is_whole: bool = False) -> Samples:
    """Converts floats, integers or 16-bit PCM bytes to [samples, channels]. The longer axis is taken for time."""
    try:
        raw = isinstance(source, bytes | bytearray | memoryview)
        array = np.frombuffer(source, "<i2") if raw else np.asarray(source)
    except (ValueError, TypeError, RuntimeError) as error:
        raise MediaError(f"the given samples cannot be read: {error}") from error
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2) or (array.ndim == 2 and not array.size):
        raise MediaError(f"the given samples must be numbers in one or two dimensions, not {array.dtype}{array.shape}")
    array = array[:, None] if array.ndim == 1 else array.T if array.shape[0] < array.shape[1] else array
    if array.shape[1] > MAX_CHANNELS:
        raise MediaError(f"the given samples have more than the limit of {MAX_CHANNELS} channels")
    samples: Samples = np.nan_to_num(array.astype(np.float32), copy=False, posinf=0, neginf=0)
    kind, bits = array.dtype.kind, 8 * array.dtype.itemsize
    if kind == "u" or (kind == "i" and bits <= (16 if is_whole else 32)):
        return samples / np.float32(2 ** (bits - 1)) - np.float32(kind == "u")
    # Wide types often hold narrower values, but only a whole recording shows which: a piece may just be quiet.
    peak = float(np.abs(samples).max(initial=0)) if is_whole else 0
    if kind == "f" and peak <= MAX_FLOAT_PEAK:
        return samples
    return samples / np.float32(next((2**depth for depth in (15, 23, 31) if peak <= 2**depth), peak))


def downmix(samples: Samples) -> Samples:
    """Mixes [samples, channels] to [samples]. If the channels would cancel out, the loudest is used alone."""
    channels = samples.shape[1]
    if channels == 1:
        return samples[:, 0]
    by_channel = np.ascontiguousarray(samples.T)
    mix: Samples = by_channel.mean(0)
    energies = np.square(by_channel).sum(1)
    return mix if np.square(mix).sum() * channels >= 0.1 * energies.mean() else by_channel[energies.argmax()]


class PcmDecoder:
    """Decodes raw sound in pieces, which a socket may cut in the middle of a sample."""

    def __init__(self, encoding: Encoding = "pcm16") -> None:
        self.width = 2 if encoding == "pcm16" else 1
        self._leftover = b""
        # A telephone's byte is a sign, three bits of exponent and four of fraction, some of them inverted.
        code = np.arange(256) ^ (0xFF if encoding == "g711_ulaw" else 0xD5)
        exponent, fraction = code >> 4 & 7, code & 15
        if encoding == "g711_ulaw":
            sizes = ((8 * fraction + 132) << exponent) - 132
        else:
            sizes = np.where(exponent, (8 * fraction + 132) << exponent, 16 * fraction + 8)
        self._levels: Samples = (np.where(code & 128, -sizes, sizes) / 32768).astype(np.float32)

    def __call__(self, piece: bytes | bytearray | memoryview) -> Samples:
        if self.width == 1:
            return self._levels[np.frombuffer(piece, np.uint8)]
        data = self._leftover + bytes(piece)
        self._leftover = data[len(data) // 2 * 2 :]
        return as_floats(data[: len(data) // 2 * 2])[:, 0]


class Resampler:
    """Resamples a stream block by block with soxr, matching librosa's `soxr_hq`, which cannot stream."""

    def __init__(self, rate: int, target_rate: int, channels: int = 1) -> None:
        import soxr

        self._stream = (
            None if rate == target_rate else soxr.ResampleStream(rate, target_rate, channels, "float32", "HQ")
        )

    def __call__(self, samples: Samples, last: bool = False) -> Samples:
        if self._stream is None:
            return samples
        resampled: Samples = self._stream.resample_chunk(np.ascontiguousarray(samples), last)
        return resampled
