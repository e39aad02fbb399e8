"""Tells print from paper in the crop of a line."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def ink_mask(crop: Image.Image) -> NDArray[np.bool_]:
    """Print may be darker or lighter than its background, which is the shade of most of the crop."""
    gray = np.asarray(crop.convert("L"), np.float32)
    darkest, background, lightest = np.percentile(gray, (2, 50, 98))
    ink = darkest if background - darkest >= lightest - background else lightest
    mask: NDArray[np.bool_] = (gray - background) * np.sign(ink - background) > 0.4 * abs(ink - background)
    return mask


def runs(flags: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """The start and end of each stretch of true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
