"""Gemma 4 resizes a picture, at its own shape, to fill a number of tokens. It hears 30 seconds at a time."""

import math
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from treadle_multimodal.audio.sound import Sound
from treadle_multimodal.families.settings import PixelNormalizer, ProcessorConfig, read_settings, special_token
from treadle_multimodal.image.picture import Picture
from treadle_multimodal.preprocess import Plan, Preprocessor, ReadJson, Tensors

# The token that opens an item, the one that fills it and the one that closes it, each with its default.
IMAGE_TOKENS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
AUDIO_TOKENS = {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
LOW_DETAIL_TOKENS = 70  # the fewest that it was trained with, and what a video's frame gets
RATE, FRAME, HOP, FFT, MEL_FLOOR = 16000, 320, 160, 512, 1e-3
WINDOW = 30 * RATE
SPECTROGRAM = {  # the published settings, which are the only ones that we compute
    "sampling_rate": RATE,
    "frame_length": FRAME,
    "hop_length": HOP,
    "fft_length": FFT,
    "mel_floor": MEL_FLOOR,
    "min_frequency": 0,
    "max_frequency": RATE // 2,
    "preemphasis": 0,
    "input_scale_factor": 1,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}


class Gemma4(Preprocessor):
    """A plan's grid is a picture's width and height, or the first sample of each window and then the end."""

    def __init__(self, read_json: ReadJson) -> None:
        self._picture_tokens = [special_token(read_json, *entry) for entry in IMAGE_TOKENS.items()]
        self._sound_tokens = [special_token(read_json, *entry) for entry in AUDIO_TOKENS.items()]
        config = read_json("config.json")
        if config.get("vision_config") is not None:
            self.placeholder, vision = self._picture_tokens[1], ProcessorConfig(config["vision_config"])
            settings = read_settings(read_json, "image_processor")
            self._cell = vision.size("patch_size", 16) * vision.size("pooling_kernel_size", 3)
            self._max_tokens = settings.size("max_soft_tokens", 280)
            self._normalizer = PixelNormalizer({"do_normalize": False} | settings)
        if config.get("audio_config") is not None:
            self.audio_placeholder = self._sound_tokens[1]
            self._read_audio_settings(read_settings(read_json, "feature_extractor"))

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        max_tokens = min(self._max_tokens, LOW_DETAIL_TOKENS if detail == "low" else math.inf, budget or math.inf)
        scale = math.sqrt(max_tokens * self._cell**2 / (picture.width * picture.height))
        columns, rows = (
            int(min(max(scale * edge / self._cell, 1), max_tokens)) for edge in (picture.width, picture.height)
        )
        opener, token, closer = self._picture_tokens
        return Plan(opener + token * (rows * columns) + closer, (columns * self._cell, rows * self._cell), "gemma4")

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        """`pixels` is float32 [1, 3, height, width], from 0 to 1."""
        return {"pixels": self._normalizer.picture(picture, *plan.grid)}

    def plan_audio(self, sound: Sound) -> Plan:
        edges, (opener, token, closer) = sound.window_edges(RATE, WINDOW), self._sound_tokens
        runs = (token * self._token_count(end - start) for start, end in pairwise(edges))
        return Plan("".join(opener + run + closer for run in runs), edges, "gemma4 audio")

    def audio_tensors(self, sound: Sound, plan: Plan) -> Tensors:
        """`mel` is float32 [frames, bands], with the windows end to end, and `frames` has their lengths."""
        samples, frames = sound.samples(RATE), [_frame_count(end - start) for start, end in pairwise(plan.grid)]
        windows = zip(pairwise(plan.grid), frames, strict=True)
        mel = [_log_mel(samples[start:end], count, self._bands) for (start, end), count in windows]
        return {"mel": np.concatenate(mel), "frames": np.array(frames, np.int32)}

    def _read_audio_settings(self, settings: ProcessorConfig) -> None:
        self._bands = settings.size("feature_size", 128)
        settings.require(SPECTROGRAM, "as published")

    def _token_count(self, samples: int) -> int:
        return -(-_frame_count(samples) // 4)


class Gemma4Unified(Gemma4):
    """The model without encoders, which takes the samples themselves."""

    def audio_tensors(self, sound: Sound, plan: Plan) -> Tensors:
        """`samples` is float32 [tokens, samples in a token], with silence to fill each window's last."""
        windows = np.split(sound.samples(RATE), plan.grid[1:-1])
        padded = [np.pad(window, (0, -len(window) % self._token_samples)) for window in windows]
        return {"samples": np.concatenate(padded).reshape(-1, self._token_samples)}

    def _read_audio_settings(self, settings: ProcessorConfig) -> None:
        self._token_samples = settings.size("audio_samples_per_token", 640)
        settings.require({"sampling_rate": RATE}, "as published")

    def _token_count(self, samples: int) -> int:
        return -(-samples // self._token_samples)


def _frame_count(samples: int) -> int:
    return max((samples - 1) // HOP, 1)


def _log_mel(samples: NDArray[np.float32], frames: int, bands: int) -> NDArray[np.float32]:
    """[frames, bands]: the logarithms of magnitudes, under triangular filters on HTK's mel scale."""
    padded = np.pad(samples, (FRAME // 2, frames * HOP - min(len(samples), frames * HOP)))
    windows = sliding_window_view(padded, FRAME)[::HOP][:frames]
    magnitudes = np.abs(np.fft.rfft(windows * np.hanning(FRAME + 1)[:-1], FFT))
    corners = 700 * (np.geomspace(1, 1 + RATE / 2 / 700, bands + 2) - 1)  # in hertz
    frequencies = np.fft.rfftfreq(FFT, 1 / RATE)
    filters = [np.interp(frequencies, triangle, (0, 1, 0)) for triangle in sliding_window_view(corners, 3)]
    # Not a matrix product, whose BLAS threads would go on spinning beside the kernels'.
    return np.asarray(np.log(np.einsum("tf,bf->tb", magnitudes, filters) + MEL_FLOOR), np.float32)
