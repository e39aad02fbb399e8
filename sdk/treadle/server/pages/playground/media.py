"""The playground's files: their names in errors, and pictures of their pages."""

import asyncio
import io
from typing import Any

from pydantic import Field

from treadle.concurrency.flow import finish_async
from treadle.cores import Core
from treadle.intake.parts import read_media
from treadle.reading.jobs import reading_flow
from treadle.server.api.common.body import Body, FieldError, JsonObject, ModelName
from treadle.server.api.common.prompts import with_media
from treadle.server.calls import HttpCall
from treadle.types.request import Conversation, Request, Turn
from treadle_multimodal import CompoundDocument, Picture, load
from treadle_types.errors import MediaError
from treadle_types.media import Document

PICTURE_EDGE = 1600  # pixels; enough to read a page that fills the panel


class PagePictureBody(Body):
    """Names one page of a file part."""

    model: ModelName = None
    part: JsonObject
    attachment: str | None = None
    page: int = Field(ge=1)


async def with_named_media(request: Request, messages: Any, call: HttpCall) -> Request:
    """As `with_media`, and errors and notices then give each file's `filename`. The page sends only file parts."""
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    names = [name for part in parts if (name := _filename(part))]
    named = dict(zip(request.media, names, strict=True)) if len(names) == len(request.media) else None
    return await with_media(request, call, named)


async def page_picture(body: PagePictureBody, core: Core, call: HttpCall) -> bytes:
    """The page as a JPEG, upright as its boxes are."""
    if body.part.get("type") != "file" or not (name := _filename(body.part)):
        raise FieldError("part", "must be a file part with a filename")
    given = read_media(body.part, "part")
    (item,) = (await with_media(Request(Conversation([Turn("user", (given,))])), call, {given: name})).media
    contents = (await finish_async(reading_flow(core, item))).contents  # the core remembers it from the extraction
    read, policy = contents.pages if contents else (), call.settings.media
    wanted = (body.attachment, body.page)
    turns = next((page.quarter_turns for page in read if (page.attachment, page.number) == wanted), 0)

    def draw() -> bytes:
        password = getattr(item, "password", None)
        loaded = load(Document(item.source, pages=body.page, password=password, attachment=body.attachment), policy)
        # A file's own pages come before those of its attachments.
        pages = loaded.parts[0].pages if isinstance(loaded, CompoundDocument) and loaded.parts else loaded
        if not (isinstance(pages, list | tuple) and pages and isinstance(pages[0], Picture)):
            raise MediaError("it is neither a picture nor a PDF")
        image, file = pages[0].decode(), io.BytesIO()
        image.thumbnail((PICTURE_EDGE, PICTURE_EDGE))
        image.rotate(90 * turns, expand=True).save(file, "JPEG", quality=85)
        return file.getvalue()

    return await asyncio.to_thread(draw)


def _filename(part: Any) -> str | None:
    match part:
        case {"file": {"filename": str(name)}}:
            return name[:300] if name.isprintable() else ascii(name[:300])
    return None
