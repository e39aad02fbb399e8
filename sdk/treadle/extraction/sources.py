"""The text that values are looked up in, and the place in a file that each part of it came from."""

from __future__ import annotations

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from treadle.cores.reading import Contents
    from treadle.cores.speech import Segment


@dataclass(frozen=True, slots=True)
class Source:
    """Where a value stands in the input.

    Attributes:
        text: The value as it is printed or spoken.
        file: The path as it was given, or None for text that was given as a string.
        page: The page, counted from 1.
        box: `[left, top, right, bottom]`, in fractions of the upright page.
        start: Where it starts in a recording, in seconds.
        end: Where it ends in a recording, in seconds.
        attachment: The file inside `file` that holds it, if that is a mail, an archive or a PDF with attachments.
        section: Such as "sheet Totals" or "slide 3".
    """

    text: str
    file: str | None = None
    page: int | None = None
    box: list[float] | None = None
    start: float | None = None
    end: float | None = None
    attachment: str | None = None
    section: str | None = None


class Span(NamedTuple):
    """Characters of a `SourceText`, from `start` to before `end`."""

    start: int
    end: int


class _Piece(NamedTuple):
    """A word with a box or a time, or a whole text that has neither."""

    span: Span
    file: str | None
    page: int | None = None
    box: Sequence[float] | None = None
    seconds: tuple[float, float] | None = None
    score: float = 1.0


class SourceText:
    """The words of all the parts of one input. Each `add_` method gives its part as a model is shown it."""

    def __init__(self) -> None:
        self.text = ""  # without the page headings and timestamps that the model sees, since they are not printed
        self.is_complete = True  # false if the model also gets what has no words: a photo, frames, or sound itself
        self._pieces: list[_Piece] = []

    def add_text(self, text: str) -> str:
        self._pieces.append(_Piece(Span(len(self.text), len(self.text) + len(text)), None))
        self.text += text + "\n\n"
        return text

    def add_contents(self, contents: Contents) -> str:
        offset = len(self.text)
        for page in contents.pages:
            if not page.words:
                self._pieces.append(_Piece(Span(offset, offset + len(page.text)), contents.name, page.number))
            for word in page.words:
                span = Span(offset + word.start, offset + word.start + len(word.text))
                self._pieces.append(_Piece(span, contents.name, page.number, word.box, score=word.score))
            offset += len(page.text) + 2
        self.text += "".join(page.text + "\n\n" for page in contents.pages)
        return contents.text

    def add_transcript(self, name: str, segments: Sequence[Segment]) -> str:
        from treadle.cores.reading.transcripts import timed_lines

        offset = len(self.text)
        for segment in segments:
            found = [(word, segment.text.find(word.text.strip())) for word in segment.words]
            if not found or any(at < 0 for _, at in found):
                span = Span(offset, offset + len(segment.text))
                self._pieces.append(_Piece(span, name, seconds=(segment.start, segment.end)))
            else:
                self._add_spoken_words(name, segment, offset)
            offset += len(segment.text) + 1
        self.text += "".join(segment.text + "\n" for segment in segments) + "\n"
        return timed_lines(segments)

    def sources(self, spans: Sequence[Span]) -> list[Source]:
        """One for each span, or for each page of a span that runs over several."""
        sources = []
        for span in spans:
            for (file, page), group in itertools.groupby(self._within(span), lambda piece: (piece.file, piece.page)):
                pieces = list(group)
                start, end = max(span.start, pieces[0].span.start), min(span.end, pieces[-1].span.end)
                boxes = [_cropped(piece, span) for piece in pieces if piece.box]
                times = [time for piece in pieces for time in piece.seconds or ()]
                seconds = (round(min(times), 2), round(max(times), 2)) if times else (None, None)
                sources.append(Source(one_line(self.text[start:end]), file, page, _enclosing(boxes), *seconds))
        return sources

    def score(self, span: Span) -> float:
        """The reader's probability for the least certain word."""
        return min((piece.score for piece in self._within(span)), default=1.0)

    def line_around(self, span: Span) -> Span:
        """From the start of the span's first line to the end of its last."""
        end = self.text.find("\n", span.end)
        return Span(self.text.rfind("\n", 0, span.start) + 1, len(self.text) if end < 0 else end)

    def _within(self, span: Span) -> Sequence[_Piece]:
        first = bisect_right(self._pieces, span.start, key=lambda piece: piece.span.end)
        return self._pieces[first : bisect_left(self._pieces, span.end, key=lambda piece: piece.span.start)]

    def _add_spoken_words(self, name: str, segment: Segment, offset: int) -> None:
        end = 0
        for word in segment.words:
            start = max(segment.text.find(word.text.strip(), end), end)
            end = start + len(word.text.strip())
            span = Span(offset + start, offset + end)
            self._pieces.append(_Piece(span, name, seconds=(word.start, word.end), score=word.probability))


def one_line(text: str) -> str:
    """Laid-out text without its line breaks and the bars between its cells."""
    return " ".join(re.sub(r"(?<!\S)\|(?!\S)", " ", text).split())


def _cropped(piece: _Piece, span: Span) -> Sequence[float]:
    """The part of a word's box that a span covers, as the date does in "Date:09/02/17"."""
    assert piece.box
    left, top, right, bottom = piece.box
    step = (right - left) / max(piece.span.end - piece.span.start, 1)
    left += step * max(span.start - piece.span.start, 0)
    return left, top, right - step * max(piece.span.end - span.end, 0), bottom


def _enclosing(boxes: Sequence[Sequence[float]]) -> list[float] | None:
    if not boxes:
        return None
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return [round(edge, 4) for edge in (min(lefts), min(tops), max(rights), max(bottoms))]
