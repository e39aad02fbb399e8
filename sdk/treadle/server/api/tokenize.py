"""vLLM's `/tokenize` and `/detokenize`."""

import asyncio
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from treadle.server.api.chat.body import ChatBody
from treadle.server.api.chat.request import read_request
from treadle.server.api.common.body import Body, FieldError, ModelName
from treadle.server.api.common.prompts import encode, tokenizer_of, with_media
from treadle.server.calls import CurrentCall
from treadle.server.http.errors import json_response
from treadle.server.http.openapi import json_body

router = APIRouter(tags=["Tokens"])


class TokenizeTextBody(Body):
    model: ModelName = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ChatBody):
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: ModelName = None
    tokens: list[Any] = Field(json_schema_extra={"items": {"type": "integer"}})


@router.post("/tokenize", openapi_extra=json_body(TokenizeTextBody | TokenizeChatBody))
async def tokenize(call: CurrentCall) -> Response:
    """The token ids of a text, or of the prompt that a chat completion with these fields would have."""
    data = await call.json()
    is_chat = data.get("messages") is not None
    core = await call.model(data.get("model"), "chat" if is_chat else None)
    body: TokenizeChatBody | TokenizeTextBody
    if is_chat:
        body = await call.offload(TokenizeChatBody.parse, data)
        request, _ = await call.offload(read_request, body, core.info)
        tokens = list(await asyncio.to_thread(core.prompt_tokens, await with_media(request, call)))
    else:
        body = await call.offload(TokenizeTextBody.parse, data)
        tokens = await asyncio.to_thread(encode, tokenizer_of(core), body.prompt, body.add_special_tokens)

    def listing() -> Response:
        strings = list(map(tokenizer_of(core).raw.id_to_token, tokens)) if body.return_token_strs else None
        counts = {"count": len(tokens), "max_model_len": core.info.max_context}
        return json_response({**counts, "tokens": tokens, "token_strs": strings})

    return await asyncio.to_thread(listing)


@router.post("/detokenize", openapi_extra=json_body(DetokenizeBody))
async def detokenize(call: CurrentCall) -> Response:
    """The text of token ids."""
    data = await call.json()
    core = await call.model(data.get("model"))
    tokens, tokenizer = (await call.offload(DetokenizeBody.parse, data)).tokens, tokenizer_of(core)

    def text() -> str:
        for token in tokens:
            if type(token) is not int or not 0 <= token < 2**31 or tokenizer.raw.id_to_token(token) is None:
                raise FieldError("tokens", f"has {token!r:.60}, which is not one of the model's token ids")
        return tokenizer.decode(tokens)

    return json_response({"prompt": await call.offload(text)})
