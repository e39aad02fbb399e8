"""vLLM's `/tokenize` and `/detokenize`."""

import asyncio

from fastapi import APIRouter, Request, Response

from treadle.server.api.chat.fields import read_request
from treadle.server.api.chat.schema import MESSAGES, TOOLS
from treadle.server.api.common.fields import Fields
from treadle.server.api.common.prompts import encode, tokenizer_of, with_media
from treadle.server.api.common.schemas import BOOLEAN, INTEGER, PROMPTING, STRING, either, list_of, record
from treadle.server.calls import Call
from treadle.server.http.errors import json_response
from treadle.server.http.openapi import json_body

_TEXT = record("prompt", model=STRING, prompt=STRING, add_special_tokens=BOOLEAN, return_token_strs=BOOLEAN)
_CHAT = record("messages", model=STRING, messages=MESSAGES, tools=TOOLS, return_token_strs=BOOLEAN, **PROMPTING)

router = APIRouter(tags=["Tokens"])


@router.post("/tokenize", openapi_extra=json_body(either(_TEXT, _CHAT)))
async def tokenize(http: Request) -> Response:
    """The token ids of a text, or of the prompt that a chat completion with these fields would have."""
    call = Call.of(http)
    fields = Fields(await call.json())
    with_strings = fields.flag("return_token_strs")
    _, core = await call.model(fields.raw("model"), "chat" if "messages" in fields.given else None)
    if "messages" in fields.given:
        request, _ = await call.aside(read_request, fields, core.info)
        tokens = list(await asyncio.to_thread(core.prompt_tokens, await with_media(request, call)))
    else:
        text, with_special = fields.need("prompt", str), fields.flag("add_special_tokens", True)
        fields.finish()
        tokens = await asyncio.to_thread(encode, tokenizer_of(core), text, with_special)

    def listing() -> Response:
        strings = list(map(tokenizer_of(core).raw.id_to_token, tokens)) if with_strings else None
        counts = {"count": len(tokens), "max_model_len": core.info.max_context}
        return json_response({**counts, "tokens": tokens, "token_strs": strings})

    return await asyncio.to_thread(listing)


@router.post("/detokenize", openapi_extra=json_body(record("tokens", model=STRING, tokens=list_of(INTEGER))))
async def detokenize(http: Request) -> Response:
    """The text of token ids."""
    call = Call.of(http)
    fields = Fields(await call.json())
    _, core = await call.model(fields.raw("model"))
    tokens, tokenizer = fields.need("tokens", list), tokenizer_of(core)
    fields.finish()

    def text() -> str:
        for token in tokens:
            if type(token) is not int or not 0 <= token < 2**31 or tokenizer.raw.id_to_token(token) is None:
                raise fields.wrong("tokens", f"has {token!r:.60}, which is not one of the model's token ids")
        return tokenizer.decode(tokens)

    return json_response({"prompt": await call.aside(text)})
