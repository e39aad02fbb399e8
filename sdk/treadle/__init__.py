"""Schema-valid objects and well-formed tool calls from open models, on your own hardware."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle_types.errors import (
    ContextLengthError,
    MediaError,
    ModelError,
    OutputError,
    OverloadedError,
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
    "OverloadedError",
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
    "TextSpan",
    "ToolCall",
    "Transcript",
    "TreadleError",
    "Video",
    "Word",
    "extract",
    "extract_each",
    "read",
]

if TYPE_CHECKING:
    from treadle import testing as testing
    from treadle.async_llm import AsyncLLM
    from treadle.cores.pooling import Ranked, TextSpan
    from treadle.cores.reading import Contents, PageText, PageWord
    from treadle.cores.speech import Segment, Transcript, Word
    from treadle.extraction.defaults import extract, extract_each
    from treadle.extraction.record import Extraction
    from treadle.extraction.sources import Source
    from treadle.llm import LLM
    from treadle.reading.documents import read
    from treadle.structured.grammar import Grammar
    from treadle.tools.mcp import MCP
    from treadle.types.options import Message, Part, Sampling
    from treadle.types.reply import Reply
else:
    # Imported on first use, so that `import treadle` and `treadle --help` are instant.
    _NAMES = {
        "async_llm": ["AsyncLLM"],
        "cores.pooling": ["Ranked", "TextSpan"],
        "cores.reading": ["Contents", "PageText", "PageWord"],
        "cores.speech": ["Segment", "Transcript", "Word"],
        "extraction.defaults": ["extract", "extract_each"],
        "extraction.record": ["Extraction"],
        "extraction.sources": ["Source"],
        "llm": ["LLM"],
        "reading.documents": ["read"],
        "structured.grammar": ["Grammar"],
        "tools.mcp": ["MCP"],
        "types.options": ["Message", "Part", "Sampling"],
        "types.reply": ["Reply"],
    }

    def __getattr__(name: str) -> Any:
        if name == "testing":
            return import_module("treadle.testing")
        for module, names in _NAMES.items():
            if name in names:
                return getattr(import_module(f"treadle.{module}"), name)
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
