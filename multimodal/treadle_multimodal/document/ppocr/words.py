"""Cuts a line's characters into words, and finds the box of each."""

from treadle_multimodal.document.contents import PageWord
from treadle_multimodal.document.ppocr.recognizer import LineReading


def split_words(reading: LineReading, size: tuple[int, int]) -> list[PageWord]:
    """The line's words, with boxes in fractions of a picture of this size."""
    characters, width = reading.characters, reading.crop.width
    starts = [i for i, character in enumerate(characters) if i == 0 or character.space_probability > 0.3]
    words = []
    for start, end in zip(starts, [*starts[1:], len(characters)], strict=True):
        word = characters[start:end]
        box = reading.line.bounds(((word[0].x - 10) / width, 0.1, (word[-1].x + 10) / width, 0.9))
        fractions = [min(max(value / side, 0.0), 1.0) for value, side in zip(box, size * 2, strict=True)]
        words.append(PageWord("".join(c.text for c in word), fractions, min(c.probability for c in word)))
    return words
