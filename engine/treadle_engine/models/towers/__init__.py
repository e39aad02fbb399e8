"""Vision and audio encoders (towers), which turn a media item's tensors into embeddings for the prompt."""

from __future__ import annotations

import importlib
from collections.abc import Generator, Mapping
from typing import Any, Protocol

from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.models.config import Config
from treadle_engine.weights.loader import WeightLoader

MediaTensors = Mapping[str, NDArray[Any]]
Encoding = Generator[None, None, Tensor]

# config.json's model_type: the module in this package, and the class, which takes `load_tower`'s arguments.
TOWERS = {
    "idefics3": ("smolvlm", "SmolVlmTower"),
    "smolvlm": ("smolvlm", "SmolVlmTower"),
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), ("qwen_vl", "QwenTower")
    ),
    "gemma3": ("gemma3", "Gemma3Tower"),
    **dict.fromkeys(("mistral3", "lighton_ocr"), ("pixtral", "PixtralTower")),
    **dict.fromkeys(("gemma4", "gemma4_unified"), ("gemma4", "Gemma4Towers")),
    "llava": ("llava", "LlavaTower"),
    "qwen2_audio": ("qwen2_audio", "Qwen2AudioTower"),
}


class Tower(Protocol):
    """A media encoder with its projector into the decoder's width."""

    added_layers: int  # how many of the decoder's first layers it also adds to (DeepStack)

    def largest(self) -> MediaTensors:
        """Blank tensors that need as much working memory as any item does by default."""

    def __call__(self, tensors: MediaTensors) -> Encoding:
        """Yields after each slice of work, so that other requests go on, and returns the rows.

        They are [n, text width * (1 + added_layers)]: the embeddings, then what to add after each of the decoder's
        first layers.
        """


def load_tower(loader: WeightLoader, config: Config, text_width: int) -> Tower | None:
    """Loads the tower that `model_type` names, or returns None for a model that reads only text."""
    if (entry := TOWERS.get(str(config.get("model_type")))) is None:
        return None
    tower: Tower = getattr(importlib.import_module(f"{__name__}.{entry[0]}"), entry[1])(loader, config, text_width)
    return tower
