"""Whisper's encoder, which audio towers share: two convolutions, then transformer layers."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.base import Matrix
from treadle_engine.models.config import Config
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers.encoder import EncoderLayer, EncoderSpec, LayerNames, sequence_starts
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.weights.loader import WeightLoader

EPS = 1e-5
TAPS = 3
NAMES = LayerNames(
    attention_norm="self_attn_layer_norm",
    mlp_norm="final_layer_norm",
    up=("fc1",),
    down="fc2",
    unbiased=("self_attn.k_proj",),
)


class AudioEncoder:
    """Encodes one window of log-mel frames, with a row for every two frames."""

    def __init__(self, loader: WeightLoader, prefix: str, config: Config) -> None:
        self.ops = loader.backend
        self.width = width = config.size("d_model")
        self.bands = config.size("num_mel_bins", 80, maximum=512)
        self.positions = config.size("max_source_positions", 1500, maximum=1 << 14)
        heads, hidden = config.size("encoder_attention_heads", maximum=4096), config.size("encoder_ffn_dim")
        spec = EncoderSpec(NAMES, width, heads, hidden, config.activation("activation_function", "gelu"), EPS)
        self._conv1 = _convolution(loader, f"{prefix}.conv1", width, self.bands)
        self._conv2 = _convolution(loader, f"{prefix}.conv2", width, width)
        self._position_embeddings = loader.table(f"{prefix}.embed_positions.weight", self.positions, width).to(
            self.ops.device
        )
        count = config.size("encoder_layers", maximum=4096)
        self.layers = [EncoderLayer(loader, f"{prefix}.layers.{i}", spec) for i in range(count)]
        self.norm = loader.norm(f"{prefix}.layer_norm", width, EPS, centred=True)
        self._rows = torch.arange(self.positions, dtype=torch.int32)
        self._taps = (2 * self._rows[:, None] + torch.arange(TAPS, dtype=torch.int32)).flatten()

    def workspace(self) -> Workspace:
        return Workspace(self.ops, TAPS * self.positions)

    def encode(self, workspace: Workspace, mel: NDArray[Any], rows: int | None = None) -> Generator[None, None, Tensor]:
        """Encodes `mel` [2 * positions, bands] as [rows, width], before `norm`. Positions past `rows` are left out."""
        ops, frames = self.ops, 2 * self.positions
        # A convolution is a product with each frame's neighbours laid beside it.
        spans = sliding_window_view(np.pad(mel, ((1, 1), (0, 0))), TAPS, axis=0).transpose(0, 2, 1)
        spread = torch.from_numpy(np.ascontiguousarray(spans, np.float32).reshape(frames, -1))
        widened = workspace.get("widened", frames + 1, self.width)
        widened[0].zero_()
        ops.linear(widened[1:], spread.to(widened), self._conv1, "gelu")
        neighbours = workspace.get("neighbours", TAPS * self.positions, self.width)
        ops.embed(neighbours, widened, self._taps)
        residual = workspace.get("stream", self.positions, self.width)
        ops.embed(residual, self._position_embeddings, self._rows)
        ops.linear(residual, neighbours.view(self.positions, -1), self._conv2, "gelu", accumulate=True)
        yield
        residual = residual[:rows]
        starts = sequence_starts([len(residual)])
        for layer in self.layers:
            yield from layer.slices(workspace, residual, starts)
        return residual


def _convolution(loader: WeightLoader, name: str, outputs: int, inputs: int) -> Matrix:
    weight = loader.table(f"{name}.weight", outputs, inputs, TAPS)
    return loader.computed(
        name,
        MatrixFormat(loader.dtype, outputs, TAPS * inputs),
        lambda: weight.transpose(1, 2).reshape(outputs, -1),
        loader.vector(f"{name}.bias", outputs),
    )
