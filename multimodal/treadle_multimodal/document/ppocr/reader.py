"""Reads a whole picture: finds its lines, turns it upright, and reads them."""

import math
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from PIL import Image

from treadle_multimodal.document.contents import Recognition
from treadle_multimodal.document.ppocr.detector import Detector
from treadle_multimodal.document.ppocr.ink import ink_mask, runs
from treadle_multimodal.document.ppocr.lines import TextLine, page_angle
from treadle_multimodal.document.ppocr.noise import without_noise
from treadle_multimodal.document.ppocr.onnx.network import thread_count
from treadle_multimodal.document.ppocr.recognizer import LineReading, Recognizer
from treadle_multimodal.document.ppocr.scale import find_lines
from treadle_multimodal.document.ppocr.words import split_words

TRIAL_LINES = 5  # that are read to learn which way up the page is
UPRIGHT_CONFIDENCE = 0.95  # few lines that are upside down reach it


class PPOCRReader:
    """A `PageReader`. Each folder holds an `inference.onnx` and an `inference.yml`.

    Raises:
        ModelError: A file is missing or damaged, or is for another kind of network.
    """

    def __init__(self, det_folder: Path, rec_folder: Path) -> None:
        self._threads = thread_count()
        self._detector = Detector(Path(det_folder), self._threads)
        self._recognizer = Recognizer(Path(rec_folder))

    def recognize(self, picture: Image.Image) -> Recognition:
        """The words in a picture, whichever way up it is."""
        picture = picture if picture.mode == "RGB" else picture.convert("RGB")
        lines = find_lines(self._detector, picture)
        with ThreadPoolExecutor(self._threads, "treadle-reader") as pool:
            quarter_turns, known = self._orientation(picture, lines, pool)
            if quarter_turns:  # the detector does best on upright print
                picture = picture.rotate(90 * quarter_turns, expand=True)
                lines, known = find_lines(self._detector, picture), {}
            skew = page_angle([line for line in lines if not line.is_vertical])
            usual_height = median([min(line.height, line.length) for line in lines] or [0])

            def read(line: TextLine) -> list[LineReading]:
                if line.is_vertical or line.height > 1.5 * max(line.length, usual_height):
                    return self._read_tall(picture, line, skew)
                return [known.get(line) or self._recognizer.read(picture, line)]

            limit = self._detector.settings.max_candidates
            readings = [reading for line_readings in pool.map(read, lines[:limit]) for reading in line_readings]
        legible, illegible_count = without_noise(readings)
        notices = []
        if len(lines) > limit:
            notices.append(f"only the first {limit} of {len(lines)} pieces of text were read")
        if illegible_count:
            notices.append(f"{illegible_count} of {len(readings)} pieces of text could not be read")
        words = [word for reading in legible for word in split_words(reading, picture.size)]
        return Recognition(words, quarter_turns, skew, notices) if words else Recognition((), notices=notices)

    def close(self) -> None:
        """Nothing runs between calls, and the networks are freed with the reader."""

    def _orientation(
        self, picture: Image.Image, lines: list[TextLine], pool: Executor
    ) -> tuple[int, dict[TextLine, LineReading]]:
        """The quarter turns that make the picture upright, and the lines that were read to find out.

        The lines' shapes tell sideways from level, and the recognizer tells which end they start at.
        """
        is_sideways = page_angle(lines) > math.pi / 4
        parallel_lines = [line for line in lines if line.is_vertical == is_sideways]
        trial = sorted(parallel_lines, key=lambda line: -line.length / line.height)[:TRIAL_LINES]
        read = partial(self._recognizer.read, picture)
        forwards = list(pool.map(read, trial))
        is_reversed = False
        clear_count = sum(line.confidence >= UPRIGHT_CONFIDENCE and len(line.characters) > 3 for line in forwards)
        if 2 * clear_count <= len(trial):
            backwards = list(pool.map(read, [line.reversed() for line in trial]))
            is_reversed = _evidence(backwards) > 1.2 * _evidence(forwards) + 1
        return is_sideways + 2 * is_reversed, dict(zip(trial, forwards, strict=True))

    def _read_tall(self, picture: Image.Image, line: TextLine, skew: float) -> list[LineReading]:
        """A tall region is a line printed sideways, either way, or a column of short cells that the detector joined."""
        if not line.is_vertical:
            line = replace(line, length=line.height, height=line.length, angle=line.angle + math.pi / 2)
        read = partial(self._recognizer.read, picture)
        downwards = read(line)
        ink = ink_mask(downwards.crop)
        height, width = ink.shape
        cells = []
        for start, end in runs(ink.max(0)):
            if end - start >= height / 4:
                x, y = line.point((start + end) / 2 / width, 0.5)
                cells.append(TextLine(x, y, line.height, 1.4 * (end - start) / width * line.length, skew))
        choices = [[read(cell) for cell in cells], [downwards], [read(line.reversed())]]
        return max(choices, key=_evidence)


def _evidence(readings: list[LineReading]) -> float:
    """About how many characters were read with certainty. Print at the wrong angle gives few, and doubtful ones."""
    return sum(character.probability**4 for reading in readings for character in reading.characters)
