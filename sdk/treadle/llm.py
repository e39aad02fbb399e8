"""`LLM`: the blocking API. Each method runs a flow of `Session`, which holds the logic."""

from collections.abc import Iterable
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from treadle.concurrency.flow import Stream, finish
from treadle.cores import pooling
from treadle.cores.pooling import Ranked, TextSpan
from treadle.cores.speech import Segment, SpeechOptions, Transcript
from treadle.session import Session
from treadle.types.job import Core, Info
from treadle.types.options import (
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


class LLM:
    """A loaded model.

    It is thread-safe, and concurrent calls are batched. Ctrl-C cancels the call under way. `close()`, or leaving a
    `with` block, frees its memory.

    Args:
        model: A hub name, a folder, or a `treadle.testing.Scripted`.
        **options: How to load it, such as `quantization` ("int8" or "int4"), `device`, `max_context`, `revision`,
            `media_policy`, `reader` and `transcriber`; or `base_url` and `api_key`, to use the model in a running
            server. docs/reference.md lists them all.

    Raises:
        TypeError: A keyword is unknown.
        RequestError: A keyword's value is malformed.
        ModelError: The model cannot be found or loaded as asked.
        ServerError: The server at `base_url` cannot be reached, or refuses the key.
    """

    def __init__(self, model: str | PathLike[str] | Core, **options: Unpack[LoadOptions]) -> None:
        self._session = Session(model, options, asynchronous=False)

    @property
    def info(self) -> Info:
        """Facts about the loaded model.

        Returns:
            An object with `model`, `kind` ("chat", "speech" or "pooling"), `backend`, `device`, `quantization`,
                `fallback`, `max_context`, `format` and `sees`.
        """
        return self._session.info

    @overload
    def chat(self, input: Input, *, schema: JsonSchema = None, **options: Unpack[CallOptions]) -> Reply: ...
    @overload
    def chat(self, input: Input, *, schema: TypeForm[T], **options: Unpack[CallOptions]) -> Reply[T]: ...
    def chat(self, input: Input, *, schema: Any = None, retries: int = 1, **options: Any) -> Reply:
        """Generate one reply.

        Args:
            input: A string, a list of parts (one user turn), or a list of OpenAI-style messages. A `str` is always
                text; a `Path` or a `Media` is a file.
            schema: A type that pydantic knows, or a JSON Schema. The answer is constrained to it, and `.parsed` is the
                validated value.
            retries: How many times to ask again, with the error shown, after an answer fails validation.
            **options: The keys of `Sampling`; `regex`, `choices`, `grammar` or `response_format` in place of `schema`;
                `tools`, `tool_choice` and `parallel_tool_calls`; `thinking` and `reasoning_effort`; `system`,
                `show_schema`, `chat_template_kwargs`, `mm_processor_kwargs` and `continue_final_message`; `priority`;
                and `timeout`, in seconds.

        Returns:
            The reply. If its answer is cut off or still invalid, `.error` says why and `.parsed` raises it. Tool calls
                are returned and not run.

        Raises:
            RequestError: An option or message is malformed or not supported.
            SchemaError: The schema or grammar is unusable.
            MediaError: A file cannot be read, or the model cannot take it.
            ContextLengthError: The prompt does not fit in the model's context.
            OutputError: The arguments of a strict tool are still invalid after `retries`.
            RequestTimeoutError: The call took longer than `timeout`.
            ServerError: The model is closed, asleep, overloaded or unreachable, or it failed.
        """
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
        """Generate one reply as a stream of events.

        Arguments are checked at once. The work starts, and its errors are raised, when the stream is read.

        Args:
            input: A string, a list of parts (one user turn), or a list of OpenAI-style messages. A `str` is always
                text; a `Path` or a `Media` is a file.
            schema: A type that pydantic knows, or a JSON Schema. The answer is constrained to it, and `.parsed` is the
                validated value.
            retries: Has no effect, since a streamed answer is never retried.
            **options: As for `chat`. `timeout` runs from the stream's first read to its end.

        Returns:
            An iterator of the first choice's events, whose `.reply` is the complete reply. Leaving its `with` block
                cancels the rest.

        Raises:
            RequestError: An option or message is malformed or not supported.
            SchemaError: The schema or grammar is unusable.
            MediaError: A file cannot be read, or the model cannot take it.
            ContextLengthError: The prompt does not fit in the model's context.
            OutputError: The answer is invalid.
            RequestTimeoutError: The call took longer than `timeout`.
            ServerError: The model is closed, asleep, overloaded or unreachable, or it failed.
        """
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
        """Generate a reply for each of many inputs, several at a time.

        Nothing runs until you iterate.

        Args:
            inputs: Any iterable of inputs, each as for `chat`.
            schema: A type that pydantic knows, or a JSON Schema. The answer is constrained to it, and `.parsed` is the
                validated value.
            retries: How many times to ask again, with the error shown, after an answer fails validation.
            checkpoint: A file that stores each success. A later call with the same model and options replays those and
                does the rest.
            progress: True for a bar on standard error, a function of `(done, total)`, or False for no status line.
            concurrency: How many inputs run at a time.
            **options: As for `chat`. `timeout` applies to each input.

        Returns:
            An iterator of results in the inputs' order. An input that fails, or whose answer is invalid or cut off
                under a schema, gives its `TreadleError` in place of a reply.

        Raises:
            RequestError: An option is not valid, or `inputs` is a single input.
            SchemaError: The schema or grammar is unusable.
        """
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
        """Extract a record whose values are copied from a document or a recording.

        Args:
            input: As for `LLM.chat`: a `Path` or a `Media` is a file, and a `str` is the document's own text.
            schema: A type that pydantic knows, or a JSON Schema. The model sees each field's name and description.
            **options: `prompt` (what the model should know beside the descriptions), `locale` (such as "de-DE"),
                `examples` (pairs of an input and its answer, or a labels file), and, as for `LLM.chat`, `timeout`,
                `max_tokens`, `thinking` (off by default), `temperature`, `seed`, `adapter`, `priority`,
                `chat_template_kwargs` and `mm_processor_kwargs`.

        Returns:
            The record, with each value's `sources`, and in `review` the reasons for a person to check it.

        Raises:
            RequestError: An option or message is malformed or not supported.
            SchemaError: The schema or grammar is unusable.
            MediaError: A file cannot be read, or the model cannot take it.
            ModelError: The model is not a chat model, or the reader cannot be loaded.
            ContextLengthError: The prompt does not fit in the model's context.
            OutputError: The model's answer was cut off, or could not be made valid under the schema.
            RequestTimeoutError: The call took longer than `timeout`.
            ServerError: The model is closed, asleep, overloaded or unreachable, or it failed.
        """
        return finish(self._session.extract(input, schema=schema, **options))

    @overload
    def extract_each(
        self, input: Input, *, schema: dict[str, Any], each: Each = "document", **options: Unpack[ExtractCallOptions]
    ) -> "list[Extraction[Any]]": ...
    @overload
    def extract_each(
        self, input: Input, *, schema: TypeForm[T], each: Each = "document", **options: Unpack[ExtractCallOptions]
    ) -> "list[Extraction[T]]": ...
    def extract_each(
        self, input: Input, *, schema: Any, each: Each = "document", **options: Any
    ) -> "list[Extraction[Any]]":
        """Extract a record for each document or page of a file, such as a scan of several invoices.

        Args:
            input: As for `extract`. Text that is given beside a file is shown with each of its documents or pages.
            schema: As for `extract`.
            each: "document" finds where one document ends and the next begins; "page" takes each page, sheet or slide
                alone; "file" gives one record.
            **options: Those of `extract`, with `timeout` for the whole call.

        Returns:
            The records in order, each with its `pages` and `attachment`. One that failed has an `error` and no `data`.

        Raises:
            TreadleError: As for `extract`, if the input cannot be read or all of its records fail.
        """
        return finish(self._session.extract_each(input, schema=schema, each=each, **options)).records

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
        """Extract a record from each of many inputs, several at a time.

        Nothing runs until you iterate.

        Args:
            inputs: Any iterable of inputs, each as for `extract`.
            schema: A type that pydantic knows, or a JSON Schema. The model sees each field's name and description.
            **options: Those of `extract`, with `timeout` for each input; and `checkpoint`, `progress` and `concurrency`
                (8 by default), as for `map`.

        Returns:
            An iterator of results in the inputs' order: an `Extraction`, or the `TreadleError` of an input that failed.

        Raises:
            RequestError: An option is not valid, or `inputs` is a single input.
            SchemaError: The schema or grammar is unusable.
            ModelError: The model is not a chat model.
        """
        return Stream(self._session.extract_many(inputs, schema=schema, **options))

    @overload
    def generate(self, prompt: Prompt, *, schema: JsonSchema = None, **options: Unpack[CompletionOptions]) -> Reply: ...
    @overload
    def generate(self, prompt: Prompt, *, schema: TypeForm[T], **options: Unpack[CompletionOptions]) -> Reply[T]: ...
    def generate(self, prompt: Prompt, *, schema: Any = None, prompt_logprobs: bool = False, **options: Any) -> Reply:
        """Continue a prompt, with no chat template, schema instructions or retries.

        Args:
            prompt: Text, in which special tokens are read as tokens; token ids; or an array with a row of embedding for
                each token.
            schema: A type that pydantic knows, or a JSON Schema. The answer is constrained to it, and `.parsed` is the
                validated value.
            prompt_logprobs: Whether to fill the reply's `prompt_logprobs`.
            **options: The keys of `Sampling`; `regex`, `choices`, `grammar` or `response_format` in place of `schema`;
                `priority`; and `timeout`, in seconds.

        Returns:
            The reply, whose `text` is the continuation.

        Raises:
            RequestError: The prompt or an option is malformed or not supported.
            SchemaError: The schema or grammar is unusable.
            ContextLengthError: The prompt does not fit in the model's context.
            RequestTimeoutError: The call took longer than `timeout`.
            ServerError: The model is closed, asleep, overloaded or unreachable, or it failed.
        """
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
        """Run an agent loop: call the model's tools and show it their results, until it answers or is paused.

        An exception in a tool does not end the loop: the model gets it as the call's result.

        Args:
            input: A string, a list of parts (one user turn), or a list of OpenAI-style messages. A `str` is always
                text; a `Path` or a `Media` is a file. Pass a paused reply's `messages` to resume it.
            schema: As for `chat`. At each step the model may call tools or answer under it.
            retries: How many times to ask again, with the error shown, after an answer fails validation.
            max_steps: The most turns that the model gets.
            pause_before: Tools, or their names, that need approval. The loop stops before a turn that calls one.
            decisions: For each paused call's id, True to run it, or False or a reason to decline it.
            **options: As for `chat`, but without `n` or `continue_final_message`. `tools` lists typed functions, `MCP`
                servers and OpenAI tool dicts; a dict must also be in `pause_before`.

        Returns:
            The last step's reply, with every step's usage in `step_usage`. A paused one has the `finish_reason`
                "tool_calls".

        Raises:
            StepLimitError: The model was still calling tools after `max_steps`.
            RequestError: An option or message is malformed or not supported.
            SchemaError: The schema or grammar is unusable.
            MediaError: A file cannot be read, or the model cannot take it.
            ContextLengthError: The prompt does not fit in the model's context.
            RequestTimeoutError: The call took longer than `timeout`.
            ServerError: As for `chat`, or an MCP server did not start.
        """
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
        """Run an agent loop as a stream of events, tool results included.

        Arguments are checked at once. The work starts, and its errors are raised, when the stream is read.

        Args:
            input: A string, a list of parts (one user turn), or a list of OpenAI-style messages. A `str` is always
                text; a `Path` or a `Media` is a file. Pass a paused reply's `messages` to resume it.
            schema: As for `chat`. At each step the model may call tools or answer under it.
            retries: Has no effect, since a streamed answer is never retried.
            max_steps: The most turns that the model gets.
            pause_before: Tools, or their names, that need approval. The loop stops before a turn that calls one.
            decisions: For each paused call's id, True to run it, or False or a reason to decline it.
            **options: As for `run`.

        Returns:
            An iterator of every step's events, whose `.reply` is what `run` returns.

        Raises:
            OutputError: The answer is invalid.
            TreadleError: Any error of `run`.
        """
        plan = (retries, max_steps, pause_before, decisions)
        return Stream(self._session.run(input, *plan, streamed=True, schema=schema, **options))

    def transcribe(self, audio: Any, *, timeout: float | None = None, **options: Unpack[SpeechOptions]) -> Transcript:
        """Transcribe a recording, with the time of each word.

        Args:
            audio: An `Audio`, or any source that one takes.
            timeout: The most seconds for the whole call. By default there is no limit.
            **options: `language` (a code or a name; by default it is detected), `translate` (into English), `prompt`
                (names and spellings to expect), `beams` (5; 1 is greedy), `temperature` (0 to 1), `voice_detection`
                (True), `rate` (of samples in memory) and `priority`.

        Returns:
            The transcript.

        Raises:
            RequestError: An option is not valid.
            MediaError: The recording is missing, empty, truncated or too long.
            ModelError: The model is not a speech model and has no `transcriber`.
            RequestTimeoutError: The call took longer than `timeout`.
            ServerError: The model is closed, overloaded or unreachable, or it failed.
        """
        return finish(self._session.transcribe(audio, False, timeout, **options))

    def transcribe_stream(
        self, audio: Any, *, timeout: float | None = None, **options: Unpack[SpeechOptions]
    ) -> Stream[Segment, Transcript]:
        """Transcribe a recording or live sound, a segment at a time.

        Arguments are checked at once. The work starts, and its errors are raised, when the stream is read.

        Args:
            audio: As for `transcribe`, or an iterator of pieces of sound: arrays, or bytes of 16-bit mono PCM.
            timeout: The most seconds from the stream's first read to its end. By default there is no limit.
            **options: As for `transcribe`.

        Returns:
            An iterator of segments, whose `.reply` is the complete transcript.

        Raises:
            TreadleError: Any error of `transcribe`.
        """
        return Stream(self._session.transcribe(audio, True, timeout, **options))

    @overload
    def embed(self, texts: Texts, *, per_token: Literal[False] = False, **options: Unpack[EmbedOptions]) -> "Rows": ...
    @overload
    def embed(self, texts: Texts, *, per_token: Literal[True], **options: Unpack[EmbedOptions]) -> "list[Rows]": ...
    def embed(self, texts: Texts, **options: Any) -> Any:
        """Compute an embedding for each text.

        Args:
            texts: A string, or an iterable of strings or lists of token ids.
            **options: `truncate` (True cuts each input to the model's length, and a number to that many tokens),
                `normalize` (unit vectors; by default as the checkpoint says), `dimensions` (keep the first so many),
                `prompt_name` or `prompt` (put before each text), `per_token`, `priority` and `timeout`.

        Returns:
            A float32 array of `[texts, width]`, or one vector for a lone string. With `per_token`, a `[tokens, width]`
                array for each text.

        Raises:
            RequestError: A text or an option is not valid.
            ModelError: The model cannot embed.
            ContextLengthError: An input is longer than the model's limit, and `truncate` is not set.
            RequestTimeoutError: The call took longer than `timeout`.
            ServerError: The model is closed, overloaded or unreachable, or it failed.
        """
        return finish(self._session.pool(pooling.embed, texts, **options))

    @overload
    def classify(self, texts: str, **options: Unpack[ClassifyOptions]) -> Scores: ...  # type: ignore[overload-overlap]
    @overload
    def classify(self, texts: Iterable[Text], **options: Unpack[ClassifyOptions]) -> list[Scores]: ...
    @overload
    def classify(  # type: ignore[overload-overlap]
        self, texts: str, *, per_token: Literal[True], **options: Unpack[ClassifyOptions]
    ) -> list[TextSpan]: ...
    @overload
    def classify(
        self, texts: Iterable[str], *, per_token: Literal[True], **options: Unpack[ClassifyOptions]
    ) -> list[list[TextSpan]]: ...
    @overload
    def classify(self, texts: str, *, step_marker: str, **options: Unpack[ClassifyOptions]) -> list[Scores]: ...  # type: ignore[overload-overlap]
    @overload
    def classify(
        self, texts: Iterable[Text], *, step_marker: str, **options: Unpack[ClassifyOptions]
    ) -> list[list[Scores]]: ...
    def classify(self, texts: Texts, **options: Any) -> Any:
        """Score each text for each of a classifier's labels, find its labelled spans, or score its steps.

        Args:
            texts: A string, or an iterable of strings, pairs of strings or lists of token ids.
            **options: `truncate` (True cuts each input to the model's length, and a number to that many tokens),
                `normalize` (True for probabilities and False for logits; by default as the checkpoint says),
                `per_token` (for a token classifier, which reads a long text in overlapping windows), `step_marker` (for
                a reward model: the text that follows each step), `priority` and `timeout`.

        Returns:
            A dict from label to score for each text. With `per_token` each text has a list of `TextSpan`, and with
            `step_marker` a list of dicts, one for each step. A lone string gives its own result.

        Raises:
            RequestError: A text or an option is not valid.
            ModelError: The model cannot classify, or not in the way that was asked.
            ContextLengthError: An input is longer than the model's limit, and `truncate` is not set.
            RequestTimeoutError: The call took longer than `timeout`.
            ServerError: The model is closed, overloaded or unreachable, or it failed.
        """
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
        """Rank documents by their relevance to a query.

        Args:
            query: What to rank them against.
            documents: The texts to rank.
            top_n: How many to return. By default all.
            timeout: The most seconds for the whole call. By default there is no limit.
            **options: `truncate`, `normalize` and `priority`, as for `classify`.

        Returns:
            Each document's `index` and `score`, best first.

        Raises:
            RequestError: A text or an option is not valid.
            ModelError: The model cannot rerank.
            ContextLengthError: An input is longer than the model's limit, and `truncate` is not set.
            RequestTimeoutError: The call took longer than `timeout`.
            ServerError: The model is closed, overloaded or unreachable, or it failed.
        """
        return finish(self._session.pool(pooling.rerank, query, documents, top_n, timeout=timeout, **options))

    def sleep(self) -> None:
        """Wait for the calls under way, then free a chat model's memory until `wake()`.

        Raises:
            ModelError: The model is not a chat model.
            ServerError: The model is closed, or its server cannot be reached or does not allow sleep.
        """
        self._session.set_asleep(True)

    def wake(self) -> None:
        """Load a sleeping model again.

        Raises:
            ModelError: The model is not a chat model, or cannot be loaded again.
            ServerError: The model is closed, or its server cannot be reached or does not allow sleep.
        """
        self._session.set_asleep(False)

    def close(self) -> None:
        """Free the model's memory. Calls under way end in a `ServerError`. A server keeps its model loaded."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
