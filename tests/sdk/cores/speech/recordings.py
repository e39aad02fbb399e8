"""Recordings for tests. The clips were spoken by espeak-ng."""

import io
import re
from functools import cache
from pathlib import Path

import av
import numpy as np

from treadle_multimodal.audio import open_audio

RATE = 16000
CLIPS = Path(__file__).parent / "clips"
SAID = {
    "train": "We are going to take the train on Monday morning.",
    "window": "Please close the window before you leave the office.",
    "letter": "I would like to write a letter to my family.",
    "tell": "Tell me!",
    "hold": "Please hold the line.",
    "spanish": "Buenos días, mi familia vive en una casa muy grande y tenemos un perro.",
}


@cache
def clip(name):
    return open_audio(CLIPS / f"{name}.opus").samples(RATE)


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def noise(seconds, level, seed=0):
    return (level * np.random.default_rng(seed).standard_normal(round(seconds * RATE))).astype(np.float32)


def tone(seconds, hertz, rate=RATE):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def arranged(*parts):
    """Clips by name and seconds of silence, end to end, with where each clip starts and ends."""
    pieces = [clip(part) if isinstance(part, str) else silence(part) for part in parts]
    ends = np.cumsum([len(piece) for piece in pieces]) / RATE
    spans = zip(parts, [0, *ends], ends, strict=False)
    return np.concatenate(pieces), [(start, end) for part, start, end in spans if isinstance(part, str)]


def pcm(samples):
    return (np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes()


def encoded(samples, container="wav", codec="pcm_s16le", rate=RATE, given_rate=RATE, **options):
    """`samples` are [time] or [time, channels]."""
    samples = samples.reshape(len(samples), -1)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[samples.shape[1]]
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate, layout=layout, bit_rate=64000)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = given_rate, 0
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def words(text):
    return re.findall(r"\w+", text.lower())


def errors(heard, said):
    """Words substituted, lost and added."""
    heard = words(heard)
    row = list(range(len(heard) + 1))
    for word in words(said):
        above, row = row, [row[0] + 1]
        for at, other in enumerate(heard):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[-1] + 1))
    return row[-1]


def close_to(heard, *names):
    """The smallest Whisper may miss a word of each clip."""
    assert errors(heard, " ".join(SAID[name] for name in names)) <= len(names), heard
    return True
