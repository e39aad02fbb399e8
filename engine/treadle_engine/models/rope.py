"""Computes rotary (RoPE) frequencies, with the scalings that extend them to a longer context."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle_engine.models.config import EXTREME, Config, Unsupported
from treadle_types.errors import ModelError

# Within the model's own context, "dynamic" changes nothing.
UNSCALED_TYPES = ("default", "mrope", "dynamic")
SCALED_TYPES = ("linear", "llama3", "yarn", "longrope", "proportional")


@dataclass(frozen=True, slots=True)
class Rope:
    """The inverse frequencies of one rotary embedding.

    `frequencies` is [axes, rope_dim / 2]. A position has one axis, or three (time, height and width). LongRoPE has two:
    the first for sequences of up to `short_context` tokens, and the second for longer ones.
    """

    frequencies: tuple[tuple[float, ...], ...]
    scale: float = 1.0
    short_context: int = 0
    long_gain: float = 1.0  # multiplies `scale` in those longer sequences

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies[0])


def rope_section(config: Config) -> Config:
    """The object in config.json that holds rope's settings."""
    # transformers 4 wrote `rope_theta` and `rope_scaling`; 5 gathers both in `rope_parameters`.
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def rope_kind(config: Config) -> object:
    rope = rope_section(config)
    return rope.get("rope_type", rope.get("type", "default"))


def longest_context(config: Config) -> int:
    """The most tokens that a sequence may have.

    Model cards tell users to add YaRN to a config and leave `max_position_embeddings` alone, so YaRN's factor counts
    too.
    """
    trained, context = _contexts(config)
    factor = rope_section(config).number("factor", 1) if rope_kind(config) == "yarn" else 0
    return max(context, min(int(trained * factor), 1 << 30))


def read_rope(config: Config, head_size: int, default_theta: float, rotary_fraction: float = 1) -> Rope:
    """The rotary embedding that a config describes. `rotary_fraction` is the default `partial_rotary_factor`."""
    rope = rope_section(config)
    kind = rope_kind(config)
    if kind not in UNSCALED_TYPES + SCALED_TYPES:
        raise Unsupported(f"rope scaling {kind!r:.40} is not supported; {', '.join(SCALED_TYPES)} are")
    theta = rope.number("rope_theta", config.number("rope_theta", default_theta))
    if theta <= 1:
        raise ModelError(f"rope_theta in config.json must be over 1, not {theta}")
    rope_dim = int(
        head_size * rope.number("partial_rotary_factor", config.number("partial_rotary_factor", rotary_fraction))
    )
    size = head_size if kind == "proportional" else rope_dim
    if size % 2 or not 0 < rope_dim <= head_size:
        raise ModelError("head_dim times partial_rotary_factor in config.json must be an even part of a head")
    frequencies = theta ** -(np.arange(0, size, 2) / size)
    if kind in UNSCALED_TYPES:
        return _rope([frequencies])
    if kind == "proportional":
        return _rope([frequencies * (np.arange(size // 2) < rope_dim // 2) / rope.number("factor", 1)])

    trained, context = _contexts(config)
    if kind == "longrope":
        return _long_rope(rope, frequencies, trained, context)
    factor, scale = rope.number("factor", context / trained if kind == "yarn" else None), 1.0
    interpolated: NDArray[np.float64] | float = 1.0  # for each frequency, how much of it is scaled
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = trained * frequencies / (2 * math.pi)
        interpolated = np.clip((high - turns) / max(high - low, 1e-9), 0, 1)
    elif kind == "yarn":
        interpolated, scale = _yarn(rope, size, theta, trained, factor)
    return _rope([frequencies * (1 - interpolated + interpolated / factor)], scale)


def with_axes(rope: Rope, config: Config, sections: list[int], interleaved: bool) -> Rope:
    """Multimodal rope: each frequency follows one of time, height and width."""
    sizes = rope_section(config).numbers("mrope_section", 3, sections)
    index = np.arange(rope.width // 2)
    if interleaved:
        axes = np.where(index < 3 * np.array(sizes)[index % 3], index % 3, 0)
    elif sum(sizes) == len(index):
        axes = np.searchsorted(np.cumsum(sizes), index, side="right")
    else:
        raise ModelError(f"mrope_section in config.json must add up to {len(index)}")
    return _rope([np.array(rope.frequencies[0]) * (axes == axis) for axis in range(3)], rope.scale)


def yarn_gain(factor: float, strength: float) -> float:
    """YaRN's attention scale (mscale) for a context `factor` times as long."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _contexts(config: Config) -> tuple[int, int]:
    """The context length that the model was trained at, and the one that the config states."""
    context, key = config.size("max_position_embeddings", 2048, maximum=1 << 30), "original_max_position_embeddings"
    return config.size(key, rope_section(config).size(key, context, maximum=1 << 30), maximum=1 << 30), context


def _rope(frequencies: list[NDArray[np.float64]], scale: float = 1.0, short_context: int = 0) -> Rope:
    return Rope(tuple(tuple(row.tolist()) for row in frequencies), scale, short_context)


def _long_rope(rope: Config, frequencies: NDArray[np.float64], trained: int, context: int) -> Rope:
    divisors = np.array([rope.numbers(key, len(frequencies)) for key in ("short_factor", "long_factor")], np.float64)
    if divisors.min() < 1 / EXTREME:
        raise ModelError("short_factor and long_factor in config.json must be positive")
    short, long = frequencies / divisors
    factor = max(rope.number("factor", context / trained), 1)
    scale = rope.number("attention_factor", math.sqrt(1 + math.log(factor) / math.log(max(trained, 2))))
    return _rope([short], scale) if trained >= context else _rope([short, long], scale, trained)


def _yarn(rope: Config, size: int, theta: float, trained: int, factor: float) -> tuple[NDArray[np.float64], float]:
    def index_for_rotations(times: float) -> float:
        return size / 2 * math.log(trained / (2 * math.pi * times), theta)

    first, last = index_for_rotations(rope.number("beta_fast", 32)), index_for_rotations(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    scale = yarn_gain(factor, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = yarn_gain(factor, rope.number("mscale")) / yarn_gain(factor, rope.number("mscale_all_dim"))
    interpolated = np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)
    return interpolated, rope.number("attention_factor", scale)
