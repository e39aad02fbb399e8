"""Drafts the rest of a JSON value that is being copied from the prompt.

It compares text and not tokens, and only letters and digits. A value is tokenized otherwise after a quotation mark
than on its own line, and a model joins a value's lines with punctuation of its own.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from treadle_engine.tokenizer import Tokenizer

MAX_MATCH = 24  # bytes of letters and digits that are searched for
MAX_TOKENS_BACK = 32  # of the answer, which hold that many
MAX_PLACES = 8  # of those that match, the last in the prompt
MAX_SEARCHES = 64  # for those, as a match inside a word is passed over
MAX_DRAFT_BYTES = 80

_IS_LETTER = np.array([byte > 127 or chr(byte).isalnum() for byte in range(256)])  # or a digit
_PUNCTUATION = bytes(np.flatnonzero(~_IS_LETTER).tolist())  # and white space
_REST_OF_CELL = re.compile(rb"[^\n|\\]*")
_NOT_A_WORD = "\0"  # goes before a text that is encoded, or SentencePiece would open that with a space


class CopyMatcher:
    """For one prompt. `vocab_size` is the model's, which may lack tokens that its tokenizer has."""

    def __init__(self, prompt: Sequence[int], tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._prompt_length, self._vocab_size = tokenizer, len(prompt), vocab_size
        self._text = self._spelt(prompt)
        self._letters = self._text.translate(None, _PUNCTUATION)
        self._offsets = np.flatnonzero(_IS_LETTER[np.frombuffer(self._text, np.uint8)])  # of each letter in the text

    def continuation(self, tokens: Sequence[int]) -> list[tuple[int, float]] | None:
        """The tokens that would go on with the value, each with the share of the matching places that agree on it.

        None if the answer does not end in a value that the prompt has.
        """
        answer = self._spelt(tokens[max(self._prompt_length, len(tokens) - MAX_TOKENS_BACK) :])
        value = answer.rpartition(b'"')[2]
        if not (ends := self._matches(value.translate(None, _PUNCTUATION))):
            return None
        punctuation = value[len(value.rstrip(_PUNCTUATION)) :]
        return _most_common([self._encoded(self._rest(end, punctuation)) for end in ends])

    def _encoded(self, text: bytes) -> list[int]:
        encode = self._tokenizer.encode
        try:
            tokens = encode(_NOT_A_WORD + text.decode(errors="ignore"))[len(encode(_NOT_A_WORD)) :]
        except Exception:  # which `tokenizers` raises for a text that it cannot spell, if it has no unknown token
            return []
        return list(takewhile(lambda token: token < self._vocab_size, tokens))

    def _spelt(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._tokenizer.token_bytes, tokens))

    def _matches(self, letters: bytes) -> list[int]:
        """Where the prompt's copies of these letters end. A value begins where a word does."""
        wanted, ends, offset = letters[-MAX_MATCH:], list[int](), len(self._letters)
        for _ in range(MAX_SEARCHES if wanted else 0):
            if len(ends) == MAX_PLACES or (offset := self._letters.rfind(wanted, 0, offset + len(wanted) - 1)) < 0:
                break
            if wanted != letters or not offset or self._offsets[offset] - self._offsets[offset - 1] > 1:
                ends.append(int(self._offsets[offset + len(wanted) - 1]) + 1)
        return ends

    def _rest(self, end: int, written: bytes) -> bytes:
        """The text after a match, up to the end of its line or cell, less the punctuation that is `written` already."""
        text = self._text[end : end + MAX_DRAFT_BYTES]
        words = text.lstrip(_PUNCTUATION)
        gap = text[: len(text) - len(words)]
        if not gap.startswith(written) or (written and gap[len(written) :].startswith(b"\n")):
            text = written + b" " * (not written.endswith(b" ")) + words  # the model is joining two lines
        match = _REST_OF_CELL.match(text, len(written))
        return match[0].rstrip() if match else b""


def _most_common(rests: list[list[int]]) -> list[tuple[int, float]]:
    path: list[tuple[int, float]] = []
    while votes := Counter(rest[len(path)] for rest in rests if len(rest) > len(path)):
        [(token, count)] = votes.most_common(1)
        path.append((token, count / len(rests)))
        rests = [rest for rest in rests if rest[len(path) - 1 : len(path)] == [token]]
    return path
