"""Qwen2-Audio's tower: Whisper's encoder over the part of each window that has sound, a token for every two rows."""

import numpy as np
import torch

from treadle_engine.models.config import Config
from treadle_engine.models.towers import Encoding, MediaTensors
from treadle_engine.models.towers.parts import find_prefix, new_output, with_defaults
from treadle_engine.models.towers.whisper_encoder import AudioEncoder
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import MediaError

DEFAULTS = {
    "d_model": 1280,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "encoder_layers": 32,
    "num_mel_bins": 128,
    "max_source_positions": 1500,
}


class Qwen2AudioTower:
    added_layers = 0

    def __init__(self, loader: WeightLoader, config: Config, text_width: int) -> None:
        name = find_prefix(loader, "conv1.weight", "audio_tower", "model.audio_tower")
        self.ops, self.text_width = loader.backend, text_width
        self.encoder = AudioEncoder(loader, name, with_defaults(config.section("audio_config"), DEFAULTS))
        self.window = 2 * self.encoder.positions, self.encoder.bands
        name = find_prefix(loader, "linear.weight", "multi_modal_projector", "model.multi_modal_projector")
        self.projection = loader.linear({f"{name}.linear": text_width}, self.encoder.width, bias=True)

    def largest(self) -> MediaTensors:
        return {"mel": np.zeros((1, *self.window), np.float32), "frames": np.array(self.window[:1])}

    def __call__(self, tensors: MediaTensors) -> Encoding:
        """`mel` is [windows, frames, bands], and `frames` says how many in each window are not padding."""
        mel, frames = tensors.get("mel"), tensors.get("frames")
        if mel is None or frames is None or mel.shape[1:] != self.window or frames.shape != mel.shape[:1]:
            raise MediaError(f"this model's sounds are `mel`, in windows of shape {list(self.window)}, and `frames`")
        if not all(3 <= count <= self.window[0] for count in frames):
            raise MediaError(f"a window of sound has from 3 to {self.window[0]} `frames`")
        rows, workspace = [(int(count) + 1) // 2 for count in frames], self.encoder.workspace()
        counts = [count // 2 for count in rows]
        tokens = new_output(workspace, sum(counts), self.text_width)
        for window, valid_rows, out in zip(mel, rows, torch.split(tokens, counts), strict=True):
            residual = yield from self.encoder.encode(workspace, window, valid_rows)
            pooled = residual[: 2 * len(out)].view(len(out), 2, -1).mean(1)
            self.ops.norm(pooled, pooled, self.encoder.norm)
            self.ops.linear(out, pooled, self.projection)
        return tokens
