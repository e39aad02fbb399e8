"""Rotary frequencies, with the scalings that stretch them over a longer context."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle_engine.models.config import Config
from treadle_types.errors import ModelError


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float = 1.0


def read_rope(config: Config, head_size: int, default_theta: float) -> Rope:
    # transformers 4 wrote `rope_theta` and `rope_scaling`; 5 gathers both in `rope_parameters`.
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    theta = rope.number("rope_theta", config.number("rope_theta", default_theta))
    if head_size % 2 or rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1)) != 1:
        raise ModelError("rope over part of a head (an odd head_dim, or partial_rotary_factor) is not supported")
    frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return Rope(tuple(frequencies))
    if kind not in ("linear", "llama3", "yarn"):
        raise ModelError(f"rope scaling {kind!r} is not supported; linear, llama3 and yarn are")

    factor, scale = rope.number("factor"), 1.0
    trained = rope.size("original_max_position_embeddings", config.get("max_position_embeddings"), most=1 << 30)
    stretched: NDArray[np.float64] | float = 1.0  # for each frequency, the share that is slowed by `factor`
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = trained * frequencies / (2 * math.pi)
        stretched = np.clip((high - turns) / max(high - low, 1e-9), 0, 1)
    elif kind == "yarn":
        stretched, scale = _yarn(rope, head_size, theta, trained, factor)
    return Rope(tuple(frequencies * (1 - stretched + stretched / factor)), scale)


def _yarn(rope: Config, size: int, theta: float, trained: int, factor: float) -> tuple[NDArray[np.float64], float]:
    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(trained / (2 * math.pi * times), theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    both = rope.get("mscale") and rope.get("mscale_all_dim")
    scale = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim")) if both else gain(1)
    return np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1), rope.number(
        "attention_factor", scale
    )
