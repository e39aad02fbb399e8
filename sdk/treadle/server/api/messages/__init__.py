"""Anthropic's Messages."""

import asyncio

from fastapi import APIRouter, Response

from treadle.server.api.common.body import FieldError
from treadle.server.api.common.generation import read_body
from treadle.server.api.common.prefill import prefill
from treadle.server.api.common.prompts import with_media
from treadle.server.api.common.replies import complete_reply
from treadle.server.api.messages.body import CountTokensBody, MessagesBody
from treadle.server.api.messages.replies import MessageEventWriter, message, ping, prefill_message, threads_unsupported
from treadle.server.api.messages.request import read_message
from treadle.server.calls import CurrentCall
from treadle.server.http.errors import json_response
from treadle.server.http.openapi import json_body
from treadle.server.http.streaming import EventStream

router = APIRouter(tags=["Anthropic"])


@router.post("/v1/messages", openapi_extra=json_body(MessagesBody))
async def create_message(call: CurrentCall) -> Response:
    """Answer a conversation."""
    data = await call.json()
    core = await call.model(data.get("model"), "chat")
    if data.get("thread") is not None:
        return json_response(threads_unsupported(call.id), 400)
    body = await call.offload(MessagesBody.parse, data)
    if body.stream and body.max_tokens == 0:
        raise FieldError("max_tokens", "must be at least 1 for a stream")
    request = await with_media(await call.offload(read_message, body, core.info), call)
    if body.stream:
        return await EventStream.open(core, request, MessageEventWriter(core.name, body), ping)
    if body.max_tokens == 0:
        return json_response(prefill_message(core.name, await prefill(core, request)))
    text = message(core.name, body, await complete_reply(core, request))
    # A lone surrogate can only be inside a JSON string, where this writes its escape.
    return Response(text.encode(errors="backslashreplace"), media_type="application/json")


@router.post("/v1/messages/count_tokens", openapi_extra=json_body(CountTokensBody))
async def count_tokens(call: CurrentCall) -> Response:
    """Count the tokens of the prompt that a message would have."""
    body, core = await read_body(call, CountTokensBody)
    request = await with_media(await call.offload(read_message, body, core.info), call)
    tokens = await asyncio.to_thread(core.prompt_tokens, request)
    return json_response({"input_tokens": len(tokens)})
