"""SmolVLM's vision tower: a SigLIP encoder for each tile, then a projection of neighbouring patches to one token."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.base import Heads
from treadle_engine.models.config import Config
from treadle_engine.models.layers import Mlp, Workspace
from treadle_engine.weights.formats import MatrixFormat
from treadle_engine.weights.loader import Loader
from treadle_types.errors import MediaError, ModelError

VISION = "model.vision_model"


class EncoderLayer:
    def __init__(self, loader: Loader, name: str, config: Config, width: int, eps: float) -> None:
        hidden = config.size("intermediate_size", 3072)
        self.attention_norm = loader.norm(f"{name}.layer_norm1", width, eps, centred=True)
        self.qkv = loader.linear({f"{name}.self_attn.{part}_proj": width for part in "qkv"}, width, bias=True)
        self.out = loader.linear({f"{name}.self_attn.out_proj": width}, width, bias=True)
        self.mlp_norm = loader.norm(f"{name}.layer_norm2", width, eps, centred=True)
        self.mlp = Mlp(
            loader.linear({f"{name}.mlp.fc1": hidden}, width, bias=True),
            loader.linear({f"{name}.mlp.fc2": width}, hidden, bias=True),
            hidden,
            config.activation("hidden_act", "gelu_pytorch_tanh"),
        )

    def __call__(self, space: Workspace, stream: Tensor, heads: Heads) -> None:
        ops, (rows, width) = space.backend, stream.shape
        x, qkv = space.get("normalized", rows, width), space.get("qkv", rows, heads.qkv_width)
        ops.norm(x, stream, self.attention_norm)
        ops.linear(qkv, x, self.qkv)
        ops.encoder_attention(x, qkv, heads, heads.size**-0.5, rows)
        ops.linear(stream, x, self.out, accumulate=True)
        ops.norm(x, stream, self.mlp_norm)
        self.mlp(space, stream, x)


class SmolVlmTower:
    def __init__(self, loader: Loader, config: Config, text_width: int) -> None:
        vision = config.section("vision_config")
        width, heads = vision.size("hidden_size", 1152), vision.size("num_attention_heads", 16, most=4096)
        self.tile, self.patch = vision.size("image_size", 224), vision.size("patch_size", 32)
        self.side, self.merge = self.tile // self.patch, config.size("scale_factor", 2)
        if width % heads or self.side == 0 or self.side % self.merge:
            raise ModelError("the sizes in vision_config do not divide evenly")
        self.ops, self.text_width, self.heads = loader.backend, text_width, Heads(heads, heads, width // heads)
        eps = vision.number("layer_norm_eps", 1e-6)

        name = f"{VISION}.embeddings.patch_embedding"
        self.patches = loader.matrix(
            {f"{name}.weight": (width, 3, self.patch, self.patch)},
            MatrixFormat(loader.dtype, width, 3 * self.patch**2),
            loader.vector(f"{name}.bias", width),
        )
        places = loader.table(f"{VISION}.embeddings.position_embedding.weight", self.side**2, width)
        self.places = places.to(self.ops.device, torch.float32, copy=True)
        self.layers = [
            EncoderLayer(loader, f"{VISION}.encoder.layers.{i}", vision, width, eps)
            for i in range(vision.size("num_hidden_layers", 12, most=4096))
        ]
        self.norm = loader.norm(f"{VISION}.post_layernorm", width, eps, centred=True)
        self.projection = loader.linear({"model.connector.modality_projection.proj": text_width}, width * self.merge**2)

    def __call__(self, tensors: Mapping[str, NDArray[Any]]) -> Tensor:
        """`pixels` is [tiles, 3, size, size], normalized. Gives each tile's tokens, end to end."""
        pixels = tensors.get("pixels")
        if pixels is None or pixels.shape[1:] != (3, self.tile, self.tile):
            raise MediaError(f"this model's pictures are `pixels` of shape [tiles, 3, {self.tile}, {self.tile}]")
        space = Workspace(self.ops, self.side**2)
        cells = self.side // self.merge
        tokens = torch.empty(len(pixels), cells**2, self.text_width, dtype=self.places.dtype, device=self.ops.device)
        for tile, out in zip(pixels[..., : self.side * self.patch, : self.side * self.patch], tokens, strict=True):
            patches = tile.reshape(3, self.side, self.patch, self.side, self.patch).transpose(1, 3, 0, 2, 4)
            stream = self._encode(space, self.places.new_tensor(patches.reshape(self.side**2, -1)))
            merged = stream.view(cells, self.merge, cells, -1).transpose(1, 2).reshape(cells**2, -1)
            self.ops.linear(out, merged, self.projection)
        return tokens.flatten(0, 1)

    def _encode(self, space: Workspace, patches: Tensor) -> Tensor:
        stream = space.get("stream", *self.places.shape).copy_(self.places)
        self.ops.linear(stream, patches, self.patches, accumulate=True)
        for layer in self.layers:
            layer(space, stream, self.heads)
        self.ops.norm(stream, stream, self.norm)
        return stream
