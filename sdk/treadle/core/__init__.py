"""Request in, events out: what the SDK, the command and the server all sit on.

A `Core` takes a `Request` and gives a `Job`. `treadle.answer` turns jobs into validated replies, as flows, and
`treadle.core.flow` runs a flow from a thread or from asyncio:

    core = open_core(model, quantization="int8")
    request = chat_request(messages, tools=tools, temperature=0)      # treadle.intake
    reply = await finish_async(answer(core, request, retries=1))      # or finish(...) on a thread

    async with AsyncStream(updates(core, request)) as stream:         # or Stream(...); leaving cancels
        async for update in stream:
            ...
    stream.reply
"""

from treadle.core.job import Core, End, Info, Job, Logprob, Update, Usage
from treadle.core.loading import open_core

__all__ = ["Core", "End", "Info", "Job", "Logprob", "Update", "Usage", "open_core"]
