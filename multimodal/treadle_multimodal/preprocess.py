"""What a model family's preprocessor provides, and which family has which."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from treadle_multimodal.picture import Picture

# config.json's model_type: the module and the class, which is built from a `ReadJson`.
PREPROCESSORS = {
    "idefics3": ("treadle_multimodal.idefics3", "Idefics3"),
    "smolvlm": ("treadle_multimodal.idefics3", "Idefics3"),
}

ReadJson = Callable[[str], dict[str, Any]]  # a checkpoint's JSON file by name, {} if it has none


@dataclass(frozen=True, slots=True)
class Plan:
    text: str  # stands for the picture in the prompt, with one placeholder for each row of its embedding
    grid: tuple[int, ...]
    options: str  # all else that decides the tensors, for the cache key


class Preprocessor(Protocol):
    placeholder: str  # the token that chat templates write for a picture

    def plan(self, picture: Picture, detail: str) -> Plan:
        """Cheap: needs only the picture's size."""

    def tensors(self, picture: Picture, plan: Plan) -> dict[str, NDArray[Any]]:
        """Decodes the picture into what the model's tower takes."""


def preprocessor_for(read_json: ReadJson) -> Preprocessor | None:
    """None for a model that takes no pictures."""
    if (entry := PREPROCESSORS.get(str(read_json("config.json").get("model_type")))) is None:
        return None
    preprocessor: Preprocessor = getattr(importlib.import_module(entry[0]), entry[1])(read_json)
    return preprocessor
