"""A page as a vision model is shown it: upright, level, and without wide margins."""

import math
from collections.abc import Sequence

from PIL import Image, ImageStat

from treadle.cores.reading.vision.marks import InkMarks, find_marks


class ShownPage:
    """A straightened and cropped page with its marks, and the way back from its pixels to the whole page."""

    def __init__(self, picture: Image.Image, quarter_turns: int) -> None:
        self.quarter_turns = quarter_turns
        self._paper = tuple(ImageStat.Stat(picture).median)
        picture = picture.rotate(90 * quarter_turns, expand=True)
        marks = find_marks(picture)
        self._upright_size, self.skew = picture.size, marks.skew()
        if self.skew:
            picture = picture.rotate(math.degrees(self.skew), Image.Resampling.BICUBIC, True, fillcolor=self._paper)
            marks = find_marks(picture)
        left, top = 0, 0
        centre = (picture.width / 2, picture.height / 2)
        if phrases := marks.uncovered([]):
            box = _padded(InkMarks.joined(phrases), 4 * marks.height, picture)
            if (box[2] - box[0]) * (box[3] - box[1]) < picture.width * picture.height / 3:
                left, top = box[:2]
                picture, marks = picture.crop(box), marks.within(box).moved(-left, -top)
        self._centre = (centre[0] - left, centre[1] - top)  # of the whole page
        self.picture, self.marks = picture, marks

    def only(self, phrases: list[InkMarks]) -> tuple[Image.Image, tuple[int, int]]:
        """The part of the picture that has these phrases, with all else blanked, and where its corner lies."""
        picture = Image.new("RGB", self.picture.size, self._paper)
        for phrase in phrases:
            box = _padded(phrase, self.marks.height / 3, picture)
            picture.paste(self.picture.crop(box), box)
        box = _padded(InkMarks.joined(phrases), 5 * self.marks.height, picture)
        return picture.crop(box), box[:2]

    def fractions(self, box: Sequence[float]) -> list[float]:
        """A box in the shown picture's pixels, as one in fractions of the upright page."""
        (width, height), cos, sin = self._upright_size, math.cos(self.skew), math.sin(self.skew)
        corners = [(x - self._centre[0], y - self._centre[1]) for x in box[::2] for y in box[1::2]]
        xs = [0.5 + (x * cos - y * sin) / width for x, y in corners]
        ys = [0.5 + (x * sin + y * cos) / height for x, y in corners]
        return [min(max(value, 0.0), 1.0) for value in (min(xs), min(ys), max(xs), max(ys))]


def _padded(marks: InkMarks, margin: float, picture: Image.Image) -> tuple[int, int, int, int]:
    left, top, right, bottom = marks.bounds
    right, bottom = min(int(right + margin), picture.width), min(int(bottom + margin), picture.height)
    return max(int(left - margin), 0), max(int(top - margin), 0), right, bottom
