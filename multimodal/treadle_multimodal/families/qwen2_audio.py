"""Qwen2-Audio takes Whisper's spectrogram of up to 30 seconds, so longer audio is split into windows."""

from itertools import pairwise

import numpy as np

from treadle_multimodal.audio.mel import HOP_LENGTH, N_FFT, SAMPLE_RATE, log_mel
from treadle_multimodal.audio.sound import Sound
from treadle_multimodal.families.settings import ProcessorConfig, read_settings
from treadle_multimodal.preprocess import Plan, Preprocessor, ReadJson, Tensors

WINDOW_SEPARATOR = "<|audio_eos|><|audio_bos|>"
MIN_FRAMES = 3  # that give a token


class Qwen2Audio(Preprocessor):
    """A plan's grid is the first sample of each window, and then the end."""

    audio_placeholder = "<|AUDIO|>"

    def __init__(self, read_json: ReadJson) -> None:
        audio = ProcessorConfig(read_json("config.json").get("audio_config"))
        self._bands = audio.size("num_mel_bins", 128)
        self._frames = 2 * audio.size("max_source_positions", 1500, maximum=1 << 16)
        spectrogram = {"sampling_rate": SAMPLE_RATE, "hop_length": HOP_LENGTH, "n_fft": N_FFT}
        read_settings(read_json, "feature_extractor").require(spectrogram, "as in Whisper")

    def plan_audio(self, sound: Sound) -> Plan:
        edges = sound.window_edges(SAMPLE_RATE, self._frames * HOP_LENGTH)
        runs = (self.audio_placeholder * ((frames + 1) // 4) for frames in _frame_counts(edges))
        return Plan(WINDOW_SEPARATOR.join(runs), edges, "qwen2 audio")

    def audio_tensors(self, sound: Sound, plan: Plan) -> Tensors:
        """`mel` is float32 [windows, frames, bands], and `frames` says how many in each window are not padding."""
        samples = sound.samples(SAMPLE_RATE)
        mel = [log_mel(samples[start:end], self._bands, self._frames) for start, end in pairwise(plan.grid)]
        return {"mel": np.stack(mel), "frames": np.array(_frame_counts(plan.grid), np.int32)}


def _frame_counts(edges: tuple[int, ...]) -> list[int]:
    return [max(-(-(end - start) // HOP_LENGTH), MIN_FRAMES) for start, end in pairwise(edges)]
