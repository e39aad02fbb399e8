"""Users' texts to token ids, at a cost bounded by the model's context and not by the texts."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from treadle.render.escaping import ControlTokenEscaper
from treadle_engine import Tokenizer
from treadle_types.errors import RequestError

Cuttable = TypeVar("Cuttable", str, list[int])

BATCH_TEXTS = 256  # texts tokenized in one call
CUT_MARGIN = 128  # more tokens than a cut in a text can change


class EncodedText(NamedTuple):
    """A text, or the start of a long one, with its token ids."""

    text: str
    ids: list[int]
    whole: bool = True  # false when the text was read only as far as was needed to pass the context


class TextEncoder:
    """Tokenizes only as much of each text as the context can hold. `keep_end` keeps the last tokens."""

    def __init__(self, tokenizer: Tokenizer, max_context: int, lowercase: bool, keep_end: bool) -> None:
        self._tokenizer, self._max_context, self._keep_end = tokenizer, max_context, keep_end
        self._case = str.lower if lowercase else str
        self._added = re.compile("|".join(map(re.escape, tokenizer.added)) or "(?!)")

    @cached_property
    def escaper(self) -> ControlTokenEscaper:
        return ControlTokenEscaper(self._tokenizer)

    def cut(self, sequence: Cuttable, count: int) -> Cuttable:
        return sequence[max(0, len(sequence) - count) :] if self._keep_end else sequence[:count]

    def encode(self, texts: Sequence[tuple[str, str]]) -> Iterator[EncodedText]:
        """Tokenize (prompt, text) pairs. Special tokens are recognized in the prompt, but not in the user's text."""
        window = 8 * (self._max_context + CUT_MARGIN)  # characters
        for start in range(0, len(texts), BATCH_TEXTS):
            group = texts[start : start + BATCH_TEXTS]
            for pair, encoded in zip(group, self._encode(group, window), strict=True):
                read = window
                while not encoded.whole and len(encoded.ids) <= self._max_context + CUT_MARGIN:
                    if read >= 64 * window:
                        raise RequestError(f"a text is nearly blank, and longer than the limit of {read:,} characters")
                    (encoded,) = self._encode([pair], read := read * 4)
                yield encoded

    def _encode(self, texts: Sequence[tuple[str, str]], characters: int) -> Iterator[EncodedText]:
        parts = [(self._case(prompt), self._case(self.cut(text, characters))) for prompt, text in texts]
        plain = self._tokenizer.raw.encode_batch_fast([prompt + text for prompt, text in parts], False, False)
        for (_, given), (prompt, text), encoding in zip(texts, parts, plain, strict=True):
            ids = self.escaper.encode(prompt + self.escaper.text(text)) if self._added.search(text) else encoding.ids
            yield EncodedText(text, ids, whole=len(given) <= characters)
