"""OpenAI's files."""

from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from starlette.datastructures import FormData, UploadFile
from starlette.responses import StreamingResponse

from treadle.server.api.common.fields import Fields
from treadle.server.api.common.schemas import INTEGER, record, word
from treadle.server.calls import Call
from treadle.server.http.errors import HttpError, json_response
from treadle.server.http.openapi import form_body
from treadle.server.store import Database, files
from treadle.server.store.pages import PageQuery

PURPOSES = ("batch", "user_data", "vision", "assistants")
LONGEST_NAME = 1024

_FORM = {"purpose": word(*PURPOSES), "expires_after[anchor]": word("created_at"), "expires_after[seconds]": INTEGER}


async def _not_anthropics(http: Request) -> None:
    if "anthropic-version" in http.headers:  # its routes have the same paths, and other shapes
        raise HttpError(404, "Anthropic's files are not supported; upload with OpenAI's client, and give that file_id")


router = APIRouter(dependencies=[Depends(_not_anthropics)])


@router.post(
    "/v1/files",
    openapi_extra=form_body(record("file", "purpose", file={"type": "string", "format": "binary"}, **_FORM)),
)
async def create_file(http: Request) -> Response:
    """Upload a batch's input, or media for requests to name by its id."""
    call = Call.of(http)
    form, database = await call.form(), Database.of(call.service)
    if not isinstance(upload := form.get("file"), UploadFile):
        raise HttpError(400, "file is required, as an uploaded file", "missing_required_parameter", "file")
    fields = _fields(form)
    purpose, seconds = fields.word("purpose", PURPOSES), read_expiry(fields.inner("expires_after"))
    fields.finish(["file"])
    name = (upload.filename or "file").encode(errors="replace").decode()[:LONGEST_NAME]
    draft = await files.draft(database, call.owner, name, purpose, _pieces(upload))
    return json_response((await database.write(files.publish, draft, seconds)).described())


@router.get("/v1/files")
async def list_files(
    http: Request,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    """The files of this API key."""
    call, page = Call.of(http), PageQuery(after, limit, order)
    return json_response(await Database.of(call.service).read(files.listed, call.owner, purpose, page))


@router.get("/v1/files/{file_id}")
async def get_file(http: Request, file_id: str) -> Response:
    """A file's name, size and purpose."""
    call = Call.of(http)
    return json_response((await Database.of(call.service).read(files.find, call.owner, file_id)).described())


@router.get("/v1/files/{file_id}/content")
async def get_file_content(http: Request, file_id: str) -> Response:
    """A file's bytes."""
    call = Call.of(http)
    database = Database.of(call.service)
    file = await database.read(files.find, call.owner, file_id)
    headers = {"content-length": str(file.size), "x-content-type-options": "nosniff"}
    return StreamingResponse(files.chunks(database, file), headers=headers, media_type="application/octet-stream")


@router.delete("/v1/files/{file_id}")
async def delete_file(http: Request, file_id: str) -> Response:
    """Delete a file. A batch that is reading it still finishes."""
    call = Call.of(http)
    await Database.of(call.service).write(
        lambda db, owner: files.delete(db, files.find(db, owner, file_id)), call.owner
    )
    return json_response({"id": file_id, "object": "file", "deleted": True})


def read_expiry(expiry: Fields) -> int | None:
    """How many seconds a file is kept. None is for ever."""
    expiry.word("anchor", ["created_at"], "created_at")
    seconds = expiry.count("seconds", 1)
    expiry.finish()
    return seconds


def _fields(form: FormData) -> Fields:
    """A form spells an object's members `name[member]`, and numbers as text."""
    given: dict[str, object] = dict(form)
    expiry = {name: given.pop(f"expires_after[{name}]", None) for name in ("anchor", "seconds")}
    if isinstance(seconds := expiry["seconds"], str) and seconds.isdecimal() and len(seconds) < 20:
        expiry["seconds"] = int(seconds)
    return Fields({"expires_after": expiry, **given})


async def _pieces(upload: UploadFile) -> AsyncIterator[bytes]:
    while piece := await upload.read(files.CHUNK):
        yield piece
