"""Where a page has print, found from its pixels alone, to check what a vision model says of it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage, spatial

Box = tuple[float, float, float, float]  # left, top, right, bottom, in pixels

MIN_CONTRAST = 25  # of 255, between ink and the shade around it
MIN_MARK = 4  # pixels; anything smaller is dust or a full stop
MAX_SKEW = 20  # degrees


@dataclass(frozen=True)
class InkMarks:
    """Connected pieces of ink of about a character's size."""

    boxes: NDArray[np.float64]  # [count, 4]

    @classmethod
    def joined(cls, groups: list["InkMarks"]) -> "InkMarks":
        return cls(np.concatenate([group.boxes for group in groups]))

    def __len__(self) -> int:
        return len(self.boxes)

    @cached_property
    def centres(self) -> NDArray[np.float64]:
        return (self.boxes[:, :2] + self.boxes[:, 2:]) / 2

    @cached_property
    def height(self) -> float:
        """The height of a usual character."""
        return float(np.median(self.boxes[:, 3] - self.boxes[:, 1])) if len(self) else 0.0

    @property
    def bounds(self) -> Box:
        (left, top), (right, bottom) = self.boxes[:, :2].min(0).tolist(), self.boxes[:, 2:].max(0).tolist()
        return left, top, right, bottom

    @property
    def width(self) -> float:
        """The width of all the marks together."""
        return float((self.boxes[:, 2] - self.boxes[:, 0]).sum())

    def moved(self, x: float, y: float) -> "InkMarks":
        return InkMarks(np.add(self.boxes, (x, y, x, y)))

    def within(self, box: Box, x_margin: float = 0.0, y_margin: float = 0.0) -> "InkMarks":
        return InkMarks(self.boxes[self._is_within(box, x_margin, y_margin)])

    def rows(self) -> list["InkMarks"]:
        """The printed lines, from the top, without the dashes and dots that rules are made of."""
        order = np.argsort(self.centres[:, 1])
        order = order[self.boxes[order, 3] - self.boxes[order, 1] >= self.height / 2]
        breaks = np.flatnonzero(np.diff(self.centres[order, 1]) > 0.7 * self.height) + 1
        return [InkMarks(self.boxes[row]) for row in np.split(order, breaks) if len(row)]

    def phrases(self) -> list["InkMarks"]:
        """The runs of marks in a line that no wide gap parts."""
        phrases = []
        for row in self.rows():
            boxes = row.boxes[np.argsort(row.boxes[:, 0])]
            gaps = boxes[1:, 0] - np.maximum.accumulate(boxes[:-1, 2])
            phrases += [InkMarks(run) for run in np.split(boxes, np.flatnonzero(gaps > 2 * self.height) + 1)]
        return phrases

    def uncovered(self, covers: list[tuple[Box, int]]) -> list["InkMarks"]:
        """The print that is missed by these boxes, each of which comes with the number of characters read in it."""
        missed = []
        for phrase in self.phrases():
            is_covered, characters = np.zeros(len(phrase), bool), 0
            for box, count in covers:
                is_inside = phrase._is_within(box, self.height / 2, self.height / 2)
                is_covered |= is_inside
                characters += count * bool(is_inside.any())
            # The boxes are not exact, so one on a part of a phrase stands for it all if it has enough characters.
            if characters < 0.6 * len(phrase) or is_covered.mean() < 0.2:
                missed.append(InkMarks(phrase.boxes[~is_covered]))
        return [phrase for phrase in missed if len(phrase) >= 3]

    def is_sideways(self) -> bool:
        """Whether the lines run down the picture: a character's nearest neighbour is in its own line."""
        if len(self) < 10:
            return False
        nearest = spatial.KDTree(self.centres).query(self.centres, 2)[1][:, 1]
        across, down = abs(self.centres[nearest] - self.centres).T
        return bool((down > across).mean() > 0.6)

    def skew(self) -> float:
        """The slope, in radians, along which the marks fall into the sharpest lines."""

        def sharpness(angle: float) -> float:
            places = self.centres @ (-math.sin(angle), math.cos(angle)) / (self.height / 4)
            counts = np.convolve(np.bincount((places - places.min()).astype(int)), (1, 2, 1))
            return float((counts**2).sum())

        if len(self) < 10:
            return 0.0
        best = max((math.radians(step / 4) for step in range(-4 * MAX_SKEW, 4 * MAX_SKEW + 1)), key=sharpness)
        return best if sharpness(best) > 1.15 * sharpness(0) else 0.0

    def _is_within(self, box: Box, x_margin: float, y_margin: float) -> NDArray[np.bool_]:
        margin = (x_margin, y_margin)
        low, high = np.subtract(box[:2], margin), np.add(box[2:], margin)
        return np.asarray(((self.centres >= low) & (self.centres <= high)).all(1))


def find_marks(picture: Image.Image) -> InkMarks:
    """Find the pieces of ink in a picture. The print may be dark or light."""
    gray = np.asarray(picture.convert("L"), np.float32)
    contrast = gray - ndimage.uniform_filter(gray, max(min(picture.size) // 12, 31))
    # Ink takes less of the page than paper does, so it lies further from their mean.
    ink = contrast > MIN_CONTRAST if (contrast**3).sum() > 0 else contrast < -MIN_CONTRAST
    pieces = ndimage.find_objects(ndimage.label(ink, np.ones((3, 3)))[0])
    boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in pieces], np.float64).reshape(-1, 4)
    sides = np.sort(boxes[:, 2:] - boxes[:, :2], 1)
    is_mark = sides[:, 1] >= MIN_MARK
    if is_mark.any():
        lengths = sides[:, 1]
        usual_length = np.median(lengths[is_mark])
        is_mark &= (lengths >= usual_length / 2) & (lengths <= 8 * usual_length)  # not specks, rules or frames
    return InkMarks(boxes[is_mark])
