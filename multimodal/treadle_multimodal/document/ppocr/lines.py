"""The rectangles that lines of text lie in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

Box = tuple[float, float, float, float]  # left, top, right, bottom, in pixels


@dataclass(frozen=True, slots=True)
class TextLine:
    """A rectangle at any angle, in a picture's pixels."""

    x: float  # of its centre
    y: float
    length: float
    height: float
    angle: float  # radians, clockwise from left-to-right, in which it is read

    @property
    def is_vertical(self) -> bool:
        return abs(math.sin(self.angle)) > abs(math.cos(self.angle))

    def reversed(self) -> "TextLine":
        """The same rectangle, read from its other end."""
        return replace(self, angle=self.angle + math.pi)

    def point(self, along: float, down: float) -> tuple[float, float]:
        """The place at these fractions of the length and the height."""
        u, v = (along - 0.5) * self.length, (down - 0.5) * self.height
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        return self.x + u * cos - v * sin, self.y + u * sin + v * cos

    def bounds(self, part: Box = (0, 0, 1, 1)) -> Box:
        """The upright box around a part of the line, which is given in fractions of it."""
        xs, ys = zip(*(self.point(along, down) for along in part[::2] for down in part[1::2]), strict=True)
        return min(xs), min(ys), max(xs), max(ys)

    def crop(self, picture: Image.Image, height: int, max_width: int) -> Image.Image:
        """The line's pixels, level and `height` high. Past the picture's edge, the edge is continued."""
        bounds = self.bounds()
        left, top = (math.floor(edge) - 2 for edge in bounds[:2])
        right, bottom = (math.ceil(edge) + 2 for edge in bounds[2:])
        patch = crop_with_edges(picture, (left, top, right, bottom))
        corners = [self.point(along, down) for along, down in ((0, 0), (0, 1), (1, 1), (1, 0))]
        quad = [value for x, y in corners for value in (x - left, y - top)]
        size = (min(max(round(self.length * height / self.height), 8), max_width), height)
        # `transform` does not average, so large print is levelled at its own size and then shrunk.
        levelled_size = size if self.height <= height else (max(round(self.length), 1), round(self.height))
        levelled = patch.transform(levelled_size, Image.Transform.QUAD, quad, Image.Resampling.BICUBIC)
        return levelled.resize(size, Image.Resampling.BILINEAR)


def crop_with_edges(picture: Image.Image, box: tuple[int, int, int, int]) -> Image.Image:
    """As `picture.crop`, but what lies outside the picture repeats its edge and is not black."""
    limits = (picture.width, picture.height)
    left, top = (min(max(value, 0), limit - 1) for value, limit in zip(box[:2], limits, strict=True))
    right, bottom = (min(max(value, 1), limit) for value, limit in zip(box[2:], limits, strict=True))
    inside = picture.crop((left, top, right, bottom))
    if (left, top, right, bottom) == box:
        return inside
    rows = np.clip(np.arange(box[1], box[3]) - top, 0, inside.height - 1)
    columns = np.clip(np.arange(box[0], box[2]) - left, 0, inside.width - 1)
    return Image.fromarray(np.asarray(inside)[rows][:, columns])


def weighted_median(values: Sequence[float], weights: Sequence[float]) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def page_angle(lines: Sequence[TextLine]) -> float:
    """The angle of most of the text: within 45 degrees of either 0 or 90."""
    long = [line for line in lines if line.length >= 2 * line.height]
    vertical = [line for line in long if line.is_vertical]
    horizontal = [line for line in long if not line.is_vertical]
    dominant = max(horizontal, vertical, key=lambda group: sum(line.length for line in group))
    return weighted_median([line.angle for line in dominant], [line.length for line in dominant]) if dominant else 0.0
