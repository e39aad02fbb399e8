"""Validates a checkpoint's preprocessor settings, and resizes and normalizes pictures by them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from treadle_multimodal.image.picture import Picture
from treadle_multimodal.preprocess import ReadJson

LONGEST_EDGE = 4096
# The most tokens in a picture of any shape, at each detail. Published settings let a phone's photo take 15,000.
PICTURE_TOKENS = {"low": 256, "auto": 2560}
STANDARD_MEAN_STD: dict[str, Any] = {"image_mean": 0.5, "image_std": 0.5}
CLIP_MEAN_STD: dict[str, Any] = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


class ProcessorConfig(dict[str, Any]):
    """A JSON object from a checkpoint, without its nulls, so that their defaults apply."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        super().__init__((key, value) for key, value in (given or {}).items() if value is not None)

    def size(self, key: str, default: Any = None, maximum: int = LONGEST_EDGE) -> int:
        """Reads a positive integer. Raises ValueError if it is missing or out of range."""
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= maximum:
            raise ValueError(f"{key} must be from 1 to {maximum}, not {value!r:.40}")
        return value

    def require(self, required: Mapping[str, Any], reason: str) -> None:
        """Raises ValueError if a setting has another value than the only one that is supported."""
        for key, value in required.items():
            if self.get(key, value) != value:
                raise ValueError(f"{key} must be {value}, {reason}")


def read_settings(read_json: ReadJson, part: str) -> ProcessorConfig:
    """Reads one part's settings: from processor_config.json in transformers 5, or else from the part's own file."""
    video_config = read_json("video_preprocessor_config.json") if part == "video_processor" else {}
    section = read_json("processor_config.json").get(part)
    return ProcessorConfig(section or video_config or read_json("preprocessor_config.json"))


def special_token(read_json: ReadJson, name: str, default: str) -> str:
    """The text of a token that the tokenizer or the processor names, such as `image_token`."""
    tokenizer = read_json("tokenizer_config.json")
    for source in (tokenizer, tokenizer.get("extra_special_tokens"), read_json("processor_config.json")):
        found = source.get(name) if isinstance(source, dict) else None
        if isinstance(text := found.get("content") if isinstance(found, dict) else found, str) and text:
            return text
    return default


def largest_grid(width: int, height: int, tokens: float) -> tuple[int, int]:
    """The rows and columns of the largest grid that has about this shape and at most this many tokens."""
    rows, columns = (max(int(min(math.sqrt(tokens * ratio), tokens)), 1) for ratio in (height / width, width / height))
    return rows, columns


class PixelNormalizer:
    """Resizes with the checkpoint's filter, and rescales and normalizes pixels as in training."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.filter = PIL.Image.Resampling(settings.get("resample", PIL.Image.Resampling.BICUBIC))
        levels = np.tile(np.arange(256.0), (3, 1))
        with np.errstate(all="ignore"):
            if settings.get("do_rescale", True):
                levels *= settings.get("rescale_factor", 1 / 255)
            if settings.get("do_normalize", True):
                levels -= np.reshape(settings["image_mean"], (-1, 1))
                levels /= np.reshape(settings["image_std"], (-1, 1))
            self._levels = levels.astype(np.float32)  # [3, 256]: a lookup table for each channel
        if not np.isfinite(self._levels).all():
            raise ValueError("image_mean and image_std give values that are not finite")

    def picture(self, picture: Picture, width: int, height: int) -> NDArray[np.float32]:
        """Decodes, resizes and normalizes a picture to [1, 3, height, width]."""
        return self.stack([picture.decode(at_least=(width, height))], 1, width, height)

    def stack(self, images: Iterable[PIL.Image.Image], count: int, width: int, height: int) -> NDArray[np.float32]:
        """Resizes and normalizes `count` images, one at a time, to [count, 3, height, width]."""
        stacked = np.empty((count, 3, height, width), np.float32)
        for out, image in zip(stacked, images, strict=True):
            pixels = np.asarray(image.resize((width, height), self.filter))
            for channel, levels in enumerate(self._levels):
                levels.take(pixels[..., channel], out=out[channel], mode="clip")
        return stacked
