"""Turns a window's tokens into timed words and segments, or picks parts of the window to transcribe again."""

import math
import re
import statistics
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from treadle.cores.speech.transcript import Segment, Word, is_unspaced
from treadle.types.job import Logprob
from treadle_engine import SpeechVocabulary, WindowText
from treadle_multimodal.audio.voice import best_pause, runs
from treadle_multimodal.audio.windows import AudioWindow

NO_SPEECH_THRESHOLD, LOGPROB_THRESHOLD, COMPRESSION_RATIO_THRESHOLD = 0.6, -1.0, 2.4  # as in Whisper
CLEAR_SPEECH_THRESHOLD = 0.2  # clear speech has a probability of silence well under this
MIN_SPLIT_FRAMES, MIN_PART_FRAMES = 200, 40  # of a window that is split, and of each part
WORD_FRAMES, TOKEN_FRAMES = 60, 10  # of voice that a word may take, and more for each of its tokens
REPEAT_RATIO, REPEAT_FRAMES = 1.7, 5  # a repeated word may take so many times its usual length, and so many frames more
MAX_SPLITS = 3  # for voice that has no words, which may be music
PAUSE_FRAMES = 12  # frames of silence that no word spans
SLACK_FRAMES = 25  # frames by which alignment may miss the edge of a pause
MAX_PAUSE, MAX_SEGMENT = 1.5, 15.0  # seconds
SENTENCE_END = re.compile(r"""(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St))(?<!\bMrs)[.?!。？！؟।…]["'”»」)]*$""")


class _TokenWord(NamedTuple):
    text: str  # with the space before it
    places: range  # in the window's tokens
    spoken: int  # where its tokens stop, but for the punctuation after it


class WindowOutcome(NamedTuple):
    """What came of one window: its segments, or else parts to try again."""

    segments: list[Segment]
    retry_parts: list[AudioWindow]  # parts to transcribe again, if the model looped or skipped speech
    repeats: bool = False  # whether it seems to hold one phrase again and again


def interpret(
    window: AudioWindow,
    text: WindowText,
    channel: str | None,
    vocabulary: SpeechVocabulary,
    splits: int,
    in_repetition: bool = False,
) -> WindowOutcome:
    """Return a window's segments, or the parts to retry.

    `splits` is how often this sound has been split, and `in_repetition` whether the window it came from repeated.
    """
    spelled = _words(text.tokens, vocabulary)
    skipped, loops = _skipped_frames(window, text, spelled), text.ending == "loop"
    unlikely = statistics.fmean(text.logprobs) < LOGPROB_THRESHOLD
    # The model takes a phrase that is said again and again for no speech, as it does music. Shorter parts tell the
    # two apart, and a loop from either: what was really said is found again in each.
    repeats = loops or (_repeats(spelled) and (in_repetition or not unlikely))
    if not repeats:
        if text.no_speech > NO_SPEECH_THRESHOLD and (unlikely or (splits and not in_repetition)):
            return WindowOutcome([], [])
        if text.no_speech > CLEAR_SPEECH_THRESHOLD and unlikely and skipped:  # a guess or two at music or noise
            return WindowOutcome([], [])
    if repeats or in_repetition:
        is_miscounted = text.ending != "stop" or skipped or _skips_a_repeat(window, text, spelled)
        cut = _middle_pause(window) if is_miscounted and len(window) > 2 * MIN_PART_FRAMES else 0
        cut = cut or _split_frame(window, text, spelled, None)
    else:
        cut = _split_frame(window, text, spelled, skipped if splits < MAX_SPLITS else None)
    if cut:
        parts = [part for side in (window[:cut], window[cut:]) if len(part := side.trimmed())]
        return WindowOutcome([], parts, repeats or in_repetition)
    if text.no_speech > NO_SPEECH_THRESHOLD and loops and unlikely:
        return WindowOutcome([], [])
    words = []
    for (word, places, _), (start, end) in zip(spelled, _spans(window, text, spelled), strict=True):
        probability = math.exp(statistics.fmean(text.logprobs[places.start : places.stop]))
        words.append(Word(word.strip(), *window.seconds(start, end), channel, round(probability, 4)))
    segments = []
    for sentence in _sentences(words):
        places = range(spelled[sentence.start].places.start, spelled[sentence.stop - 1].places.stop)
        written = " ".join("".join(word.text for word in spelled[sentence]).split())
        start, end = text.starts[places.start], text.starts[places.stop]
        if any(map(str.isalnum, written)) and window.voiced[max(0, start - PAUSE_FRAMES) : end + PAUSE_FRAMES].any():
            logprobs = [_logprob(text.tokens[index], text.logprobs[index], vocabulary) for index in places]
            times = words[sentence.start].start, words[sentence.stop - 1].end
            segments.append(Segment(written, *times, channel, words[sentence], text.language, logprobs, text.no_speech))
    return WindowOutcome(segments, [])


def _skipped_frames(window: AudioWindow, text: WindowText, words: Sequence[_TokenWord]) -> range | None:
    """Return the frames of an overlong word, if any: alignment gives skipped speech to a neighbouring word."""
    for word in words:
        start = text.starts[word.places.start]
        end = len(window) if word is words[-1] else text.starts[word.places.stop]
        if window.voiced[start:end].sum() > WORD_FRAMES + TOKEN_FRAMES * len(word.places):
            return range(start, end)
    return None


def _letters(word: _TokenWord) -> str:
    return "".join(filter(str.isalnum, word.text)).casefold()


def _repeats(words: Sequence[_TokenWord]) -> bool:
    """Whether the words are mostly the same few."""
    return bool(words) and len(words) >= 2 * len(set(map(_letters, words)))


def _skips_a_repeat(window: AudioWindow, text: WindowText, words: Sequence[_TokenWord]) -> bool:
    """Whether a word lasts far longer than its other occurrences, which means that a repeat was skipped."""
    starts = [text.starts[word.places.start] for word in words]
    lengths = defaultdict(list)
    for word, start, end in zip(words, starts, [*starts[1:], len(window)], strict=False):
        lengths[_letters(word)].append(int(window.voiced[start:end].sum()))
    return any(
        max(frames) > REPEAT_RATIO * statistics.median_low(frames) + REPEAT_FRAMES for frames in lengths.values()
    )


def _middle_pause(window: AudioWindow) -> int:
    return best_pause(window.powers, len(window) // 3, 2 * len(window) // 3)


def _split_frame(window: AudioWindow, text: WindowText, words: Sequence[_TokenWord], skipped: range | None) -> int:
    """Return the frame at which to split the window for a retry, or 0. Shorter windows loop and skip less."""
    written, size = "".join(word.text for word in words).encode(), len(window)
    if size < MIN_SPLIT_FRAMES:
        return 0
    unspoken = sum(text.starts[word.places.stop] - text.starts[word.places.start] < 2 for word in words)
    is_repetitive = unspoken > 2 and len(written) > COMPRESSION_RATIO_THRESHOLD * len(zlib.compress(written))
    if text.ending != "stop" or is_repetitive:
        return _middle_pause(window)
    if skipped is None:
        return 0
    # Before what was skipped, so that a window begins with it; or after, if this one did.
    middle = skipped[len(skipped) // 2]
    ends = (skipped.start, middle) if skipped.start else (middle, skipped.stop)
    first, last = (min(max(frame, MIN_PART_FRAMES), size - MIN_PART_FRAMES) for frame in ends)
    return best_pause(window.powers, first, last)


def _sentences(words: Sequence[Word]) -> Iterator[slice]:
    first = 0
    for stop, word in enumerate(words, 1):
        if stop == len(words) or SENTENCE_END.search(word.text) or words[stop].start - word.end > MAX_PAUSE:
            yield from _shortened(words, first, stop)
            first = stop


def _shortened(words: Sequence[Word], first: int, stop: int) -> Iterator[slice]:
    if stop - first < 4 or words[stop - 1].end - words[first].start <= MAX_SEGMENT:
        yield slice(first, stop)
        return
    quarter = (stop - first) // 4
    cut = max(range(first + quarter, stop - quarter), key=lambda index: words[index].start - words[index - 1].end)
    yield from _shortened(words, first, cut)
    yield from _shortened(words, cut, stop)


def _logprob(token: int, logprob: float, vocabulary: SpeechVocabulary) -> Logprob:
    spelled = vocabulary.tokenizer.token_bytes(token)
    return Logprob(spelled.decode(errors="replace"), logprob, token, spelled)


def _words(tokens: Sequence[int], vocabulary: SpeechVocabulary) -> list[_TokenWord]:
    """A word begins at a space or, where a script has none, at each whole character. Punctuation joins a word."""
    words: list[_TokenWord] = []
    first, pending = 0, b""
    for index, token in enumerate(tokens):
        pending += vocabulary.tokenizer.token_bytes(token)
        if pending.decode(errors="replace").endswith("\ufffd") and index + 1 < len(tokens):
            continue
        piece = pending.decode(errors="ignore")
        spoken = index + 1
        if words and not _begins_word(words[-1].text, piece):
            before = words.pop()
            spoken = spoken if any(map(str.isalnum, piece)) else before.spoken
            piece, first = before.text + piece, before.places.start
        words.append(_TokenWord(piece, range(first, index + 1), spoken))
        first, pending = index + 1, b""
    return words


def _begins_word(before: str, piece: str) -> bool:
    if not any(map(str.isalnum, before)) or not piece:
        return False
    if piece[0].isspace():
        return piece.strip() not in ("", *"?!:;,.%»")
    return unicodedata.category(piece[0])[0] in "LN" and (is_unspaced(piece[0]) or is_unspaced(before[-1]))


def _spans(window: AudioWindow, text: WindowText, words: Sequence[_TokenWord]) -> Iterator[tuple[int, int]]:
    """Yield each word's frames, kept within one stretch of voice, since alignment also assigns the pauses."""
    stretches = np.array(runs(window.voiced, bridged=PAUSE_FRAMES) or [(0, len(window))])
    stretch_of = [-1]
    for word in words:
        shared = np.diff(stretches.clip(text.starts[word.places.start], text.starts[word.spoken]))[:, 0]
        following = min(int(np.searchsorted(stretches[:, 1], text.starts[word.places.start])), len(stretches) - 1)
        stretch_of.append(max(stretch_of[-1], int(shared.argmax() if shared.any() else following)))
    for word, before, stretch, after in zip(words, stretch_of, stretch_of[1:], [*stretch_of[2:], -1], strict=False):
        first, last = stretches[stretch].tolist()
        start = text.starts[word.places.start] - SLACK_FRAMES * (stretch != before)
        end = text.starts[word.places.stop] + SLACK_FRAMES * (stretch != after)
        yield min(max(start, first), last - 1), min(max(end, first + 1), last)
