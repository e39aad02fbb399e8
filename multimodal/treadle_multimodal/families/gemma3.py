"""Gemma 3 stretches every picture over one square, which gives a fixed number of tokens."""

import PIL.Image

from treadle_multimodal.families.settings import (
    STANDARD_MEAN_STD,
    PixelNormalizer,
    ProcessorConfig,
    read_settings,
    special_token,
)
from treadle_multimodal.image.picture import Picture
from treadle_multimodal.preprocess import Plan, Preprocessor, ReadJson, Tensors


class Gemma3(Preprocessor):
    def __init__(self, read_json: ReadJson) -> None:
        config, settings = ProcessorConfig(read_json("config.json")), read_settings(read_json, "image_processor")
        self._side = ProcessorConfig(config.get("vision_config")).size("image_size", 224)
        rows = config.size("mm_tokens_per_image", 256, maximum=1 << 16)
        self._normalizer = PixelNormalizer(STANDARD_MEAN_STD | {"resample": PIL.Image.Resampling.BILINEAR} | settings)
        self.placeholder = special_token(read_json, "boi_token", "<start_of_image>")
        token = special_token(read_json, "image_token", "<image_soft_token>")
        closer = special_token(read_json, "eoi_token", "<end_of_image>")
        self._plan = Plan(f"\n\n{self.placeholder}{token * rows}{closer}\n\n", (), "gemma3", token)

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        return self._plan

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        """`pixels` is float32 [1, 3, size, size], normalized."""
        return {"pixels": self._normalizer.picture(picture, self._side, self._side)}
