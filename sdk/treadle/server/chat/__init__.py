"""OpenAI's chat completions."""

from typing import Any

from starlette.responses import Response

from treadle.answer import answer
from treadle.core import Core
from treadle.core.flow import finish_async
from treadle.server.chat.fields import read_request, read_streaming
from treadle.server.chat.replies import ChunkWriter, completion
from treadle.server.errors import json_response
from treadle.server.intake import with_media_fetched
from treadle.server.settings import Settings
from treadle.server.streaming import EventStream


async def respond(body: dict[str, Any], model: str, core: Core, settings: Settings) -> Response:
    streamed, with_usage = read_streaming(body)
    request = await with_media_fetched(read_request(body), settings.media)
    if streamed:
        return await EventStream.open(core, request, ChunkWriter(model, request, with_usage))
    reply = await finish_async(answer(core, request))
    for choice in reply.choices:
        if choice.error and choice.finish_reason != "length":  # a cut answer says so itself
            raise choice.error
    return json_response(completion(model, request, reply))
