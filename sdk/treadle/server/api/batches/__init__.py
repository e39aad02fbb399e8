"""OpenAI's files and batches."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import islice
from tempfile import TemporaryFile
from typing import Annotated, Any, Literal

from fastapi import APIRouter, FastAPI, Query, Response

from treadle.server.api.batches import uploads
from treadle.server.api.batches.rows import ENDPOINTS, Endpoint, RowLocation, scan
from treadle.server.api.batches.worker import BatchWorker, usage_of
from treadle.server.api.common.body import Body, FieldError, Metadata
from treadle.server.calls import CurrentCall, HttpCall
from treadle.server.encoding import new_id
from treadle.server.http.errors import HttpError, json_response
from treadle.server.http.openapi import json_body
from treadle.server.store import batches, files
from treadle.server.store.batches import PendingRow
from treadle.server.store.pagination import PageQuery

MAX_ROWS = 50_000
MAX_FAULTS_LISTED = 100

_TIMESTAMPS = ("in_progress", "finalizing", "completed", "failed", "cancelling", "cancelled", "expires", "expired")


class BatchBody(Body):
    """The body of a request to start a batch."""

    input_file_id: str
    endpoint: Endpoint
    completion_window: Literal["24h"] = "24h"
    metadata: Metadata | None = None
    output_expires_after: uploads.Expiry = uploads.Expiry()


@asynccontextmanager
async def _run_worker(app: FastAPI) -> AsyncIterator[None]:
    worker = app.state.batch_worker = BatchWorker(app)
    task = asyncio.create_task(worker.run())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


router = APIRouter(tags=["OpenAI"], lifespan=_run_worker)
router.include_router(uploads.router)


@router.post("/v1/batches", openapi_extra=json_body(BatchBody))
async def create_batch(call: CurrentCall) -> Response:
    """Start a batch. One whose file is malformed has the status `failed`, and lists the lines at fault."""
    body, database = await call.offload(BatchBody.parse, await call.json()), call.database
    batch: dict[str, Any] = {
        "id": new_id("batch_"),
        "object": "batch",
        "endpoint": body.endpoint,
        "input_file_id": body.input_file_id,
        "completion_window": body.completion_window,
        "metadata": body.metadata or None,
        "usage": usage_of({}),
        **dict.fromkeys(["output_file_id", "error_file_id", *(f"{time}_at" for time in _TIMESTAMPS)]),
    }
    file = await database.read(files.find, call.owner, body.input_file_id)
    if file.purpose != "batch":
        raise FieldError("input_file_id", f"names a file whose purpose is {file.purpose}; it must be batch")
    with TemporaryFile() as copy:
        async for chunk in files.chunks(database, file):
            copy.write(chunk)
        copy.seek(0)
        lines = await asyncio.to_thread(lambda: list(islice(scan(copy, call.settings), MAX_ROWS + 1)))
    faults = _faults(lines, body.endpoint)
    pending = [] if faults else await asyncio.to_thread(lambda: [_pending_row(line, call) for line in lines])
    models = {row.model for row in pending}
    batch["model"] = models.pop() if len(models) == 1 else None
    batch["errors"] = {"object": "list", "data": faults} if faults else None
    batch["request_counts"] = {"total": len(pending), "completed": 0, "failed": 0}
    created = await database.write(batches.create, call.owner, batch, pending, body.output_expires_after.seconds)
    call.http.app.state.batch_worker.wake()
    return json_response(created)


@router.get("/v1/batches")
async def list_batches(
    call: CurrentCall, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    """The batches of this API key, the newest first."""
    return json_response(await call.database.read(batches.list_batches, call.owner, PageQuery(after, limit)))


@router.get("/v1/batches/{batch_id}")
async def get_batch(call: CurrentCall, batch_id: str) -> Response:
    """A batch's status and counts."""
    return json_response(await call.database.read(batches.find, call.owner, batch_id))


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(call: CurrentCall, batch_id: str) -> Response:
    """Stop a batch. The rows that are done stay in its output."""
    batch = await call.database.write(batches.cancel, call.owner, batch_id)
    call.http.app.state.batch_worker.wake()
    return json_response(batch)


def _faults(lines: list[RowLocation], endpoint: str) -> list[dict[str, Any]]:
    if not lines:
        return [{"code": "empty_file", "message": "the file has no rows", "line": None, "param": None}]
    if len(lines) > MAX_ROWS:
        message = f"the file has more rows than the limit of {MAX_ROWS:,}"
        return [{"code": "too_many_tasks", "message": message, "line": None, "param": None}]
    wrong_url = HttpError(400, f"url must be the batch's endpoint, {endpoint}", "url_mismatch", "url")
    faults = ((line.number, line.fault or wrong_url) for line in lines if line.url != endpoint)
    listed = islice(faults, MAX_FAULTS_LISTED)
    return [{"code": fault.code, "message": str(fault), "line": line, "param": fault.param} for line, fault in listed]


def _pending_row(line: RowLocation, call: HttpCall) -> PendingRow:
    assert line.custom_id
    model = None
    with suppress(HttpError):  # the row then fails alone, when it is sent
        model = call.service.models.resolve(line.model, ENDPOINTS[line.url])
    return PendingRow(line.custom_id, line.start, line.size, model)
