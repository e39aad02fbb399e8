"""The state of a request in flight, which its choices share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from time import monotonic

from treadle_engine import plugins
from treadle_engine.generation.media.rows import MediaRows
from treadle_engine.generation.tokens.filters import active_filters
from treadle_engine.generation.tokens.generation_config import SuppressedTokens
from treadle_engine.generation.tokens.grammar_threads import GrammarWork
from treadle_engine.generation.tokens.sampler import BadWords, word_splits
from treadle_engine.generation.validation import RequestLimits
from treadle_engine.grammar.constraint import Constraint
from treadle_engine.grammar.json_values import has_json
from treadle_engine.grammar.nodes import nodes
from treadle_engine.request import EngineOutput, EngineRequest
from treadle_engine.runtime.compute import Steppable
from treadle_engine.scheduling.sequence import SequenceInputs
from treadle_engine.tokenizer import Tokenizer
from treadle_types.grammar import GrammarText

_arrivals = itertools.count()


class RequestState:
    """A checked request. It is built in the caller's thread; afterwards only the compute thread touches it."""

    # As for `TokenSequence`: every step reads these for each row.
    __slots__ = (
        "__weakref__", "arrival", "bad_words", "bans_until", "cached_tokens", "eos_ids", "filters", "grammar",
        "grammar_work", "hidden_ids", "inputs", "keep_special", "max_tokens", "media", "min_tokens", "on_output",
        "opens_text", "prefill_length", "priority", "processors", "prompt", "prompt_ids", "prompt_logprobs",
        "prompt_top", "queued_since", "reads_logits", "reports_candidates", "sampling", "started", "stop_ids",
        "suppressed", "thinking_budget", "tokenizer", "unfinished", "vocab_size", "width", "worker",
    )  # fmt: skip

    def __init__(
        self,
        request: EngineRequest,
        on_output: Callable[[EngineOutput], None],
        worker: Steppable,
        tokenizer: Tokenizer | None,
        eos_ids: Sequence[int],
        limits: RequestLimits,
        adapter: int,
        suppressed: SuppressedTokens,
    ) -> None:
        self.arrival, self.priority = next(_arrivals), request.priority
        self.queued_since: float | None = monotonic()  # until its first step
        self.on_output = on_output
        self.worker = worker
        self.tokenizer = tokenizer
        self.vocab_size = limits.vocab_size
        self.sampling = sampling = request.sampling
        self.thinking_budget = request.thinking_budget
        self.keep_special = request.keep_special
        self.prompt = list(map(int, request.prompt))
        self.prompt_ids = self.prompt if request.prompt_embeddings is None else []  # else they are placeholders
        context_left = min(limits.max_context, limits.cache_tokens) - len(self.prompt)
        self.max_tokens = min(sampling.max_tokens or context_left, context_left)
        self.min_tokens = sampling.min_tokens

        # A grammar cannot read on past an end-of-sequence token, so there `ignore_eos` bans it instead.
        self.eos_ids = list(eos_ids) if request.grammar is not None or not sampling.ignore_eos else []
        self.stop_ids = frozenset((*self.eos_ids, *map(int, sampling.stop_token_ids)))
        self.suppressed = suppressed
        words = set(self.suppressed.sequences)
        if tokenizer and sampling.bad_words:
            words |= word_splits(sampling.bad_words, tokenizer, limits.vocab_size)
        self.bad_words = BadWords(words) if words else None
        always_bans = words or (sampling.ignore_eos and self.eos_ids)
        self.bans_until = self.max_tokens if always_bans else max(1, self.min_tokens)  # in generated tokens
        self.processors = plugins.build_processors(
            "logits_processors", sampling.logits_processors, tokenizer and tokenizer.raw
        )
        self.filters = active_filters(sampling)
        self.reads_logits = bool(self.processors or self.filters) or sampling.logprobs is not None
        self.reports_candidates = has_json(request.grammar)
        special = tokenizer.special_ids if tokenizer else frozenset()
        self.hidden_ids = special - request.keep_special if sampling.skip_special_tokens else frozenset()
        self.opens_text = request.grammar is None and not special.isdisjoint(self.prompt_ids[-1:])

        self.inputs = inputs = SequenceInputs(ascii((request.cache_scope, request.adapter, adapter)), adapter=adapter)
        inputs.cache_until = request.cache_until
        if request.rope_positions is not None:
            inputs.rope_positions = request.rope_positions.tolist()
            inputs.rope_shift = int(request.rope_positions.max()) + 1 - len(self.prompt)
        self.media = MediaRows(request, inputs, limits.bidirectional_media)
        # The choices compute the last token, unless leaving it out would change how the others are computed.
        last = len(self.prompt) - 1
        self.prefill_length = last + 1 if 0 < last == limits.short_context else inputs.chunk_bounds(last)[1]
        self.grammar: Future[Constraint] | None = None
        # Other grammars have bounded work for each mask: llguidance limits it, or Treadle generated them.
        unbounded = any(isinstance(node, GrammarText) and node.syntax != "lark" for node in nodes(request.grammar))
        self.grammar_work = None if request.grammar is None else GrammarWork(unbounded)
        self.width = max(sampling.n, sampling.beam_width)

        self.unfinished = set(range(sampling.n))
        self.started = False  # whether its choices exist yet
        self.cached_tokens = 0
        self.prompt_logprobs: list[float] | None = [] if sampling.prompt_logprobs else None
        self.prompt_top: list[Sequence[tuple[int, float]]] = []

    @property
    def prompt_length(self) -> int:
        return len(self.prompt)

    @property
    def has_slow_grammar(self) -> bool:
        return self.grammar_work is not None and self.grammar_work.in_background

    def release(self) -> None:
        """Release the pinned media and the grammar."""
        self.media.release()
        if self.grammar_work:
            self.grammar_work.close()
        grammar, self.grammar = self.grammar, None
        if grammar is not None:
            grammar.cancel()
