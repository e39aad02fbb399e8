"""Requests that only fill the prefix cache."""

import asyncio
from dataclasses import replace

from treadle.concurrency.flow import finish_async
from treadle.cores import Core
from treadle.structured.answer import answer
from treadle.structured.instructions import with_format_instructions
from treadle.types.reply import Reply
from treadle.types.request import Request


async def prefill(core: Core, request: Request) -> Reply:
    """Computes the request's prompt. Only the reply's `usage` and `notices` mean anything."""
    shown = await asyncio.to_thread(with_format_instructions, request)
    # The engine must give one token. A grammar could force that one without computing the prompt.
    sampling = {**shown.sampling, "max_tokens": 1, "min_tokens": 0}
    choice = "none" if shown.tool_choice == "none" else "auto"
    reply = await finish_async(
        answer(core, replace(shown, sampling=sampling, shape=None, tool_choice=choice), 0, untrusted=True)
    )
    reply.usage = replace(reply.usage, completion_tokens=0, reasoning_tokens=0)
    return reply
