"""Whisper's log-mel spectrogram, which other audio models have adopted."""

import contextlib
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from treadle_multimodal.audio.samples import Samples
from treadle_types.system.atomic import atomic_write
from treadle_types.system.paths import cache_folder

SAMPLE_RATE, N_FFT, HOP_LENGTH = 16000, 400, 160

_HANN_WINDOW = np.hanning(N_FFT + 1)[:-1].astype(np.float32)


def log_mel(samples: Samples, bands: int, frames: int = 3000) -> NDArray[np.float32]:
    """Returns the [frames, bands] log-mel spectrogram of 16 kHz samples, padded with silence to `frames`."""
    padded = np.zeros(frames * HOP_LENGTH, np.float32)
    padded[: len(samples)] = samples
    unpadded_frames = min(frames, (len(samples) + N_FFT) // HOP_LENGTH + 1)
    windows = sliding_window_view(np.pad(padded, N_FFT // 2, "reflect"), N_FFT)[::HOP_LENGTH][:unpadded_frames]
    spectrum = np.fft.rfft(windows * _HANN_WINDOW)
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T, np.float32)
    levels = np.zeros((bands, frames), np.float32)
    # Not one matrix product, whose BLAS threads would go on spinning beside the kernels'. A band has few bins.
    for level, weights in zip(levels, _mel_filters(bands), strict=True):
        bins = weights.nonzero()[0]
        level[:unpadded_frames] = (power[bins] * weights[bins, None]).sum(0)
    np.log10(np.maximum(levels, 1e-10, out=levels), out=levels)
    return np.ascontiguousarray(((np.maximum(levels, levels.max() - 8) + 4) / 4).T)


@cache
def _mel_filters(bands: int) -> NDArray[np.float32]:
    """Returns librosa's [bands, bins] filter bank, cached on disk because importing librosa is slow."""
    path = cache_folder() / "mel-v1" / f"{bands}.npz"
    with contextlib.suppress(Exception), np.load(path) as stored:  # a zip, whose checksum shows any damage
        return np.asarray(stored["filters"], np.float32).reshape(bands, N_FFT // 2 + 1)
    from librosa.filters import mel

    filters: NDArray[np.float32] = mel(sr=SAMPLE_RATE, n_fft=N_FFT, n_mels=bands)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, is_cache=True) as file:
            np.savez(file, filters=filters)
    return filters
