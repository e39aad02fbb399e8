"""The page's routes. A record and a page are named by their indices, so no request can name a file."""

import re
from importlib.resources import files
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from treadle.review.access import AccessCheck
from treadle.review.documents import DocumentOpener, ReviewPage, to_jpeg
from treadle.review.job import ReviewJob
from treadle.server.http.errors import json_response
from treadle_multimodal import Content
from treadle_types.errors import MediaError, RequestError, TreadleError

PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
MAX_RECORD_BYTES = 16 << 20
CHUNK_BYTES = 1 << 20


def create_app(job: ReviewJob, documents: DocumentOpener, secret: str) -> ASGIApp:
    """The page is at /SECRET/."""
    page_folder = files("treadle.review.page")
    page_files = {file.name: file for file in page_folder.iterdir() if file.name.partition(".")[2] in PAGE_TYPES}

    def page_file(http: Request) -> Response:
        if (name := http.path_params.get("name", "page.html")) not in page_files:
            raise HTTPException(404)
        return Response(page_files[name].read_bytes(), media_type=PAGE_TYPES[name.partition(".")[2]])

    def record_index(http: Request) -> int:
        return _index(http, "index", len(job.results.records))

    async def save(http: Request) -> Response:
        index, body = record_index(http), bytearray()
        async for chunk in http.stream():
            body += chunk
            if len(body) > MAX_RECORD_BYTES:
                raise HTTPException(413, f"the record is larger than the limit of {MAX_RECORD_BYTES:,} bytes")
        try:
            text = body.decode()
        except UnicodeError:
            raise RequestError("the record is not text in UTF-8") from None
        return json_response(await run_in_threadpool(job.save, index, text))

    def pages(http: Request) -> list[ReviewPage]:
        record = job.results.records[record_index(http)]
        return documents.pages(job.results.locate(record), record.get("attachment"), record.get("pages"))

    def page(http: Request) -> ReviewPage:
        found = pages(http)
        return found[_index(http, "position", len(found))]

    def picture(http: Request) -> Response:
        if (turns := http.query_params.get("turns", "0")) not in ("0", "1", "2", "3"):
            raise RequestError("turns must be from 0 to 3")
        pictures = page(http).pictures
        return Response(to_jpeg(pictures[_index(http, "picture", len(pictures))], int(turns)), media_type="image/jpeg")

    def recording(http: Request) -> Content:
        if (content := page(http).recording) is None:
            raise HTTPException(404)
        return content

    page_routes = [
        Route("/pictures/{picture}", picture),
        Route("/turns", lambda http: json_response(documents.quarter_turns(page(http)))),
        Route("/recording", lambda http: _playable(http, recording(http))),
        Route("/sound", lambda http: _playable(http, documents.wav(recording(http)))),
    ]
    routes = [
        Route("/", page_file),
        Route("/job", lambda http: json_response(job.overview())),
        Route("/records/{index}", lambda http: json_response(job.record(record_index(http)))),
        Route("/records/{index}", save, methods=["PUT"]),
        Route("/records/{index}/pages", lambda http: json_response([documents.describe(page) for page in pages(http)])),
        Mount("/records/{index}/pages/{position}", routes=page_routes),
        Route("/{name}", page_file),
    ]
    handlers: dict[Any, Any] = dict.fromkeys((TreadleError, OSError, Exception), _failure)
    return AccessCheck(Starlette(routes=[Mount(f"/{secret}", routes=routes)], exception_handlers=handlers), secret)


def _index(http: Request, name: str, count: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text := http.path_params[name]) or int(text) >= count:
        raise HTTPException(404)
    return int(text)


def _failure(http: Request, error: Exception) -> Response:
    message = str(error) if isinstance(error, TreadleError) else repr(error)
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    status = 422 if isinstance(error, RequestError | MediaError) else 500
    return PlainTextResponse(message.encode(errors="replace"), status)


def _playable(http: Request, content: Content) -> Response:
    """A recording, from the byte that the browser asks for. Its player tells the format from the bytes."""
    start, end, headers = 0, content.size, {"Accept-Ranges": "bytes"}
    if byte_range := re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{0,18})", http.headers.get("range", "")):
        start, end = int(byte_range[1]), min(int(byte_range[2] or end) + 1, end)
        if start >= end:
            raise HTTPException(416, headers={"Content-Range": f"bytes */{content.size}"})
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{content.size}"

    def read(offset: int) -> bytes:
        with content.open() as file:
            file.seek(offset)
            return file.read(min(CHUNK_BYTES, end - offset))

    headers["Content-Length"] = str(end - start)
    chunks = map(read, range(start, end, CHUNK_BYTES))
    return StreamingResponse(chunks, 206 if byte_range else 200, headers, "application/octet-stream")
