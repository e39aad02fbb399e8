"""Reads a whole picture: chooses the scale, turns the page upright, and reads its lines."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from treadle_multimodal.document.contents import Recognition
from treadle_multimodal.document.ppocr.detector import Detector
from treadle_multimodal.document.ppocr.lines import page_angle
from treadle_multimodal.document.ppocr.network import thread_count
from treadle_multimodal.document.ppocr.recognizer import Recognizer
from treadle_multimodal.document.ppocr.words import split_words


class PPOCRReader:
    """A `PageReader`. Each folder holds an `inference.onnx` and an `inference.yml`."""

    def __init__(self, det_folder: Path, rec_folder: Path) -> None:
        self._threads = thread_count()
        self._detector = Detector(Path(det_folder), self._threads)
        self._recognizer = Recognizer(Path(rec_folder))

    @property
    def identity(self) -> str:
        return f"ppocr:{self._detector.network.digest}:{self._recognizer.network.digest}"

    def recognize(self, picture: Image.Image) -> Recognition:
        picture = picture.convert("RGB")
        scale = min(math.sqrt(1e6 / (picture.width * picture.height)), 1.5)
        lines = self._detector.find_lines(picture, (0, 0, *picture.size), scale)
        with ThreadPoolExecutor(self._threads) as pool:
            readings = list(pool.map(lambda line: self._recognizer.read(picture, line), lines))
        words = [word for one in readings if one.confidence > 0.5 for word in split_words(one, picture.size)]
        return Recognition(words, 0, page_angle(lines))

    def close(self) -> None:
        """Nothing runs between calls, and the networks are freed with the reader."""
