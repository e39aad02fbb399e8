"""Sampling filters that no kernel has. They run in torch on the host, a row at a time, after top-k, top-p and min-p.

To add one, write a function from the probabilities [vocabulary] and the option's value to the tokens to drop, and list
it in `FILTERS` under the option's name. It must keep a token whose probability is above 0. The option's row in the
table needs `off`, the value at which the filter is skipped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.generation.tokens.sampler import is_greedy
from treadle_engine.request import SamplingParams
from treadle_types.options import SAMPLING_OPTIONS

if TYPE_CHECKING:
    from torch import Tensor


def _atypical(probabilities: Tensor, mass: float) -> Tensor:
    """Keeps the tokens whose surprise is nearest to the entropy, until they add up to `mass`."""
    entropy = -probabilities.xlogy(probabilities).sum()
    distances = (-probabilities.log() - entropy).abs()
    nearest_first, order = distances.sort()
    reached = probabilities[order].cumsum(0)
    return distances > nearest_first[(reached < mass * reached[-1]).sum()]


FILTERS: dict[str, Callable[[Tensor, float], Tensor]] = {"typical_p": _atypical}  # in the order in which they apply


def active_filters(params: SamplingParams) -> list[tuple[str, float]]:
    """The name and value of each filter that a request turns on."""
    settings = [] if is_greedy(params) else [(name, getattr(params, name)) for name in FILTERS]
    return [(name, value) for name, value in settings if value != SAMPLING_OPTIONS[name].off]


def sample_filtered(logits: Tensor, draw: SampleInput, filters: Sequence[tuple[str, float]]) -> SampleOutput:
    """Samples one row [vocabulary], and leaves only that token in it, for a device whose next pass reads it there."""
    from treadle_engine.backends.reference import sample_row

    def narrow(weights: Tensor) -> None:
        for name, value in filters:
            weights[FILTERS[name](weights / weights.sum(), value)] = 0

    sampled = sample_row(logits.cpu(), draw, narrow)
    logits.fill_(-math.inf)[sampled.token] = 0
    return sampled
