"""SmolVLM's tower: SigLIP for each tile or frame, then a projection of neighbouring patches to one token."""

from treadle_engine.models.config import Config
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers import Encoding, MediaTensors
from treadle_engine.models.towers.parts import new_output, with_defaults
from treadle_engine.models.towers.vit import SIGLIP, Vit
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError

DEFAULTS = SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


class SmolVlmTower:
    added_layers = 0

    def __init__(self, loader: WeightLoader, config: Config, text_width: int) -> None:
        self.ops, self.text_width, self.merge = loader.backend, text_width, config.size("scale_factor", 2)
        self.vit = Vit(loader, with_defaults(config.section("vision_config"), DEFAULTS))
        if self.vit.side % self.merge:
            raise ModelError("the sizes in vision_config do not divide evenly")
        inputs = self.vit.width * self.merge**2
        self.projection = loader.linear({"model.connector.modality_projection.proj": text_width}, inputs)

    def largest(self) -> MediaTensors:
        return self.vit.blank()

    def __call__(self, tensors: MediaTensors) -> Encoding:
        """`pixels` is [tiles, 3, size, size], normalized. Gives each tile's tokens, end to end."""
        tiles, cells = self.vit.tiles(tensors), self.vit.side // self.merge
        workspace = Workspace(self.ops, self.vit.rows)
        tokens = new_output(workspace, len(tiles), cells**2, self.text_width)
        for tile, out in zip(tiles, tokens, strict=True):
            residual = self.vit.embed(workspace, tile)
            yield from self.vit.transform(workspace, residual)
            merged = residual.view(cells, self.merge, cells, -1).transpose(1, 2).reshape(cells**2, -1)
            self.ops.linear(out, merged, self.projection)
        return tokens.flatten(0, 1)
