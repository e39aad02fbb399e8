"""The part of a pooling model that gives each token's final state."""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Rows: TypeAlias = NDArray[np.float32]


class PoolingInput(NamedTuple):
    """One input, as the model reads it."""

    ids: NDArray[np.int32]
    second: int | None = None  # where the tokens of the second type start, in a pair
    prompt: int = 0  # how many leading tokens pooling leaves out
    scored: NDArray[np.int32] | None = None  # positions that each get a row from the token head, in place of pooling


class Trunk(Protocol):
    width: int
    vocabulary: int
    max_context: int

    def states(self, batch: Sequence[PoolingInput]) -> "Generator[None, None, Tensor]":
        """Return the float32 [tokens in the batch, width] states, on the model's device and valid until the next call.

        It yields between slices of work. A batch has at most `max_sequences` inputs, and at most `step_tokens` tokens
        unless it is one input.
        """
