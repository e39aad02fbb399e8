"""Finds the lines of text in a picture, with a DB (differentiable binarization) network."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from treadle_multimodal.document.ppocr.lines import TextLine, page_angle
from treadle_multimodal.document.ppocr.onnx.network import OnnxNetwork
from treadle_multimodal.document.ppocr.settings import DetectorSettings, read_settings
from treadle_types.errors import ModelError

STRIDE = 32  # the sides of the network's input are multiples of it
TILE = 1280  # the longest side that is run at once, which bounds memory
TILE_OVERLAP = 64  # on each side; the output for it is taken from the neighbouring tile
MAX_TILT = math.radians(20)  # from the page's angle, within which a short line is taken to share that angle

Region = tuple[int, int, int, int]  # left, top, right, bottom


class Detector:
    def __init__(self, folder: Path, threads: int) -> None:
        self.settings = read_settings(folder, DetectorSettings)
        self.network = OnnxNetwork(folder, threads)
        if self.network(np.zeros((1, 3, STRIDE, STRIDE), np.float32)).shape != (1, 1, STRIDE, STRIDE):
            raise ModelError(f"{self.network.path} is not a PP-OCR text detector")

    def find_lines(self, picture: Image.Image, region: Region, scale: float) -> list[TextLine]:
        """The lines in a region of an RGB picture, which is shown to the network at `scale` times its size."""
        left, top, right, bottom = region
        size = (max(round((right - left) * scale), 1), max(round((bottom - top) * scale), 1))
        pixels = np.asarray(picture.resize(size, Image.Resampling.BILINEAR, region, reducing_gap=2))
        x_scale, y_scale = size[0] / (right - left), size[1] / (bottom - top)
        return [
            TextLine(
                left + line.x / x_scale, top + line.y / y_scale, line.length / scale, line.height / scale, line.angle
            )
            for line in self._lines(self._probabilities(pixels))
        ]

    def _probabilities(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """For each pixel, how likely it is to lie in the core of a line."""
        height, width = pixels.shape[:2]
        probabilities = np.zeros((height, width), np.float32)
        for rows, kept_rows in _tiles(height):
            for columns, kept_columns in _tiles(width):
                tile = pixels[rows, columns]
                if (tile == tile[0, 0]).all():
                    continue
                padded = np.pad(tile, [(0, -tile.shape[0] % STRIDE), (0, -tile.shape[1] % STRIDE), (0, 0)], "edge")
                output = self.network(self.settings.tensor(padded))[0, 0]
                probabilities[rows, columns][kept_rows, kept_columns] = output[kept_rows, kept_columns]
        return probabilities

    def _lines(self, probabilities: NDArray[np.float32]) -> list[TextLine]:
        labels, _ = ndimage.label(probabilities > self.settings.thresh, np.ones((3, 3)))
        cores = []
        for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
            ys, xs = np.nonzero(labels[rows, columns] == label)
            if len(xs) >= 9 and probabilities[rows, columns][ys, xs].mean() >= self.settings.box_thresh:
                cores.append(np.stack([xs + columns.start, ys + rows.start]) + 0.5)
        fitted = [_rectangle(core, _principal_angle(core)) for core in cores]
        angle = page_angle(fitted)
        lines = []
        for core, line in zip(cores, fitted, strict=True):
            # The shape of a few characters says little about their direction.
            is_near = abs(math.sin(line.angle - angle)) < math.sin(MAX_TILT)
            if line.length < (6 if is_near else 3) * line.height:
                line = _rectangle(core, angle)
            if min(line.length, line.height) > 2:
                # The network is trained to mark a line shrunk by a multiple of its area over its perimeter.
                growth = self.settings.unclip_ratio * line.length * line.height / (line.length + line.height)
                lines.append(replace(line, length=line.length + growth, height=line.height + growth))
        return lines


def _tiles(size: int) -> list[tuple[slice, slice]]:
    """Overlapping pieces of one side, each with the part of it whose output is kept."""
    count = 1 if size <= TILE else math.ceil(size / (TILE - 2 * TILE_OVERLAP))
    tiles = []
    for index in range(count):
        start, end = size * index // count, size * (index + 1) // count
        first = max(start - TILE_OVERLAP, 0)
        tiles.append((slice(first, end + TILE_OVERLAP), slice(start - first, end - first)))
    return tiles


def _principal_angle(points: NDArray[np.float64]) -> float:
    """The direction in which `[2, count]` points spread most, from -45 to 135 degrees."""
    (xx, xy), (_, yy) = np.cov(points)
    return (0.5 * math.atan2(2 * xy, xx - yy) + math.pi / 4) % math.pi - math.pi / 4


def _rectangle(points: NDArray[np.float64], angle: float) -> TextLine:
    """The least rectangle at this angle that holds the pixels."""
    axes = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    projected = axes @ points
    low, high = projected.min(1), projected.max(1)
    x, y = ((low + high) / 2 @ axes).tolist()
    length, height = (high - low).tolist()
    return TextLine(x, y, length, height, angle)
