"""The result of transcription: a transcript, its segments and its words."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.types.job import Logprob

CUE_CHARACTERS, CUE_SECONDS = 84, 7.0  # two lines of a subtitle, and as long as one should stay


@dataclass(frozen=True, slots=True)
class Word:
    """A spoken word.

    Attributes:
        text: The word.
        start: When it starts, in seconds.
        end: When it ends, in seconds.
        channel: The name of its channel, if the channels were transcribed separately.
        probability: How sure the model was of it.
    """

    text: str
    start: float
    end: float
    channel: str | None = None
    probability: float = 1.0


@dataclass(frozen=True, slots=True)
class Segment:
    """A spoken sentence or phrase.

    Attributes:
        text: Its words.
        start: When it starts, in seconds.
        end: When it ends, in seconds.
        channel: The name of its channel, if the channels were transcribed separately.
        words: Each `Word`, with its times.
        language: Its language's code.
        logprobs: One for each token.
        no_speech: The model's probability that nothing was said around here.
    """

    text: str
    start: float
    end: float
    channel: str | None = None
    words: Sequence[Word] = field(default=(), repr=False)
    language: str | None = None
    logprobs: Sequence[Logprob] = field(default=(), repr=False)
    no_speech: float = field(default=0.0, repr=False)


@dataclass(frozen=True, slots=True)
class Transcript:
    """The words of a recording. `str(transcript)` has a labelled line for each turn when channels are named.

    Attributes:
        segments: Each `Segment`, in the order of their starts.
        language: The code of the most spoken language, such as "en". None if none was given and nothing was said.
        duration: The recording's length, in seconds.
        notices: What was not heard as it is in the file, such as a damaged part.
    """

    segments: Sequence[Segment]
    language: str | None
    duration: float
    notices: Sequence[str] = ()

    @property
    def text(self) -> str:
        """The text of all the segments."""
        return join([segment.text for segment in self.segments])

    @property
    def words(self) -> list[Word]:
        """Every word, in the order of their starts."""
        return sorted((word for segment in self.segments for word in segment.words), key=lambda word: word.start)

    def __str__(self) -> str:
        """`.text`; with named channels, a labelled line for each turn."""
        turns = itertools.groupby(self.segments, lambda segment: segment.channel)
        return "\n".join(_label(name) + join([segment.text for segment in turn]) for name, turn in turns)

    def srt(self, first: int = 1) -> str:
        """Write subtitles in SubRip format.

        Args:
            first: The number of the first cue.

        Returns:
            The text of an .srt file.
        """
        return "".join(
            f"{number}\n{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}\n"
            f"{(_label(cue.channel) + cue.text).replace('-->', '->')}\n\n"
            for number, cue in enumerate(self._cues(), first)
        )

    def vtt(self) -> str:
        """Write subtitles in WebVTT format.

        Returns:
            The text of a .vtt file.
        """
        return "WEBVTT\n\n" + "".join(
            f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n"
            f"{f'<v {html.escape(cue.channel, False)}>' if cue.channel else ''}{html.escape(cue.text, False)}\n\n"
            for cue in self._cues()
        )

    def to_dict(self) -> dict[str, Any]:
        """Convert the transcript to JSON data.

        Returns:
            What `treadle transcribe --format json` prints.
        """

        def timed(part: Word | Segment) -> dict[str, Any]:
            return {"text": part.text, "start": part.start, "end": part.end, "channel": part.channel}

        return {
            "text": self.text,
            "language": self.language,
            "duration": self.duration,
            "segments": [timed(segment) for segment in self.segments],
            "words": [timed(word) | {"probability": word.probability} for word in self.words],
            "notices": list(self.notices),
        }

    def _cues(self) -> list[Segment]:
        return sorted((cue for segment in self.segments for cue in _cut(segment)), key=lambda cue: cue.start)


def moved(segment: Segment, offset: float, latest: float) -> Segment:
    """Return the segment shifted by `offset` seconds, with no time after `latest`."""

    def times(part: Word | Segment) -> dict[str, Any]:
        return {name: round(min(getattr(part, name) + offset, latest), 3) for name in ("start", "end")}

    return replace(segment, **times(segment), words=[replace(word, **times(word)) for word in segment.words])


def is_unspaced(character: str) -> bool:
    """Whether its script is written without spaces: Thai, Lao, Tibetan, Burmese, Khmer, Chinese or Japanese."""
    ranges = ("\u0e00\u109f", "\u1780\u17ff", "\u3000\u30ff", "\u3400\u9fff", "\uff00\uffef")
    return any(first <= character <= last for first, last in map(tuple, ranges))


def separator(before: str, after: str) -> str:
    """What goes between two texts: a space, unless their script has none."""
    return "" if not before or not after or (is_unspaced(before[-1]) and is_unspaced(after[0])) else " "


def join(texts: Sequence[str]) -> str:
    return "".join(separator(before, text) + text for before, text in zip(["", *texts], texts, strict=False))


def _cut(segment: Segment) -> Iterator[Segment]:
    """A segment in nearly even parts that are short enough to read."""
    words, parts = segment.words, max(len(segment.text) / CUE_CHARACTERS, (segment.end - segment.start) / CUE_SECONDS)
    count = min(int(parts) + 1, len(words))
    if count <= 1:
        yield segment
        return
    for part in range(count):
        cue_words = words[len(words) * part // count : len(words) * (part + 1) // count]
        yield Segment(join([word.text for word in cue_words]), cue_words[0].start, cue_words[-1].end, segment.channel)


def _label(channel: str | None) -> str:
    return f"{channel}: " if channel else ""


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
