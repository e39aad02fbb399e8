"""Which channels of a recording are copies of one another."""

import io

import av
import numpy as np
import pytest

from treadle_multimodal.audio import open_audio

RATE = 16000
NAMES = ("agent", "caller")


def noise(seconds, level, seed):
    return np.random.default_rng(seed).standard_normal(seconds * RATE) * level


def speakers(left, right):
    return open_audio(np.stack([left, right], 1), rate=RATE).speakers(NAMES)


MUSIC, AGENT, CALLER, SILENCE = noise(180, 0.2, 0), noise(3, 0.07, 1), noise(3, 0.07, 2), np.zeros(3 * RATE)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        pytest.param(np.r_[AGENT, SILENCE], np.r_[SILENCE, CALLER], id="in turn"),
        pytest.param(SILENCE, CALLER, id="one alone"),
        pytest.param(SILENCE, CALLER / 10, id="one quietly"),
        pytest.param(AGENT, CALLER, id="at once"),
        pytest.param(np.r_[AGENT, CALLER / 10], np.r_[AGENT / 10, CALLER], id="with crosstalk"),
        pytest.param(MUSIC[: 3 * RATE], MUSIC[: 3 * RATE] + 1.2 * CALLER, id="over the music"),
    ],
)
def test_a_little_speech_after_long_hold_music_keeps_both_speakers(left, right):
    assert speakers(np.r_[MUSIC, left], np.r_[MUSIC, right]) == {0: "agent", 1: "caller"}


@pytest.mark.parametrize("gain", [1, 0.6, -1])
def test_copies_may_differ_in_gain_and_in_faint_hiss(gain):
    mono = np.r_[AGENT, SILENCE, CALLER]
    assert speakers(mono + noise(9, 1e-3, 3), gain * mono + noise(9, 1e-3, 4)) == {0: None}


@pytest.mark.parametrize(("codec", "format"), [("libmp3lame", "mp3"), ("aac", "adts"), ("libopus", "ogg")])
def test_mono_saved_as_lossy_stereo_is_one_sound(codec, format):
    time = np.arange(6 * RATE) / RATE
    voice = sum(np.sin(2 * np.pi * 140 * harmonic * time) / harmonic for harmonic in range(1, 20))
    mono = np.r_[0.1 * voice * np.sin(4 * time) ** 2, SILENCE, noise(2, 0.01, 5), voice / 10].astype(np.float32)
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, RATE, layout="stereo", bit_rate=32000)
        frame = av.AudioFrame.from_ndarray(np.stack([mono, 0.8 * mono]), "fltp", "stereo")
        frame.sample_rate = RATE
        container.mux(stream.encode(frame) + stream.encode(None))
    assert open_audio(file.getvalue()).speakers(NAMES) == {0: None}
