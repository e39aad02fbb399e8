"""Version 1 of what passes between the remote core and the server.

A request's body is a line of JSON, followed by the bytes of its media, whose sizes that line lists. The answer is
server-sent events: `UpdateBatch` objects, the last marked so, or a `Failure`.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.cores.pooling import Pooled
from treadle.cores.reading.media_text import MediaText
from treadle.cores.remote import codec
from treadle.cores.speech import TranscriptUpdate
from treadle.types.job import Info, Update

MODEL_ROUTE, JOB_ROUTE, READ_ROUTE = "/sdk/v1/model", "/sdk/v1/job", "/sdk/v1/read"


@dataclass(frozen=True, slots=True)
class ModelCard:
    """What a server tells a client about a loaded model."""

    info: Info
    identity: str
    options: Mapping[str, Any] = field(default_factory=dict)  # the keywords of `LLM` that it was loaded with
    transcriber: "ModelCard | None" = None


@dataclass(frozen=True, slots=True)
class UpdateBatch:
    """The items of a job that arrived together."""

    items: Sequence[Update | TranscriptUpdate | Pooled | MediaText | ModelCard]
    last: bool = False


@dataclass(frozen=True, slots=True)
class Failure:
    """An error in the server. `raised` is the name of its class."""

    raised: str
    message: str


_reader = codec.WireReader(base64.b64decode, {}, lenient=True)
_compact = json.JSONEncoder(separators=(",", ":")).encode


def write_event(event: UpdateBatch | Failure) -> str:
    return f"data: {_compact(codec.write(event, lambda data: base64.b64encode(data).decode()))}\n\n"


def read_event(line: bytes) -> UpdateBatch | Failure:
    event: UpdateBatch | Failure = _reader.read(
        json.loads(line.removeprefix(b"data: ")), UpdateBatch | Failure, "an event"
    )
    return event
