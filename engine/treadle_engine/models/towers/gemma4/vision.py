"""Gemma 4's vision tower: a picture at its own shape, and the mean of each square of patches as a token."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from treadle_engine.backends.base import Heads, Norm
from treadle_engine.models.config import Config
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers import Encoding, MediaTensors
from treadle_engine.models.towers.encoder import attend, row_blocks, sequence_starts
from treadle_engine.models.towers.gemma4.layers import ClippedLinear, Embedder
from treadle_engine.models.towers.parts import axial_rotary, one_picture, patch_matrix, upload
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import MediaError, ModelError

NAME = "model.vision_tower"
NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


class VisionLayer:
    """Bidirectional attention and a gated MLP, each with a norm before and after it."""

    def __init__(self, loader: WeightLoader, name: str, vision: Config, heads: Heads, width: int, eps: float) -> None:
        self.heads, self.hidden, size = heads, vision.size("intermediate_size", 3072), heads.size
        self.activation = vision.activation("hidden_activation", "gelu_pytorch_tanh")
        clipped = vision.flag("use_clipped_linears")

        def linear(part: str, outputs: int, inputs: int) -> ClippedLinear:
            return ClippedLinear(loader, f"{name}.{part}", outputs, inputs, clipped)

        # Each half of a stored head is rotated by one axis. With its middle quarters swapped, `rope` does both at once.
        mixed = heads.queries * size
        order = np.arange(mixed).reshape(-1, 2, 2, size // 4).swapaxes(1, 2).ravel().tolist()
        # Scores are not divided by the root of the head size, which makes rounding errors in queries and keys costly.
        self.qkv = [
            ClippedLinear(loader, f"{name}.self_attn.{part}_proj", mixed, width, clipped, order, keep_floats=True)
            for part in "qk"
        ] + [linear("self_attn.v_proj", mixed, width)]
        weights = [loader.vector(f"{name}.self_attn.{part}_norm.weight", size)[order[:size]] for part in "qk"]
        self.head_norms = [Norm(weight, eps) for weight in (*weights, torch.ones_like(weights[0]))]
        self.out = linear("self_attn.o_proj", width, mixed)
        self.gate, self.up = (linear(f"mlp.{part}_proj", self.hidden, width) for part in ("gate", "up"))
        self.down = linear("mlp.down_proj", width, self.hidden)
        self.norms = [loader.norm(f"{name}.{part}_layernorm", width, eps) for part in NORMS]

    def slices(self, workspace: Workspace, residual: Tensor, starts: Tensor, rotary: Tensor) -> Iterator[None]:
        """Updates `residual` [rows, width] in place, and yields after each slice of work."""
        ops, (rows, width), heads = workspace.backend, residual.shape, self.heads
        x, qkv = workspace.get("normalized", rows, width), workspace.get("qkv", rows, heads.qkv_width)
        for block in row_blocks(workspace, rows, width * heads.qkv_width):
            ops.norm(x[block], residual[block], self.norms[0])
            for linear, out in zip(self.qkv, qkv[block].chunk(3, 1), strict=True):
                linear(workspace, out, x[block])
            ops.rope(qkv[block], heads, None, None, rotary[block], self.head_norms)
            yield
        attended = workspace.get("mixed", rows, heads.queries * heads.size)
        yield from attend(workspace, attended, qkv, heads, 1.0, starts)
        for block in row_blocks(workspace, rows, width * (width + 3 * self.hidden)):
            self._combine(workspace, residual[block], attended[block], x[block])
            yield

    def _combine(self, workspace: Workspace, residual: Tensor, attended: Tensor, x: Tensor) -> None:
        ops, (gates, ups) = workspace.backend, (workspace.get(name, len(x), self.hidden) for name in ("gates", "ups"))
        ops.norm(residual, self.out(workspace, x, attended), self.norms[1], accumulate=True)
        ops.norm(x, residual, self.norms[2])
        ops.blend(ups, self.up(workspace, ups, x), self.gate(workspace, gates, x), self.activation)
        ops.norm(residual, self.down(workspace, x, ups), self.norms[3], accumulate=True)


class VisionTower:
    def __init__(self, loader: WeightLoader, config: Config, text_width: int) -> None:
        vision, self.ops = config.section("vision_config"), loader.backend
        self.width, self.patch = width, patch = vision.size("hidden_size", 768), vision.size("patch_size", 16)
        self.pool, eps = vision.size("pooling_kernel_size", 3), vision.number("rms_norm_eps", 1e-6)
        self.tokens = config.size("vision_soft_tokens_per_image", 280)
        count, size = vision.size("num_attention_heads", 12, maximum=4096), vision.size("head_dim", 64, maximum=4096)
        if size % 4 or vision.size("num_key_value_heads", 12) != count:
            raise ModelError("the heads in vision_config must be a multiple of four wide, with a key for each query")
        theta = vision.section("rope_parameters").number("rope_theta", 100)
        self.frequencies = 1 / theta ** (torch.arange(0, size // 2, 2) / (size // 2))

        self.patches = patch_matrix(loader, f"{NAME}.patch_embedder.input_proj", width, (3 * patch**2,), bias=False)
        shape = 2, vision.size("position_embedding_size", 10240), width  # of columns, and then of rows
        table = loader.table(f"{NAME}.patch_embedder.position_embedding_table", *shape)
        self.position_embeddings = table.to(self.ops.device, copy=True)
        self.layers = [
            VisionLayer(loader, f"{NAME}.encoder.layers.{i}", vision, Heads(count, count, size), width, eps)
            for i in range(vision.size("num_hidden_layers", 16, maximum=4096))
        ]
        parts = ("bias", "scale") if vision.flag("standardize") else ()
        self.standard = [loader.vector(f"{NAME}.std_{part}", width) for part in parts]
        self.embedder = Embedder(loader, "model.embed_vision", width, text_width, eps)

    def largest(self) -> MediaTensors:
        cells = min(math.isqrt(self.tokens) + 1, self.position_embeddings.shape[1] // self.pool)
        return {"pixels": np.zeros((1, 3, *[cells * self.pool * self.patch] * 2), np.float32)}

    def __call__(self, tensors: MediaTensors) -> Encoding:
        """`pixels` is [1, 3, height, width], from 0 to 1."""
        patch, pool, (across, down) = self.patch, self.pool, self.position_embeddings
        pixels = one_picture(tensors, multiple=patch * pool, minimum=patch * pool)
        rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
        if max(rows, columns) > len(across):
            raise MediaError(f"this model's pictures have at most {len(across) * patch} pixels along an edge")
        workspace, starts = Workspace(self.ops, rows * columns), sequence_starts([rows * columns])
        positions = np.indices((rows, columns)).reshape(2, -1)[::-1]
        rotary = axial_rotary(positions, [self.frequencies] * 2).to(self.ops.device)
        patches = pixels.reshape(3, rows, patch, columns, patch).transpose(1, 3, 2, 4, 0).reshape(rows * columns, -1)
        residual = workspace.get("stream", rows * columns, self.width, precise=True)
        residual.view(rows, columns, -1).copy_(across[:columns]).add_(down[:rows, None])
        self.ops.linear(residual, upload(workspace, "patches", 2 * patches - 1), self.patches, accumulate=True)
        yield
        for layer in self.layers:
            yield from layer.slices(workspace, residual, starts, rotary)
        pooled = residual.view(rows // pool, pool, -1, pool, self.width).mean((1, 3)).flatten(0, 1) * self.width**0.5
        return self.embedder((pooled - self.standard[0]) * self.standard[1] if self.standard else pooled)
