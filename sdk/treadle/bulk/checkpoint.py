"""The file behind `map(checkpoint=)`.

Version 1 is a header line, then a line for each success: the request's key, a CRC-32, and the reply as JSON. Lines
are only ever appended, each in one write. A line that was torn or damaged is passed over, and its input runs again.

Equal inputs share a key, so a reply's "occurrence" says how many of them came before its own. Replies without that
field go to the equal inputs in the order of their lines, one each.
"""

import hashlib
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.bulk.journal import Journal
from treadle.types.media import options_of
from treadle.types.request import Conversation, Request
from treadle_engine import local_model_hashes
from treadle_types.errors import RequestError, TreadleError
from treadle_types.media import Image, Media
from treadle_types.system.file_modes import OWNER_ONLY

if TYPE_CHECKING:
    from treadle_multimodal import MediaPolicy

_MAGIC = b"treadle-checkpoint "
HEADER = _MAGIC + b"1\n"
LARGE_FILE_BYTES = 384 << 20
_OCCURRENCE = re.compile(rb'\{"occurrence": (\d+)')  # it comes first, so that indexing parses no JSON


class ReplyKey(NamedTuple):
    """Where the reply to one input is stored."""

    key: bytes
    occurrence: int  # how many equal inputs came before it in the job


class MapCheckpoint:
    """Stores replies, and finds them again. Only the offsets of its lines are kept in memory."""

    def __init__(self, path: str | PathLike[str], model: str, policy: "MediaPolicy | None") -> None:
        self._path, self._model = Path(path).expanduser(), model
        self._journal = Journal(self._path)
        self._describe = partial(_describe, policy=policy)
        self._offsets: dict[ReplyKey, int] = {}
        self._unnumbered: dict[bytes, list[int]] = {}
        self._occurrences = Counter[bytes]()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(OWNER_ONLY)
            self._index()
        except OSError as error:
            raise RequestError(f"cannot use {path} as a checkpoint: {error.strerror}") from error

    def key(self, request: Request) -> bytes | None:
        """Hash the model, the options and the content of the input. This reads its media.

        Returns None if an item is given by its id alone, since an id can come to stand for other content.
        """
        if any(item.source is None and item.id is not None for item in request.media):
            return None
        assert isinstance(request.prompt, Conversation)
        chat, shape = request.prompt, request.shape
        turns = [[t.role, t.parts, t.reasoning, t.calls, t.call_id, t.name] for t in chat.turns]
        model, _, model_by_stat = self._model.partition("\n")  # the two lines of `Host.identity`
        described: list[list[Any]] = [
            [model, turns, chat.tools, chat.thinking, chat.reasoning_effort, chat.continue_final_message],
            [sorted(chat.template_kwargs.items()), sorted(request.sampling.items()), request.thinking_budget],
            [shape and [repr(shape.node), shape.show], request.tool_choice, request.parallel_tool_calls],
        ]
        if chat.mm_processor_kwargs:
            described.append([sorted(chat.mm_processor_kwargs.items())])
        adapter_hashes = local_model_hashes(request.sampling.get("adapter"))
        key = self._hash([*described, adapter_hashes] if adapter_hashes else described)
        # Only the first release wrote unnumbered replies, and its keys hash no file of a model or an adapter.
        if self._unnumbered and (model_by_stat or adapter_hashes):
            described[0][0] = model_by_stat or model
            self._unnumbered.setdefault(key, self._unnumbered.get(self._hash(described), []))
        return key

    def _hash(self, described: list[list[Any]]) -> bytes:
        return hashlib.sha256(json.dumps(described, default=self._describe).encode()).hexdigest().encode()

    def next_reply_key(self, key: bytes) -> ReplyKey:
        """Count one more occurrence of a key. Call it once for each input, in their order."""
        self._occurrences[key] += 1
        return ReplyKey(key, self._occurrences[key] - 1)

    def find(self, reply_key: ReplyKey) -> Iterator[dict[str, Any]]:
        """Yield the stored records that may belong to an input, best first. No record goes to two inputs."""
        if reply_key in self._offsets:
            yield self._read(self._offsets[reply_key])
        while offsets := self._unnumbered.get(reply_key.key):
            yield self._read(offsets.pop(0))

    def store(self, reply_key: ReplyKey, record: Mapping[str, Any]) -> None:
        body = json.dumps({"occurrence": reply_key.occurrence, **record}).encode()
        try:
            self._journal.append(b"%s %s %s\n" % (reply_key.key, _crc(reply_key.key, body), body))
        except OSError as error:
            raise TreadleError(f"cannot write to the checkpoint {self._path}: {error.strerror}") from error

    def _read(self, offset: int) -> dict[str, Any]:
        record: dict[str, Any] = json.loads(self._journal.line_at(offset).split(b" ", 2)[2])
        return record

    def _index(self) -> None:
        """Check the header, note where each valid record is, and end a torn last line."""
        line = self._journal.line_at(0, limit=256)
        if not HEADER.startswith(line):
            kind = "a checkpoint of another version of Treadle" if line.startswith(_MAGIC) else "not a checkpoint"
            raise RequestError(f"{self._path} is {kind}; it was left as it is")
        self._journal.make_private()
        if line != HEADER:  # new, or killed while it was being made
            self._journal.append(HEADER[len(line) :])
        for offset, line in self._journal.lines():
            fields = line.removesuffix(b"\n").split(b" ", 2)
            if len(fields) == 3 and fields[1] == _crc(fields[0], fields[2]):
                if numbered := _OCCURRENCE.match(fields[2]):
                    self._offsets[ReplyKey(fields[0], int(numbered[1]))] = offset
                else:
                    self._unnumbered.setdefault(fields[0], []).append(offset)
        if not line.endswith(b"\n"):
            self._journal.append(b"\n")


def _crc(key: bytes, body: bytes) -> bytes:
    return b"%08x" % zlib.crc32(key + body)


def _describe(value: Any, policy: "MediaPolicy | None" = None) -> Any:
    """Convert a value that JSON cannot hold, for a key. A media item becomes its content's digest and its options."""
    if not isinstance(value, Media):
        return repr(value)
    from treadle_multimodal import MediaPolicy, load, locate_item

    # Defaults are left out, so that a new keyword changes no stored key. Stored keys do have an Image's detail.
    options = ({"detail": "auto"} if isinstance(value, Image) else {}) | options_of(value)
    options.pop("id", None)
    content = locate_item(value, policy := policy or MediaPolicy())
    if content.size > LARGE_FILE_BYTES:  # refuses an oversized or broken file sooner than hashing it would
        load(replace(value, source=content), policy)
    keywords = "".join(f", {name}={option!r}" for name, option in options.items())
    return {"media": f"{type(value).__name__}(source={content.digest!r}{keywords})"}
