"""Lets a model that was never trained on JSON write it under a schema."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle_engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

ASCII = b"{}\\" + bytes(range(32, 127)) + b"\n\t"  # those that JSON needs come first
CLOSERS = b'"}],'  # in order of preference, since a string may hold any but the first
PREFERENCE = 0.01  # between the logits of one closer and the next


def spell_missing_characters(tokenizer: Tokenizer, vocab_size: int) -> tuple[int, ...]:
    """Give the ASCII characters that have no token, as braces have none in T5, the model's unused ids.

    Returns the tokens of `CLOSERS`.
    """
    tokens = {tokenizer.token_bytes(token): token for token in reversed(range(vocab_size))}
    missing = [character for character in dict.fromkeys(ASCII) if bytes([character]) not in tokens]
    unused = (token for token in range(tokenizer.raw.get_vocab_size(), vocab_size) if not tokenizer.token_bytes(token))
    for character, token in zip(missing, unused, strict=False):
        tokenizer.spell(token, bytes([character]))
        tokens[bytes([character])] = token
    return tuple(tokens[bytes([closer])] for closer in CLOSERS if bytes([closer]) in tokens)


def end_values(closers: Sequence[int], eos_ids: Sequence[int], tokens: Sequence[int], logits: Tensor) -> None:
    """A logits processor. Such a model would end its answer after a value, so what closes a value gets that logit."""
    for end in eos_ids:
        for rank, closer in enumerate(closers, 1):
            logits[closer] = logits[closer].maximum(logits[end] - rank * PREFERENCE)
