"""Mistral 3 and LightOnOCR see a picture at its own shape, shrunk to a longest edge, with a token for each square."""

import math

from treadle_multimodal.families.settings import (
    CLIP_MEAN_STD,
    PICTURE_TOKENS,
    PixelNormalizer,
    ProcessorConfig,
    largest_grid,
    read_settings,
    special_token,
)
from treadle_multimodal.image.picture import Picture
from treadle_multimodal.preprocess import Plan, Preprocessor, ReadJson, Tensors


def is_lighton_ocr(read_json: ReadJson) -> bool:
    """Its published checkpoints have Mistral 3's `model_type`, and only their architecture tells them apart."""
    config = read_json("config.json")
    return config.get("model_type") == "lighton_ocr" or "lightonocr" in str(config.get("architectures")).lower()


class Pixtral(Preprocessor):
    """A plan's grid is the resized picture's width and height."""

    def __init__(self, read_json: ReadJson) -> None:
        is_ocr = is_lighton_ocr(read_json)
        self.placeholder = special_token(read_json, "image_token", "<|image_pad|>" if is_ocr else "[IMG]")
        self._row_break = "" if is_ocr else special_token(read_json, "image_break_token", "[IMG_BREAK]")
        self._closer = "" if is_ocr else special_token(read_json, "image_end_token", "[IMG_END]")
        config, settings = ProcessorConfig(read_json("config.json")), read_settings(read_json, "image_processor")
        patch = ProcessorConfig(config.get("vision_config")).size("patch_size", 16)
        self._cell = self._multiple = patch * config.size("spatial_merge_size", 2)
        if is_ocr:  # its processor rounds the edges to its own patch size, which may be less than a token's
            size = settings.get("patch_size", patch)
            self._multiple = ProcessorConfig(size if isinstance(size, dict) else {"height": size}).size("height")
            if self._multiple % patch:
                raise ValueError("patch_size is not a multiple of the tower's")
        self._longest = ProcessorConfig(settings.get("size")).size("longest_edge", 1024)
        self._normalizer = PixelNormalizer(CLIP_MEAN_STD | settings)

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        original, cell = (picture.width, picture.height), self._cell
        shrink = max(max(original) / self._longest, 1)
        width, height = (
            max(math.ceil(int(edge / shrink) / self._multiple) * self._multiple, cell) for edge in original
        )
        rows, columns = height // cell, width // cell
        if rows * columns > (limit := min(PICTURE_TOKENS.get(detail, math.inf), budget or math.inf)):
            rows, columns = largest_grid(*original, limit)
            width, height = columns * cell, rows * cell
        text = self._row_break.join([self.placeholder * columns] * rows) + self._closer
        return Plan(text, (width, height), "pixtral")

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        """`pixels` is float32 [1, 3, height, width], normalized."""
        return {"pixels": self._normalizer.picture(picture, *plan.grid)}
