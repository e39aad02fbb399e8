"""OpenAI's chat completions."""

import asyncio

from fastapi import APIRouter, Response

from treadle.server.api.chat.body import ChatBody
from treadle.server.api.chat.replies import ChunkWriter, completion
from treadle.server.api.chat.request import read_request
from treadle.server.api.common.generation import read_body
from treadle.server.api.common.prompts import with_media
from treadle.server.api.common.replies import complete_reply
from treadle.server.calls import CurrentCall
from treadle.server.http.errors import json_response
from treadle.server.http.openapi import json_body
from treadle.server.http.streaming import EventStream

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/chat/completions", openapi_extra=json_body(ChatBody))
async def create_chat_completion(call: CurrentCall) -> Response:
    """Answer a conversation."""
    body, core = await read_body(call, ChatBody)
    request, tools = await call.offload(read_request, body, core.info)
    await tools.compile_grammars()
    request = await with_media(request, call)
    if body.stream:
        writer = ChunkWriter(core.name, request, tools, body.stream_options.include_usage)
        return await EventStream.open(core, request, writer)
    reply = await complete_reply(core, request)

    def response() -> Response:
        return json_response(completion(core.name, request, tools, reply))

    return await asyncio.to_thread(response) if request.sampling.get("logprobs") else response()
