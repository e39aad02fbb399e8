"""Token timestamps, by dynamic time warping over the decoder's cross-attention."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

SMOOTHING = 7  # frames


def first_frames(attention: NDArray[np.float32]) -> list[int]:
    """Return each token's first frame, on the monotonic path through [tokens, frames] with the most attention."""
    padded = np.pad(np.nan_to_num(attention), ((0, 0), (SMOOTHING // 2,) * 2), "reflect")
    gains = np.sort(sliding_window_view(padded, SMOOTHING, axis=1))[..., SMOOTHING // 2]
    along = np.cumsum(gains, 1, dtype=np.float64)
    # A row that begins at frame b and ends at e gathers along[e] - along[b - 1], so each row is one running maximum.
    rows, best = [], along[0]
    for gain, total in zip(gains[1:], along[1:], strict=True):
        entry = np.maximum(best, np.append(-np.inf, best[:-1])) - (total - gain)
        rows.append((best, entry))
        best = np.maximum.accumulate(entry) + total
    starts, end = [], gains.shape[1] - 1
    for above, entry in reversed(rows):
        starts.append(start := int(entry[: end + 1].argmax()))
        end = start - int(start > 0 and above[start - 1] >= above[start])
    return [0, *reversed(starts)]
