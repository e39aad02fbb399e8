"""What the protocols' replies have in common."""

from typing import Any

from treadle.concurrency.flow import finish_async
from treadle.cores import Core, Logprob, Usage
from treadle.server.encoding import compact
from treadle.server.http.errors import HttpError, openai_error
from treadle.structured.answer import answer
from treadle.types.reply import Reply
from treadle.types.request import Request

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def data_event(value: Any) -> str:
    return f"data: {compact(value)}\n\n"


def named_event(kind: str, **members: Any) -> str:
    return f"event: {kind}\n{data_event({'type': kind, **members})}"


def error_event(refusal: HttpError) -> str:
    """How OpenAI's streams of unnamed events end when they fail."""
    return data_event(openai_error(refusal))


async def complete_reply(core: Core, request: Request) -> Reply:
    """A client's whole reply. Raises `OutputError` if any choice is invalid."""
    reply = await finish_async(answer(core, request, untrusted=True))
    for choice in reply.choices:
        if choice.error and choice.finish_reason != "length":  # a cut answer says so itself
            raise choice.error
    return reply


def logprob_entry(token: Logprob) -> dict[str, Any]:
    def entry(token: Logprob) -> dict[str, Any]:
        return {"token": token.token, "logprob": max(MIN_LOGPROB, token.logprob), "bytes": list(token.token_bytes)}

    return {**entry(token), "top_logprobs": [entry(other) for other in token.top]}


def completion_usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def notices(reply: Reply) -> dict[str, Any]:
    """What the caller should know about how its media was read, as a member of the reply if there is any."""
    return {"notices": list(reply.notices)} if reply.notices else {}
