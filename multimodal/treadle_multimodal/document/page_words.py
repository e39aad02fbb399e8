"""All the words of a page, which may run in several directions, and the one text that they make."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from treadle_multimodal.document.boxes import Box, turned_box
from treadle_multimodal.document.contents import PageWord
from treadle_multimodal.document.layout.page import lay_out


class PlacedWord(NamedTuple):
    """A word with its place and direction on the page."""

    text: str
    box: Box  # in fractions of the page
    quarter_turns: int = 0  # anticlockwise, to make it run from left to right
    score: float = 1.0


@dataclass
class PageWords:
    """What a page says, before it is laid out."""

    words: list[PlacedWord] = field(default_factory=list)
    ocr_layer: list[PlacedWord] = field(default_factory=list)  # invisible words from another program's OCR
    notes: list[PlacedWord] = field(default_factory=list)  # lines with no place among the words: comments, watermarks
    lost: list[PlacedWord] = field(default_factory=list)  # places where wrong letters are drawn, for want of their font

    def to_json(self) -> str:
        """Serializes the words, which then take a tenth of the memory in a cached page."""
        parts = self.words, self.ocr_layer, self.notes, self.lost
        rounded = [[(w.text, [round(edge, 5) for edge in w.box], w.quarter_turns) for w in part] for part in parts]
        return json.dumps(rounded, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> PageWords:
        return cls(*([PlacedWord(*word) for word in part] for part in json.loads(text)))

    def turned(self, quarter_turns: int) -> PageWords:
        """Returns the words as they lie once the page is turned anticlockwise."""

        def turn(word: PlacedWord) -> PlacedWord:
            remaining = (word.quarter_turns - quarter_turns) % 4
            return word._replace(box=turned_box(word.box, quarter_turns), quarter_turns=remaining)

        parts = self.words, self.ocr_layer, self.notes, self.lost
        return PageWords(*([turn(word) for word in part] for part in parts))

    def laid_out(self, width: float, height: float, skew: float = 0.0) -> tuple[str, list[PageWord]]:
        """The words of each direction as a block, the largest first, and then the notes."""
        directions: defaultdict[int, list[PageWord]] = defaultdict(list)
        for word_text, box, turns, score in self.words + self.ocr_layer:
            directions[turns].append(PageWord(word_text, turned_box(box, turns), score))
        text = ""
        placed: list[PageWord] = []
        for turns, words in sorted(directions.items(), key=lambda item: -len(item[1])):
            block, words = lay_out(words, *((height, width) if turns % 2 else (width, height)), skew)
            text += "\n\n" if text else ""
            placed += [replace(word, box=turned_box(word.box, -turns), start=len(text) + word.start) for word in words]
            text += block
        for note in self.notes:
            text += "\n" if text else ""
            found = re.finditer(r"\S+", note.text)
            placed += [PageWord(word[0], list(note.box), start=len(text) + word.start()) for word in found]
            text += note.text.rstrip()
        return text, placed
