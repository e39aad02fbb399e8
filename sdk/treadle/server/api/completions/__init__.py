"""OpenAI's completions: text or token ids with no chat template, and the scores that evaluation harnesses ask for."""

import asyncio
import time
from collections.abc import AsyncGenerator, Coroutine, Iterable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import APIRouter, Response

from treadle.concurrency.flow import AsyncStream
from treadle.cores import Core, Usage
from treadle.server.api.common.generation import read_body
from treadle.server.api.common.replies import complete_reply, completion_usage, data_event, error_event
from treadle.server.api.completions.body import CompletionBody
from treadle.server.api.completions.replies import Echo, PromptChoices
from treadle.server.api.completions.request import check_scores, read_completion
from treadle.server.calls import CurrentCall
from treadle.server.encoding import new_id
from treadle.server.http.errors import json_response
from treadle.server.http.openapi import json_body
from treadle.server.http.streaming import EventStream, stream_texts

T = TypeVar("T")

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/completions", openapi_extra=json_body(CompletionBody))
async def create_completion(call: CurrentCall) -> Response:
    """Continue or score prompts."""
    body, core = await read_body(call, CompletionBody)
    requests = await call.offload(read_completion, body, core)
    echoes = [Echo()] * len(requests)
    if body.echo:
        echoes = await asyncio.to_thread(lambda: [Echo.of(request, core, body.with_logprobs) for request in requests])
        check_scores(requests[0], sum(len(echo.tokens) for echo in echoes))
    envelope = {"id": new_id("cmpl-"), "object": "text_completion", "created": int(time.time()), "model": core.name}
    prompts = [PromptChoices(index, requests[index], body, echo, envelope) for index, echo in enumerate(echoes)]
    if body.stream:
        chunks = _chunks(core, prompts, envelope if body.stream_options.include_usage else None)
        return await EventStream(chunks, error_event).wait_for_first()
    replies = await _gather(complete_reply(core, prompt.request) for prompt in prompts)

    def completion() -> Response:
        choices = [choice for prompt, reply in zip(prompts, replies, strict=True) for choice in prompt.complete(reply)]
        return json_response({**envelope, "choices": choices, "usage": _usage(prompts)})

    return await asyncio.to_thread(completion) if body.with_logprobs else completion()


async def _chunks(core: Core, prompts: Sequence[PromptChoices], envelope: dict[str, Any] | None) -> AsyncGenerator[str]:
    """The stream's text. If `envelope` is given, a last chunk with those members has the usage."""
    streams = [AsyncStream(stream_texts(core, prompt.request, prompt)) for prompt in prompts]
    async with aclosing(_interleave(streams)) as texts:
        async for text in texts:
            yield text
    usage = data_event({**envelope, "choices": [], "usage": _usage(prompts)}) if envelope else ""
    yield usage + "data: [DONE]\n\n"


async def _interleave(streams: Sequence[AsyncStream[str, None]]) -> AsyncGenerator[str]:
    """Merge the streams. The first text waits for all, so that a fault in any prompt still gets an HTTP status."""
    pending: dict[asyncio.Future[str | None], AsyncStream[str, None]] = {}
    try:
        yield "".join(await _gather(anext(stream) for stream in streams))
        if len(streams) == 1:  # the usual case needs no tasks
            async for text in streams[0]:
                yield text
            return
        ready = list(streams)
        while pending := pending | {asyncio.ensure_future(anext(stream, None)): stream for stream in ready}:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            texts = {pending.pop(future): future.result() for future in done}
            ready = [stream for stream, text in texts.items() if text is not None]
            yield "".join(filter(None, texts.values()))
    finally:
        for stream in streams:
            await stream.aclose()
        await asyncio.gather(*pending, return_exceptions=True)


async def _gather(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the coroutines together. The first failure cancels the rest."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _usage(prompts: Sequence[PromptChoices]) -> dict[str, Any]:
    return completion_usage(sum((prompt.usage for prompt in prompts), Usage()))
