"""A user's program, which `test_package.py` checks with `mypy --strict`. An ignore that is not needed fails it too."""

from pathlib import Path
from typing import Any, Literal, assert_type

from pydantic import BaseModel

import treadle
from treadle import LLM, MCP, AsyncLLM, Event, Image, Message, Part, Reply, Sampling, ToolCall, TreadleError
from treadle.testing import Scripted


class Receipt(BaseModel):
    total: float


def add(a: int, b: int) -> int:
    return a + b


def show(event: Event) -> None:
    if event.type == "text":
        assert_type(event.text, str)
    elif event.type == "tool_call":
        assert_type(event.call, ToolCall)


def blocking(parts: list[Part], history: list[Message], sampling: Sampling, schema: dict[str, Any]) -> Reply:
    with LLM(Scripted(["hi"]), quantization="int8") as llm:
        assert_type(llm.chat([Image("a.png"), Path("b.png"), "Read."], schema=Receipt).parsed, Receipt)
        assert_type(llm.chat(parts, schema=list[Receipt], **sampling).parsed, list[Receipt])
        assert_type(llm.chat(history, schema=Literal["a", "b"]).parsed, Literal["a", "b"])
        assert_type(llm.chat("x", schema=Receipt | None).choices[0].parsed, Receipt | None)
        assert_type(llm.chat("x", schema=schema).parsed, Any)
        assert_type(llm.chat("x", schema={"type": "integer"}).parsed, Any)
        assert_type(llm.chat([{"role": "user", "content": ["x", Image(b"")]}]).text, str)
        assert_type(llm.generate([1, 2], schema=int).parsed, int)
        assert_type(llm.run("x", tools=[add, MCP(["server"]), schema], schema=Receipt).parsed, Receipt)
        with llm.stream("x", schema=Receipt) as stream:
            for event in stream:
                show(event)
        assert_type(stream.reply.parsed, Receipt)
        for result in llm.map(([Image(path), "Read."] for path in Path().glob("*")), schema=Receipt):
            if not isinstance(result, TreadleError):
                assert_type(result.parsed, Receipt)
        assert_type(llm.classify("x", truncate=True, timeout=1), dict[str, float])
        assert_type(llm.classify(["x"], per_token=True), list[list[treadle.TextSpan]])
        llm.chat("x", reasoning_effort="max")
        llm.chat("x", temprature=0)  # type: ignore[call-overload]
        llm.chat("x", temperature="hot")  # type: ignore[call-overload]
        _ = treadle.Missing  # type: ignore[attr-defined]
        return llm.chat([*llm.chat("x").messages, {"role": "user", "content": "More."}])


async def asynchronous() -> None:
    async with AsyncLLM("a/model") as llm:
        assert_type((await llm.chat("x", schema=Receipt)).parsed, Receipt)
        assert_type((await llm.run("x", tools=[add], schema=Receipt)).parsed, Receipt)
        async with llm.run_stream("x", tools=[add], schema=Receipt) as stream:
            async for event in stream:
                show(event)
        assert_type(stream.reply.parsed, Receipt)
        async for result in llm.map(["a", "b"], schema=Receipt):
            assert_type(result, Reply[Receipt] | TreadleError)
