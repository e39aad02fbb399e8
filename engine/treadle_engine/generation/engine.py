"""The generation engine's entry point: it checks requests on the caller's thread, and queues them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

from treadle_engine import plugins
from treadle_engine.generation.encoder_decoder.requests import EncoderDecoderState, checked_request
from treadle_engine.generation.loading import load, with_platform_defaults
from treadle_engine.generation.media.encoder_cache import EncoderCache, EncoderCachePin
from treadle_engine.generation.request_state import RequestState
from treadle_engine.generation.runner import ModelRunner
from treadle_engine.generation.stats import Stats, Totals
from treadle_engine.generation.tokens.generation_config import find_eos_ids, suppressed_tokens
from treadle_engine.generation.validation import check_request
from treadle_engine.options import EngineOptions
from treadle_engine.request import EngineOutput, EngineRequest
from treadle_engine.runtime import compute
from treadle_engine.runtime.device_check import checked_options
from treadle_engine.runtime.engine import BaseEngine
from treadle_engine.tokenizer import Tokenizer
from treadle_types.errors import RequestError, ServerError
from treadle_types.grammar import Node
from treadle_types.load_options import parse_size

if TYPE_CHECKING:
    from treadle_engine.grammar.compiler import GrammarCompiler
    from treadle_engine.grammar.constraint import Constraint
    from treadle_engine.models.model import Model

DRAIN_POLL_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class RequestHandle:
    """`cancel()` ends the request's unfinished choices before the next step. It is safe at any time, on any thread."""

    cancel: Callable[[], None]


class Engine(BaseEngine):
    """The engine for models that generate tokens. It can also sleep, and reloads a model that has broken."""

    def __init__(self, model: str, options: EngineOptions | None = None) -> None:
        super().__init__(model, options := options or EngineOptions())
        self.options = with_platform_defaults(checked_options(self.checkpoint, options, generates=True))
        self.tokenizer = Tokenizer.load(self.checkpoint, options.trust_remote_code)
        self._embedding_budget = parse_size("encoder_cache_size", options.encoder_cache_size)
        self._embeddings = EncoderCache(self._embedding_budget)
        self._totals = Totals()
        self._earlier_preemptions = 0
        self._load()
        self.is_encoder_decoder = bool(self._limits.decoder_start)
        self._suppressed = suppressed_tokens(self.checkpoint, self._limits.vocab_size, self.is_encoder_decoder)
        self.max_context = self._limits.max_context
        self.eos_ids = find_eos_ids(self.checkpoint, self.tokenizer, self._limits.vocab_size)
        self.asleep = False
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()
        self._admission_lock = threading.RLock()  # so that `sleep` misses no request
        self._sleep_lock = threading.Lock()  # held while the model is unloaded or loaded again

    @property
    def model(self) -> Model:
        return self._runner.model

    @property
    def stats(self) -> Stats:
        scheduler = self._runner.scheduler
        pool, windows, states = scheduler.cache.pool, scheduler.cache.windows, scheduler.cache.states
        return Stats(
            **asdict(self._totals),
            encoded_items=self._embeddings.encoded,
            reused_items=self._embeddings.reused,
            preemptions=self._earlier_preemptions + scheduler.preemptions,
            requests=len(self._runner.tracker.requests),
            sequences_running=len(scheduler.running),
            sequences_waiting=len(scheduler.waiting),
            pages=pool.size,
            pages_free=pool.available,
            pages_cached=0 if self.asleep else pool.idle,
            window_pages_held=windows.pool.size - windows.pool.available if windows else 0,
            slots_held=states.pool.size - states.pool.available if states else 0,
            encoder_cache_bytes=self._embeddings.size,
        )

    @property
    def memory_bytes(self) -> int:
        """The weights, and as much of the caches as has been written."""
        return self._runner.memory_bytes + self._embeddings.size

    @property
    def expert_tokens(self) -> list[tuple[int, int, int, int]]:
        """(rank, layer, expert on that rank, tokens routed to it since loading) for each expert."""
        with suppress(ServerError):  # closed or asleep
            return [] if self.fallback else self._runner.expert_tokens
        return []

    def submit(self, request: EngineRequest, on_output: Callable[[EngineOutput], None]) -> RequestHandle:
        """Check a request, raising here if it is bad, and queue it.

        `on_output` runs on the compute thread and must be quick. Each of the `n` choices gets exactly one last output.
        """
        self.process.check()
        self._recover()
        self.check_open()
        runner = self._runner
        if self.is_encoder_decoder:
            request = checked_request(request, self._limits, self.tokenizer)
        else:
            check_request(request, self._limits)
        adapter = self._adapter(request.adapter)
        state = (EncoderDecoderState if self.is_encoder_decoder else RequestState)(
            request, on_output, runner, self.tokenizer, self.eos_ids, self._limits, adapter, self._suppressed
        )
        try:
            state.media.hold(self._embeddings, runner.model.backend.device)
            if request.grammar is not None:
                state.grammar = self._compile(request.grammar)
            with self._admission_lock:
                self.check_open()
                if runner is not self._runner:
                    raise ServerError("the model slept while the request was being prepared")
                runner.tracker.submit(state)
        except BaseException:
            state.release()
            raise
        return RequestHandle(partial(runner.tracker.cancel, state))

    def pin(self, key: str) -> EncoderCachePin | None:
        """Keep a media item's embedding until `release()`. Returns None if it is neither cached nor being encoded.

        A submitted request holds its own pins, so the caller's may be released as soon as `submit` returns.
        """
        return self._embeddings.pin(key)

    def sleep(self) -> None:
        """Let the requests in flight finish, and free the weights and caches. New ones are refused until `wake`."""
        self.process.check()
        with self._sleep_lock:
            with self._admission_lock:
                self.asleep = True
            while self._runner.tracker.requests:
                time.sleep(DRAIN_POLL_SECONDS)
            self._unload()

    def wake(self) -> None:
        """Load the weights again. If that fails, or the checkpoint has changed, the engine stays asleep."""
        self.process.check()
        with self._sleep_lock:
            if self.asleep and not self._closed:
                self._reload()
                self._embeddings.resize(self._embedding_budget)
                self.asleep = False
            if self._closed:  # possibly during the load
                self._unload()
                raise ServerError("the model is closed")

    def check_open(self) -> None:
        super().check_open()
        if self.asleep:
            raise ServerError("the model is asleep; wake it first")

    def _load(self) -> None:
        loaded = self._load_weights(partial(load, self.checkpoint, self.tokenizer, self.options))
        self.backend_name, self.device = loaded.model.backend.name, str(loaded.model.backend.device)
        self.quantization = loaded.model.quantization
        self.fallback, self._limits = loaded.fallback, loaded.limits
        self._runner = ModelRunner(loaded, self._embeddings, self._totals)

    def _reload(self) -> None:
        old_scheduler = self._runner.scheduler
        self._load()
        self._earlier_preemptions += old_scheduler.preemptions

    def _is_broken(self) -> bool:
        ranks = self._runner.ranks
        return bool(self._runner.tracker.closed or (ranks and ranks.lost)) and not (self.asleep or self._closed)

    def _recover(self) -> None:
        """Reload the model if a rank died or the runner broke. The old runner fails its own requests."""
        if not self._is_broken():
            return
        with self._sleep_lock:
            if self._is_broken():
                self._reload()
                if self._closed:  # during the load
                    self._unload()

    def _unload(self) -> None:
        self._embeddings.resize(0)
        compute.compute_thread.finish(self._runner.close)
        with self._compiler_lock:
            compiler, self._compiler = self._compiler, None
        if compiler is not None:
            compiler.close()

    def _adapter(self, name: str | None) -> int:
        if name is None:
            return 0
        if self.fallback:
            raise RequestError(f"adapter does not apply to {self.checkpoint.name}, which runs through transformers")
        return self.model.adapter(plugins.resolve_adapter(name))

    def _compile(self, grammar: Node) -> Future[Constraint]:
        with self._compiler_lock:
            self.check_open()
            if self._compiler is None:
                from treadle_engine.grammar.compiler import GrammarCompiler

                assert self.tokenizer is not None
                self._compiler = GrammarCompiler(self.tokenizer, self._limits.vocab_size, self.eos_ids)
            compiler = self._compiler
        return compiler.compile(grammar)
