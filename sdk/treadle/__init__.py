"""Schema-valid objects and well-formed tool calls from open models, on your own hardware."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle_types.errors import (
    ContextLengthError,
    MediaError,
    ModelError,
    OutputError,
    RequestError,
    RequestTimeoutError,
    SchemaError,
    ServerError,
    StepLimitError,
    TreadleError,
)
from treadle_types.events import Event, ToolCall
from treadle_types.media import Audio, Document, Embedding, Image, Media, Video

__all__ = [
    "LLM",
    "MCP",
    "AsyncLLM",
    "Audio",
    "Contents",
    "ContextLengthError",
    "Document",
    "Embedding",
    "Event",
    "Extraction",
    "Grammar",
    "Image",
    "Media",
    "MediaError",
    "Message",
    "ModelError",
    "OutputError",
    "PageText",
    "PageWord",
    "Part",
    "Ranked",
    "Reply",
    "RequestError",
    "RequestTimeoutError",
    "Sampling",
    "SchemaError",
    "Segment",
    "ServerError",
    "Source",
    "StepLimitError",
    "ToolCall",
    "Transcript",
    "TreadleError",
    "Video",
    "Word",
    "extract",
    "read",
]

if TYPE_CHECKING:
    from treadle import testing as testing
    from treadle.agent.mcp import MCP
    from treadle.async_llm import AsyncLLM
    from treadle.extraction.defaults import extract
    from treadle.extraction.record import Extraction
    from treadle.extraction.sources import Source
    from treadle.grammar import Grammar
    from treadle.llm import LLM
    from treadle.options import Message, Part, Sampling
    from treadle.pooling import Ranked
    from treadle.reading import Contents, PageText, PageWord, read
    from treadle.reply import Reply
    from treadle.speech import Segment, Transcript, Word
else:
    # Imported on first use, so that `import treadle` and `treadle --help` are instant.
    _HOMES = {
        "LLM": "llm",
        "AsyncLLM": "async_llm",
        "MCP": "agent.mcp",
        "Grammar": "grammar",
        "Message": "options",
        "Part": "options",
        "Sampling": "options",
        "Reply": "reply",
        "Ranked": "pooling",
        "Segment": "speech",
        "Transcript": "speech",
        "Word": "speech",
        "extract": "extraction.defaults",
        "Extraction": "extraction.record",
        "Source": "extraction.sources",
        "read": "reading",
        "Contents": "reading",
        "PageText": "reading",
        "PageWord": "reading",
    }

    def __getattr__(name: str) -> Any:
        if name == "testing":
            return import_module("treadle.testing")
        if name not in _HOMES:
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        return getattr(import_module(f"treadle.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
