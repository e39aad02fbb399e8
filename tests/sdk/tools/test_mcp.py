import asyncio
import base64
import os
import sys
from pathlib import Path

import pytest

from tests.sdk.agent.test_agent import add, either_face, results
from tests.sdk.test_chat import png
from treadle import LLM, MCP, AsyncLLM, RequestError, ServerError, ToolCall
from treadle.testing import Scripted

pytest.importorskip("mcp")
from tests.sdk.tools.mcp_server import server

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]


@either_face
def test_a_servers_tools_work_beside_functions(run):
    calls = [("double", {"n": 4}), ("add", {"a": 1}), ("double", {"n": "x"}), ("refuse", {})]
    calls += [("picture", {"data": base64.b64encode(png()).decode()})]
    model = Scripted([[ToolCall(*call) for call in calls], "Done."])
    doubled, added, invalid, refused, _ = results(run(model, "x", tools=[add, MCP(server)]).messages)
    assert (doubled, added) == ("8", "2") and "arguments are invalid" in invalid and "not today" in refused
    assert model.requests[1].media[0].source.data == png()
    assert model.requests[0].tools[1]["function"]["description"] == "Twice a number."


def test_only_and_pause_before_know_a_servers_tools():
    model = Scripted([ToolCall("double", {"n": 1})])
    reply = LLM(model).run("x", tools=[MCP(server, only=["double"])], pause_before=["double"])
    assert (reply.finish_reason, len(model.requests[0].tools)) == ("tool_calls", 1)
    with pytest.raises(RequestError, match="no tool named triple"):
        LLM(model).run("x", tools=[MCP(server, only=["triple"])])
    with pytest.raises(RequestError, match="only by run"):
        LLM(model).chat("x", tools=[MCP(server)])


def test_runs_inside_a_with_block_share_one_process_which_then_ends():
    async def main():
        llm = AsyncLLM(Scripted([ToolCall("process"), ""] * 2))
        async with MCP(COMMAND) as tools:
            return {results((await llm.run("x", tools=[tools])).messages)[0] for _ in range(2)}

    (process,) = asyncio.run(main())
    with pytest.raises(ProcessLookupError):
        os.kill(int(process), 0)  # signal 0 only asks whether it exists


def test_a_server_that_dies_fails_its_calls_and_not_the_run():
    reply = LLM(Scripted([ToolCall("crash"), ToolCall("double", {"n": 1}), "Sorry."])).run("x", tools=[MCP(COMMAND)])
    assert reply.text == "Sorry." and [result[:6] for result in results(reply.messages)] == ["Error:"] * 2


@pytest.mark.parametrize("command", [["/nonexistent/server"], [sys.executable, "-c", "pass"]])
def test_a_server_that_does_not_start_is_one_clear_error(command):
    with pytest.raises(ServerError, match=r"^the MCP server .* did not start: .+$"):
        LLM(Scripted([])).run("x", tools=[MCP(command)])
