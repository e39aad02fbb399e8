"""The text that values are looked up in, and the place in a file that each part of it came from."""

from __future__ import annotations

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from treadle.cores.reading import Contents, PageText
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


class _Origin(NamedTuple):
    file: str | None = None
    number: int | None = None  # of the page
    attachment: str | None = None
    section: str | None = None


class _Piece(NamedTuple):
    """A word with a box or a time, or a whole text that has neither."""

    span: Span
    origin: _Origin
    box: Sequence[float] | None = None
    seconds: tuple[float, float] | None = None
    score: float = 1.0


class SourceText:
    """The words of everything in one input. Each `add_` method gives what it added as a model is shown it."""

    def __init__(self) -> None:
        self.is_complete = True  # false if the model also gets what has no words: a photo, frames, or sound itself
        self.section_starts: list[int] = []  # of each text, file and sheet, into which no table runs on
        self._pieces: list[_Piece] = []
        self._headings: list[tuple[int, str]] = []  # what the model is shown before the text at each offset
        self._texts: list[str] = []
        self._length = 0

    @property
    def text(self) -> str:
        """Without the page headings and timestamps that the model sees, since they are not printed."""
        if len(self._texts) != 1:
            self._texts = ["".join(self._texts)]
        return self._texts[0]

    @property
    def is_one_page(self) -> bool:
        """Whether it is one printed page, and no text that could have any length."""
        pieces = self._pieces
        return bool(pieces) and all(piece.box and piece.origin == pieces[0].origin for piece in pieces)

    def add_text(self, text: str, speaker: str = "") -> str:
        self.section_starts.append(self._length)
        self._pieces.append(_Piece(Span(self._length, self._length + len(text)), _Origin()))
        self._append(text + "\n\n", speaker)
        return speaker + text

    def add_contents(self, contents: Contents) -> str:
        previous = None
        for page in contents.pages:
            offset, origin = self._length, _Origin(contents.name, page.number, page.attachment, page.section)
            if previous != (previous := (page.attachment, page.section)):
                self.section_starts.append(offset)
            if not page.words:
                self._pieces.append(_Piece(Span(offset, offset + len(page.text)), origin))
            for word in page.words:
                span = Span(offset + word.start, offset + word.start + len(word.text))
                self._pieces.append(_Piece(span, origin, word.box, score=word.score))
            has_heading = page.text and (len(contents.pages) > 1 or page.attachment or page.section)
            self._append(page.text + "\n\n", f"{page.heading}:\n" if has_heading else "")
        return contents.text

    def add_transcript(self, name: str, segments: Sequence[Segment]) -> str:
        from treadle.cores.reading.transcripts import timed_lines

        origin = _Origin(name)
        self.section_starts.append(self._length)
        for segment in segments:
            found = [(word, segment.text.find(word.text.strip())) for word in segment.words]
            if not found or any(offset < 0 for _, offset in found):
                span = Span(self._length, self._length + len(segment.text))
                self._pieces.append(_Piece(span, origin, seconds=(segment.start, segment.end)))
            else:
                self._add_spoken_words(origin, segment, self._length)
            self._append(segment.text + "\n", timed_lines([replace(segment, text="")]))
        self._append("\n")
        return timed_lines(segments)

    def excerpt(self, spans: Sequence[Span]) -> SourceText:
        """Some of the text, with a line break after each span."""
        excerpt = SourceText()
        excerpt.is_complete = self.is_complete
        for span in spans:
            shift = excerpt._length - span.start
            for piece in self._within(span):
                start, end = max(piece.span.start, span.start), min(piece.span.end, span.end)
                excerpt._pieces.append(piece._replace(span=Span(start + shift, end + shift)))
            excerpt._append(self.text[span.start : span.end] + "\n")
        return excerpt

    def shown(self, spans: Sequence[Span], between: str = "\n") -> str:
        """Some of the text as a model is shown it: with its headings, and first the one that it stands under."""
        passages, current = [], -1
        for start, end in spans:
            first, last = (bisect_right(self._headings, edge, key=itemgetter(0)) for edge in (start, end - 1))
            passage = [self._headings[first - 1][1] if first != current else ""]
            for offset, heading in self._headings[first:last]:
                passage += [self.text[start:offset], heading]
                start = offset
            passages.append("".join([*passage, self.text[start:end]]))
            current = last
        return between.join(passages)

    def place(self, span: Span) -> str:
        """Such as " on page 3" or " at 75 s", or nothing for a text that was given as a string."""
        for piece in self._within(span)[:1]:
            if piece.seconds:
                return f" at {piece.seconds[0]:.0f} s"
            if piece.origin.number:
                return f" on {page_name(piece.origin)}"
        return ""

    def sources(self, spans: Sequence[Span]) -> list[Source]:
        """One for each span, or for each page of a span that runs over several."""
        sources = []
        for span in spans:
            by_origin = itertools.groupby(self._within(span), lambda piece: piece.origin)
            for (file, page, attachment, section), group in by_origin:
                pieces = list(group)
                start, end = max(span.start, pieces[0].span.start), min(span.end, pieces[-1].span.end)
                box = _enclosing([_cropped(piece, span) for piece in pieces if piece.box])
                times = [time for piece in pieces for time in piece.seconds or ()]
                first, last = (round(min(times), 2), round(max(times), 2)) if times else (None, None)
                text = one_line(self.text[start:end])
                sources.append(Source(text, file, page, box, first, last, attachment, section))
        return sources

    def score(self, span: Span) -> float:
        """The reader's probability for the least certain word."""
        return min((piece.score for piece in self._within(span)), default=1.0)

    def line_around(self, span: Span) -> Span:
        """From the start of the span's first line to the end of its last."""
        end = self.text.find("\n", span.end)
        return Span(self.text.rfind("\n", 0, span.start) + 1, len(self.text) if end < 0 else end)

    def _append(self, text: str, heading: str = "") -> None:
        self._headings.append((self._length, heading))
        self._texts.append(text)
        self._length += len(text)

    def _within(self, span: Span) -> Sequence[_Piece]:
        first = bisect_right(self._pieces, span.start, key=lambda piece: piece.span.end)
        return self._pieces[first : bisect_left(self._pieces, span.end, key=lambda piece: piece.span.start)]

    def _add_spoken_words(self, origin: _Origin, segment: Segment, offset: int) -> None:
        end = 0
        for word in segment.words:
            start = max(segment.text.find(word.text.strip(), end), end)
            end = start + len(word.text.strip())
            span = Span(offset + start, offset + end)
            self._pieces.append(_Piece(span, origin, seconds=(word.start, word.end), score=word.probability))


def page_name(page: PageText | _Origin) -> str:
    """Such as "page 3", or "sheet Totals of costs.xlsx" for an attachment."""
    return (page.section or f"page {page.number}") + (f" of {page.attachment}" if page.attachment else "")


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
