"""Whisper's log-mel spectrogram, which other audio models have adopted."""

import contextlib
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from treadle_multimodal.audio.samples import Samples
from treadle_types.system.atomic import atomic_write
from treadle_types.system.paths import cache_folder

SAMPLE_RATE, SPAN, HOP = 16000, 400, 160

_TAPER = np.hanning(SPAN + 1)[:-1].astype(np.float32)


def log_mel(samples: Samples, bands: int, frames: int = 3000) -> NDArray[np.float32]:
    """[frames, bands] for samples at 16 kHz, which silence fills up to `frames * HOP`."""
    padded = np.zeros(frames * HOP, np.float32)
    padded[: len(samples)] = samples
    heard = min(frames, (len(samples) + SPAN) // HOP + 1)
    spans = sliding_window_view(np.pad(padded, SPAN // 2, "reflect"), SPAN)[::HOP][:heard]
    spectrum = np.fft.rfft(spans * _TAPER)
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T, np.float32)
    levels = np.zeros((bands, frames), np.float32)
    # Not one matrix product, whose BLAS threads would go on spinning beside the kernels'. A band has few bins.
    for level, weights in zip(levels, _filters(bands), strict=True):
        bins = weights.nonzero()[0]
        level[:heard] = (power[bins] * weights[bins, None]).sum(0)
    np.log10(np.maximum(levels, 1e-10, out=levels), out=levels)
    return np.ascontiguousarray(((np.maximum(levels, levels.max() - 8) + 4) / 4).T)


@cache
def _filters(bands: int) -> NDArray[np.float32]:
    """librosa's bank, kept on disk: importing librosa takes longer than transcribing a minute."""
    path = cache_folder() / "mel-v1" / f"{bands}.npz"
    with contextlib.suppress(Exception), np.load(path) as stored:  # a zip, whose checksum shows any damage
        return np.asarray(stored["filters"], np.float32).reshape(bands, SPAN // 2 + 1)
    from librosa.filters import mel

    filters: NDArray[np.float32] = mel(sr=SAMPLE_RATE, n_fft=SPAN, n_mels=bands)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, is_cache=True) as file:
            np.savez(file, filters=filters)
    return filters
