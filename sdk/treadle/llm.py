"""`LLM`: the blocking face of a `Session`, whose flows hold all the logic."""

from collections.abc import Iterable
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from treadle.concurrency.flow import Stream, finish
from treadle.cores import pooling
from treadle.cores.pooling import EmbedOptions, Ranked, ScoreOptions, Text
from treadle.cores.speech import Segment, SpeechOptions, Transcript
from treadle.session import Session
from treadle.types.job import Core, Info
from treadle.types.options import (
    CallOptions,
    Decisions,
    ExtractCallOptions,
    ExtractManyOptions,
    Input,
    JsonSchema,
    LoadOptions,
    MapOptions,
    Pauses,
    PlainOptions,
    Progress,
    Prompt,
    RunOptions,
    Scores,
    Texts,
)
from treadle.types.reply import Reply
from treadle_types.errors import TreadleError
from treadle_types.events import Event

if TYPE_CHECKING:
    from treadle.extraction.record import Extraction
    from treadle.types.options import Rows

T = TypeVar("T")


class LLM:
    """A loaded model. It is thread-safe, and concurrent calls are batched."""

    def __init__(self, model: str | PathLike[str] | Core, **options: Unpack[LoadOptions]) -> None:
        self._session = Session(model, options, asynchronous=False)

    @property
    def info(self) -> Info:
        return self._session.info

    @overload
    def chat(self, input: Input, *, schema: JsonSchema = None, **options: Unpack[CallOptions]) -> Reply: ...
    @overload
    def chat(self, input: Input, *, schema: TypeForm[T], **options: Unpack[CallOptions]) -> Reply[T]: ...
    def chat(self, input: Input, *, schema: Any = None, retries: int = 1, **options: Any) -> Reply:
        """One reply. An answer that fails validation is asked for again, `retries` times."""
        return finish(self._session.chat(input, retries, schema=schema, **options))

    @overload
    def stream(
        self, input: Input, *, schema: JsonSchema = None, **options: Unpack[CallOptions]
    ) -> Stream[Event, Reply]: ...
    @overload
    def stream(
        self, input: Input, *, schema: TypeForm[T], **options: Unpack[CallOptions]
    ) -> Stream[Event, Reply[T]]: ...
    def stream(self, input: Input, *, schema: Any = None, retries: int = 1, **options: Any) -> Stream[Event, Reply]:
        """The reply's events, then `.reply`. A streamed answer is never retried: an invalid one ends in an error."""
        return Stream(self._session.stream(input, retries, schema=schema, **options))

    @overload
    def map(
        self, inputs: Iterable[Input], *, schema: JsonSchema = None, **options: Unpack[MapOptions]
    ) -> Stream[Reply | TreadleError, None]: ...
    @overload
    def map(
        self, inputs: Iterable[Input], *, schema: TypeForm[T], **options: Unpack[MapOptions]
    ) -> Stream[Reply[T] | TreadleError, None]: ...
    def map(
        self,
        inputs: Iterable[Input],
        *,
        schema: Any = None,
        retries: int = 1,
        checkpoint: str | PathLike[str] | None = None,
        progress: Progress = None,
        concurrency: int = 32,
        **options: Any,
    ) -> Stream[Reply | TreadleError, None]:
        """For each input, lazily and in order, a good reply or the error that it met."""
        return Stream(self._session.map(inputs, retries, checkpoint, progress, concurrency, schema=schema, **options))

    @overload
    def extract(
        self, input: Input, *, schema: dict[str, Any], **options: Unpack[ExtractCallOptions]
    ) -> "Extraction[Any]": ...
    @overload
    def extract(
        self, input: Input, *, schema: TypeForm[T], **options: Unpack[ExtractCallOptions]
    ) -> "Extraction[T]": ...
    def extract(self, input: Input, *, schema: Any, **options: Any) -> "Extraction[Any]":
        """A record whose values are copied from the input, with their `sources` and the flags in `review`."""
        reply: Extraction[Any] = finish(self._session.extract(input, schema=schema, **options))
        return reply

    @overload
    def extract_many(
        self, inputs: Iterable[Input], *, schema: dict[str, Any], **options: Unpack[ExtractManyOptions]
    ) -> "Stream[Extraction[Any] | TreadleError, None]": ...
    @overload
    def extract_many(
        self, inputs: Iterable[Input], *, schema: TypeForm[T], **options: Unpack[ExtractManyOptions]
    ) -> "Stream[Extraction[T] | TreadleError, None]": ...
    def extract_many(
        self, inputs: Iterable[Input], *, schema: Any, **options: Any
    ) -> "Stream[Extraction[Any] | TreadleError, None]":
        """For each input, lazily and in order, its record or the error that it met."""
        return Stream(self._session.extract_many(inputs, schema=schema, **options))

    @overload
    def generate(self, prompt: Prompt, *, schema: JsonSchema = None, **options: Unpack[PlainOptions]) -> Reply: ...
    @overload
    def generate(self, prompt: Prompt, *, schema: TypeForm[T], **options: Unpack[PlainOptions]) -> Reply[T]: ...
    def generate(self, prompt: Prompt, *, schema: Any = None, prompt_logprobs: bool = False, **options: Any) -> Reply:
        """Continue text or token ids, with no chat template."""
        return finish(self._session.generate(prompt, schema=schema, prompt_logprobs=prompt_logprobs, **options))

    @overload
    def run(self, input: Input, *, schema: JsonSchema = None, **options: Unpack[RunOptions]) -> Reply: ...
    @overload
    def run(self, input: Input, *, schema: TypeForm[T], **options: Unpack[RunOptions]) -> Reply[T]: ...
    def run(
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
        """Run the model's tool calls and show it their results, until it answers or is paused."""
        plan = (retries, max_steps, pause_before, decisions)
        return finish(self._session.run(input, *plan, streamed=False, schema=schema, **options))

    @overload
    def run_stream(
        self, input: Input, *, schema: JsonSchema = None, **options: Unpack[RunOptions]
    ) -> Stream[Event, Reply]: ...
    @overload
    def run_stream(
        self, input: Input, *, schema: TypeForm[T], **options: Unpack[RunOptions]
    ) -> Stream[Event, Reply[T]]: ...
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
    ) -> Stream[Event, Reply]:
        """The events of every step of `run`, then `.reply`."""
        plan = (retries, max_steps, pause_before, decisions)
        return Stream(self._session.run(input, *plan, streamed=True, schema=schema, **options))

    def transcribe(self, audio: Any, *, timeout: float | None = None, **options: Unpack[SpeechOptions]) -> Transcript:
        """The words of a recording, with their times. `audio` is an `Audio`, or anything that one takes."""
        return finish(self._session.transcribe(audio, False, timeout, **options))

    def transcribe_stream(
        self, audio: Any, *, timeout: float | None = None, **options: Unpack[SpeechOptions]
    ) -> Stream[Segment, Transcript]:
        """Each segment as it is heard, then `.reply`. `audio` may also be an iterable of pieces of PCM."""
        return Stream(self._session.transcribe(audio, True, timeout, **options))

    @overload
    def embed(
        self,
        texts: Texts,
        *,
        per_token: Literal[False] = False,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> "Rows": ...
    @overload
    def embed(
        self, texts: Texts, *, per_token: Literal[True], timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> "list[Rows]": ...
    def embed(self, texts: Texts, **options: Any) -> Any:
        """A float32 row for each text or, with `per_token`, an array for each."""
        return finish(self._session.pool(pooling.embed, texts, **options))

    @overload
    def classify(  # type: ignore[overload-overlap]
        self, texts: str, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Scores: ...
    @overload
    def classify(
        self, texts: Iterable[Text], *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> list[Scores]: ...
    def classify(self, texts: Texts, **options: Any) -> Any:
        """A dict from label to score for each text."""
        return finish(self._session.pool(pooling.classify, texts, **options))

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> list[Ranked]:
        """The documents' indices and scores, best first."""
        return finish(self._session.pool(pooling.rerank, query, documents, top_n, timeout=timeout, **options))

    def sleep(self) -> None:
        """Wait for the calls under way, then free the model's memory until `wake()`."""
        self._session.set_asleep(True)

    def wake(self) -> None:
        self._session.set_asleep(False)

    def close(self) -> None:
        """Free the model's memory. Calls under way end in an error."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
