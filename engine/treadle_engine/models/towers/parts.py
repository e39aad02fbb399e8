"""Helpers that several towers share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle_engine.backends.base import Matrix
from treadle_engine.models.config import Config
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers import MediaTensors
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import MediaError, ModelError

DEFAULT_MAX_TOKENS = 2560  # the most in a picture of any shape, at the default detail


def find_prefix(loader: WeightLoader, weight: str, *prefixes: str) -> str:
    """The first of `prefixes` under which the checkpoint has `weight`."""
    return loader.first_of(*(f"{prefix}.{weight}" for prefix in prefixes)).removesuffix(f".{weight}")


def with_defaults(config: Config, defaults: dict[str, Any]) -> Config:
    """Fills in the defaults of transformers' class, which published configs leave out."""
    return Config(defaults | {key: value for key, value in config.values.items() if value is not None})


def layer_numbers(config: Config, key: str, default: list[int] | int) -> list[int]:
    """A config value that is one layer index or a list of them, as a list."""
    value = config.get(key, default)
    numbers = value if isinstance(value, list) else [value]
    if any(type(number) is not int for number in numbers):
        raise ModelError(f"{key} in config.json must hold numbers of layers, not {value!r:.80}")
    return numbers


def patch_matrix(loader: WeightLoader, name: str, width: int, kernel: tuple[int, ...], bias: bool) -> Matrix:
    """A convolution whose stride is its kernel. It is small and reads raw pixels, so it is never quantized."""
    biases = loader.vector(f"{name}.bias", width) if bias else None
    return loader.float_linear(f"{name}.weight", (width, *kernel), biases)


def one_picture(tensors: MediaTensors, multiple: int, minimum: int) -> NDArray[Any]:
    """The [3, height, width] of `pixels`, whose edges must be a multiple of `multiple`, and `minimum` or more."""
    pixels = tensors.get("pixels")
    if pixels is None or pixels.ndim != 4 or pixels.shape[:2] != (1, 3):
        raise MediaError("this model's pictures are `pixels` of shape [1, 3, height, width]")
    if any(edge % multiple or edge < minimum for edge in pixels.shape[2:]):
        raise MediaError(f"the height and width of `pixels` must be multiples of {multiple}, from {minimum}")
    return np.asarray(pixels[0])


def axial_rotary(positions: Iterable[NDArray[Any]], frequencies: Iterable[Tensor]) -> Tensor:
    """The cosines and sines [patches, head size] for `rope`, from each axis's positions and frequencies."""
    pairs = zip(positions, frequencies, strict=True)
    angles = torch.cat([torch.from_numpy(axis)[:, None] * rates for axis, rates in pairs], 1)
    return torch.cat([angles.cos(), angles.sin()], 1)


def upload(workspace: Workspace, name: str, rows: NDArray[Any]) -> Tensor:
    """Copies `rows` [n, width] into the workspace's buffer of this name."""
    return workspace.get(name, *rows.shape).copy_(torch.from_numpy(rows if rows.flags.writeable else rows.copy()))


def new_output(workspace: Workspace, *shape: int) -> Tensor:
    """Allocates a result of the workspace's dtype and device, which outlives the workspace."""
    return workspace.get("sample", 0, 1).new_empty(shape)
