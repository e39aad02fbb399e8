"""Token classification: a text to overlapping windows, and its tokens' scores to labelled spans of that text."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.cores.pooling.inputs import special_tokens_around
from treadle.cores.pooling.request import TextSpan
from treadle_engine import PoolingInput, Rows, Tokenizer
from treadle_types.errors import ModelError, RequestError

OVERLAP_SHARE = 4  # neighbouring windows share at least a quarter of their tokens
OUTSIDE = "O"  # the label of words that are in no span
# The prefixes of the IOB, IOBES and BILOU schemes: a word may begin a span, end it, or both.
_TAGGED = re.compile(r"([BIELSU])-(.+)", re.DOTALL)
_BEGINS, _ENDS = frozenset("BSU"), frozenset("ELSU")
# Thai, Lao, Burmese, Khmer, kana and Han, which put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


class WordWindows(NamedTuple):
    """A text as a token classifier reads it. Such models are trained to label only each word's first token."""

    text: str
    bounds: NDArray[np.int32]  # [words, 2], the start and end of each in `text`
    windows: list[PoolingInput]  # together they score every word once, in order


class _Token(NamedTuple):
    id: int
    start: int
    end: int
    continues: bool  # whether the tokenizer has it in one word with the token before


class WordTokenizer:
    """Splits a text into words, and into windows that fit a token classifier's context."""

    def __init__(self, tokenizer: Tokenizer, max_context: int, vocabulary: int) -> None:
        self._tokenizer, self._max_context, self._vocabulary = tokenizer, max_context, vocabulary
        self._around = special_tokens_around(tokenizer, 1)
        special = (text for text, token in tokenizer.added.items() if token in tokenizer.special_ids)
        self._special = re.compile(f"(?={'|'.join(map(re.escape, special)) or '(?!)'})")

    def read(self, text: str, truncate: bool | int) -> WordWindows:
        """With `truncate`, only the words that begin within that many tokens, or within the first window."""
        before, _, after, _ = self._around
        special, tokens = len(before) + len(after), list(self._tokens(text))
        limit = self._max_context if isinstance(truncate, bool) else min(truncate, self._max_context)
        if limit <= special:
            raise RequestError(f"a window of {limit} tokens leaves no room beside {special} special ones")
        ids = [token.id for token in (tokens[: limit - special] if truncate else tokens)]
        if max(ids, default=0) >= self._vocabulary:
            raise ModelError(f"the tokenizer gave a token id outside the model's range of 0 to {self._vocabulary - 1}")
        words = np.array([word for word in _words(text, tokens) if word[0] < len(ids)], np.int32).reshape(-1, 3)
        firsts, windows = np.ascontiguousarray(words[:, 0]), []
        for read, labelled in _windows(len(ids), limit - special):
            low, high = firsts.searchsorted(labelled)
            if low < high:
                window = np.array([*before, *ids[read], *after], np.int32)
                windows.append(PoolingInput(window, scored=firsts[low:high] - read.start + len(before)))
        return WordWindows(text, words[:, 1:], windows)

    def _tokens(self, text: str) -> Iterator[_Token]:
        # The text of a special token stays text, since it is cut after its first character.
        cuts = [0, *(found.start() + 1 for found in self._special.finditer(text)), len(text)]
        parts = self._tokenizer.raw.encode_batch([text[start:end] for start, end in pairwise(cuts)], False, False)
        for shift, part in zip(cuts, parts, strict=False):
            words = pairwise([None, *part.word_ids])
            for token, (start, end), (previous, word) in zip(part.ids, part.offsets, words, strict=True):
                yield _Token(token, shift + start, shift + end, word == previous)


def _words(text: str, tokens: Sequence[_Token]) -> Iterator[tuple[int, int, int]]:
    """Yield each word's first token, start and end. No word has white space around it."""
    firsts = [index for index, pair in enumerate(pairwise(tokens), 1) if _separates(text, *pair)]
    for first, following in pairwise([0, *firsts, len(tokens)] if tokens else []):
        start, end = tokens[first].start, tokens[following - 1].end
        limit = tokens[following].start if following < len(tokens) else len(text)
        while end < limit and unicodedata.category(text[end])[0] == "M":  # an accent that the tokenizer dropped
            end += 1
        if word := text[start:end].strip():
            start = text.index(word, start)
            yield first, start, start + len(word)


def _separates(text: str, token: _Token, following: _Token) -> bool:
    """Whether a word ends between two tokens. SentencePiece's own words end only at spaces, which is too seldom."""
    if following.start < token.end:  # they are parts of one character
        return False
    if not following.continues:
        return True
    if not text[token.start : token.end].strip():  # the space that opens a word
        return False
    sides = text[token.end - 1] + text[following.start : following.start + 1]
    kinds = [unicodedata.category(character)[0] for character in sides]
    return kinds[-1] != "M" and (not set(kinds).isdisjoint("PS") or bool(_UNSPACED.search(sides)))


def _windows(tokens: int, size: int) -> Iterator[tuple[slice, tuple[int, int]]]:
    """Yield the tokens that each window reads, and those that it labels: the ones nearer its middle than another's."""
    excess = max(0, tokens - size)
    strides = -(-excess // (size - size // OVERLAP_SHARE))
    starts = [excess * index // max(strides, 1) for index in range(strides + 1)]
    cuts = [0, *((start + size + following) // 2 for start, following in pairwise(starts)), tokens]
    return zip((slice(start, start + size) for start in starts), pairwise(cuts), strict=True)


def find_spans(words: WordWindows, scores: Rows, labels: Sequence[str]) -> list[TextSpan]:
    """Join neighbouring words of one label, from [words, labels] scores."""
    tags = [(found[1], found[2]) if (found := _TAGGED.fullmatch(label)) else ("I", label) for label in labels]
    groups: list[tuple[str, list[int]]] = []
    open_label = None
    for word, best in enumerate(scores.argmax(1).tolist()):
        prefix, label = tags[best]
        if label != OUTSIDE:
            if label != open_label or prefix in _BEGINS:
                groups.append((label, []))
            groups[-1][1].append(word)
        open_label = None if prefix in _ENDS else label
    spans, highest = [], scores.max(1)
    for label, members in groups:
        start, end = int(words.bounds[members[0], 0]), int(words.bounds[members[-1], 1])
        spans.append(TextSpan(label, fmean(highest[members].tolist()), words.text[start:end], start, end))
    return spans
