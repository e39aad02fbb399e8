"""OpenAI's batch file format, and sending one of its rows. The server and `treadle batch` both use this."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, get_args

from pydantic import Field
from starlette.types import ASGIApp, Message

from treadle.server.api.batches.spans import row_spans
from treadle.server.api.common.body import Body, JsonObject
from treadle.server.encoding import compact, new_id
from treadle.server.http.bodies import parse_json
from treadle.server.http.errors import HttpError
from treadle.server.settings import ServerSettings
from treadle.types.job import ModelKind
from treadle_types.errors import RequestError

ChatEndpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses"]
Endpoint = Literal[ChatEndpoint, "/v1/embeddings", "/v1/rerank"]

ENDPOINTS: Mapping[str, ModelKind] = {
    url: "chat" if url in get_args(ChatEndpoint) else "pooling" for url in get_args(Endpoint)
}
MAX_CUSTOM_ID = 512  # characters
PRIORITY = 1_000_000  # after every request that someone is waiting for
OVERLOAD_PAUSE = 1.0


class RowId(Body, extra="ignore"):
    """A row's id alone, by which a row that is otherwise malformed can be reported."""

    custom_id: str = Field(min_length=1, max_length=MAX_CUSTOM_ID)


class BatchRow(RowId, extra="forbid"):
    """One line of a batch's input."""

    method: Literal["POST"] = "POST"
    url: Endpoint
    body: JsonObject


@dataclass(frozen=True, slots=True)
class RowLocation:
    """Where a row is in its file, with the fields needed to schedule it. One with a `fault` cannot be sent."""

    number: int
    start: int
    size: int
    custom_id: str | None = None
    url: str = ""
    model: str | None = None  # empty if it is not a name
    fault: HttpError | None = None


def scan(file: BinaryIO, settings: ServerSettings) -> Iterator[RowLocation]:
    """Each row, however the file was saved. This blocks."""
    seen: dict[str, int] = {}
    for number, start, data in row_spans(file):
        members, custom_id = None, None
        try:
            members = _parse_line(data, settings)
            custom_id = RowId.parse(members).custom_id
            if first := seen.get(custom_id):
                raise HttpError(400, f"custom_id is the same as on line {first}", "duplicate_custom_id", "custom_id")
            seen[custom_id] = number
            row = BatchRow.parse(members)
            model = row.body.get("model")  # every line is kept, so none may keep a parsed value of any size
            yield RowLocation(
                number, start, len(data), custom_id, row.url, model if isinstance(model, str | None) else ""
            )
        except (HttpError, RequestError) as error:
            fault = HttpError.of(error)
            code = fault.code or ("invalid_json_line" if members is None else "invalid_request")
            # A new one, as the first's traceback holds the whole line.
            yield RowLocation(number, start, len(data), custom_id, fault=HttpError(400, str(fault), code, fault.param))


def read_row(data: bytes, settings: ServerSettings) -> BatchRow:
    return BatchRow.parse(_parse_line(data, settings))


def _parse_line(data: bytes, settings: ServerSettings) -> dict[str, Any]:
    try:
        return parse_json(bytearray(data), settings)
    except HttpError as refusal:
        raise HttpError(400, str(refusal).replace("the body", "the line", 1), refusal.code) from None


async def send(app: ASGIApp, row: BatchRow, model: str | None, owner: str = "") -> dict[str, Any]:
    """The row's line of output. It goes through the app like any request, but waits out an overload."""
    if row.body.get("stream"):
        return failure(row.custom_id, "unsupported_parameter", "a row of a batch cannot be streamed; leave out stream")
    data = await asyncio.to_thread(_encoded, row.body | ({"model": model} if model else {}))
    while (response := await _post(app, row.url, data, owner))["status_code"] in (429, 503):
        await asyncio.sleep(OVERLOAD_PAUSE)
    error = None
    if response["status_code"] != 200:
        refusal = response["body"]["error"]
        error = {"code": refusal["code"] or refusal["type"], "message": refusal["message"]}
    return {"id": new_id("batch_req_"), "custom_id": row.custom_id, "response": response, "error": error}


def failure(custom_id: str | None, code: str | None, message: str) -> dict[str, Any]:
    """The line of output for a row that was never sent."""
    error = {"code": code, "message": message}
    return {"id": new_id("batch_req_"), "custom_id": custom_id, "response": None, "error": error}


def output_line(result: Mapping[str, Any]) -> str:
    return compact(result) + "\n"


def _encoded(body: JsonObject) -> bytes:
    """The body with 1.0 as 1. Spreadsheets and data frames write integers so, and JSON does not tell them apart."""

    def number(text: str) -> int | float:
        return int(value) if (value := float(text)).is_integer() and abs(value) <= 2**53 else value

    return json.dumps(json.loads(json.dumps(body), parse_float=number)).encode()


async def _post(app: ASGIApp, path: str, data: bytes, owner: str) -> dict[str, Any]:
    unread: list[Message] = [{"type": "http.request", "body": data}]
    sent: list[Message] = []

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future()  # this client never goes

    async def take(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
    await app(scope | {"treadle.inner": (owner, PRIORITY)}, receive, take)
    head, *pieces = sent
    body = json.loads(b"".join(piece.get("body", b"") for piece in pieces))
    return {"status_code": head["status"], "request_id": dict(head["headers"])[b"x-request-id"].decode(), "body": body}
