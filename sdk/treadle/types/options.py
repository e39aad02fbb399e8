"""The types of what callers pass."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from treadle_types.media import Media
from treadle_types.options import Sampling as Sampling

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from treadle.tools.mcp import MCP
    from treadle_multimodal import MediaPolicy

    Rows: TypeAlias = NDArray[np.float32]

Part: TypeAlias = str | PurePath | Media
Message: TypeAlias = dict[str, Any]  # OpenAI-style; its content may hold parts
Input: TypeAlias = Part | Sequence[Part | Mapping[str, Any]]
Tool: TypeAlias = "Callable[..., Any] | Mapping[str, Any] | MCP"
Texts: TypeAlias = str | Iterable[str | Sequence[int] | tuple[str, str]]
Scores: TypeAlias = dict[str, float]
Prompt: TypeAlias = "str | Sequence[int] | NDArray[Any]"  # text, token ids, or a row of embedding for each token
JsonSchema: TypeAlias = Mapping[str, Any] | None
Decisions: TypeAlias = Mapping[str, bool | str] | None
Pauses: TypeAlias = Collection[str | Callable[..., Any]] | None
Progress: TypeAlias = bool | Callable[[int, int | None], object] | None


class GenerateOptions(Sampling, total=False):
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | Mapping[str, Any] | None  # EBNF or Lark text, or a structural tag
    response_format: Mapping[str, Any] | None  # OpenAI's
    priority: int | None  # lower goes first


class ChatOptions(GenerateOptions, total=False):
    system: str | None
    show_schema: bool
    tools: Sequence[Tool] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | int | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None
    chat_template_kwargs: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


class CallOptions(ChatOptions, total=False):
    retries: int
    timeout: float | None  # seconds; in `map`, for each input


class MapOptions(CallOptions, total=False):
    checkpoint: str | PathLike[str] | None
    progress: Progress
    concurrency: int


Each: TypeAlias = Literal["file", "page", "document"]  # what a record is for


class ExtractOptions(TypedDict, total=False):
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
    timeout: float | None  # seconds; in `extract_many`, for each input


class ExtractManyOptions(ExtractCallOptions, total=False):
    checkpoint: str | PathLike[str] | None
    progress: Progress
    concurrency: int


class RunOptions(CallOptions, total=False):
    max_steps: int
    pause_before: Pauses
    decisions: Decisions


class PlainOptions(GenerateOptions, total=False):
    prompt_logprobs: bool
    timeout: float | None  # seconds


class LoadOptions(TypedDict, total=False):
    quantization: str | None
    device: str
    backend: str
    dtype: str
    kv_dtype: str
    kv_cache_size: str | int
    max_context: int | None
    revision: str | None
    trust_remote_code: bool
    fallback: bool  # run it through transformers' own module
    transcriber: str | PathLike[str] | None  # a speech model that transcribes recordings for this one
    reader: str | PathLike[str]  # reads pictures and scanned pages: "auto", "none", a PP-OCR folder or a vision model
    tensor_parallel: int
    pipeline_parallel: int
    expert_parallel: bool
    placement: str  # of those processes: "local" or "ray"
    base_url: str | None
    api_key: str | None
    chat_template: str | PurePath | None  # Jinja text, a file that holds it, or the name of one of the model's
    format: str | None  # of reasoning and tool calls, in place of the one detected
    media_policy: "MediaPolicy"  # where media may come from, and how large it may be
    step_tokens: int
    max_sequences: int
    max_waiting: int
    encoder_cache_size: str | int
    speculation: str  # "auto", "lookup", "head" or "off"
    draft_model: str | PathLike[str] | None  # a small model with the same tokenizer, whose guesses this one checks
    deterministic: bool  # results are bit-identical whatever shares the batch
