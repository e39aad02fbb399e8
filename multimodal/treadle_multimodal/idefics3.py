"""Idefics3 and SmolVLM see a picture as a grid of square tiles, then once more whole, in one tile."""

from __future__ import annotations

from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from treadle_multimodal.picture import Picture
from treadle_multimodal.preprocess import Plan, ReadJson
from treadle_types.errors import ModelError

EDGE = "<fake_token_around_image>"
LONGEST_EDGE = 4096


class Idefics3:
    placeholder = "<image>"

    def __init__(self, read_json: ReadJson) -> None:
        config = read_json("config.json")
        options = read_json("processor_config.json").get("image_processor") or read_json("preprocessor_config.json")
        try:
            vision = config.get("vision_config", {})
            self._tile = int(options.get("max_image_size", {}).get("longest_edge", vision.get("image_size", 364)))
            self._rows = (self._tile // vision.get("patch_size", 32)) ** 2 // config.get("scale_factor", 2) ** 2
            self._longest = int(options.get("size", {}).get("longest_edge", 4 * self._tile))
            self._resizes = bool(options.get("do_resize", True))
            self._splits = bool(options.get("do_image_splitting", True))
            self._filter = PIL.Image.Resampling(options.get("resample", PIL.Image.Resampling.LANCZOS))
            self._levels = _levels(options)
            if not 0 < self._tile <= LONGEST_EDGE or self._longest <= 0 or self._rows <= 0:
                raise ValueError("a size is out of range")
        except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f"the checkpoint's picture settings are unusable: {error}") from error
        self._options = f"idefics3 1 {sorted(options.items())}"

    def plan(self, picture: Picture, detail: str) -> Plan:
        rows, columns = self._grid(picture) if self._splits and detail != "low" else (0, 0)
        tile = self.placeholder * self._rows
        lines = [
            "".join(f"{EDGE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) for row in range(rows)
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        return Plan(f"{tiles}{EDGE}<global-img>{tile}{EDGE}", (rows, columns), self._options)

    def tensors(self, picture: Picture, plan: Plan) -> dict[str, NDArray[Any]]:
        """`pixels` is float32 [tiles, 3, size, size], normalized."""
        (rows, columns), side = plan.grid, self._tile
        pixels = np.empty((rows * columns + 1, 3, side, side), np.float32)
        # The models were trained on pictures resized in these steps, so one resize would not do.
        image = picture.decode().resize(self._scaled(picture), self._filter)
        if rows:
            image = image.resize((columns * side, rows * side), self._filter)
            tiles = np.asarray(image).reshape(rows, side, columns, side, 3).swapaxes(1, 2)
            for index, place in enumerate(np.ndindex(rows, columns)):
                self._normalize(tiles[place], pixels[index])
        self._normalize(np.asarray(image.resize((side, side), self._filter)), pixels[-1])
        return {"pixels": pixels}

    def _normalize(self, tile: NDArray[np.uint8], out: NDArray[np.float32]) -> None:
        for channel, levels in enumerate(self._levels):
            levels.take(tile[..., channel], out=out[channel], mode="clip")

    def _scaled(self, picture: Picture) -> tuple[int, int]:
        """The size with the longest edge as configured, and the other one even."""
        width, height = picture.width, picture.height
        if self._resizes:
            width, height = _with_longest(width, height, self._longest)
            if picture.width >= picture.height:
                height += height % 2
            else:
                width += width % 2
            width, height = max(width, 1), max(height, 1)
            if max(width, height) > LONGEST_EDGE:
                width, height = _with_longest(width, height, LONGEST_EDGE)
        return max(width, 1), max(height, 1)

    def _grid(self, picture: Picture) -> tuple[int, int]:
        width, height = self._scaled(picture)
        whole_tiles = -(-max(width, height) // self._tile) * self._tile
        columns, rows = (max(-(-edge // self._tile), 1) for edge in _with_longest(width, height, whole_tiles))
        return (rows, columns) if rows * columns > 1 else (0, 0)


def _with_longest(width: int, height: int, longest: int) -> tuple[int, int]:
    ratio = width / height  # in floating point, as in training: exact division sometimes gives another grid
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)


def _levels(options: dict[str, Any]) -> NDArray[np.float32]:
    """The normalized value of each byte, for each channel."""
    levels = np.tile(np.arange(256.0), (3, 1))
    if options.get("do_rescale", True):
        levels *= options.get("rescale_factor", 1 / 255)
    if options.get("do_normalize", True):
        levels -= np.reshape(options.get("image_mean", 0.5), (-1, 1))
        levels /= np.reshape(options.get("image_std", 0.5), (-1, 1))
    return levels.astype(np.float32)
