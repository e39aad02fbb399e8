"""Preprocessing for a model that runs through transformers, whose own processor makes the tensors."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import PIL.Image

from treadle_multimodal.image.picture import Picture
from treadle_multimodal.preprocess import Plan, Preprocessor, Tensors

LONGEST_EDGES = {"low": 448, "auto": 2048, "high": 4096}
SMALLEST_EDGE = 56


class Processor(Protocol):
    """What preprocessing must know of the model's own processor."""

    placeholder: str  # empty if pictures cannot be read; then `expansion` raises with the cause

    @property
    def expansion(self) -> Callable[[int, int], tuple[str, str]]:
        """From a width and a height to the picture's text in the prompt, and the token that fills it."""


class FallbackPreprocessor(Preprocessor):
    """Chooses only a picture's size, which is the plan's grid, and passes on its raw pixels."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self.placeholder = processor.placeholder or "\0picture\0"

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        longest = max(picture.width, picture.height)
        edge, best = min(longest, LONGEST_EDGES[detail]), None
        while True:
            size = max(picture.width * edge // longest, 1), max(picture.height * edge // longest, 1)
            text, token = self._processor.expansion(*size)
            if best is None or text.count(token) < best.text.count(token):
                best = Plan(text, size, "borrowed", token)
            edge = edge * 3 // 4
            if budget is None or text.count(token) <= budget or edge < SMALLEST_EDGE:
                return best

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        """`bytes` is uint8 [rows, n]: the width and height as int32, then RGB, padded to fill the plan's rows."""
        size, rows = (plan.grid[0], plan.grid[1]), plan.text.count(plan.token)
        image = picture.decode(at_least=size).resize(size, PIL.Image.Resampling.LANCZOS)
        data = np.concatenate([np.array(size, np.int32).view(np.uint8), np.asarray(image).ravel()])
        return {"bytes": np.pad(data, (0, -len(data) % rows)).reshape(rows, -1)}
