"""A loaded model that takes requests from any thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from treadle_engine import compute
from treadle_engine.encoder_cache import EncoderCache, Pin
from treadle_engine.job import Job
from treadle_engine.memory import plan_pages
from treadle_engine.options import EngineOptions, parse_size
from treadle_engine.pages import PagePool
from treadle_engine.plan import PAGE_TOKENS
from treadle_engine.request import EngineOutput, EngineRequest
from treadle_engine.runner import Runner
from treadle_engine.scheduler import Scheduler
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.validation import Limits, check_request
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import OverloadedError, ServerError
from treadle_types.grammar import Node

if TYPE_CHECKING:
    from treadle_engine.grammar.compiler import Compiler
    from treadle_engine.grammar.constraint import Constraint
    from treadle_engine.model import Model


@dataclass(frozen=True, slots=True)
class Stats:
    """Totals since loading, then the state of this moment."""

    forward_passes: int
    computed_tokens: int
    generated_tokens: int  # in choices that have ended; includes `forced_tokens`
    forced_tokens: int
    encoded_items: int
    preemptions: int
    requests: int
    sequences_running: int
    sequences_waiting: int
    pages: int
    pages_free: int  # held by no sequence; includes `pages_cached`
    pages_cached: int
    pages_touched: int  # ever used, and so backed by memory
    encoder_cache_bytes: int


@dataclass(frozen=True, slots=True)
class Handle:
    """`cancel()` ends the request's unfinished choices before the next step. It is safe at any time, on any thread."""

    cancel: Callable[[], None]


class Engine:
    def __init__(self, model: str, options: EngineOptions | None = None) -> None:
        self.options = options = options or EngineOptions()
        self.checkpoint = Checkpoint.open(model, revision=options.revision)
        self.tokenizer = Tokenizer.load(self.checkpoint)
        loaded, self._pool = compute.aside(partial(_load, self.checkpoint, options))
        self.max_context: int = loaded.max_context
        self.eos_ids = _eos_ids(self.checkpoint, self.tokenizer, loaded.vocab_size)
        self._limits = Limits(
            vocab_size=loaded.vocab_size,
            max_context=loaded.max_context,
            cache_tokens=self._pool.size * PAGE_TOKENS,
            has_tokenizer=self.tokenizer is not None,
            has_encoder=loaded.has_encoder,
        )
        self._embeddings = EncoderCache(parse_size("encoder_cache_size", options.encoder_cache_size))
        self._runner = Runner(loaded, Scheduler(self._pool, options.step_tokens, options.max_sequences))
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()
        self._door = threading.RLock()
        self._closed = False

    @property
    def model(self) -> Model:
        return self._runner.model

    @property
    def stats(self) -> Stats:
        roster, scheduler, pool = self._runner.roster, self._runner.scheduler, self._pool
        return Stats(
            forward_passes=self._runner.forward_passes,
            computed_tokens=scheduler.computed_tokens,
            generated_tokens=roster.generated_tokens,
            forced_tokens=roster.forced_tokens,
            encoded_items=self._embeddings.encoded,
            preemptions=scheduler.preemptions,
            requests=len(roster.jobs),
            sequences_running=len(scheduler.running),
            sequences_waiting=len(scheduler.waiting),
            pages=pool.size,
            pages_free=pool.available,
            pages_cached=pool.idle,
            pages_touched=pool.touched,
            encoder_cache_bytes=self._embeddings.size,
        )

    def submit(self, request: EngineRequest, on_output: Callable[[EngineOutput], None]) -> Handle:
        """Check a request, raising here if it is bad, and queue it.

        `on_output` runs on the compute thread and must be quick. Each of the `n` choices gets exactly one last output.
        """
        self._check_room()
        check_request(request, self._limits)
        job = Job(request, on_output, self._runner, self.tokenizer, self.eos_ids, self._limits)
        try:
            for item in request.media:
                job.pins.append(self._embeddings.hold(item))
            if request.grammar is not None:
                job.grammar = self._compile(request.grammar)
            with self._door:
                self._check_room()
                self._runner.roster.submit(job)
        except BaseException:
            job.release()
            raise
        return Handle(partial(self._runner.roster.cancel, job))

    def pin(self, key: str) -> Pin | None:
        """Keep a media item's embedding until `release()`. None when it is neither cached nor on its way.

        A submitted request holds its own pins, so the caller's may be released as soon as `submit` returns.
        """
        return self._embeddings.pin(key)

    def close(self) -> None:
        """End the requests in flight with an error, and free the weights and caches."""
        with self._door:
            self._closed = True
        compute.thread.finish(self._runner.close)
        self._embeddings.clear()
        with self._compiler_lock:
            compiler, self._compiler = self._compiler, None
        if compiler is not None:
            compiler.close()

    def _check_room(self) -> None:
        if self._closed or compute.thread.stopped:
            raise ServerError("the model is closed")
        if len(self._runner.roster.jobs) >= self.options.max_sequences + self.options.max_waiting:
            raise OverloadedError(f"too many requests are waiting (max_waiting is {self.options.max_waiting})")

    def _compile(self, grammar: Node) -> Future[Constraint]:
        with self._compiler_lock:
            self._check_room()
            if self._compiler is None:
                from treadle_engine.grammar.compiler import Compiler

                assert self.tokenizer is not None
                self._compiler = Compiler(self.tokenizer, self._limits.vocab_size, self.eos_ids)
            compiler = self._compiler
        return compiler.compile(grammar)


def _load(checkpoint: Checkpoint, options: EngineOptions) -> tuple[Model, PagePool]:
    from treadle_engine.model import Model

    model = Model(checkpoint, options)
    pages, idle_limit = plan_pages(options, model.page_bytes, model.max_context, str(model.backend.device))
    model.allocate(pages)
    return model, PagePool(pages, idle_limit)


def _eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None, vocab_size: int) -> tuple[int, ...]:
    """Every token that any of the checkpoint's files calls the end. They often disagree, and each is meant."""
    found: list[object] = []
    config = checkpoint.config
    for source in (checkpoint.json("generation_config.json"), config, config.get("text_config") or {}):
        named = source.get("eos_token_id")
        found += named if isinstance(named, list) else [named]
    if tokenizer is not None:
        for file in ("tokenizer_config.json", "special_tokens_map.json"):
            named = checkpoint.json(file).get("eos_token")
            text = named.get("content") if isinstance(named, dict) else named
            if isinstance(text, str):
                found.append(tokenizer.raw.token_to_id(text))
                break
    return tuple(dict.fromkeys(token for token in found if isinstance(token, int) and 0 <= token < vocab_size))
