"""A tokenizer as the matchers see it."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from threading import RLock
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle_types.errors import SchemaError

if TYPE_CHECKING:
    from treadle_engine.tokenizer import Tokenizer

SPECIAL = b"\xff"  # llguidance's mark for a token that is not text; no UTF-8 holds it


class Vocabulary:
    """The bytes of each token.

    `spellings` has one token more than the model. The matchers take it as the end of the sequence, and `finish_mask`
    replaces it with the model's own end-of-sequence tokens.
    """

    def __init__(
        self,
        spellings: Sequence[bytes],
        added: Mapping[str, int],
        eos_ids: Iterable[int],
        encode: Callable[[str], list[int]],
    ) -> None:
        self.size = len(spellings)
        self.words = -(-self.size // 32)
        self.spellings = [*spellings, SPECIAL + b"<end of sequence>"]
        self.longest = max(map(len, spellings))
        self.eos_ids = frozenset(token for token in eos_ids if 0 <= token < self.size)
        for token in self.eos_ids:
            self.spellings[token] = SPECIAL + self.spellings[token].removeprefix(SPECIAL)
        # An added token that is not special is also ordinary text, wherever no marker asks for it.
        self.added = {text: token for text, token in added.items() if token < self.size and text.strip()}
        longest_first = "|".join(map(re.escape, sorted(self.added, key=len)[::-1]))
        self._added_pattern = re.compile(f"({longest_first or '(?!)'})")
        self._encode = encode
        self.in_order = sorted(spelled for spelled in self.spellings if spelled and spelled[:1] != SPECIAL)
        is_eos = np.isin(np.arange(self.words * 32), list(self.eos_ids))
        self._eos_bits = np.packbits(is_eos, bitorder="little").view(np.int32)
        is_eos[self.size :] = True
        self._other_bits = np.packbits(~is_eos, bitorder="little").view(np.int32)
        self._lock = RLock()
        self._built: dict[Callable[[Vocabulary], Any], Any] = {}

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int, eos_ids: Iterable[int]) -> Vocabulary:
        spellings = []
        for token in range(size):
            spelled = tokenizer.token_bytes(token)
            spellings.append(
                SPECIAL + spelled if token in tokenizer.special_ids else b"" if SPECIAL in spelled else spelled
            )
            if token % 512 == 0:
                time.sleep(1e-6)  # lets the step loop have the GIL
        return cls(spellings, tokenizer.added, eos_ids, tokenizer.encode)

    def built(self, build: Callable[[Vocabulary], Any]) -> Any:
        """Returns `build(self)`, computed once and cached."""
        if build not in self._built:
            with self._lock:
                if build not in self._built:
                    self._built[build] = build(self)
        return self._built[build]

    def split_marker(self, text: str) -> list[str | int]:
        return [self.added[part] if index % 2 else part for index, part in enumerate(self._added_pattern.split(text))]

    def encode(self, text: str) -> list[int]:
        """Ordinary tokens that spell exactly this, split as they would be in the middle of a text."""
        if not text:
            return []
        wanted = text.encode()
        # SentencePiece puts a space before the first word, so let a line go first.
        for lead in ("", "\n"):
            ids, length = self._encode(lead + text), 0
            start = len(ids)
            while start and length < len(wanted) and ids[start - 1] < self.size:
                start -= 1
                length += len(self.spellings[ids[start]])
            if b"".join(self.spellings[token] for token in ids[start:]) == wanted:
                return ids[start:]
        # It holds the text of a special token, or the tokenizer normalizes it.
        if len(text) > 1:
            return self.encode(text[: len(text) // 2]) + self.encode(text[len(text) // 2 :])
        by_byte: dict[bytes, int] = self.built(_single_bytes)
        if any(bytes([byte]) not in by_byte for byte in wanted):
            raise SchemaError(f"the grammar needs {text!r}, which the model has no token for")
        return [by_byte[bytes([byte])] for byte in wanted]

    def finish_mask(self, bits: NDArray[np.int32], may_end: bool) -> NDArray[np.int32]:
        """Turns a matcher's bits into the model's mask [words], allowing end-of-sequence tokens if `may_end`."""
        mask = bits[: self.words] & self._other_bits
        return mask | self._eos_bits if may_end else mask


def _single_bytes(vocabulary: Vocabulary) -> dict[bytes, int]:
    return {spelled: token for token, spelled in enumerate(vocabulary.spellings) if len(spelled) == 1}


@cache
def byte_vocabulary() -> Vocabulary:
    """A token for each byte, and one that ends the sequence, for grammars that stand without a model."""
    spellings = [bytes([byte]) for byte in range(255)]
    return Vocabulary([*spellings, b"<eos>"], {}, [255], lambda text: list(text.encode()))
