"""The types of what callers pass."""

from collections.abc import AsyncIterable, Callable, Collection, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from treadle_types.load_options import Loading
from treadle_types.media import Media
from treadle_types.options import Sampling as Sampling

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from treadle_multimodal import MediaPolicy

    Rows: TypeAlias = NDArray[np.float32]


class ToolServer:
    """A source of tools that a run connects to. `treadle.MCP` is one."""


Part: TypeAlias = str | PurePath | Media
Message: TypeAlias = dict[str, Any]  # OpenAI-style; its content may hold parts
Input: TypeAlias = Part | Sequence[Part | Mapping[str, Any]]
Tool: TypeAlias = Callable[..., Any] | Mapping[str, Any] | ToolServer
AsyncInputs: TypeAlias = Iterable[Input] | AsyncIterable[Input]
Text: TypeAlias = str | Sequence[int] | tuple[str, str]  # a text, its token ids, or a pair that is read together
Texts: TypeAlias = str | Iterable[Text]
Scores: TypeAlias = dict[str, float]
Prompt: TypeAlias = "str | Sequence[int] | NDArray[Any]"  # text, token ids, or a row of embedding for each token
JsonSchema: TypeAlias = Mapping[str, Any] | None
Decisions: TypeAlias = Mapping[str, bool | str] | None
Pauses: TypeAlias = Collection[str | Callable[..., Any]] | None
Progress: TypeAlias = bool | Callable[[int, int | None], object] | None


class GenerateOptions(Sampling, total=False):
    """The keywords that `chat` and `generate` share."""

    regex: str | None
    choices: Sequence[str] | None
    grammar: str | Mapping[str, Any] | None  # EBNF or Lark text, or a structural tag
    response_format: Mapping[str, Any] | None  # OpenAI's
    priority: int | None  # lower goes first


class ChatOptions(GenerateOptions, total=False):
    """The keywords that decide a conversation's `Request`."""

    system: str | None
    show_schema: bool
    tools: Sequence[Tool] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | int | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    chat_template_kwargs: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


class CallOptions(ChatOptions, total=False):
    """The keywords of `chat` and `stream`."""

    retries: int
    timeout: float | None  # seconds; in `map`, for each input


class BulkOptions(TypedDict, total=False):
    """The keywords that `map` and `extract_many` share."""

    checkpoint: str | PathLike[str] | None
    progress: Progress
    concurrency: int


class MapOptions(CallOptions, BulkOptions):
    """The keywords of `map`."""


Each: TypeAlias = Literal["file", "page", "document"]  # what a record is for


class ExtractOptions(TypedDict, total=False):
    """The keywords that decide an extraction's record."""

    prompt: str | None  # what the model should know beside the fields' descriptions
    examples: Iterable[tuple[Input, Any]] | str | PathLike[str]  # inputs with their answers, or a labels file
    locale: str | None  # how the documents write dates and numbers, such as "de-DE"
    max_tokens: int | None
    temperature: float | None
    seed: int | None
    adapter: str | None
    priority: int | None
    thinking: bool | int | None  # off by default
    chat_template_kwargs: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None


class ExtractCallOptions(ExtractOptions, total=False):
    """The keywords of `extract` and `extract_each`."""

    timeout: float | None  # seconds; in `extract_many`, for each input


class ExtractManyOptions(ExtractCallOptions, BulkOptions):
    """The keywords of `extract_many`."""


class RunOptions(CallOptions, total=False):
    """The keywords of `run` and `run_stream`."""

    max_steps: int
    pause_before: Pauses
    decisions: Decisions


class CompletionOptions(GenerateOptions, total=False):
    """The keywords of `generate`."""

    prompt_logprobs: bool
    timeout: float | None  # seconds


class ScoreOptions(TypedDict, total=False):
    """The keywords that `embed`, `classify` and `rerank` share."""

    truncate: bool | int | None  # cut inputs to the model's length, or to this many tokens; otherwise they are refused
    normalize: bool | None  # unit vectors or probabilities; False gives raw values; None follows the checkpoint
    priority: int


class ClassifyOptions(ScoreOptions, total=False):
    """The keywords of `classify` and `rerank`."""

    timeout: float | None  # seconds


class EmbedOptions(ClassifyOptions, total=False):
    """The keywords of `embed`."""

    dimensions: int | None
    prompt_name: str | None  # one of the checkpoint's prompts, such as "query"
    prompt: str | None


class LoadOptions(Loading, total=False):
    """The keywords of `LLM`."""

    media_policy: "MediaPolicy"  # where media may come from, and how large it may be
