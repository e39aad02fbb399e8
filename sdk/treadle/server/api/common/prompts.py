"""Fetching a request's media, and tokenizing its text."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from treadle.server.calls import HttpCall
from treadle.server.http.errors import HttpError
from treadle.server.registry.metering import ServedCore
from treadle.server.store import files
from treadle.types.request import Request
from treadle_engine import Tokenizer
from treadle_multimodal import Content, fetch
from treadle_types.errors import MediaError
from treadle_types.media import Media

MAX_TOKENIZED_CHARS = 4 << 20  # characters; a tokenizer takes some hundred times as much memory as its text

_fetchers = ThreadPoolExecutor(32, thread_name_prefix="treadle-fetch")  # apart, as a slow host holds one long


@dataclass(frozen=True, slots=True)
class UploadedFile:
    """A media item's source that is in the file store, until `with_media` reads it."""

    file_id: str


def data_url(data: str) -> str:
    """A data URL, from one or from bare base64. The file's type is detected from its content."""
    return data if data.startswith("data:") else f"data:application/octet-stream;base64,{data}"


async def with_media(request: Request, call: HttpCall, names: Mapping[Media, str] | None = None) -> Request:
    """The request with its media fetched under the server's policy. The items share one size limit.

    A core trusts its caller, so it must get bytes, and never a client's URL or path. `names` are what errors, notices
    and sources call the items.
    """
    policy, read, total = call.settings.media, dict[Media, Media](), 0

    def count(size: int, in_the_body: bool = False) -> None:
        nonlocal total
        if (total := total + size) > policy.max_bytes:
            raise MediaError(f"the request's media is larger than the limit of {policy.max_bytes:,} bytes")
        if not in_the_body:
            call.hold(size)

    policy.check_items(len(request.media))
    for item in request.media:
        if isinstance(source := item.source, UploadedFile):
            file = await call.database.read(files.find, call.owner, source.file_id)
            count(file.size)
            content = Content(file.id, b"".join([chunk async for chunk in files.chunks(call.database, file)]))
        elif source is None:  # known by its id alone
            continue
        else:
            # As a plain string: every source here is a client's, and the server's policy is written for those.
            content = await asyncio.get_running_loop().run_in_executor(_fetchers, fetch, str(source), policy)
            count(len(content.data), in_the_body=source.startswith("data:"))
        read[item] = replace(item, source=replace(content, name=names[item]) if names and item in names else content)
    return request.with_media(lambda item: read.get(item, item))


def tokenizer_of(core: ServedCore) -> Tokenizer:
    tokenizer: Tokenizer | None = getattr(core.local, "tokenizer", None)
    if tokenizer is None:
        raise HttpError(400, f"{core.info.model} has no tokenizer", param="model")
    return tokenizer


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Tokenize a text of any length. This blocks, but unlike `Tokenizer.encode` it lets other threads run."""
    if len(text) > MAX_TOKENIZED_CHARS:
        raise HttpError(
            400, f"the prompt is longer than the limit of {MAX_TOKENIZED_CHARS:,} characters", param="prompt"
        )
    ids: list[int] = tokenizer.raw.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids
