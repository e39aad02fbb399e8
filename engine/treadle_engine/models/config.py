"""Checked access to a checkpoint's config.json, which is outside input."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from treadle_engine.backends.base import Activation
from treadle_types.errors import ModelError

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Config:
    """A key that is absent or null takes the default; with no default, that is an error."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def section(self, key: str) -> Config:
        return Config(self._checked(key, {}, isinstance(self.get(key, {}), dict), "an object"))

    def size(self, key: str, default: int | None = None, most: int = 1 << 22) -> int:
        value = self.get(key, default)
        return int(self._checked(key, default, type(value) is int and 0 < value <= most, f"from 1 to {most}"))

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        valid = type(value) in (int, float) and 0 < value < math.inf
        return float(self._checked(key, default, valid, "a positive number"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, default))

    def per_layer(self, key: str, default: list[Any]) -> list[Any]:
        value = self.get(key, default)
        valid = isinstance(value, list) and len(value) >= len(default)
        return list(self._checked(key, default, valid, "a list with an entry for each layer"))[: len(default)]

    def activation(self, key: str, default: str) -> Activation:
        valid = str(self.get(key, default)) in ACTIVATIONS
        return ACTIVATIONS[self._checked(key, default, valid, f"one of {', '.join(ACTIVATIONS)}")]

    def _checked(self, key: str, default: Any, valid: bool, expected: str) -> Any:
        if not valid:
            raise ModelError(f"{key} in config.json must be {expected}, not {self.values.get(key)!r:.80}")
        return self.get(key, default)
