"""Gemma 3's tower: SigLIP, then the mean of each square of patches, normalized and projected."""

import math

from treadle_engine.backends.base import Norm
from treadle_engine.models.config import Config
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers import Encoding, MediaTensors
from treadle_engine.models.towers.parts import find_prefix, new_output, with_defaults
from treadle_engine.models.towers.vit import SIGLIP, Vit
from treadle_engine.quantization.formats import FLOAT_TYPES, MatrixFormat
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError

PROJECTION = "mm_input_projection_weight"


class Gemma3Tower:
    added_layers = 0

    def __init__(self, loader: WeightLoader, config: Config, text_width: int) -> None:
        self.ops, self.text_width = loader.backend, text_width
        self.vit = vit = Vit(loader, with_defaults(config.section("vision_config"), SIGLIP))
        tokens = config.size("mm_tokens_per_image", 256)
        self.cells = math.isqrt(tokens)
        if self.cells**2 != tokens or vit.side % self.cells:
            raise ModelError(f"mm_tokens_per_image in config.json does not divide {vit.side}x{vit.side} patches evenly")
        name = find_prefix(loader, PROJECTION, "multi_modal_projector", "model.multi_modal_projector")
        self.norm = Norm(1 + loader.vector(f"{name}.mm_soft_emb_norm.weight", vit.width), vit.eps)
        weight = loader.table(f"{name}.{PROJECTION}", vit.width, text_width).T.to(FLOAT_TYPES[loader.dtype])
        self.projection = self.ops.matrix(MatrixFormat(loader.dtype, text_width, vit.width), weight.contiguous)

    def largest(self) -> MediaTensors:
        return self.vit.blank()

    def __call__(self, tensors: MediaTensors) -> Encoding:
        """`pixels` is [tiles, 3, size, size], normalized: the picture, and any crops of it."""
        tiles, cells, kernel = self.vit.tiles(tensors), self.cells, self.vit.side // self.cells
        workspace = Workspace(self.ops, self.vit.rows)
        tokens = new_output(workspace, len(tiles), cells**2, self.text_width)
        for tile, out in zip(tiles, tokens, strict=True):
            residual = self.vit.embed(workspace, tile)
            yield from self.vit.transform(workspace, residual)
            pooled = residual.view(cells, kernel, cells, kernel, -1).mean((1, 3)).flatten(0, 1)
            self.ops.norm(pooled, pooled, self.norm)
            self.ops.linear(out, pooled, self.projection)
        return tokens.flatten(0, 1)
