"""Qwen's vision towers, which see a picture at its own shape, and a video two frames at a time.

Squares of neighbouring patches, here called cells, each become a token. Qwen2.5-VL attends within windows in most
layers. Qwen3-VL adds learned positions, and hands the rows of some earlier layers to the decoder too (deepstack).
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from treadle_engine.models.config import Config
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers import Encoding, MediaTensors
from treadle_engine.models.towers.encoder import EncoderLayer, EncoderSpec, LayerNames, row_blocks, sequence_starts
from treadle_engine.models.towers.parts import (
    DEFAULT_MAX_TOKENS,
    axial_rotary,
    find_prefix,
    layer_numbers,
    new_output,
    patch_matrix,
    upload,
)
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import MediaError, ModelError

EPS = 1e-6
NAMES_2 = LayerNames("norm1", ("attn.qkv",), "attn.proj", "norm2", ("mlp.fc1",), "mlp.fc2")
NAMES_2_5 = LayerNames("norm1", ("attn.qkv",), "attn.proj", "norm2", ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
NAMES_3 = LayerNames("norm1", ("attn.qkv",), "attn.proj", "norm2", ("mlp.linear_fc1",), "mlp.linear_fc2")


class PatchMerger:
    """Turns each cell's patches into one token. Its norm is of a patch, or of a whole cell."""

    def __init__(self, loader: WeightLoader, name: str, spec: EncoderSpec, cell: int, norm: int, outputs: int) -> None:
        parts = ("norm", "linear_fc1", "linear_fc2") if spec.names is NAMES_3 else ("ln_q", "mlp.0", "mlp.2")
        self.cell, self.norm_width = cell, norm
        self.norm = loader.norm(f"{name}.{parts[0]}", norm, EPS, centred=spec.centred)
        self.up = loader.linear({f"{name}.{parts[1]}": cell}, cell, bias=True)
        self.down = loader.linear({f"{name}.{parts[2]}": outputs}, cell, bias=True)

    def __call__(self, workspace: Workspace, out: Tensor, residual: Tensor) -> Iterator[None]:
        cells = residual.view(-1, self.cell)
        for block in row_blocks(workspace, len(cells), self.cell * (self.cell + out.shape[1])):
            x, hidden = torch.empty_like(cells[block]), torch.empty_like(cells[block])
            workspace.backend.norm(x.view(-1, self.norm_width), cells[block].view(-1, self.norm_width), self.norm)
            workspace.backend.linear(hidden, x, self.up, "gelu")
            workspace.backend.linear(out[block], hidden, self.down)
            yield


class QwenTower:
    def __init__(self, loader: WeightLoader, config: Config, text_width: int) -> None:
        kind, vision = str(config.get("model_type")), config.section("vision_config")
        name = find_prefix(loader, "patch_embed.proj.weight", "model.visual", "visual")
        self.ops, self.text_width, self.spec = loader.backend, text_width, _spec(kind, vision)
        width, is_qwen3 = self.spec.width, self.spec.names is NAMES_3
        self.patch, self.merge = vision.size("patch_size", 16 if is_qwen3 else 14), vision.size("spatial_merge_size", 2)
        self.frames = vision.size("temporal_patch_size", 2)
        depth = vision.size("depth", 27 if is_qwen3 else 32, maximum=4096)
        size, theta = width // self.spec.heads, vision.section("rope_parameters").number("rope_theta", 10_000)
        if size % 4:
            raise ModelError("the heads in vision_config must be a multiple of four wide")
        self.frequencies = 1 / theta ** (torch.arange(0, size // 2, 2) / (size // 2))

        kernel = (3, self.frames, self.patch, self.patch)
        self.patches = patch_matrix(loader, f"{name}.patch_embed.proj", width, kernel, bias=is_qwen3)
        self.position_embeddings = None
        if is_qwen3:
            side = math.isqrt(vision.size("num_position_embeddings", 2304))
            table = loader.table(f"{name}.pos_embed.weight", side**2, width).to(self.ops.device, torch.float32)
            self.position_embeddings = table.T.reshape(1, width, side, side).clone()
        self.layers = [EncoderLayer(loader, f"{name}.blocks.{i}", self.spec) for i in range(depth)]

        self.window, self.unwindowed = 0, list(range(depth))
        if kind == "qwen2_5_vl":
            self.window = max(1, vision.size("window_size", 112) // self.merge // self.patch)
            self.unwindowed = layer_numbers(vision, "fullatt_block_indexes", [7, 15, 23, 31])

        cell = width * self.merge**2
        self.merger = PatchMerger(loader, f"{name}.merger", self.spec, cell, width, text_width)
        taps = layer_numbers(vision, "deepstack_visual_indexes", [8, 16, 24]) if kind.startswith("qwen3_vl") else []
        mergers = [
            PatchMerger(loader, f"{name}.deepstack_merger_list.{i}", self.spec, cell, cell, text_width)
            for i in range(len(taps))
        ]
        self.taps = {layer: mergers[taps.index(layer)] for layer in range(depth) if layer in taps}
        self.added_layers = len(self.taps)

    def largest(self) -> MediaTensors:
        side = math.isqrt(DEFAULT_MAX_TOKENS) * self.patch * self.merge
        return {"pixels": np.zeros((1, 3, side, side), np.float32)}

    def __call__(self, tensors: MediaTensors) -> Encoding:
        """`pixels` is [frames, 3, height, width], normalized. The last frame is repeated to fill its pair."""
        pixels, edge = tensors.get("pixels"), self.patch * self.merge
        if pixels is None or pixels.ndim != 4 or pixels.shape[1] != 3 or not pixels.size:
            raise MediaError("this model's pictures and videos are `pixels` of shape [frames, 3, height, width]")
        if pixels.shape[2] % edge or pixels.shape[3] % edge:
            raise MediaError(f"the height and width of `pixels` must be multiples of {edge}")
        shape = pixels.shape[2] // self.patch, pixels.shape[3] // self.patch
        rows, columns, windows = _patch_order(*shape, self.merge, self.window)
        workspace = Workspace(self.ops, len(rows))
        rotary = axial_rotary((rows, columns), [self.frequencies] * 2).to(self.ops.device)
        unwindowed, windowed = sequence_starts([len(rows)]), sequence_starts(windows)
        position_embeddings: Tensor | None = None
        if self.position_embeddings is not None:
            resized = functional.interpolate(self.position_embeddings, shape, mode="bilinear", align_corners=True)
            position_embeddings = resized[0].permute(1, 2, 0)[rows, columns]
        corners = slice(None, None, self.merge**2)
        in_reading_order = torch.from_numpy(np.lexsort((columns[corners], rows[corners])))

        # No attention crosses from one pair of frames to the next, so each is encoded alone.
        pairs = range(0, len(pixels), self.frames)
        tokens = new_output(workspace, len(pairs), len(in_reading_order), self.text_width * (1 + self.added_layers))
        for first, result in zip(pairs, tokens, strict=True):
            residual = workspace.get("stream", len(rows), self.spec.width, precise=True)
            yield from self._embed(workspace, residual, pixels[first : first + self.frames], rows, columns)
            if position_embeddings is not None:
                residual += position_embeddings
            last, *added = result.tensor_split(1 + self.added_layers, 1)
            for number, layer in enumerate(self.layers):
                yield from layer.slices(
                    workspace, residual, unwindowed if number in self.unwindowed else windowed, rotary
                )
                if number in self.taps:
                    yield from self.taps[number](workspace, added.pop(0), residual)
            yield from self.merger(workspace, last, residual)
            result.copy_(result[in_reading_order])
        return tokens.flatten(0, 1)

    def _embed(
        self, workspace: Workspace, residual: Tensor, frames: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any]
    ) -> Iterator[None]:
        count, _, height, _ = frames.shape
        grid = frames.reshape(count, 3, height // self.patch, self.patch, -1, self.patch).transpose(2, 4, 1, 0, 3, 5)
        filled = np.minimum(np.arange(self.frames), count - 1)
        for block in row_blocks(workspace, len(residual), self.spec.width * 3 * self.frames * self.patch**2):
            patches = grid[rows[block], columns[block]][:, :, filled]
            self.ops.linear(
                residual[block], upload(workspace, "patches", patches.reshape(len(patches), -1)), self.patches
            )
            yield


def _spec(kind: str, vision: Config) -> EncoderSpec:
    heads = vision.size("num_heads", 16, maximum=4096)
    if kind == "qwen2_vl":
        width = vision.size("embed_dim", 1280)
        hidden = int(width * vision.number("mlp_ratio", 4))
        return EncoderSpec(NAMES_2, width, heads, hidden, vision.activation("hidden_act", "quick_gelu"), EPS)
    if kind == "qwen2_5_vl":
        width, hidden = vision.size("hidden_size", 3584), vision.size("intermediate_size", 3420)
        return EncoderSpec(NAMES_2_5, width, heads, hidden, vision.activation("hidden_act", "silu"), EPS, centred=False)
    width, hidden = vision.size("hidden_size", 1152), vision.size("intermediate_size", 4304)
    return EncoderSpec(NAMES_3, width, heads, hidden, vision.activation("hidden_act", "gelu_pytorch_tanh"), EPS)


def _patch_order(height: int, width: int, merge: int, window: int) -> tuple[NDArray[Any], NDArray[Any], list[int]]:
    """Each patch's row and column, cell by cell and window by window, and the number of patches in each window."""
    rows, columns = np.indices((height, width)).reshape(2, -1)
    span = window * merge or max(height, width)
    windows = rows // span * width + columns // span
    order = np.lexsort((columns // merge, rows // merge, windows))
    return rows[order], columns[order], np.unique(windows, return_counts=True)[1].tolist()
