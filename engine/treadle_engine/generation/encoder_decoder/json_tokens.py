"""Lets a model that was never trained on JSON write it under a schema."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle_engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

ASCII = b"{}\\" + bytes(range(32, 127)) + b"\n\t"  # those that JSON needs come first
PREFERENCE = 0.01  # in logits: of the end over a bracket, and of a bracket over a comma
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+(")?', re.DOTALL)


def spell_missing_characters(tokenizer: Tokenizer, vocab_size: int) -> dict[int, int]:
    """Give the ASCII characters that have no token, as braces have none in T5, the model's unused ids.

    Returns the token of each byte that has one.
    """
    spellings = ((tokenizer.token_bytes(token), token) for token in reversed(range(vocab_size)))
    tokens = {spelled[0]: token for spelled, token in spellings if len(spelled) == 1}
    missing = [byte for byte in dict.fromkeys(ASCII) if byte not in tokens]
    unused_ids = range(tokenizer.raw.get_vocab_size(), vocab_size)
    for byte, token in zip(missing, (token for token in unused_ids if not tokenizer.token_bytes(token)), strict=False):
        tokenizer.spell(token, bytes([byte]))
        tokens[byte] = token
    return tokens


@dataclass(frozen=True)
class ValueEnds:
    """A logits processor. Such a model would end its answer after a value, so what closes the value gets that logit."""

    tokenizer: Tokenizer
    byte_tokens: Mapping[int, int]
    eos_ids: Sequence[int]

    def __call__(self, tokens: Sequence[int], logits: Tensor) -> None:
        written = b"".join(map(self.tokenizer.token_bytes, tokens))
        outside_strings = _STRING.sub(lambda found: b"" if found[1] else b'"', written)  # an open one leaves its quote
        is_nested = sum(map(outside_strings.count, b"{[")) > sum(map(outside_strings.count, b"}]"))
        closers = b'"' if b'"' in outside_strings else b"}]," if is_nested else b""
        for rank, closer in enumerate(self.byte_tokens[byte] for byte in closers if byte in self.byte_tokens):
            for end in self.eos_ids:
                logits[closer] = logits[closer].maximum(logits[end] - (rank + 1) * PREFERENCE)
