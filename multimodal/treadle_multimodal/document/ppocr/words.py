"""Cuts a line's characters into words, and finds the box of each."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import median

import numpy as np
from numpy.typing import NDArray

from treadle_multimodal.document.contents import PageWord
from treadle_multimodal.document.ppocr.ink import ink_mask, runs
from treadle_multimodal.document.ppocr.recognizer import LineReading, RecognizedCharacter

# Gaps are measured in heights of the print, beyond the line's usual gap between characters.
WORD_GAP = 0.22  # a space, if the network gave one at least MIN_SPACE_PROBABILITY there
CERTAIN_GAP = 0.9  # a space, whatever the network gave
MIN_SPACE_PROBABILITY = 0.1
MIN_RUNNER_UP_PROBABILITY = 0.15

# The network often gives a full-width colon or bracket among Latin letters.
_NARROW_FORMS = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}


def split_words(reading: LineReading, size: tuple[int, int]) -> list[PageWord]:
    """The line's words, with boxes in fractions of a picture of this size."""
    characters, (width, height) = reading.characters, reading.crop.size
    ink = ink_mask(reading.crop)
    top, bottom = _print_rows(ink)
    has_ink = ink[top:bottom].max(0)
    blanks = runs(~has_ink)
    gaps = [_widest_blank(blanks, before.x, after.x) for before, after in pairwise(characters)]
    starts = [0, *(index + 1 for index in _word_gaps(characters, gaps, bottom - top))]

    # A word reaches from the gap before it to the gap after it, but never far past its outer characters.
    reach = 0.7 * height
    lefts = [int(has_ink.argmax()), *(gap[1] for gap in gaps)]
    rights = [*(gap[0] for gap in gaps), width - int(has_ink[::-1].argmax())]
    is_wide = any(unicodedata.east_asian_width(character.text[0]) == "W" for character in characters)
    words = []
    for start, end in pairwise([*starts, len(characters)]):
        word = _with_likelier_kind(characters[start:end])
        left, right = max(lefts[start], word[0].x - reach), min(rights[end - 1], word[-1].x + reach)
        box = reading.line.bounds((left / width, top / height, max(right, left + 1) / width, bottom / height))
        fractions = [min(max(value / side, 0.0), 1.0) for value, side in zip(box, size * 2, strict=True)]
        text = "".join(character.text for character in word)
        score = min(character.probability for character in word)
        words.append(PageWord(text if is_wide else text.translate(_NARROW_FORMS), fractions, score))
    return words


def _with_likelier_kind(word: list[RecognizedCharacter]) -> list[RecognizedCharacter]:
    """Takes the runner-up for the one letter in a number, or the one digit in a word, if it is of the others' kind.

    Its probability is low, so the word stays in doubt.
    """
    for is_usual, is_odd in ((str.isdigit, str.isalpha), (str.isalpha, str.isdigit)):
        odd = [index for index, character in enumerate(word) if is_odd(character.text)]
        if len(odd) == 1 and sum(is_usual(character.text) for character in word) >= 2:
            index = odd[0]
            text, probability = word[index].runner_up
            if is_usual(text) and probability >= MIN_RUNNER_UP_PROBABILITY:
                return [*word[:index], replace(word[index], text=text, probability=probability), *word[index + 1 :]]
    return word


def _print_rows(ink: NDArray[np.bool_]) -> tuple[int, int]:
    """The rows that the line's own print takes, without what the crop holds of its neighbours."""
    height, counts = len(ink), ink.sum(1)
    for top, bottom in runs(counts > 0.05 * counts[height // 3 : -height // 3].max()):
        if top <= height / 2 < bottom and bottom - top >= 0.35 * height:
            return max(top, round(0.1 * height)), min(bottom, round(0.9 * height))
    return round(0.2 * height), round(0.8 * height)


def _widest_blank(blanks: list[tuple[int, int]], left: float, right: float) -> tuple[float, float]:
    """The widest stretch with no ink whose middle lies between two places; an empty one if there is none."""
    place = (left + right) / 2
    between = [(start, end) for start, end in blanks if left <= (start + end) / 2 < right]
    return max(between, key=lambda blank: blank[1] - blank[0], default=(place, place))


def _word_gaps(characters: list[RecognizedCharacter], gaps: list[tuple[float, float]], height: int) -> Iterator[int]:
    """The characters that a space follows: the network's own spaces, and those that it left out of a clear gap."""
    widths = [(end - start) / height for start, end in gaps]
    unspaced = [width for width, after in zip(widths, characters[1:], strict=True) if after.space_probability < 1]
    usual_gap = median(unspaced or [0])
    for index, (before, after) in enumerate(pairwise(characters)):
        extra = widths[index] - usual_gap
        # A narrow digit or a point leaves a wide gap in a number, and a number cut in two is the worse mistake.
        in_number = all(text.isdigit() or text in ".,'" for text in (before.text, after.text))
        is_suspected = after.space_probability >= MIN_SPACE_PROBABILITY and extra >= (2 if in_number else 1) * WORD_GAP
        if after.space_probability == 1 or is_suspected or extra >= CERTAIN_GAP:
            yield index
