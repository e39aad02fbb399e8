"""Request in, events out: what the SDK, the command and the server all sit on.

A `Core` takes a `Request` and gives a `Job`. `treadle.structured.answer` turns jobs into validated replies, as flows,
and `treadle.concurrency.flow` runs a flow from a thread or from asyncio:

    core = open_core(model, quantization="int8")
    request = chat_request(messages, tools=tools, temperature=0)      # treadle.intake
    reply = await finish_async(answer(core, request, retries=1))      # or finish(...) on a thread

    async with AsyncStream(updates(core, request)) as stream:         # or Stream(...); leaving cancels
        async for update in stream:
            ...
    stream.reply

The cores of `chat`, `speech` and `pooling` run a model in this process, and share `host.Host`. That of `remote` calls
a server.
"""

from treadle.cores.loading import open_core
from treadle.types.job import Core, End, Info, Job, Logprob, Update, Usage

__all__ = ["Core", "End", "Info", "Job", "Logprob", "Update", "Usage", "open_core"]
