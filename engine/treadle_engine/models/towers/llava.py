"""LLaVA's tower: the rows of one or more layers of CLIP or SigLIP, through a two-layer projector."""

import torch

from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers import Encoding, MediaTensors
from treadle_engine.models.towers.parts import find_prefix, layer_numbers, new_output, with_defaults
from treadle_engine.models.towers.vit import CLIP, SIGLIP, Vit
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError

ENCODERS = {"clip_vision_model": CLIP, "siglip_vision_model": SIGLIP}


class LlavaTower:
    added_layers = 0

    def __init__(self, loader: WeightLoader, config: Config, text_width: int) -> None:
        kind = str(config.section("vision_config").get("model_type", "clip_vision_model"))
        if (defaults := ENCODERS.get(kind)) is None:
            raise Unsupported(f"LLaVA's vision encoder {kind!r:.60} is not supported")
        vision = with_defaults(config.section("vision_config"), defaults)
        # A tap counts the layers before it, so 0 is the embeddings.
        states, taps = vision.size("num_hidden_layers") + 1, layer_numbers(config, "vision_feature_layer", -2)
        if not taps or not all(-states <= tap < states for tap in taps):
            raise ModelError(f"vision_feature_layer in config.json must name some of {states - 1} layers, not {taps}")
        self.ops, self.text_width, self.taps = loader.backend, text_width, [tap % states for tap in taps]
        self.vit = Vit(loader, vision, clip=defaults is CLIP, depth=max(self.taps))
        self.first_row = int(config.get("vision_feature_select_strategy", "default") == "default")

        name = find_prefix(loader, "linear_1.weight", "multi_modal_projector", "model.multi_modal_projector")
        bias = config.flag("multimodal_projector_bias", True)
        self.up = loader.linear({f"{name}.linear_1": text_width}, self.vit.width * len(taps), bias=bias)
        self.down = loader.linear({f"{name}.linear_2": text_width}, text_width, bias=bias)
        self.activation = config.activation("projector_hidden_act", "gelu")

    def largest(self) -> MediaTensors:
        return self.vit.blank()

    def __call__(self, tensors: MediaTensors) -> Encoding:
        """`pixels` is [tiles, 3, size, size], normalized."""
        vit, tiles = self.vit, self.vit.tiles(tensors)
        workspace = Workspace(self.ops, vit.rows)
        tokens = new_output(workspace, len(tiles), vit.rows - self.first_row, self.text_width)
        for tile, out in zip(tiles, tokens, strict=True):
            residual, tapped = vit.embed(workspace, tile), {}
            for depth in range(len(vit.layers) + 1):
                if depth:
                    yield from vit.layers[depth - 1].slices(workspace, residual, vit.starts)
                if depth in self.taps:
                    tapped[depth] = residual[self.first_row :].clone()
            hidden = workspace.get("hidden", *out.shape)
            self.ops.linear(hidden, torch.cat([tapped[tap] for tap in self.taps], 1), self.up, self.activation)
            self.ops.linear(out, hidden, self.down)
        return tokens.flatten(0, 1)
