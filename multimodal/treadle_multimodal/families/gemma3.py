"""Gemma 3 stretches every picture over one square, which gives a fixed number of tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import PIL.Image

from treadle_multimodal.families.settings import (
    HALVES,
    Painter,
    present,
    read_settings,
    reading_settings,
    size,
    token_named,
)
from treadle_multimodal.preprocess import Plan, Preprocessor, ReadJson, Tensors

if TYPE_CHECKING:
    from treadle_multimodal.image.picture import Picture


class Gemma3(Preprocessor):
    def __init__(self, read_json: ReadJson) -> None:
        with reading_settings():
            config, settings = present(read_json("config.json")), read_settings(read_json, "image_processor")
            self._side = size(config.get("vision_config", {}), "image_size", 224)
            rows = size(config, "mm_tokens_per_image", 256, most=1 << 16)
            self._painter = Painter(HALVES | {"resample": PIL.Image.Resampling.BILINEAR} | settings)
        self.placeholder = token_named(read_json, "boi_token", "<start_of_image>")
        token = token_named(read_json, "image_token", "<image_soft_token>")
        closer = token_named(read_json, "eoi_token", "<end_of_image>")
        self._plan = Plan(f"\n\n{self.placeholder}{token * rows}{closer}\n\n", (), "gemma3", token)

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        return self._plan

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        """`pixels` is float32 [1, 3, size, size], normalized."""
        pixels = np.empty((1, 3, self._side, self._side), np.float32)
        self._painter.draw(pixels[0], picture.decode(at_least=(self._side, self._side)))
        return {"pixels": pixels}
