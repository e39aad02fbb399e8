"""`AsyncLLM`: the asyncio API. It runs the same `Session` flows as `LLM`."""

import asyncio
from collections.abc import Iterable
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from treadle.concurrency.flow import AsyncStream, finish_async
from treadle.cores import pooling
from treadle.cores.pooling import Ranked, TextSpan
from treadle.cores.speech import Segment, SpeechOptions, Transcript
from treadle.session import Session
from treadle.types.job import Core, Info
from treadle.types.options import (
    AsyncInputs,
    CallOptions,
    ClassifyOptions,
    CompletionOptions,
    Decisions,
    Each,
    EmbedOptions,
    ExtractCallOptions,
    ExtractManyOptions,
    Input,
    JsonSchema,
    LoadOptions,
    MapOptions,
    Pauses,
    Progress,
    Prompt,
    RunOptions,
    ScoreOptions,
    Scores,
    Text,
    Texts,
)
from treadle.types.reply import Reply
from treadle_types.errors import TreadleError
from treadle_types.events import Event

if TYPE_CHECKING:
    from treadle.extraction.record import Extraction
    from treadle.types.options import Rows

T = TypeVar("T")


class AsyncLLM:
    """`LLM` for asyncio.

    The model loads on another thread. `async with`, or the first call, waits for that and raises any error of the load.
    Cancelling a task cancels its request.

    Args:
        model: A hub name, a folder, or a `treadle.testing.Scripted`.
        **options: As for `LLM`.

    Raises:
        TypeError: A keyword is unknown.
        RequestError: `api_key` is given without `base_url`.
    """

    def __init__(self, model: str | PathLike[str] | Core, **options: Unpack[LoadOptions]) -> None:
        self._session = Session(model, options, asynchronous=True)

    @property
    def info(self) -> Info:
        """As `LLM.info`. It blocks if the model is still loading."""
        return self._session.info

    @overload
    async def chat(self, input: Input, *, schema: JsonSchema = None, **options: Unpack[CallOptions]) -> Reply: ...
    @overload
    async def chat(self, input: Input, *, schema: TypeForm[T], **options: Unpack[CallOptions]) -> Reply[T]: ...
    async def chat(self, input: Input, *, schema: Any = None, retries: int = 1, **options: Any) -> Reply:
        """As `LLM.chat`, awaited."""
        return await finish_async(self._session.chat(input, retries, schema=schema, **options))

    @overload
    def stream(
        self, input: Input, *, schema: JsonSchema = None, **options: Unpack[CallOptions]
    ) -> AsyncStream[Event, Reply]: ...
    @overload
    def stream(
        self, input: Input, *, schema: TypeForm[T], **options: Unpack[CallOptions]
    ) -> AsyncStream[Event, Reply[T]]: ...
    def stream(
        self, input: Input, *, schema: Any = None, retries: int = 1, **options: Any
    ) -> AsyncStream[Event, Reply]:
        """As `LLM.stream`, for `async for`. Read `.reply` after the stream has ended."""
        return AsyncStream(self._session.stream(input, retries, schema=schema, **options))

    @overload
    def map(
        self, inputs: AsyncInputs, *, schema: JsonSchema = None, **options: Unpack[MapOptions]
    ) -> AsyncStream[Reply | TreadleError, None]: ...
    @overload
    def map(
        self, inputs: AsyncInputs, *, schema: TypeForm[T], **options: Unpack[MapOptions]
    ) -> AsyncStream[Reply[T] | TreadleError, None]: ...
    def map(
        self,
        inputs: AsyncInputs,
        *,
        schema: Any = None,
        retries: int = 1,
        checkpoint: str | PathLike[str] | None = None,
        progress: Progress = None,
        concurrency: int = 32,
        **options: Any,
    ) -> AsyncStream[Reply | TreadleError, None]:
        """As `LLM.map`, for `async for`. `inputs` may also be an async iterable."""
        flow = self._session.map(inputs, retries, checkpoint, progress, concurrency, schema=schema, **options)
        return AsyncStream(flow)

    @overload
    async def extract(
        self, input: Input, *, schema: dict[str, Any], **options: Unpack[ExtractCallOptions]
    ) -> "Extraction[Any]": ...
    @overload
    async def extract(
        self, input: Input, *, schema: TypeForm[T], **options: Unpack[ExtractCallOptions]
    ) -> "Extraction[T]": ...
    async def extract(self, input: Input, *, schema: Any, **options: Any) -> "Extraction[Any]":
        """As `LLM.extract`, awaited."""
        return await finish_async(self._session.extract(input, schema=schema, **options))

    @overload
    async def extract_each(
        self, input: Input, *, schema: dict[str, Any], each: Each = "document", **options: Unpack[ExtractCallOptions]
    ) -> "list[Extraction[Any]]": ...
    @overload
    async def extract_each(
        self, input: Input, *, schema: TypeForm[T], each: Each = "document", **options: Unpack[ExtractCallOptions]
    ) -> "list[Extraction[T]]": ...
    async def extract_each(
        self, input: Input, *, schema: Any, each: Each = "document", **options: Any
    ) -> "list[Extraction[Any]]":
        """As `LLM.extract_each`, awaited."""
        return (await finish_async(self._session.extract_each(input, schema=schema, each=each, **options))).records

    @overload
    def extract_many(
        self, inputs: AsyncInputs, *, schema: dict[str, Any], **options: Unpack[ExtractManyOptions]
    ) -> "AsyncStream[Extraction[Any] | TreadleError, None]": ...
    @overload
    def extract_many(
        self, inputs: AsyncInputs, *, schema: TypeForm[T], **options: Unpack[ExtractManyOptions]
    ) -> "AsyncStream[Extraction[T] | TreadleError, None]": ...
    def extract_many(
        self, inputs: AsyncInputs, *, schema: Any, **options: Any
    ) -> "AsyncStream[Extraction[Any] | TreadleError, None]":
        """As `LLM.extract_many`, for `async for`. `inputs` may also be an async iterable."""
        return AsyncStream(self._session.extract_many(inputs, schema=schema, **options))

    @overload
    async def generate(
        self, prompt: Prompt, *, schema: JsonSchema = None, **options: Unpack[CompletionOptions]
    ) -> Reply: ...
    @overload
    async def generate(
        self, prompt: Prompt, *, schema: TypeForm[T], **options: Unpack[CompletionOptions]
    ) -> Reply[T]: ...
    async def generate(
        self, prompt: Prompt, *, schema: Any = None, prompt_logprobs: bool = False, **options: Any
    ) -> Reply:
        """As `LLM.generate`, awaited."""
        flow = self._session.generate(prompt, schema=schema, prompt_logprobs=prompt_logprobs, **options)
        return await finish_async(flow)

    @overload
    async def run(self, input: Input, *, schema: JsonSchema = None, **options: Unpack[RunOptions]) -> Reply: ...
    @overload
    async def run(self, input: Input, *, schema: TypeForm[T], **options: Unpack[RunOptions]) -> Reply[T]: ...
    async def run(
        self,
        input: Input,
        *,
        schema: Any = None,
        retries: int = 1,
        max_steps: int = 10,
        pause_before: Pauses = None,
        decisions: Decisions = None,
        **options: Any,
    ) -> Reply:
        """As `LLM.run`, awaited. Async tools run on the caller's event loop."""
        plan = (retries, max_steps, pause_before, decisions)
        return await finish_async(self._session.run(input, *plan, streamed=False, schema=schema, **options))

    @overload
    def run_stream(
        self, input: Input, *, schema: JsonSchema = None, **options: Unpack[RunOptions]
    ) -> AsyncStream[Event, Reply]: ...
    @overload
    def run_stream(
        self, input: Input, *, schema: TypeForm[T], **options: Unpack[RunOptions]
    ) -> AsyncStream[Event, Reply[T]]: ...
    def run_stream(
        self,
        input: Input,
        *,
        schema: Any = None,
        retries: int = 1,
        max_steps: int = 10,
        pause_before: Pauses = None,
        decisions: Decisions = None,
        **options: Any,
    ) -> AsyncStream[Event, Reply]:
        """As `LLM.run_stream`, for `async for`. Read `.reply` after the stream has ended."""
        plan = (retries, max_steps, pause_before, decisions)
        return AsyncStream(self._session.run(input, *plan, streamed=True, schema=schema, **options))

    async def transcribe(
        self, audio: Any, *, timeout: float | None = None, **options: Unpack[SpeechOptions]
    ) -> Transcript:
        """As `LLM.transcribe`, awaited."""
        return await finish_async(self._session.transcribe(audio, False, timeout, **options))

    def transcribe_stream(
        self, audio: Any, *, timeout: float | None = None, **options: Unpack[SpeechOptions]
    ) -> AsyncStream[Segment, Transcript]:
        """As `LLM.transcribe_stream`, for `async for`. `audio` may also be an async iterator."""
        return AsyncStream(self._session.transcribe(audio, True, timeout, **options))

    @overload
    async def embed(
        self, texts: Texts, *, per_token: Literal[False] = False, **options: Unpack[EmbedOptions]
    ) -> "Rows": ...
    @overload
    async def embed(
        self, texts: Texts, *, per_token: Literal[True], **options: Unpack[EmbedOptions]
    ) -> "list[Rows]": ...
    async def embed(self, texts: Texts, **options: Any) -> Any:
        """As `LLM.embed`, awaited."""
        return await finish_async(self._session.pool(pooling.embed, texts, **options))

    @overload
    async def classify(self, texts: str, **options: Unpack[ClassifyOptions]) -> Scores: ...  # type: ignore[overload-overlap]
    @overload
    async def classify(self, texts: Iterable[Text], **options: Unpack[ClassifyOptions]) -> list[Scores]: ...
    @overload
    async def classify(  # type: ignore[overload-overlap]
        self, texts: str, *, per_token: Literal[True], **options: Unpack[ClassifyOptions]
    ) -> list[TextSpan]: ...
    @overload
    async def classify(
        self, texts: Iterable[str], *, per_token: Literal[True], **options: Unpack[ClassifyOptions]
    ) -> list[list[TextSpan]]: ...
    @overload
    async def classify(self, texts: str, *, step_marker: str, **options: Unpack[ClassifyOptions]) -> list[Scores]: ...  # type: ignore[overload-overlap]
    @overload
    async def classify(
        self, texts: Iterable[Text], *, step_marker: str, **options: Unpack[ClassifyOptions]
    ) -> list[list[Scores]]: ...
    async def classify(self, texts: Texts, **options: Any) -> Any:
        """As `LLM.classify`, awaited."""
        return await finish_async(self._session.pool(pooling.classify, texts, **options))

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> list[Ranked]:
        """As `LLM.rerank`, awaited."""
        return await finish_async(
            self._session.pool(pooling.rerank, query, documents, top_n, timeout=timeout, **options)
        )

    async def sleep(self) -> None:
        """As `LLM.sleep`, awaited."""
        await asyncio.to_thread(self._session.set_asleep, True)

    async def wake(self) -> None:
        """As `LLM.wake`, awaited."""
        await asyncio.to_thread(self._session.set_asleep, False)

    async def close(self) -> None:
        """As `LLM.close`, awaited."""
        await asyncio.to_thread(self._session.close)

    async def __aenter__(self) -> Self:
        await finish_async(self._session.core())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
