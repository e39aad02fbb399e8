"""A request in flight: what its choices share."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from treadle_engine.compute import Worker
from treadle_engine.encoder_cache import Pin
from treadle_engine.grammar.constraint import Constraint
from treadle_engine.request import EngineOutput, EngineRequest
from treadle_engine.sampler import BadWords
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.validation import Limits

if TYPE_CHECKING:
    from treadle_engine.choice import Choice, Preamble

_arrivals = itertools.count()


class Job:
    """Built in the caller's thread from a checked request; from then on only the compute thread touches it."""

    def __init__(
        self,
        request: EngineRequest,
        on_output: Callable[[EngineOutput], None],
        worker: Worker,
        tokenizer: Tokenizer | None,
        eos_ids: Sequence[int],
        limits: Limits,
    ) -> None:
        self.arrival = next(_arrivals)
        self.on_output = on_output
        self.worker = worker
        self.tokenizer = tokenizer
        self.vocab_size = limits.vocab_size
        self.sampling = sampling = request.sampling
        self.thinking_budget = request.thinking_budget
        self.keep_special = request.keep_special
        self.scope = request.cache_scope
        self.prompt = list(map(int, request.prompt))
        room = min(limits.max_context, limits.cache_tokens) - len(self.prompt)
        self.max_tokens = min(sampling.max_tokens or room, room)

        # A grammar cannot read on past an end-of-sequence token, so there `ignore_eos` bans it instead.
        self.eos_ids = list(eos_ids) if request.grammar is not None or not sampling.ignore_eos else []
        self.stop_ids = frozenset((*self.eos_ids, *map(int, sampling.stop_token_ids)))
        words = sampling.bad_words
        self.bad_words = BadWords(words, tokenizer, limits.vocab_size) if tokenizer and words else None
        special = tokenizer.special_ids if tokenizer else frozenset()
        self.hidden_ids = special - request.keep_special if sampling.skip_special_tokens else frozenset()
        self.opens_text = request.grammar is None and self.prompt[-1] in special

        self.media_positions = [list(map(int, item.positions)) for item in request.media]
        self.media_marks: dict[int, int] = {}
        for item, positions in zip(request.media, self.media_positions, strict=True):
            first = -1 - (int.from_bytes(hashlib.sha256(item.key.encode()).digest()) << 32)
            self.media_marks.update(zip(positions, itertools.count(first, -1)))
        self.pins: list[Pin] = []  # one for each media item
        self.grammar: Future[Constraint] | None = None

        self.sequences: list[Preamble | Choice] = []  # those in the scheduler
        self.unfinished = set(range(sampling.n))
        self.started = False  # whether its choices exist yet
        self.cached_tokens: int | None = None
        self.prompt_logprobs: list[float] | None = [] if sampling.prompt_logprobs else None

    def release(self) -> None:
        """Let go of the media and the grammar."""
        while self.pins:
            self.pins.pop().release()
        grammar, self.grammar = self.grammar, None
        if grammar is not None:
            grammar.cancel()
