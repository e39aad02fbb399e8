"""Checked access to a checkpoint's config.json, which is outside input."""

from __future__ import annotations

from typing import Any

from treadle_engine.backends.base import Activation
from treadle_engine.weights.checkpoint import JsonSection
from treadle_types.errors import ModelError

EXTREME = 1e20  # numbers are used as float32, and multiplied
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "quick_gelu": "quick_gelu",
}


class Unsupported(ModelError):
    """A valid checkpoint that our own layers cannot run. The engine then tries the transformers fallback."""


class Config(JsonSection):
    """Typed readers of config.json's values, which raise `ModelError` for a bad one.

    A key that is absent or null takes the default; with no default, that is an error.
    """

    def size(self, key: str, default: int | None = None, maximum: int = 1 << 22) -> int:
        """An integer from 1 to `maximum`."""
        value = self.get(key, default)
        return int(self._checked(key, default, type(value) is int and 0 < value <= maximum, f"from 1 to {maximum}"))

    def count(self, key: str, default: int) -> int:
        """A size that may be 0."""
        return 0 if self.get(key, default) == 0 else self.size(key, default)

    def numbers(self, key: str, length: int | None = None, default: list[Any] | None = None) -> list[Any]:
        value = self.get(key, default)
        valid = isinstance(value, list) and all(type(n) in (int, float) and 0 <= n < EXTREME for n in value)
        valid = valid and length in (None, len(value))
        return list(self._checked(key, default, valid, f"a list of {length or 'some'} numbers"))

    def number(self, key: str, default: float | None = None) -> float:
        """A positive float."""
        value = self.get(key, default)
        valid = type(value) in (int, float) and 1 / EXTREME < value < EXTREME
        return float(self._checked(key, default, valid, "a positive number of ordinary size"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, default))

    def per_layer(self, key: str, default: list[Any]) -> list[Any]:
        """A list with an entry for each layer, as `default` has."""
        value = self.get(key, default)
        valid = isinstance(value, list) and len(value) >= len(default)
        return list(self._checked(key, default, valid, "a list with an entry for each layer"))[: len(default)]

    def activation(self, key: str, default: str) -> Activation:
        name = str(self.get(key, default))
        if name not in ACTIVATIONS:
            raise Unsupported(f"{key} in config.json must be one of {', '.join(ACTIVATIONS)}, not {name!r:.80}")
        return ACTIVATIONS[name]


def checked_context(length: int, longest: int, shortest: int = 2) -> int:
    """`length`, if the model can take it as `max_context`."""
    if not shortest <= length <= longest:
        raise ModelError(f"max_context must be from {shortest} to this model's {longest}, not {length}")
    return length
