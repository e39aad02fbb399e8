"""The server's end of the remote SDK: a core's requests and items as they are, with no protocol in between."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from treadle.concurrency.flow import AsyncStream, Flow, Wait, finish_async
from treadle.cores.pooling import PoolingRequest
from treadle.cores.reading.media_text import ReadRequest
from treadle.cores.remote import ERROR_HEADER
from treadle.cores.remote.requests import AnyRequest, read_request
from treadle.cores.remote.wire import JOB_ROUTE, MODEL_ROUTE, READ_ROUTE, Failure, ModelCard, UpdateBatch, write_event
from treadle.cores.speech import SpeechRequest
from treadle.reading.jobs import reading_flow
from treadle.server.api.common.body import Body, JsonObject, ListOf, ModelName
from treadle.server.api.common.length import MIN_MESSAGE_LIMIT, check_message_count, exceeds_count
from treadle.server.api.pooling.body import check_size
from treadle.server.calls import CurrentCall, HttpCall
from treadle.server.http.bodies import parse_json
from treadle.server.http.errors import HttpError
from treadle.server.http.openapi import json_body
from treadle.server.http.streaming import EventStream, wake_on_tick
from treadle.types.job import Core, ModelKind
from treadle_types.errors import ModelError, RequestError

router = APIRouter(tags=["Remote SDK"])


class ModelBody(Body, extra="ignore"):
    model: ModelName = None


class JobBody(ModelBody):
    """The line of JSON that begins the body. The bytes of the media follow it."""

    request: JsonObject
    sizes: ListOf[Annotated[int, Field(ge=1)]] = Field([], description="The length of each file that follows.")
    transcriber: bool = Field(False, description="Send it to the model's transcriber.")


@router.post(MODEL_ROUTE, openapi_extra=json_body(ModelBody))
async def describe(call: CurrentCall) -> Response:
    """Load a model and describe it, for `LLM(model, base_url=)` alone."""
    body = ModelBody.parse(await call.json())

    async def events() -> AsyncGenerator[str, None]:  # a stream, for its heartbeats during a long load
        models = call.service.models
        entry = models.entries[models.resolve(body.model)]
        if not entry.asleep:  # its caller may have come to wake it
            await call.model(entry.name)
        card = _card(entry.core, entry.listing.options)
        yield write_event(UpdateBatch([card], last=True))

    return await EventStream(events(), _failure).wait_for_first()


@router.post(JOB_ROUTE, openapi_extra=json_body(JobBody))
async def run(call: CurrentCall) -> Response:
    """Run one request, for `LLM(model, base_url=)` alone."""
    body, request = await _receive(call)
    if isinstance(request, ReadRequest):
        raise RequestError(f"a ReadRequest goes to {READ_ROUTE}")
    kind: ModelKind | None = "pooling" if isinstance(request, PoolingRequest) else None
    if isinstance(request, SpeechRequest) and not body.transcriber:
        kind = "speech"

    async def events() -> AsyncGenerator[str, None]:
        core = await call.model(body.model, kind)
        if body.transcriber:
            if not isinstance(request, SpeechRequest) or getattr(core.local, "transcriber", None) is None:
                raise ModelError(f"{core.info.model} has no transcriber for this request")
            core = core.for_helper(core.local.transcriber)
        async with aclosing(AsyncStream(_relay(core, request))) as texts:
            async for text in texts:
                yield text

    return await EventStream(events(), _failure).wait_for_first()


@router.post(READ_ROUTE, openapi_extra=json_body(JobBody))
async def read(call: CurrentCall) -> Response:
    """Read one file into words with a chat model's reader and transcriber, for `LLM(model, base_url=)` alone."""
    body, request = await _receive(call)
    if not isinstance(request, ReadRequest):
        raise RequestError(f"a {type(request).__name__} goes to {JOB_ROUTE}")

    async def events() -> AsyncGenerator[str, None]:
        core = await call.model(body.model, "chat")
        text = await finish_async(reading_flow(core, request.item, cache_scope=request.cache_scope))
        yield await asyncio.to_thread(write_event, UpdateBatch([text], last=True))  # a long document has many words

    return await EventStream(events(), _failure).wait_for_first()


async def _receive(call: HttpCall) -> tuple[JobBody, AnyRequest]:
    data = await call.body()
    end = data.find(b"\n") + 1 or len(data)
    body = await call.offload(lambda: JobBody.parse(parse_json(data[:end], call.settings)))
    match body.request:
        case {"prompt": {"turns": turns}} if await call.offload(exceeds_count, MIN_MESSAGE_LIMIT, turns):
            core = await call.model(body.model, "chat")
            await call.offload(check_message_count, turns, core.info)
    request = await call.offload(read_request, body.request, body.sizes, memoryview(data)[end:])
    if isinstance(request, PoolingRequest):
        check_size(request, call.settings)
    return body, request


def _relay(core: Core, request: AnyRequest) -> Flow[str, None]:
    with core.submit(request) as job:
        wait = Wait(partial(job.when_ready, each=True))
        last = False
        while not last:
            yield wait
            items, last = job.take(), job.exhausted
            if items or last:
                yield write_event(UpdateBatch(items, last))
            is_throttled = len(job.times) > 1  # admission alone starts no rest, so the first token is never late
            wait = Wait(partial(wake_on_tick, job) if is_throttled else partial(job.when_ready, each=True))


def _card(core: Any, given: Any) -> ModelCard:
    defaults: Any = getattr(getattr(core, "engine", None), "options", None)
    options = (asdict(defaults) if defaults else {}) | dict(given)
    if hasattr(core, "reader_name"):
        options["reader"] = core.reader_name
    transcriber = getattr(core, "transcriber", None)
    return ModelCard(
        core.info, core.identity, json.loads(json.dumps(options, default=str)), transcriber and _card(transcriber, {})
    )


def _failure(refusal: HttpError) -> str:
    return write_event(Failure(refusal.headers.get(ERROR_HEADER, ""), str(refusal)))
