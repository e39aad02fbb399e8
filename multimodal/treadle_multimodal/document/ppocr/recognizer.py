"""Reads the characters of one line, with a CTC network."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from treadle_multimodal.document.ppocr.lines import TextLine
from treadle_multimodal.document.ppocr.onnx.network import OnnxNetwork
from treadle_multimodal.document.ppocr.settings import RecognizerSettings, read_settings
from treadle_types.errors import ModelError

MAX_WIDTH = 6400  # about 400 characters; a longer line is squeezed
MIN_WIDTH = 64


@dataclass(frozen=True, slots=True)
class RecognizedCharacter:
    """One character of a line, with how sure the network is of it."""

    text: str
    probability: float
    x: float  # where the network gave it, in the pixels of the line's crop
    space_probability: float  # that a space comes before it
    runner_up: tuple[str, float] = ("", 0.0)  # the next likeliest character there, and its probability


@dataclass(frozen=True, slots=True)
class LineReading:
    """A line that was found, with the characters that were read in it."""

    line: TextLine
    crop: Image.Image
    characters: list[RecognizedCharacter]  # without the spaces

    @property
    def confidence(self) -> float:
        return sum(character.probability for character in self.characters) / max(len(self.characters), 1)


class Recognizer:
    def __init__(self, folder: Path) -> None:
        self.settings = read_settings(folder, RecognizerSettings)
        self.network = OnnxNetwork(folder, threads=1)  # lines are small, so each has a thread to itself
        self.height = self.settings.line.image_shape[1]
        shape = self.network(np.zeros((1, 3, self.height, MIN_WIDTH), np.float32)).shape
        if len(shape) != 3:
            raise ModelError(f"{self.network.path} is not a PP-OCR text recognizer")
        # CTC's blank comes first. The space is not listed, and comes last in the networks that have it.
        listed = self.settings.character_dict
        if shape[2] - len(listed) not in (1, 2):
            raise ModelError(
                f"{self.network.path} has {shape[2]} classes, but its settings list {len(listed)} characters"
            )
        self._classes = ["", *listed, " "][: shape[2]]
        self._spaces = [index for index, text in enumerate(self._classes) if text.isspace()]

    def read(self, picture: Image.Image, line: TextLine) -> LineReading:
        crop = line.crop(picture, self.height, MAX_WIDTH)
        tensor = self.settings.tensor(np.asarray(crop))
        width = max(crop.width + -crop.width % 8, MIN_WIDTH)
        steps = self.network(np.pad(tensor, [(0, 0)] * 3 + [(0, width - crop.width)]))[0]  # [step, class]
        best, spaces = steps.argmax(1), steps[:, self._spaces].sum(1)
        spaces[np.isin(best, self._spaces)] = 1
        starts = np.flatnonzero(np.diff(best, prepend=-1)).tolist()
        characters, previous_end = [], 0
        for start, end in zip(starts, [*starts[1:], len(best)], strict=True):
            if text := self._classes[best[start]].strip():
                x = min((start + end) / 2 * width / len(best), crop.width)
                space = float(spaces[previous_end:start].max(initial=0))
                peak = steps[start + steps[start:end, best[start]].argmax()]
                probability = float(peak[best[start]])
                peak[0] = peak[best[start]] = 0
                second = peak.argmax()
                runner_up = self._classes[second], float(peak[second])
                characters.append(RecognizedCharacter(text, probability, x, space, runner_up))
                previous_end = end
        return LineReading(line, crop, characters)
