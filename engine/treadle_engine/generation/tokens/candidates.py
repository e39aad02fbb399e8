"""The tokens that the model found likeliest before the mask, which show whether a grammar overrode it."""

import numpy as np
from numpy.typing import NDArray

from treadle_engine.backends.probabilities import TopTokens
from treadle_engine.request import Candidate


def candidates(found: TopTokens, mask: NDArray[np.int32] | None) -> list[Candidate]:
    """Marks the tokens that the mask allows. A forced token has no mask."""
    return [
        Candidate(token, probability, mask is not None and bool(mask.item(token >> 5) >> (token & 31) & 1))
        for token, probability in found
    ]
