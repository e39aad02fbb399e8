"""OpenAI's files."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import Field, WithJsonSchema
from starlette.datastructures import FormData, UploadFile
from starlette.responses import StreamingResponse

from treadle.server.api.common.body import MISSING, Body, FieldError, PositiveInt
from treadle.server.calls import CurrentCall
from treadle.server.http.errors import HttpError, json_response
from treadle.server.http.openapi import form_body
from treadle.server.store import files
from treadle.server.store.pagination import PageQuery

MAX_FILENAME = 1024  # characters


class Expiry(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: PositiveInt | None = Field(default=None, description="How long the file is kept; by default, for ever.")


class FileForm(Body):
    """The form of an upload."""

    file: Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
    purpose: Literal["batch", "user_data", "vision", "assistants"]
    expires_after: Expiry = Expiry()

    @classmethod
    def read(cls, form: FormData) -> Self:
        """Validate a form, which spells an object's members `name[member]`, and numbers as text."""
        if not isinstance(form.get("file"), UploadFile):
            raise FieldError("file", "is required, as an uploaded file", MISSING)
        members: dict[str, object] = {}
        for name, value in form.multi_items():
            if name in members:
                raise FieldError(name[:100], "is given twice")
            members[name] = value
        expiry = {name: members.pop(f"expires_after[{name}]", None) for name in ("anchor", "seconds")}
        if isinstance(seconds := expiry["seconds"], str) and seconds.isdecimal() and len(seconds) < 20:
            expiry["seconds"] = int(seconds)
        return cls.parse({"expires_after": expiry, **members})


async def _refuse_anthropic_clients(http: Request) -> None:
    if "anthropic-version" in http.headers:  # its routes have the same paths, and other shapes
        raise HttpError(404, "Anthropic's files are not supported; upload with OpenAI's client, and give that file_id")


router = APIRouter(dependencies=[Depends(_refuse_anthropic_clients)])


@router.post("/v1/files", openapi_extra=form_body(FileForm))
async def create_file(call: CurrentCall) -> Response:
    """Upload a batch's input, or media for requests to name by its id."""
    body, database = FileForm.read(await call.form()), call.database
    name = (body.file.filename or "file").encode(errors="replace").decode()[:MAX_FILENAME]
    draft = await files.create_draft(database, call.owner, name, body.purpose, _pieces(body.file))
    return json_response((await database.write(files.publish, draft, body.expires_after.seconds)).to_json())


@router.get("/v1/files")
async def list_files(
    call: CurrentCall,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    """The files of this API key."""
    page = PageQuery(after, limit, order)
    return json_response(await call.database.read(files.list_files, call.owner, purpose, page))


@router.get("/v1/files/{file_id}")
async def get_file(call: CurrentCall, file_id: str) -> Response:
    """A file's name, size and purpose."""
    return json_response((await call.database.read(files.find, call.owner, file_id)).to_json())


@router.get("/v1/files/{file_id}/content")
async def get_file_content(call: CurrentCall, file_id: str) -> Response:
    """A file's bytes."""
    file = await call.database.read(files.find, call.owner, file_id)
    headers = {"content-length": str(file.size), "x-content-type-options": "nosniff"}
    return StreamingResponse(files.chunks(call.database, file), headers=headers, media_type="application/octet-stream")


@router.delete("/v1/files/{file_id}")
async def delete_file(call: CurrentCall, file_id: str) -> Response:
    """Delete a file. A batch that is reading it still finishes."""
    await call.database.write(lambda db, owner: files.delete(db, files.find(db, owner, file_id)), call.owner)
    return json_response({"id": file_id, "object": "file", "deleted": True})


async def _pieces(upload: UploadFile) -> AsyncIterator[bytes]:
    while piece := await upload.read(files.CHUNK):
        yield piece
