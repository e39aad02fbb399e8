"""Qwen2-Audio takes Whisper's spectrogram of up to 30 seconds, so longer audio is split into windows."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from treadle_multimodal.audio.mel import HOP_LENGTH, N_FFT, SAMPLE_RATE, log_mel
from treadle_multimodal.families.settings import read_settings, read_size, settings_errors, without_nulls
from treadle_multimodal.preprocess import Plan, Preprocessor, ReadJson, Tensors

if TYPE_CHECKING:
    from treadle_multimodal.audio.sound import Sound

WINDOW_SEPARATOR = "<|audio_eos|><|audio_bos|>"
MIN_FRAMES = 3  # that give a token


class Qwen2Audio(Preprocessor):
    """A plan's grid is the first sample of each window, and then the end."""

    audio_placeholder = "<|AUDIO|>"

    def __init__(self, read_json: ReadJson) -> None:
        with settings_errors():
            audio = without_nulls(read_json("config.json").get("audio_config"))
            self._bands = read_size(audio, "num_mel_bins", 128)
            self._frames = 2 * read_size(audio, "max_source_positions", 1500, maximum=1 << 16)
            settings = read_settings(read_json, "feature_extractor")
            for key, value in {"sampling_rate": SAMPLE_RATE, "hop_length": HOP_LENGTH, "n_fft": N_FFT}.items():
                if settings.get(key, value) != value:
                    raise ValueError(f"{key} must be {value}, as in Whisper")

    def plan_audio(self, sound: Sound) -> Plan:
        length = sound.length(SAMPLE_RATE)
        windows = -(-length // (self._frames * HOP_LENGTH))
        edges = tuple(length * window // windows for window in range(windows + 1))
        runs = (self.audio_placeholder * ((frames + 1) // 4) for frames in _frame_counts(edges))
        return Plan(WINDOW_SEPARATOR.join(runs), edges, "qwen2 audio")

    def audio_tensors(self, sound: Sound, plan: Plan) -> Tensors:
        """`mel` is float32 [windows, frames, bands], and `frames` says how many in each window are not padding."""
        samples = sound.samples(SAMPLE_RATE)
        mel = [log_mel(samples[start:end], self._bands, self._frames) for start, end in pairwise(plan.grid)]
        return {"mel": np.stack(mel), "frames": np.array(_frame_counts(plan.grid), np.int32)}


def _frame_counts(edges: tuple[int, ...]) -> list[int]:
    return [max(-(-(end - start) // HOP_LENGTH), MIN_FRAMES) for start, end in pairwise(edges)]
