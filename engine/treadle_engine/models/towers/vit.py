"""CLIP's and SigLIP's encoders, which see square tiles of one size."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.models.config import Config
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers import MediaTensors
from treadle_engine.models.towers.encoder import EncoderLayer, EncoderSpec, LayerNames, sequence_starts
from treadle_engine.models.towers.parts import find_prefix, patch_matrix, upload
from treadle_engine.quantization.formats import ZERO_POINTS
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import MediaError, ModelError

SIGLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
CLIP = SIGLIP | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
PREFIXES = [f"{outer}vision_tower{inner}" for outer in ("", "model.") for inner in (".vision_model", "")]


class Vit:
    """A vision transformer. `rows` counts a tile's patches, and CLIP's class token."""

    def __init__(self, loader: WeightLoader, vision: Config, clip: bool = False, depth: int | None = None) -> None:
        """`vision` has its defaults filled in. With a `depth`, later layers and the last norm are not loaded."""
        name = find_prefix(loader, "embeddings.patch_embedding.weight", *PREFIXES, "model.vision_model")
        self.width, self.tile, self.patch = (vision.size(key) for key in ("hidden_size", "image_size", "patch_size"))
        self.side, width = self.tile // self.patch, self.width
        if self.side == 0:
            raise ModelError("patch_size in config.json is larger than image_size")
        self.rows, self.eps = self.side**2 + clip, vision.number("layer_norm_eps")
        self.starts = sequence_starts([self.rows])

        kernel = (3, self.patch, self.patch)
        self._patches = patch_matrix(loader, f"{name}.embeddings.patch_embedding", width, kernel, bias=not clip)
        position_embeddings = loader.table(f"{name}.embeddings.position_embedding.weight", self.rows, width)
        self._position_embeddings = position_embeddings.to(loader.backend.device, torch.float32, copy=True)
        self._first_norm = loader.norm(f"{name}.pre_layrnorm", width, self.eps, centred=True) if clip else None
        if clip:
            self._position_embeddings[0] += loader.vector(f"{name}.embeddings.class_embedding", width)

        heads, hidden = vision.size("num_attention_heads", maximum=4096), vision.size("intermediate_size")
        activation, is_quantized = vision.activation("hidden_act", ""), loader.number in ZERO_POINTS
        spec = EncoderSpec(LayerNames(), width, heads, hidden, activation, self.eps, rounded=is_quantized)
        stored = vision.size("num_hidden_layers", maximum=4096)
        used = range(stored if depth is None else depth)
        self.layers = [EncoderLayer(loader, f"{name}.encoder.layers.{i}", spec) for i in used]
        if depth is None:
            self._last_norm = loader.norm(f"{name}.post_layernorm", width, self.eps, centred=True)
        for unused in ("head", "post_layernorm", *(f"encoder.layers.{i}" for i in range(len(used), stored))):
            loader.skip(f"{name}.{unused}.")

    def tiles(self, tensors: MediaTensors) -> NDArray[Any]:
        pixels = tensors.get("pixels")
        if pixels is None or pixels.shape[1:] != (3, self.tile, self.tile):
            raise MediaError(f"this model's pictures are `pixels` of shape [tiles, 3, {self.tile}, {self.tile}]")
        return pixels

    def blank(self) -> MediaTensors:
        return {"pixels": np.zeros((1, 3, self.tile, self.tile), np.float32)}

    def embed(self, workspace: Workspace, tile: NDArray[Any]) -> Tensor:
        """Embeds a tile [3, size, size] as the residual stream [rows, width]."""
        side, patch = self.side, self.patch
        patches = tile[:, : side * patch, : side * patch].reshape(3, side, patch, side, patch).transpose(1, 3, 0, 2, 4)
        residual = workspace.get("stream", self.rows, self.width, precise=True).copy_(self._position_embeddings)
        x = upload(workspace, "patches", patches.reshape(side**2, -1))
        workspace.backend.linear(residual[-(side**2) :], x, self._patches, accumulate=True)
        if self._first_norm:
            workspace.backend.norm(residual, residual, self._first_norm)
        return residual

    def transform(self, workspace: Workspace, residual: Tensor) -> Iterator[None]:
        """Every layer, and the last norm."""
        for layer in self.layers:
            yield from layer.slices(workspace, residual, self.starts)
        workspace.backend.norm(residual, residual, self._last_norm)
