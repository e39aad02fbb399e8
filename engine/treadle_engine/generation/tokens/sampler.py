"""The host side of sampling: turns a choice's options and history into a `SampleInput` for the backend."""

from __future__ import annotations

import math
import random
from array import array
from collections.abc import Collection, Sequence
from copy import copy
from typing import TYPE_CHECKING

import numpy as np

from treadle_engine.backends.sampling import SampleInput
from treadle_engine.request import SamplingParams, TokenLogprob
from treadle_engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

MIN_TEMPERATURE = 1e-5  # dividing by less overflows float32, and is greedy in all but name
_BAN = array("d", [-math.inf])


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature < MIN_TEMPERATURE or params.top_p == 0


def word_splits(words: Sequence[str], tokenizer: Tokenizer, vocab_size: int) -> set[tuple[int, ...]]:
    """The words' tokens, as the tokenizer splits them with or without a space before."""
    splits = [tokenizer.encode(text) for word in words for text in (word, f" {word}")]
    # SentencePiece puts a space before a whole text, so the split without one shows only after something else.
    lead = tokenizer.encode("\n")
    after_lead = (tokenizer.encode(f"\n{word}") for word in words)
    splits += [split[len(lead) :] for split in after_lead if split[: len(lead)] == lead]
    # A tokenizer may know ids that the model lacks, and so can never write.
    return {tuple(split) for split in splits if split and split[-1] < vocab_size}


class BadWords:
    """Bans the token that would complete one of these sequences of tokens."""

    def __init__(self, spellings: Collection[tuple[int, ...]]) -> None:
        self._single = [spelling[0] for spelling in spellings if len(spelling) == 1]
        self._by_last_but_one: dict[int, list[tuple[list[int], int]]] = {}
        for *start, last in (spelling for spelling in spellings if len(spelling) > 1):
            self._by_last_but_one.setdefault(start[-1], []).append((start, last))

    def banned_after(self, tokens: list[int]) -> list[int]:
        partial_matches = self._by_last_but_one.get(tokens[-1], ())
        return self._single + [last for start, last in partial_matches if tokens[-len(start) :] == start]


class Sampler:
    """One choice's random generator and penalties, kept up to date a token at a time."""

    __slots__ = (
        "_bias", "_bias_ids", "_filters", "_frequency", "_penalty_slots", "_presence", "_repeated", "_repetition",
        "_seen", "_uniform", "has_penalties",
    )  # fmt: skip

    def __init__(self, params: SamplingParams, index: int, prompt: Sequence[int], vocab_size: int) -> None:
        top_k = int(params.top_k) if 0 < params.top_k < vocab_size else 0
        self._filters = (
            (0.0, 0, 1.0, 0.0)
            if is_greedy(params)
            else (float(params.temperature), top_k, float(params.top_p), float(params.min_p))
        )
        self._uniform = random.Random(None if params.seed is None else f"{params.seed} {index}").random
        self._repetition = float(params.repetition_penalty)
        self._presence, self._frequency = float(params.presence_penalty), float(params.frequency_penalty)
        self.has_penalties = bool(self._repetition != 1 or self._presence or self._frequency)
        # A bit for each token in `_repeated`. A set would be several times the size, and be walked by the collector.
        self._seen = bytearray()
        self._repeated = array("i")  # arrays, since every step copies them to the device
        if self._repetition != 1:
            seen = np.zeros(vocab_size, bool)
            seen[np.array(prompt, np.intp)] = True
            self._seen = bytearray(np.packbits(seen, bitorder="little"))
            self._repeated.frombytes(np.flatnonzero(seen).astype(np.intc).tobytes())
        self._bias_ids = array("i", map(int, params.logit_bias))
        self._bias = array("d", params.logit_bias.values())
        self._penalty_slots: dict[int, int] = {}  # where in the two arrays above each generated token is

    def sample_input(self, banned: Sequence[int], mask: NDArray[np.int32] | None) -> SampleInput:
        ids, bias = self._bias_ids, self._bias
        if banned:
            ids, bias = ids + array("i", banned), bias + _BAN * len(banned)
        temperature, top_k, top_p, min_p = self._filters
        fields = temperature, top_k, top_p, min_p, self._uniform(), self._repetition, self._repeated, ids, bias, mask
        return tuple.__new__(SampleInput, fields)  # in half the time of its constructor

    def fork(self) -> Sampler:
        """A copy with penalties of its own, for a beam, which draws nothing at random."""
        forked = copy(self)
        forked._seen, forked._repeated = self._seen.copy(), self._repeated[:]
        forked._bias_ids, forked._bias = self._bias_ids[:], self._bias[:]
        forked._penalty_slots = self._penalty_slots.copy()
        return forked

    def record(self, token: int) -> None:
        if (seen := self._seen) and not seen[token >> 3] & (bit := 1 << (token & 7)):
            seen[token >> 3] |= bit
            self._repeated.append(token)
        if self._presence or self._frequency:
            bias, end = self._bias, len(self._bias)
            if (slot := self._penalty_slots.setdefault(token, end)) < end:
                bias[slot] -= self._frequency
            else:
                self._bias_ids.append(token)
                bias.append(-self._presence - self._frequency)


def token_logprob(logprobs: Tensor, token: int, alternatives: int) -> TokenLogprob:
    """Return a token's logprob and its top alternatives, from the [vocab] row that predicted it."""
    if not alternatives:
        return TokenLogprob(token, float(logprobs[token]))
    values, ids = logprobs.topk(alternatives)
    return TokenLogprob(token, float(logprobs[token]), tuple(zip(ids.tolist(), values.tolist(), strict=True)))
