"""Anthropic's Messages."""

import asyncio

from fastapi import APIRouter, Request, Response

from treadle.server.api.common.fields import Fields
from treadle.server.api.common.prefill import prefill
from treadle.server.api.common.prompts import with_media
from treadle.server.api.common.replies import whole_reply
from treadle.server.api.messages.fields import read_message
from treadle.server.api.messages.replies import MessageEventWriter, message, no_threads, ping, unanswered
from treadle.server.api.messages.schema import BODY, COUNTED
from treadle.server.calls import Call
from treadle.server.http.errors import json_response
from treadle.server.http.openapi import json_body
from treadle.server.http.streaming import EventStream

router = APIRouter(tags=["Anthropic"])


@router.post("/v1/messages", openapi_extra=json_body(BODY))
async def create_message(http: Request) -> Response:
    """Answer a conversation."""
    call = Call.of(http)
    fields = Fields(await call.json())
    model, core = await call.model(fields.raw("model"), "chat")
    streamed = fields.flag("stream")
    if "thread" in fields.given:
        return json_response(no_threads(call.id), 400)
    if (limit := fields.count("max_tokens", 1 if streamed else 0)) is None:
        raise fields.wrong("max_tokens", "is required")
    asked = await call.aside(read_message, fields, core.info)
    request = await with_media(asked.request, call)
    if streamed:
        return await EventStream.open(core, request, MessageEventWriter(model, asked), ping)
    if limit == 0:
        return json_response(unanswered(model, await prefill(core, request)))
    text = message(model, asked, await whole_reply(core, request))
    # A lone surrogate can only be inside a JSON string, where this writes its escape.
    return Response(text.encode(errors="backslashreplace"), media_type="application/json")


@router.post("/v1/messages/count_tokens", openapi_extra=json_body(COUNTED))
async def count_tokens(http: Request) -> Response:
    """Count the tokens of the prompt that a message would have."""
    call = Call.of(http)
    fields = Fields(await call.json())
    _, core = await call.model(fields.raw("model"), "chat")
    asked = await call.aside(read_message, fields, core.info)
    tokens = await asyncio.to_thread(core.prompt_tokens, await with_media(asked.request, call))
    return json_response({"input_tokens": len(tokens)})
