"""OpenAI's Responses, streamed and stored."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from treadle.concurrency.flow import AsyncStream
from treadle.cores import Core
from treadle.server.api.common.generation import read_body
from treadle.server.api.common.length import check_message_count
from treadle.server.api.common.prefill import prefill
from treadle.server.api.common.prompts import with_media
from treadle.server.api.common.replies import complete_reply
from treadle.server.api.responses.body import InputTokensBody, ResponseBody
from treadle.server.api.responses.conversation import read_items, truncate_to_fit
from treadle.server.api.responses.replies import ResponseBuilder, ResponseEventWriter
from treadle.server.api.responses.request import ParsedResponse, read_response
from treadle.server.calls import CurrentCall, HttpCall
from treadle.server.http.errors import HttpError, json_response
from treadle.server.http.openapi import json_body
from treadle.server.http.streaming import EventStream, stream_texts
from treadle.server.registry.metering import ServedCore
from treadle.server.store import responses
from treadle.server.store.pagination import PageQuery
from treadle.server.store.responses import Item

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/responses", openapi_extra=json_body(ResponseBody))
async def create_response(call: CurrentCall) -> Response:
    """Answer a conversation, and store the response unless `store` is false."""
    body, core = await read_body(call, ResponseBody)
    parsed, items = await _read(body, call, core)
    builder = ResponseBuilder(core.name, parsed)
    if body.stream:
        writer = ResponseEventWriter(builder)
        events = _events(call, core, builder, items, writer)
        return await EventStream(events, writer.fail, writer.begin(), writer.heartbeat).wait_for_first()
    if parsed.prewarms:
        response = builder.finished(await prefill(core, parsed.request))
    else:
        response = builder.complete(await complete_reply(core, parsed.request))
    await _store(call, builder, items)
    return json_response(response)


@router.post("/v1/responses/input_tokens", openapi_extra=json_body(InputTokensBody))
async def count_input_tokens(call: CurrentCall) -> Response:
    """Count the tokens of the prompt that a response would have."""
    body, core = await read_body(call, InputTokensBody)
    parsed, _ = await _read(body, call, core)
    count = len(await asyncio.to_thread(core.prompt_tokens, parsed.request))
    return json_response({"object": "response.input_tokens", "input_tokens": count})


@router.get("/v1/responses/{response_id}")
async def get_response(call: CurrentCall, response_id: str, stream: bool = False) -> Response:
    """A stored response."""
    if stream:
        raise HttpError(400, "a stored response cannot be streamed again", "unsupported_parameter", "stream")
    body = await call.database.read(responses.body, call.owner, response_id)
    return Response(body, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(call: CurrentCall, response_id: str) -> Response:
    """Delete a stored response. Those that follow from it keep their conversation."""
    await call.database.write(responses.delete, call.owner, response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(
    call: CurrentCall,
    response_id: str,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """The conversation that a stored response answered."""
    page = PageQuery(after, limit, order)
    items = await call.database.read(responses.items, call.owner, response_id, with_output=False)
    bodies = [item.body for item in (items if order == "asc" else reversed(items))]
    if after is not None:
        if not (indexes := [index for index, body in enumerate(bodies) if body["id"] == after]):
            raise page.cursor_error()
        bodies = bodies[indexes[-1] + 1 :]
    return json_response(page.listing(bodies))


async def _read(body: InputTokensBody, call: HttpCall, core: ServedCore) -> tuple[ParsedResponse, list[Item]]:
    await call.offload(check_message_count, body.input, core.info)
    items, conversation = await read_items(body, call)
    parsed = await call.offload(read_response, body, conversation, core.info)
    await parsed.tools.compile_grammars()
    request = await with_media(parsed.request, call)
    if body.truncation == "auto":
        request = await asyncio.to_thread(truncate_to_fit, request, core)
    return replace(parsed, request=request), items


async def _events(
    call: HttpCall, core: Core, builder: ResponseBuilder, items: list[Item], writer: ResponseEventWriter
) -> AsyncGenerator[str]:
    if builder.parsed.prewarms:
        builder.finished(await prefill(core, builder.parsed.request))
    else:
        async with AsyncStream(stream_texts(core, builder.parsed.request, writer)) as texts:
            async for text in texts:
                yield text
    if builder.response["status"] != "failed":
        await _store(call, builder, items)
        yield writer.last()


async def _store(call: HttpCall, builder: ResponseBuilder, items: list[Item]) -> None:
    if builder.response["store"]:
        await call.database.write(responses.save, call.owner, builder.response, items)
