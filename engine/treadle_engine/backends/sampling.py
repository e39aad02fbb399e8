"""The arguments and result of the `sample` op."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class SampleInput(NamedTuple):
    """How to pick a token from one row of logits.

    In order: the logits of `repeated` are divided by `repetition_penalty` (multiplied, if negative); `bias` is added
    at `bias_ids`; `mask` removes tokens; temperature, top-k, top-p and min-p narrow the rest, keeping ties at each
    edge. The token is the first, by id, whose cumulative probability exceeds `uniform`.

    The C++ and Triton kernels take these fields by position. A filter that needs no kernel of its own goes in
    `generation/tokens/filters.py` instead.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # in [0, 1), from the request's own generator
    repetition_penalty: float = 1.0
    repeated: Sequence[int] = ()  # no id twice; an `array` may only grow between calls, so a device can keep it
    bias_ids: Sequence[int] = ()  # an id may come twice; its biases add up
    bias: Sequence[float] = ()  # -inf bans a token
    mask: NDArray[np.int32] | None = None  # bit t % 32 of word t // 32 allows token t; covers the whole row


class SampleOutput(NamedTuple):
    """The token drawn from one row of logits."""

    token: int  # -1 if no token is left, or the logits are not numbers
    certainty: float  # under a mask, the token's probability among those allowed, at temperature 1; otherwise 0
