"""Voice activity detection: speech rises well above the noise floor and falls again within a second.

Silence, hiss, hum and long tones do not, however loud they are. Music does, and is left to the model to judge.
"""

from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from treadle_multimodal.audio.samples import Samples

Flags: TypeAlias = NDArray[np.bool_]

FRAME, FRAMES_PER_SECOND = 320, 50  # at 16 kHz; a frame here is one of Whisper's encoder
BAND_EDGES = (3, 10, 18, 28, 42, 58, 80)  # in bins of 50 Hz
INAUDIBLE = 10 ** (-86 / 10)  # of full scale: about the last bit of 16
SPEECH_THRESHOLD_DB = 5.5  # above the noise floor
NOISE_FLOOR_FRAMES = 51
MIN_SPEECH_FRAMES = 7  # frames; smoothing draws a click out to one fewer
LOOKAHEAD_FRAMES = MIN_SPEECH_FRAMES + 2  # frames that must follow one before it can be called voiced

# Scaled so that the bins add up to the mean square.
_HANN_WINDOW = (np.hanning(FRAME + 1)[:-1] / (FRAME * 0.433)).astype(np.float32)


def band_powers(frames: Samples) -> Samples:
    """Returns the [frames, bands] power of [frames, samples] audio."""
    spectrum = np.fft.rfft((frames - frames.mean(1, keepdims=True)) * _HANN_WINDOW)[:, : BAND_EDGES[-1]]
    power = spectrum.real**2 + spectrum.imag**2
    leakage = 1e-4 * power.sum(1, keepdims=True)  # what a loud hum spills into the other bands wavers
    return np.asarray(np.add.reduceat(power, BAND_EDGES[:-1], axis=1) + leakage + INAUDIBLE, np.float32)


def voiced(powers: Samples, rise: float = SPEECH_THRESHOLD_DB) -> Flags:
    """Returns [frames] flags for the frames of [frames, bands] powers that hold speech."""
    if len(powers) < MIN_SPEECH_FRAMES:
        return np.zeros(len(powers), bool)
    levels = 10 * np.log10(sliding_window_view(np.pad(powers, ((2, 2), (0, 0)), "reflect"), 5, axis=0).mean(-1))
    # The highest level that lasts a whole second around each frame.
    span = min(NOISE_FLOOR_FRAMES, len(levels))
    lows = sliding_window_view(levels, span, axis=0).min(-1)
    noise_floor = sliding_window_view(np.pad(lows, ((span - 1,) * 2, (0, 0)), "edge"), span, axis=0).max(-1)
    risen = (levels - noise_floor > rise).any(1)
    return dilate(~dilate(~risen, MIN_SPEECH_FRAMES // 2), 1)


def dilate(flags: Flags, frames: int) -> Flags:
    """Sets every flag within `frames` of one that is set."""
    counts = np.cumsum(np.pad(flags, (frames + 1, frames)))
    return counts[2 * frames + 1 :] > counts[: len(flags)]


def runs(flags: Flags, bridged: int = 0) -> list[tuple[int, int]]:
    """The start and end of each stretch of true, across gaps of up to `bridged`."""
    places = flags.nonzero()[0]
    stretches = np.split(places, (np.diff(places) > bridged + 1).nonzero()[0] + 1)
    return [(int(stretch[0]), int(stretch[-1]) + 1) for stretch in stretches if len(stretch)]


def best_pause(powers: Samples, first: int, last: int, lateness: float = 0.0) -> int:
    """Returns the middle of the best pause from frame `first` to `last`. `lateness` biases the choice to the end."""
    levels = 10 * np.log10(powers.sum(1))
    levels = np.maximum(levels, levels.max() - 45)
    scores = (_smooth(levels, 2) + 2 * _smooth(levels, 15))[first : last + 1]
    return first + int(np.argmin(scores - np.linspace(0, lateness * np.ptp(scores), len(scores))))


def _smooth(levels: Samples, frames: int) -> Samples:
    bell = np.hanning(2 * frames + 3)[1:-1]
    return np.convolve(np.pad(levels, frames, "edge"), bell / bell.sum(), "valid").astype(np.float32)
