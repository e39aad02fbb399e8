"""OpenAI's embeddings, the rerank API of Cohere and Jina, and vLLM's classify."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from treadle.concurrency.flow import finish_async
from treadle.cores.pooling import Pooled, PoolingRequest, pooled
from treadle.server.api.common.fields import Fields
from treadle.server.api.common.prompts import tokenizer_of
from treadle.server.api.pooling import fields, replies
from treadle.server.api.pooling.fields import check_size
from treadle.server.calls import Call
from treadle.server.http.openapi import json_body

__all__ = ["check_size", "router"]

QUICK_BYTES = 1 << 16  # a larger result is written off the event loop

router = APIRouter(tags=["pooling"])


@router.post("/v1/embeddings", openapi_extra=json_body(fields.EMBEDDINGS))
async def embeddings(http: Request) -> Response:
    """A vector for each input, or for each of its tokens."""
    return await _respond(http, fields.read_embeddings, replies.embeddings)


@router.post("/v1/rerank", openapi_extra=json_body(fields.RERANK))
async def rerank(http: Request) -> Response:
    """Documents in order of relevance to a query."""
    return await _respond(http, fields.read_rerank, replies.ranking)


@router.post("/classify", openapi_extra=json_body(fields.CLASSIFY))
async def classify(http: Request) -> Response:
    """The probability of each label, for each input."""
    return await _respond(http, fields.read_classify, replies.classes)


async def _respond(
    http: Request,
    read: Callable[[dict[str, Any], int], PoolingRequest],
    write: Callable[[replies.ParsedPooling, Pooled], bytes],
) -> Response:
    call = Call.of(http)
    body = Fields(await call.json()).given
    request = await call.aside(read, body, call.settings.max_inputs)
    name, core = await call.model(body.get("model"), "pooling")
    if request.task == "embed" and "tokenizer" not in body and not all(isinstance(it, str) for it in request.inputs):
        fields.check_token_ids(request, tokenizer_of(core))
    result = await finish_async(pooled(core, request))
    asked = replies.ParsedPooling(call.id, name, body, request)
    quick = len(result.values) < QUICK_BYTES
    content = write(asked, result) if quick else await asyncio.to_thread(write, asked, result)
    return Response(content, media_type="application/json")
