"""`LLM` and `AsyncLLM`: two thin faces of one `Session`, whose flows hold all the logic."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

from typing_extensions import TypeVar

from treadle.core.flow import AsyncStream, Stream, finish, finish_async
from treadle.core.job import Core, Info
from treadle.options import ChatOptions, GenerateOptions, Input, LoadOptions
from treadle.reply import Reply
from treadle.session import Session
from treadle_types.errors import TreadleError
from treadle_types.events import Event

T = TypeVar("T", default=Any)

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    Schema: TypeAlias = TypeForm[T] | Mapping[str, Any] | None

Decisions: TypeAlias = Mapping[str, bool | str] | None
Pauses: TypeAlias = Collection[str | Callable[..., Any]] | None
Progress: TypeAlias = bool | Callable[[int, int | None], object] | None


class LLM:
    """A loaded model. It is thread-safe, and concurrent calls are batched."""

    def __init__(self, model: str | PathLike[str] | Core, **options: Unpack[LoadOptions]) -> None:
        self._session = Session(model, options, asynchronous=False)

    @property
    def info(self) -> Info:
        return self._session.info

    def chat(
        self, input: Input, *, schema: Schema[T] = None, retries: int = 1, **options: Unpack[ChatOptions]
    ) -> Reply[T]:
        """One reply. An answer that fails validation is asked for again, `retries` times."""
        return finish(self._session.chat(input, retries, schema=schema, **options))

    def stream(
        self, input: Input, *, schema: Schema[T] = None, retries: int = 1, **options: Unpack[ChatOptions]
    ) -> Stream[Event, Reply[T]]:
        """The reply's events, then `.reply`. A streamed answer is never retried: an invalid one ends in an error."""
        return Stream(self._session.stream(input, retries, schema=schema, **options))

    def map(
        self,
        inputs: Iterable[Input],
        *,
        schema: Schema[T] = None,
        retries: int = 1,
        checkpoint: str | PathLike[str] | None = None,
        progress: Progress = None,
        concurrency: int = 32,
        **options: Unpack[ChatOptions],
    ) -> Stream[Reply[T] | TreadleError, None]:
        """For each input, lazily and in order, a good reply or the error that it met."""
        return Stream(self._session.map(inputs, retries, checkpoint, progress, concurrency, schema=schema, **options))

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        schema: Schema[T] = None,
        prompt_logprobs: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Reply[T]:
        """Continue text or token ids, with no chat template."""
        return finish(self._session.generate(prompt, schema=schema, prompt_logprobs=prompt_logprobs, **options))

    def run(
        self,
        input: Input,
        *,
        schema: Schema[T] = None,
        retries: int = 1,
        max_steps: int = 10,
        pause_before: Pauses = None,
        decisions: Decisions = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[T]:
        """Run the model's tool calls and show it their results, until it answers or is paused."""
        plan = (retries, max_steps, pause_before, decisions)
        return finish(self._session.run(input, *plan, streamed=False, schema=schema, **options))

    def run_stream(
        self,
        input: Input,
        *,
        schema: Schema[T] = None,
        retries: int = 1,
        max_steps: int = 10,
        pause_before: Pauses = None,
        decisions: Decisions = None,
        **options: Unpack[ChatOptions],
    ) -> Stream[Event, Reply[T]]:
        """The events of every step of `run`, then `.reply`."""
        plan = (retries, max_steps, pause_before, decisions)
        return Stream(self._session.run(input, *plan, streamed=True, schema=schema, **options))

    def close(self) -> None:
        """Free the model's memory. Calls under way end in an error."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncLLM:
    """`LLM` for asyncio. The model loads on another thread; `async with`, or the first call, waits for it."""

    def __init__(self, model: str | PathLike[str] | Core, **options: Unpack[LoadOptions]) -> None:
        self._session = Session(model, options, asynchronous=True)

    @property
    def info(self) -> Info:
        """Blocks if the model is still loading."""
        return self._session.info

    async def chat(
        self, input: Input, *, schema: Schema[T] = None, retries: int = 1, **options: Unpack[ChatOptions]
    ) -> Reply[T]:
        return await finish_async(self._session.chat(input, retries, schema=schema, **options))

    def stream(
        self, input: Input, *, schema: Schema[T] = None, retries: int = 1, **options: Unpack[ChatOptions]
    ) -> AsyncStream[Event, Reply[T]]:
        return AsyncStream(self._session.stream(input, retries, schema=schema, **options))

    def map(
        self,
        inputs: Iterable[Input] | AsyncIterable[Input],
        *,
        schema: Schema[T] = None,
        retries: int = 1,
        checkpoint: str | PathLike[str] | None = None,
        progress: Progress = None,
        concurrency: int = 32,
        **options: Unpack[ChatOptions],
    ) -> AsyncStream[Reply[T] | TreadleError, None]:
        flow = self._session.map(inputs, retries, checkpoint, progress, concurrency, schema=schema, **options)
        return AsyncStream(flow)

    async def generate(
        self,
        prompt: str | Sequence[int],
        *,
        schema: Schema[T] = None,
        prompt_logprobs: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Reply[T]:
        flow = self._session.generate(prompt, schema=schema, prompt_logprobs=prompt_logprobs, **options)
        return await finish_async(flow)

    async def run(
        self,
        input: Input,
        *,
        schema: Schema[T] = None,
        retries: int = 1,
        max_steps: int = 10,
        pause_before: Pauses = None,
        decisions: Decisions = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[T]:
        plan = (retries, max_steps, pause_before, decisions)
        return await finish_async(self._session.run(input, *plan, streamed=False, schema=schema, **options))

    def run_stream(
        self,
        input: Input,
        *,
        schema: Schema[T] = None,
        retries: int = 1,
        max_steps: int = 10,
        pause_before: Pauses = None,
        decisions: Decisions = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncStream[Event, Reply[T]]:
        plan = (retries, max_steps, pause_before, decisions)
        return AsyncStream(self._session.run(input, *plan, streamed=True, schema=schema, **options))

    async def close(self) -> None:
        await asyncio.to_thread(self._session.close)

    async def __aenter__(self) -> Self:
        await finish_async(self._session.core())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
