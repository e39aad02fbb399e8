"""Chooses which part of a picture the detector sees, and how large: its cost grows with the pixels."""

import math

import numpy as np
from PIL import Image

from treadle_multimodal.document.ppocr.detector import Detector, Region
from treadle_multimodal.document.ppocr.lines import TextLine

FIRST_PASS_PIXELS = 700_000
FIRST_PASS_SHORT_SIDE = 480  # at least, so that a long receipt is not shrunk to a thread
MAX_PIXELS = 16_000_000  # in any pass
MAX_SCALE = 4.0
MIN_LINE_HEIGHT = 13  # in the detector's pixels; it joins and misses lines that are smaller
GOOD_LINE_HEIGHT = 20
MIN_CONTRAST = 6  # of 255, between neighbouring pixels


def find_lines(detector: Detector, picture: Image.Image) -> list[TextLine]:
    """One pass for most pictures, and a second, closer one where the print is small."""
    if (region := _marked_region(picture)) is None:
        return []
    width, height = region[2] - region[0], region[3] - region[1]
    scale = max(math.sqrt(FIRST_PASS_PIXELS / (width * height)), FIRST_PASS_SHORT_SIDE / min(width, height))
    scale = _limited(min(scale, 1.5), region)
    lines = detector.find_lines(picture, region, scale)
    if lines:
        small_print = float(np.quantile([min(line.height, line.length) for line in lines], 0.25))
        if small_print * scale >= MIN_LINE_HEIGHT:
            return lines
        closer = GOOD_LINE_HEIGHT / small_print
    else:
        closer = min(2.5 * scale, 1.0)  # there is no text, or it was too small to show
    closer = _limited(closer, region)
    return detector.find_lines(picture, region, closer) if closer > 1.2 * scale else lines


def _limited(scale: float, region: Region) -> float:
    left, top, right, bottom = region
    return min(scale, MAX_SCALE, math.sqrt(MAX_PIXELS / ((right - left) * (bottom - top))))


def _marked_region(picture: Image.Image) -> Region | None:
    """The picture without its plain margins, or None if it is all plain."""
    factor = max(round(math.sqrt(picture.width * picture.height / FIRST_PASS_PIXELS)), 1)
    gray = np.asarray(picture.reduce(factor).convert("L"), np.int16)
    corner = gray[:-1, :-1]
    edges = np.maximum(abs(gray[1:, :-1] - corner), abs(gray[:-1, 1:] - corner)) >= MIN_CONTRAST
    columns, rows = np.flatnonzero(edges.any(0)).tolist(), np.flatnonzero(edges.any(1)).tolist()
    if not rows:
        return None
    left, top = (max(places[0] - 24, 0) * factor for places in (columns, rows))
    return left, top, min((columns[-1] + 24) * factor, picture.width), min((rows[-1] + 24) * factor, picture.height)
