"""Idefics3 and SmolVLM see a picture as a grid of square tiles, then once more whole, in one tile."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image

from treadle_multimodal import preprocess
from treadle_multimodal.families.settings import (
    HALVES,
    LONGEST_EDGE,
    Painter,
    present,
    read_settings,
    reading_settings,
    size,
)
from treadle_multimodal.preprocess import Plan, Preprocessor, ReadJson, Tensors

if TYPE_CHECKING:
    from treadle_multimodal.image.picture import Picture

EDGE = "<fake_token_around_image>"
DEFAULTS = HALVES | {"resample": PIL.Image.Resampling.LANCZOS}


@dataclass(frozen=True, slots=True)
class TiledPlan(Plan):
    scaled: tuple[int, int] = (0, 0)  # the size that the picture is given before it is stretched over the grid


class Idefics3(Preprocessor):
    placeholder = "<image>"

    def __init__(self, read_json: ReadJson) -> None:
        with reading_settings():
            config, settings = present(read_json("config.json")), read_settings(read_json, "image_processor")
            vision = config.get("vision_config", {})
            self._tile = size(settings.get("max_image_size", {}), "longest_edge", vision.get("image_size", 364))
            self._rows = (self._tile // size(vision, "patch_size", 32)) ** 2 // size(config, "scale_factor", 2) ** 2
            self._longest = size(settings.get("size", {}), "longest_edge", 4 * self._tile, most=1 << 20)
            self._resizes = bool(settings.get("do_resize", True))
            self._splits = bool(settings.get("do_image_splitting", True))
            self._painter = Painter(DEFAULTS | settings)
            if not self._rows:
                raise ValueError("a tile is too small to give a token")
        self._whole = f"{EDGE}<global-img>{self.placeholder * self._rows}{EDGE}"

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        own = picture.width, picture.height
        scaled = scale(*own, self._longest) if self._resizes else own
        if detail == "auto":
            enough = math.ceil(preprocess.AUTO_ENLARGEMENT * max(own) / self._tile) * self._tile
            scaled = scale(*own, enough) if enough < max(scaled) else scaled
        rows, columns = self._grid(*scaled) if self._splits and detail != "low" else (0, 0)
        for across in range(max(rows, columns) - 1, 0, -1):
            if budget is None or (rows * columns + 1) * self._rows <= budget:
                break
            scaled = scale(*own, across * self._tile)
            rows, columns = self._grid(*scaled)
        tile = self.placeholder * self._rows
        lines = [
            "".join(f"{EDGE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) for row in range(rows)
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        return TiledPlan(tiles + self._whole, (rows, columns), f"idefics3 {scaled}", scaled=scaled)

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        """`pixels` is float32 [tiles, 3, size, size], normalized."""
        assert isinstance(plan, TiledPlan)
        (rows, columns), side, painter = plan.grid, self._tile, self._painter
        pixels = np.empty((rows * columns + 1, 3, side, side), np.float32)
        # The models were trained on pictures resized in these steps, so one resize would not do.
        image = picture.decode(at_least=plan.scaled).resize(plan.scaled, painter.filter)
        if rows:
            image = image.resize((columns * side, rows * side), painter.filter)
            for out, (row, column) in zip(pixels, np.ndindex(rows, columns), strict=False):
                painter.draw(out, image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
        painter.draw(pixels[-1], image)
        return {"pixels": pixels}

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        whole_tiles = -(-max(width, height) // self._tile) * self._tile
        columns, rows = (max(-(-edge // self._tile), 1) for edge in _with_longest(width, height, whole_tiles))
        return (rows, columns) if rows * columns > 1 else (0, 0)


def scale(width: int, height: int, longest: int) -> tuple[int, int]:
    """The size with this longest edge, and the other one even."""
    wide = width >= height
    width, height = _with_longest(width, height, longest)
    width, height = (width, max(height + height % 2, 1)) if wide else (max(width + width % 2, 1), height)
    if max(width, height) > LONGEST_EDGE:
        width, height = _with_longest(width, height, LONGEST_EDGE)
    return max(width, 1), max(height, 1)


def _with_longest(width: int, height: int, longest: int) -> tuple[int, int]:
    ratio = width / height  # in floating point, as in training: exact division sometimes gives another grid
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)
