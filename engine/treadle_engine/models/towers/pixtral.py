"""Pixtral's tower, as Mistral 3 and LightOnOCR have it: a picture at its own shape, and a token a square of patches."""

import math

import numpy as np
import torch

from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers import Encoding, MediaTensors
from treadle_engine.models.towers.encoder import EncoderLayer, EncoderSpec, LayerNames, row_blocks, sequence_starts
from treadle_engine.models.towers.parts import (
    DEFAULT_MAX_TOKENS,
    axial_rotary,
    find_prefix,
    new_output,
    one_picture,
    patch_matrix,
    upload,
)
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError

EPS = 1e-5
_QKV, _UP = tuple(f"attention.{part}_proj" for part in "qkv"), ("feed_forward.gate_proj", "feed_forward.up_proj")
_OUT, _DOWN = "attention.o_proj", "feed_forward.down_proj"
NAMES = LayerNames("attention_norm", _QKV, _OUT, "ffn_norm", _UP, _DOWN, unbiased=(*_QKV, _OUT, *_UP, _DOWN))
ENCODERS = ("vision_tower", "model.vision_tower", "model.vision_encoder", "vision_encoder")
PROJECTORS = ("multi_modal_projector", "model.multi_modal_projector", "model.vision_projection", "vision_projection")


class PixtralTower:
    added_layers = 0

    def __init__(self, loader: WeightLoader, config: Config, text_width: int) -> None:
        vision = config.section("vision_config")
        if vision.get("model_type", "pixtral") != "pixtral" or config.get("vision_feature_layer", -1) != -1:
            raise Unsupported("only the last layer of a Pixtral encoder is supported as this model's vision tower")
        self.ops, self.text_width = loader.backend, text_width
        self.width = width = vision.size("hidden_size", 1024)
        self.patch, self.merge = vision.size("patch_size", 16), config.size("spatial_merge_size", 2)
        heads, hidden = vision.size("num_attention_heads", 16, maximum=4096), vision.size("intermediate_size", 4096)
        if width % (4 * heads):
            raise ModelError("the heads in vision_config must be a multiple of four wide")
        theta = vision.section("rope_parameters").number("rope_theta", vision.number("rope_theta", 10_000))
        frequencies = 1 / theta ** (torch.arange(0, width // heads, 2) / (width // heads))
        self.frequencies = frequencies[0::2], frequencies[1::2]  # of rows, and of columns

        name = find_prefix(loader, "patch_conv.weight", *ENCODERS)
        self.patches = patch_matrix(loader, f"{name}.patch_conv", width, (3, self.patch, self.patch), bias=False)
        self.first_norm = loader.norm(f"{name}.ln_pre", width, EPS)
        spec = EncoderSpec(NAMES, width, heads, hidden, vision.activation("hidden_act", "gelu"), EPS, centred=False)
        depth = vision.size("num_hidden_layers", 24, maximum=4096)
        self.layers = [EncoderLayer(loader, f"{name}.transformer.layers.{i}", spec) for i in range(depth)]

        name, bias = find_prefix(loader, "linear_1.weight", *PROJECTORS), config.flag("multimodal_projector_bias")
        self.last_norm, self.merger = None, None
        if self.merge > 1 or f"{name}.norm.weight" in loader:  # Pixtral 12B has neither
            eps = config.section("text_config").number("rms_norm_eps", 1e-6)
            self.last_norm = loader.norm(f"{name}.norm", width, eps)
            self.merger = loader.linear({f"{name}.patch_merger.merging_layer": width}, width * self.merge**2)
        self.up = loader.linear({f"{name}.linear_1": text_width}, width, bias=bias)
        self.down = loader.linear({f"{name}.linear_2": text_width}, text_width, bias=bias)
        self.activation = config.activation("projector_hidden_act", "gelu")

    def largest(self) -> MediaTensors:
        side = math.isqrt(DEFAULT_MAX_TOKENS) * self.patch * self.merge
        return {"pixels": np.zeros((1, 3, side, side), np.float32)}

    def __call__(self, tensors: MediaTensors) -> Encoding:
        """`pixels` is [1, 3, height, width], normalized. Patches beyond the last whole square give no token."""
        ops, patch, merge, width = self.ops, self.patch, self.merge, self.width
        pixels = one_picture(tensors, multiple=patch, minimum=patch * merge)
        rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
        workspace, starts = Workspace(ops, rows * columns), sequence_starts([rows * columns])
        rotary = axial_rotary(np.indices((rows, columns)).reshape(2, -1), self.frequencies).to(ops.device)
        patches = pixels.reshape(3, rows, patch, columns, patch).transpose(1, 3, 0, 2, 4).reshape(rows * columns, -1)
        residual = workspace.get("stream", rows * columns, width, precise=True)
        for block in row_blocks(workspace, len(patches), width * patches.shape[1]):
            ops.linear(residual[block], upload(workspace, "patches", patches[block]), self.patches)
            yield
        ops.norm(residual, residual, self.first_norm)
        for layer in self.layers:
            yield from layer.slices(workspace, residual, starts, rotary)
        if self.last_norm:
            ops.norm(residual, residual, self.last_norm)

        squares = residual.view(rows, columns, width).unfold(0, merge, merge).unfold(1, merge, merge)
        squares = squares.reshape(-1, width * merge**2)  # [tokens, (channel, row, column)]
        tokens = new_output(workspace, len(squares), self.text_width)
        for block in row_blocks(workspace, len(tokens), squares.shape[1] * width + self.text_width**2):
            merged, hidden = workspace.get("mixed", len(tokens[block]), width), torch.empty_like(tokens[block])
            if self.merger is None:
                merged.copy_(squares[block])
            else:
                ops.linear(merged, squares[block].contiguous(), self.merger)
            ops.linear(hidden, merged, self.up, self.activation)
            ops.linear(tokens[block], hidden, self.down)
            yield
        return tokens
