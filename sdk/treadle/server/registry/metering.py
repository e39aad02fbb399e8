"""Wraps a shared model for one client, and records its metrics."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from treadle.cores.pooling import Pooled
from treadle.cores.reading.media_text import ReadRequest
from treadle.reading.jobs import submit_read
from treadle.server.registry.metrics import ModelMetrics
from treadle.server.settings import ServerSettings
from treadle.structured.instructions import with_format_instructions
from treadle.types.job import End, Info, Job, Update
from treadle.types.request import Request
from treadle_types.errors import OverloadedError, RequestError, SchemaError


class ServedCore:
    """Gives each request the client's cache scope and priority, and measures it."""

    def __init__(self, local: Any, metrics: ModelMetrics, settings: ServerSettings, owner: str, priority: int) -> None:
        self.local = local  # the model's own core, for what `Core` does not offer; it must be given no request
        self.info: Info = local.info
        self.name = metrics.name  # the name that clients give as `model`
        self.metrics, self._settings, self._owner, self._priority = metrics, settings, owner, priority
        self.prompt_tokens_used = self.completion_tokens_used = 0

    @property
    def identity(self) -> str:
        return str(self.local.identity)

    def submit(self, request: Any) -> Job:
        request = self._with_cache_scope(request)
        if self._priority and getattr(request, "priority", None) == 0:
            request = replace(request, priority=self._priority)
        if isinstance(request, Request) and (adapter := request.sampling.get("adapter")) is not None:
            if (source := self._settings.adapters.get(adapter)) is None:  # the core would read any folder
                refused = Job()
                refused.fail(RequestError(f"no adapter {adapter!r:.100}; the server lists them with --adapter"))
                return refused
            request = replace(request, sampling={**request.sampling, "adapter": source})
        started = time.perf_counter()
        job: Job = self.local.submit(request)
        job.observer = _Meter(self, request, job.times, started)
        return job

    def submit_read(self, request: ReadRequest) -> Job:
        """Submit a file to be read. It uses no tokens, so only the route's own metrics count it."""
        return submit_read(self.local, self._with_cache_scope(request))

    def prompt_tokens(self, request: Request) -> Sequence[int]:
        """Render and tokenize a request, even one longer than the context. This blocks."""
        tokens: Sequence[int] = self.local.prompt_tokens(self._with_cache_scope(with_format_instructions(request)))
        return tokens

    def for_helper(self, helper: Any) -> "ServedCore":
        """Wrap another core that the model holds, such as its transcriber, for the same client."""
        return ServedCore(helper, self.metrics, self._settings, self._owner, self._priority)

    def close(self) -> None:
        """The model is shared, and stays open."""

    def _with_cache_scope(self, request: Any) -> Any:
        if not (self._owner and hasattr(request, "cache_scope")):
            return request
        return replace(request, cache_scope=f"{self._owner} {request.cache_scope}")


class _Meter:
    """Records a job's metrics from its timestamps. It runs in the job's reader, and not on the model's thread."""

    def __init__(self, core: ServedCore, request: Any, times: list[float], started: float) -> None:
        self._core, self._metrics, self._times, self._started = core, core.metrics, times, started
        self._chat = request if isinstance(request, Request) else None
        self._seen = 1  # the first item only says that the request was accepted
        self._ends: list[End] = []
        self._open_calls: set[str] = set()

    def on_updates(self, updates: Sequence[Any]) -> None:
        if self._chat is None:
            self._count_prompt(sum(sum(item.tokens) for item in updates if isinstance(item, Pooled)))
            return
        self._observe_latencies(self._chat)
        update: Update
        tokens = 0
        for update in updates:
            tokens += len(update.token_ids)
            for event in update.events if self._chat.tools else ():
                if event.type == "tool_call_delta":
                    self._open_calls.add(event.id)
                elif event.type == "tool_call":
                    self._open_calls.discard(event.call.id)
            if update.end:
                self._ends.append(update.end)
        self._core.completion_tokens_used += tokens
        self._metrics.completion_tokens.inc(tokens)

    def on_end(self, error: BaseException | None, finished: bool) -> None:
        metrics = self._metrics
        if error:
            outcome = "overloaded" if isinstance(error, OverloadedError) else "error"
        elif not finished:
            outcome = "cancelled"
        else:
            outcome = self._ends[0].finish_reason if self._ends else "stop"
            metrics.duration.observe(self._times[-1] - self._started)
        metrics.count("requests", outcome)
        if isinstance(error, SchemaError):
            metrics.count("grammar", "refused")
        if self._chat and self._ends:
            self._count_answer(self._chat)

    def _observe_latencies(self, request: Request) -> None:
        times = self._times[self._seen - 1 :]
        if self._seen == 1 and len(times) > 1:
            self._metrics.first_token.observe(times[1] - self._started)
        if request.sampling.get("n", 1) == 1:  # the items of several choices are interleaved
            for before, after in pairwise(times[self._seen == 1 :]):
                self._metrics.between_tokens.observe(after - before)
        self._seen += max(len(times) - 1, 0)

    def _count_prompt(self, tokens: int) -> None:
        self._core.prompt_tokens_used += tokens
        self._metrics.prompt_tokens.inc(tokens)

    def _count_answer(self, request: Request) -> None:
        metrics, first = self._metrics, self._ends[0]
        self._count_prompt(first.prompt_tokens)
        metrics.cached_tokens.inc(first.cached_tokens)
        for end in self._ends:
            called = end.finish_reason == "tool_calls"
            if request.tools:
                metrics.count("parser", "unfinished_call" if self._open_calls else "tool_calls" if called else "text")
            if request.shape or called:
                metrics.count("grammar", "cut_off" if end.finish_reason == "length" else "completed")
