"""Idefics3 and SmolVLM see a picture as a grid of square tiles, then once more whole, in one tile."""

import math
from dataclasses import dataclass
from itertools import chain

import PIL.Image

from treadle_multimodal import preprocess
from treadle_multimodal.families.settings import (
    LONGEST_EDGE,
    STANDARD_MEAN_STD,
    PixelNormalizer,
    ProcessorConfig,
    read_settings,
)
from treadle_multimodal.image.picture import Picture
from treadle_multimodal.preprocess import Plan, Preprocessor, ReadJson, Tensors

IMAGE_BOUNDARY = "<fake_token_around_image>"
DEFAULTS = STANDARD_MEAN_STD | {"resample": PIL.Image.Resampling.LANCZOS}


@dataclass(frozen=True, slots=True)
class TiledPlan(Plan):
    """The plan for a picture that is cut into tiles."""

    scaled: tuple[int, int] = (0, 0)  # the size that the picture is given before it is stretched over the grid


class Idefics3(Preprocessor):
    placeholder = "<image>"

    def __init__(self, read_json: ReadJson) -> None:
        config, settings = ProcessorConfig(read_json("config.json")), read_settings(read_json, "image_processor")
        vision = ProcessorConfig(config.get("vision_config"))
        self._tile = ProcessorConfig(settings.get("max_image_size")).size("longest_edge", vision.get("image_size", 364))
        patches = (self._tile // vision.size("patch_size", 32)) ** 2
        self._tokens_per_tile = patches // config.size("scale_factor", 2) ** 2
        self._longest = ProcessorConfig(settings.get("size")).size("longest_edge", 4 * self._tile, maximum=1 << 20)
        self._resizes = bool(settings.get("do_resize", True))
        self._splits = bool(settings.get("do_image_splitting", True))
        self._normalizer = PixelNormalizer(DEFAULTS | settings)
        if not self._tokens_per_tile:
            raise ValueError("a tile is too small to give a token")
        self._tile_text = self.placeholder * self._tokens_per_tile
        self._global_image_text = f"{IMAGE_BOUNDARY}<global-img>{self._tile_text}{IMAGE_BOUNDARY}"

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        original = picture.width, picture.height
        scaled = fit_longest_edge(*original, self._longest) if self._resizes else original
        if detail == "auto":
            max_side = math.ceil(preprocess.AUTO_ENLARGEMENT * max(original) / self._tile) * self._tile
            scaled = fit_longest_edge(*original, max_side) if max_side < max(scaled) else scaled
        rows, columns = self._grid(*scaled) if self._splits and detail != "low" else (0, 0)
        for across in range(max(rows, columns) - 1, 0, -1):
            if budget is None or (rows * columns + 1) * self._tokens_per_tile <= budget:
                break
            scaled = fit_longest_edge(*original, across * self._tile)
            rows, columns = self._grid(*scaled)
        lines = [
            "".join(f"{IMAGE_BOUNDARY}<row_{row + 1}_col_{column + 1}>{self._tile_text}" for column in range(columns))
            for row in range(rows)
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        return TiledPlan(tiles + self._global_image_text, (rows, columns), f"idefics3 {scaled}", scaled=scaled)

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        """`pixels` is float32 [tiles, 3, size, size], normalized."""
        assert isinstance(plan, TiledPlan)
        (rows, columns), side, normalizer = plan.grid, self._tile, self._normalizer
        # The models were trained on pictures resized in these steps, so one resize would not do.
        image = picture.decode(at_least=plan.scaled).resize(plan.scaled, normalizer.filter)
        if rows:
            image = image.resize((columns * side, rows * side), normalizer.filter)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = (image.crop((left, top, left + side, top + side)) for left, top in corners)
        return {"pixels": normalizer.stack(chain(tiles, [image]), len(corners) + 1, side, side)}

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        whole_tiles = -(-max(width, height) // self._tile) * self._tile
        columns, rows = (max(-(-edge // self._tile), 1) for edge in _with_longest(width, height, whole_tiles))
        return (rows, columns) if rows * columns > 1 else (0, 0)


def fit_longest_edge(width: int, height: int, longest: int) -> tuple[int, int]:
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
