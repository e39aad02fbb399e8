"""OpenAI's embeddings, the rerank API of Cohere and Jina, and vLLM's classify."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Response

from treadle.concurrency.flow import finish_async
from treadle.cores.pooling import Pooled, pooled
from treadle.server.api.common.prompts import tokenizer_of
from treadle.server.api.pooling import replies
from treadle.server.api.pooling.body import ClassifyBody, EmbeddingsBody, PoolingBody, RerankBody, check_token_ids
from treadle.server.calls import CurrentCall, HttpCall
from treadle.server.http.openapi import json_body

B = TypeVar("B", bound=PoolingBody)

QUICK_BYTES = 1 << 16  # a larger result is written off the event loop
SPAN_BYTES = 64  # about what one takes in JSON

router = APIRouter(tags=["pooling"])


@router.post("/v1/embeddings", openapi_extra=json_body(EmbeddingsBody))
async def embeddings(call: CurrentCall) -> Response:
    """A vector for each input, or for each of its tokens."""
    return await _respond(call, EmbeddingsBody, replies.embeddings)


@router.post("/v1/rerank", openapi_extra=json_body(RerankBody))
async def rerank(call: CurrentCall) -> Response:
    """Documents in order of relevance to a query."""
    return await _respond(call, RerankBody, replies.ranking)


@router.post("/classify", openapi_extra=json_body(ClassifyBody))
async def classify(call: CurrentCall) -> Response:
    """The probability of each label, for each input or each of its steps; or each input's labelled spans."""
    return await _respond(call, ClassifyBody, replies.classes)


async def _respond(
    call: HttpCall, kind: type[B], write: Callable[[replies.ParsedPooling[B], Pooled], bytes]
) -> Response:
    body = await call.offload(kind.parse, await call.json())
    request = await call.offload(body.request, call.settings.max_inputs)
    core = await call.model(body.model, "pooling")
    if (
        isinstance(body, EmbeddingsBody)
        and not body.tokenizer
        and not all(isinstance(item, str) for item in request.inputs)
    ):
        check_token_ids(request, tokenizer_of(core))
    result = await finish_async(pooled(core, request))
    parsed = replies.ParsedPooling(call.id, core.name, body, request)
    quick = len(result.values) + SPAN_BYTES * sum(map(len, result.spans)) < QUICK_BYTES
    content = write(parsed, result) if quick else await asyncio.to_thread(write, parsed, result)
    return Response(content, media_type="application/json")
