"""Tells text from what only looks like it to the detector: rules, stains, logos and the detail in a photo."""

import unicodedata

from treadle_multimodal.document.ppocr.recognizer import LineReading

MIN_CONFIDENCE = 0.5
CLEAR_CONFIDENCE = 0.9
CLEAR_CHARACTER_CONFIDENCE = 0.99  # many shapes look like some one character
MIN_ILLEGIBLE_SHARE = 0.25  # of the text's length; a little is usual, from rules and signatures


def without_noise(readings: list[LineReading]) -> tuple[list[LineReading], int]:
    """The readings that are text, and how many lines were illegible, if they are a large part of the page."""
    clear = [reading for reading in readings if _is_clear(reading)]
    scripts = {script for reading in clear for script in _scripts(reading)}

    def is_text(reading: LineReading) -> bool:
        if _is_clear(reading):
            return True
        # A few doubtful characters count only beside clear lines, and in a script that those use.
        is_long = len(reading.characters) >= 8 and reading.confidence >= 0.75
        return is_long or (bool(clear) and reading.confidence >= MIN_CONFIDENCE and _scripts(reading) <= scripts)

    text = [reading for reading in readings if is_text(reading)]
    unread = [reading.line for reading in readings if not is_text(reading)]
    illegible = [line.length for line in unread if line.length >= 4 * line.height]
    is_much = sum(illegible) > MIN_ILLEGIBLE_SHARE * sum(reading.line.length for reading in readings)
    return text, len(illegible) if is_much else 0


def _is_clear(reading: LineReading) -> bool:
    count = sum(character.text.isalnum() for character in reading.characters)
    return count > 0 and reading.confidence >= (CLEAR_CONFIDENCE if count > 1 else CLEAR_CHARACTER_CONFIDENCE)


def _scripts(reading: LineReading) -> set[str]:
    """Those of its letters, such as LATIN or CJK: a letter's Unicode name begins with its script."""
    text = unicodedata.normalize("NFKC", "".join(character.text for character in reading.characters))
    return {unicodedata.name(letter, "").partition(" ")[0] for letter in text if letter.isalpha()}
