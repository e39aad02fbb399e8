"""The `Core` protocol, and the jobs and updates through which a core answers a request."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from treadle.concurrency.mailbox import Mailbox
from treadle_types.events import Event
from treadle_types.system.forks import OwningProcess

FinishReason = Literal["stop", "length", "tool_calls"]
ModelKind = Literal["chat", "speech", "pooling"]


@dataclass(frozen=True, slots=True)
class Info:
    """Facts about a loaded model."""

    backend: str
    device: str
    quantization: str | None
    fallback: bool  # whether transformers' own module runs the model
    model: str
    max_context: int
    format: str | None  # of reasoning and tool calls
    kind: ModelKind = "chat"
    thinks: bool | None = None  # False if the model cannot think, and True if it always does
    sees: bool = False  # whether the model takes pictures


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts of a reply."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0  # those prompt tokens that were not computed again
    reasoning_tokens: int = 0  # those completion tokens that were thinking

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token with its log-probability."""

    token: str
    logprob: float
    token_id: int
    token_bytes: bytes  # `token` cannot show a part of a character
    top: Sequence[Logprob] = ()  # the likeliest tokens at this place, best first


@dataclass(frozen=True, slots=True)
class End:
    """How a choice finished, and what is known only then."""

    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int = 0
    prompt_logprobs: Sequence[float] | None = None
    # For each token sampled under a grammar: where it starts and ends in the answer, and its probability.
    certainty: Sequence[tuple[int, int, float]] = ()
    enforced: bool = False  # whether a grammar held the answer to its very end
    stop: str | None = None  # the stop string that ended it
    notices: Sequence[str] = ()  # what the model was not shown of the media, such as a soundtrack
    reasoning_tokens: int = 0
    prompt_top: Sequence[Sequence[Logprob]] = ()  # the likeliest tokens at each place of `prompt_logprobs`


@dataclass(slots=True)
class Update:
    """What choice `index` has generated since its last update. The final update has an `end`."""

    index: int
    events: Sequence[Event] = ()
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Logprob] = ()
    end: End | None = None
    prompt_tokens: int = 0  # on a job's first update


class Core(Protocol):
    """A model that takes requests, in this process or in a server."""

    @property
    def info(self) -> Info: ...

    @property
    def identity(self) -> str:
        """Equal for two cores only if they give the same answers."""

    def submit(self, request: Any) -> Job:
        """Start a request of the model's kind, from any thread, without blocking. Failures come out of the job."""

    def close(self) -> None: ...


CoreOpener = Callable[..., Core]  # takes a model's name and the keywords of `LLM`, as `open_core` does


class Observer(Protocol):
    """Watches a job, for metrics. It is called on the thread that reads the job."""

    def on_updates(self, updates: Sequence[Any]) -> None: ...
    def on_end(self, error: BaseException | None, finished: bool) -> None: ...


class Job(Mailbox[Any]):
    """A request under way. Its first update is empty, and means that the request was accepted.

    The producer only appends. Its items become updates through `translate`, in the reader's thread, so parsing
    never delays the model.
    """

    def __init__(self) -> None:
        super().__init__()
        self.translate: Callable[[list[Any]], list[Update]] = list
        self.cancelled = False
        self.observer: Observer | None = None
        self.times: list[float] = []  # when each item came
        self._on_cancel: Callable[[], None] | None = None
        self._process = OwningProcess()

    def put(self, item: Any, last: bool = False, timed: bool = True) -> None:
        """Add an item. `timed` records its arrival in `times`."""
        if timed:
            self.times.append(time.perf_counter())
        super().put(item, last)

    def take(self) -> list[Update]:
        """The updates that have arrived, without blocking. Raises the job's error."""
        items = self.drain()
        updates = self.translate(items)
        if self.observer:
            self.observer.on_updates(updates)
        return updates

    def on_cancel(self, stop: Callable[[], None]) -> None:
        """Set the function that stops the work. It runs at once if the job is already cancelled."""
        with self._lock:
            if not self.cancelled:
                self._on_cancel = stop
                return
        stop()

    def cancel(self) -> None:
        """Stop any remaining work. The reader must do this even for a finished job, as leaving a `with` block does."""
        if not self._process.is_current:  # a forked child shares its parent's connections, and must not cut them
            return
        with self._lock:
            self.cancelled = True
            stop, self._on_cancel, self._wake = self._on_cancel, None, None
            observer, self.observer = self.observer, None
            error, finished = self._error, self._finished
        if stop:
            stop()
        if observer:
            observer.on_end(error, finished)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
