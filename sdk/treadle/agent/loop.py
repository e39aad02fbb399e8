"""The agent loop: ask the model, run its tool calls, show it their results, and repeat."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from treadle.agent.toolbox import RunnableTool, Toolbox
from treadle.concurrency.flow import Flow, until
from treadle.intake import chat_request
from treadle.intake.tools import read_tool_choice, read_tools
from treadle.structured.answer import answer, events
from treadle.tools.mcp import MCP
from treadle.types.job import Core, End, Usage
from treadle.types.reply import Reply, ReplyBuilder
from treadle.types.request import PastCall, Request, Turn, to_messages
from treadle.types.snapshots import with_snapshots
from treadle_types.errors import RequestError, StepLimitError
from treadle_types.events import Event, ToolCall

if TYPE_CHECKING:
    from treadle_multimodal import MediaPolicy


class Agent:
    """One call of `run`. The constructor validates its arguments, and `steps` is the flow."""

    def __init__(
        self,
        input: Any,
        options: Mapping[str, Any],
        *,
        retries: int,
        max_steps: int,
        pause_before: Any,
        decisions: Any,
        streamed: bool,
        asynchronous: bool,
        has_timeout: bool,
    ) -> None:
        others = {name: value for name, value in options.items() if name not in ("tools", "tool_choice")}
        self._request = chat_request(input, **others)  # the tools are known only once their servers have answered
        if self._request.sampling.get("n", 1) != 1 or options.get("continue_final_message"):
            raise RequestError("n and continue_final_message do not apply to an agent loop")
        tools = options.get("tools") or ()
        if not isinstance(tools, list | tuple):
            raise RequestError(f"tools must be a list, not {type(tools).__name__}")
        self._tools = [_function_tool(tool) if callable(tool) else tool for tool in tools]
        self._servers = [tool for tool in tools if isinstance(tool, MCP)]
        self._tool_choice = options.get("tool_choice")
        pauses = [pause_before] if isinstance(pause_before, str) or callable(pause_before) else pause_before or ()
        self._pause_before = {_function_tool(pause).name if callable(pause) else pause for pause in pauses}
        self._decisions = _read_decisions(decisions, self._request.turns)
        self._retries, self._max_steps, self._streamed, self._asynchronous = retries, max_steps, streamed, asynchronous
        self._has_timeout = has_timeout

    def steps(self, core: Core, policy: "MediaPolicy | None") -> Flow[Event, Reply]:
        return with_snapshots(self._request, policy, partial(self._run_with_servers, core))

    def _run_with_servers(self, core: Core, request: Request) -> Flow[Event, Reply]:
        connecting = [server._acquire() for server in self._servers]
        try:
            tools = [tool for tool in self._tools if not isinstance(tool, MCP)]
            for connection in connecting:
                tools += yield from until(connection, "connecting to an MCP server")
            reply = yield from self._loop(core, *self._attach_tools(request, tools))
        finally:
            disconnecting = [server._release() for server in self._servers]
        for disconnection in disconnecting:
            yield from until(disconnection)
        return reply

    def _attach_tools(self, request: Request, tools: list[Any]) -> tuple[Request, Toolbox]:
        runnable: list[RunnableTool] = [tool for tool in tools if hasattr(tool, "bind")]
        specs = read_tools([getattr(tool, "spec", tool) for tool in tools])
        names = {spec["function"]["name"] for spec in specs}
        if unknown := self._pause_before - names:  # a misspelt name would let the tool run unapproved
            raise RequestError(f"pause_before names {', '.join(sorted(map(str, unknown)))}, which is not a tool")
        if without_function := names - {tool.name for tool in runnable} - self._pause_before:
            raise RequestError(
                f"{', '.join(sorted(without_function))} has no function to run; give one, or list it in pause_before"
            )
        request = request.with_turns(request.turns, tools=specs)
        request = replace(request, tool_choice=read_tool_choice(self._tool_choice, specs))
        return request, Toolbox(runnable, self._asynchronous, self._has_timeout)

    def _loop(self, core: Core, request: Request, toolbox: Toolbox) -> Flow[Event, Reply]:
        if _unanswered_calls(request.turns):
            request = yield from self._resume(request, toolbox)
            if pending := _unanswered_calls(request.turns):
                return _paused_reply(request, pending)
        if request.turns[-1].role == "tool":
            request = _without_forced_call(request)
        step_usage: list[Usage] = []
        for _ in range(self._max_steps):
            # Arguments are checked when the call is made, and any error is its result.
            if self._streamed:
                reply = yield from events(core, request, check_calls=False)
            else:
                reply = yield from answer(core, request, self._retries, check_calls=False)
            step_usage.append(reply.usage)
            if reply.finish_reason != "tool_calls" or any(call.name in self._pause_before for call in reply.tool_calls):
                reply.step_usage = step_usage
                return reply
            assistant_turn = reply._turns[-1]
            results = yield from toolbox.run(assistant_turn.calls, {}, request.parallel_tool_calls)
            request = _without_forced_call(request.with_turns([*request.turns, assistant_turn, *results]))
        messages = to_messages(request.turns[request.system_turns :])
        raise StepLimitError(f"the model was still calling tools after {self._max_steps} steps (max_steps)", messages)

    def _resume(self, request: Request, toolbox: Toolbox) -> Flow[Event, Request]:
        """Run or decline the calls that the conversation ends with. Decisions never apply to later calls."""
        calls, decisions = _unanswered_calls(request.turns), self._decisions
        undecided = [call for call in calls if call.id not in decisions]
        # Without `pause_before`, any undecided call may be the one that needed approval, so none of them runs.
        if any(call.name in self._pause_before or not self._pause_before for call in undecided):
            calls = [call for call in calls if call.id in decisions]
        refusals = {
            id: f"the user declined this call{': ' + reason if isinstance(reason, str) and reason else ''}"
            for id, reason in decisions.items()
            if reason is not True
        }
        results = yield from toolbox.run(calls, refusals, request.parallel_tool_calls)
        turns = [*request.turns, *results]
        last_call_turn = max(index for index, turn in enumerate(turns) if turn.calls)
        # Many templates show no ids, so the results must be in the calls' order.
        order = {call.id: position for position, call in enumerate(turns[last_call_turn].calls)}
        in_order = sorted(turns[last_call_turn + 1 :], key=lambda turn: order.get(turn.call_id or "", len(order)))
        return request.with_turns([*turns[: last_call_turn + 1], *in_order])


def _function_tool(function: Any) -> RunnableTool:
    from treadle.tools.functions import FunctionTool  # loads pydantic

    return FunctionTool(function)


def _read_decisions(decisions: Any, turns: Sequence[Turn]) -> Mapping[str, bool | str]:
    if decisions is None:
        return {}
    if not isinstance(decisions, Mapping) or not all(isinstance(value, bool | str) for value in decisions.values()):
        raise RequestError("decisions must map each call's id to True, or to the reason why not")
    if unknown := decisions.keys() - {call.id for turn in turns for call in turn.calls}:
        raise RequestError(f"decisions names {', '.join(sorted(map(str, unknown)))}, which is no call's id")
    return decisions


def _unanswered_calls(turns: Sequence[Turn]) -> list[PastCall]:
    answered: list[str | None] = []
    for turn in reversed(turns):
        if turn.role != "tool":
            unnamed = sum(not call_id for call_id in answered)  # results with no id answer the calls in order
            return [call for call in turn.calls if not call.id or call.id not in answered][unnamed:]
        answered.append(turn.call_id)
    return []


def _without_forced_call(request: Request) -> Request:
    """A `tool_choice` that forces a call holds for the first step only, or the loop could never end."""
    return request if request.tool_choice == "none" else replace(request, tool_choice="auto")


def _paused_reply(request: Request, pending: Sequence[PastCall]) -> Reply:
    calls = [ToolCall(c.name, {} if isinstance(c.arguments, str) else dict(c.arguments), c.id) for c in pending]
    reply: Reply[Any] = Reply(request, ReplyBuilder(calls=calls, end=End("tool_calls", 0)))
    reply._turns = request.turns[request.system_turns :]
    return reply
