"""OpenAI's chat completions."""

import asyncio

from fastapi import APIRouter, Request, Response

from treadle.server.api.chat.fields import read_request
from treadle.server.api.chat.replies import ChunkWriter, completion
from treadle.server.api.chat.schema import BODY
from treadle.server.api.common.fields import Fields
from treadle.server.api.common.options import read_streaming
from treadle.server.api.common.prompts import with_media
from treadle.server.api.common.replies import whole_reply
from treadle.server.calls import Call
from treadle.server.http.errors import json_response
from treadle.server.http.openapi import json_body
from treadle.server.http.streaming import EventStream

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/chat/completions", openapi_extra=json_body(BODY))
async def create_chat_completion(http: Request) -> Response:
    """Answer a conversation."""
    call = Call.of(http)
    fields = Fields(await call.json())
    model, core = await call.model(fields.raw("model"), "chat")
    streamed, with_usage = read_streaming(fields)
    request, tools = await call.aside(read_request, fields, core.info)
    await tools.compile_grammars()
    request = await with_media(request, call)
    if streamed:
        return await EventStream.open(core, request, ChunkWriter(model, request, tools, with_usage))
    reply = await whole_reply(core, request)

    def response() -> Response:
        return json_response(completion(model, request, tools, reply))

    return await asyncio.to_thread(response) if request.sampling.get("logprobs") else response()
