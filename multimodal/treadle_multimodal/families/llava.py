"""LLaVA sees one square. A picture is padded or stretched to it; only detail "high" crops, where transformers does."""

import numpy as np
import PIL.Image

from treadle_multimodal.families.settings import (
    CLIP_MEAN_STD,
    LONGEST_EDGE,
    STANDARD_MEAN_STD,
    PixelNormalizer,
    ProcessorConfig,
    read_settings,
    special_token,
)
from treadle_multimodal.image.picture import Picture
from treadle_multimodal.preprocess import Plan, Preprocessor, ReadJson, Tensors

MAX_ASPECT_RATIO = 64


class Llava(Preprocessor):
    def __init__(self, read_json: ReadJson) -> None:
        self.placeholder = special_token(read_json, "image_token", "<image>")
        config, settings = ProcessorConfig(read_json("config.json")), read_settings(read_json, "image_processor")
        vision = ProcessorConfig(config.get("vision_config"))
        clip = vision.get("model_type", "clip_vision_model") == "clip_vision_model"
        self._side = side = vision.size("image_size", 224)
        rows = (side // vision.size("patch_size", 32 if clip else 16)) ** 2 + clip
        rows -= config.get("vision_feature_select_strategy", "default") == "default"

        kind = str(settings.get("image_processor_type", "CLIP" if clip else "Siglip"))
        colours = STANDARD_MEAN_STD if kind.startswith("Siglip") else CLIP_MEAN_STD
        settings = ProcessorConfig(colours | settings)
        self._normalizer = PixelNormalizer(settings)
        self._padding = tuple(int(mean * 255) for mean in np.broadcast_to(settings["image_mean"], 3))
        self._always_pads = bool(kind.startswith("Llava") and settings.get("do_pad"))
        edges = settings.get("size", {"shortest_edge": side})
        edges = ProcessorConfig(edges if isinstance(edges, dict) else {"shortest_edge": edges})
        self._shortest = edges.size("shortest_edge") if "shortest_edge" in edges else 0
        self._stretched = edges.size("width", side), edges.size("height", side)
        if min(self._resized(1, 1)) < side:
            raise ValueError("size is smaller than the tower's image_size")
        self._unpadded = Plan(self.placeholder * rows, (), "llava")
        self._padded = Plan(self.placeholder * rows, (), "llava padded")

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        would_crop = bool(self._shortest) and picture.width != picture.height
        return self._padded if self._always_pads or (would_crop and detail != "high") else self._unpadded

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        """`pixels` is float32 [1, 3, size, size], normalized."""
        side, original = self._side, (picture.width, picture.height)
        image = picture.decode(at_least=self._resized(*original))
        if plan == self._padded:
            image = _pad_to_square(image, self._padding)
            original = image.size
        elif self._shortest and max(original) > MAX_ASPECT_RATIO * min(
            original
        ):  # the whole of it, resized, would be huge
            image = _center_crop(image, *(min(edge, MAX_ASPECT_RATIO * min(image.size)) for edge in image.size))
            original = image.size
        image = image.resize(self._resized(*original), self._normalizer.filter)
        return {"pixels": self._normalizer.stack([_center_crop(image, side, side)], 1, side, side)}

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        if not self._shortest:
            return self._stretched
        longest = int(self._shortest * max(width, height) / min(width, height))
        return (self._shortest, longest) if width <= height else (longest, self._shortest)


def _center_crop(image: PIL.Image.Image, width: int, height: int) -> PIL.Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _pad_to_square(image: PIL.Image.Image, colour: tuple[int, ...]) -> PIL.Image.Image:
    image = image.reduce(-(-max(image.size) // LONGEST_EDGE))
    side = max(image.size)
    square = PIL.Image.new("RGB", (side, side), colour)
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square
