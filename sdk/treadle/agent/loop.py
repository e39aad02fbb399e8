"""The agent loop: ask the model, run its calls, show it their results, and go round."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from treadle.agent.toolbox import Runnable, Toolbox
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
        self._pauses = {_function_tool(pause).name if callable(pause) else pause for pause in pauses}
        self._decisions = _read_decisions(decisions, self._request.turns)
        self._retries, self._max_steps, self._streamed, self._asynchronous = retries, max_steps, streamed, asynchronous
        self._has_timeout = has_timeout

    def steps(self, core: Core, policy: "MediaPolicy | None") -> Flow[Event, Reply]:
        return with_snapshots(self._request, policy, partial(self._connected, core))

    def _connected(self, core: Core, request: Request) -> Flow[Event, Reply]:
        connecting = [server._acquire() for server in self._servers]
        try:
            tools = [tool for tool in self._tools if not isinstance(tool, MCP)]
            for connection in connecting:
                tools += yield from until(connection, "connecting to an MCP server")
            reply = yield from self._loop(core, *self._equip(request, tools))
        finally:
            leaving = [server._release() for server in self._servers]
        for connection_left in leaving:
            yield from until(connection_left)
        return reply

    def _equip(self, request: Request, tools: list[Any]) -> tuple[Request, Toolbox]:
        runnable: list[Runnable] = [tool for tool in tools if hasattr(tool, "bind")]
        specs = read_tools([getattr(tool, "spec", tool) for tool in tools])
        names = {spec["function"]["name"] for spec in specs}
        if unknown := self._pauses - names:  # a misspelt name would let the tool run unapproved
            raise RequestError(f"pause_before names {', '.join(sorted(map(str, unknown)))}, which is not a tool")
        if bare := names - {tool.name for tool in runnable} - self._pauses:
            raise RequestError(
                f"{', '.join(sorted(bare))} has no function to run; give one, or list it in pause_before"
            )
        request = request.with_turns(request.turns, tools=specs)
        request = replace(request, tool_choice=read_tool_choice(self._tool_choice, specs))
        return request, Toolbox(runnable, self._asynchronous, self._has_timeout)

    def _loop(self, core: Core, request: Request, toolbox: Toolbox) -> Flow[Event, Reply]:
        if _unanswered(request.turns):
            request = yield from self._resume(request, toolbox)
            if waiting := _unanswered(request.turns):
                return _paused(request, waiting)
        if request.turns[-1].role == "tool":
            request = _free_to_answer(request)
        spent: list[Usage] = []
        for _ in range(self._max_steps):
            # Arguments are checked when the call is made, and the complaint is its result.
            if self._streamed:
                reply = yield from events(core, request, check_calls=False)
            else:
                reply = yield from answer(core, request, self._retries, check_calls=False)
            spent.append(reply.usage)
            if reply.finish_reason != "tool_calls" or any(call.name in self._pauses for call in reply.tool_calls):
                reply.step_usage = spent
                return reply
            said = reply._turns[-1]
            results = yield from toolbox.run(said.calls, {}, request.parallel_tool_calls)
            request = _free_to_answer(request.with_turns([*request.turns, said, *results]))
        messages = to_messages(request.turns[request.system_turns :])
        raise StepLimitError(f"the model was still calling tools after {self._max_steps} steps (max_steps)", messages)

    def _resume(self, request: Request, toolbox: Toolbox) -> Flow[Event, Request]:
        """Settle the calls that the conversation ends with. Decisions apply to these, and never to later ones."""
        calls, decisions = _unanswered(request.turns), self._decisions
        undecided = [call for call in calls if call.id not in decisions]
        # With no `pause_before` to say otherwise, any of them may be the one that the pause was for.
        if any(call.name in self._pauses or not self._pauses for call in undecided):
            calls = [call for call in calls if call.id in decisions]
        refusals = {
            id: f"the user declined this call{': ' + why if isinstance(why, str) and why else ''}"
            for id, why in decisions.items()
            if why is not True
        }
        results = yield from toolbox.run(calls, refusals, request.parallel_tool_calls)
        turns = [*request.turns, *results]
        asked = max(index for index, turn in enumerate(turns) if turn.calls)
        order = {call.id: place for place, call in enumerate(turns[asked].calls)}  # many templates show no ids
        in_order = sorted(turns[asked + 1 :], key=lambda turn: order.get(turn.call_id or "", len(order)))
        return request.with_turns([*turns[: asked + 1], *in_order])


def _function_tool(function: Any) -> Runnable:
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


def _unanswered(turns: Sequence[Turn]) -> list[PastCall]:
    answered: list[str | None] = []
    for turn in reversed(turns):
        if turn.role != "tool":
            unnamed = sum(not call_id for call_id in answered)  # results with no id answer the calls in order
            return [call for call in turn.calls if not call.id or call.id not in answered][unnamed:]
        answered.append(turn.call_id)
    return []


def _free_to_answer(request: Request) -> Request:
    """A demand for a call is met by the first; kept up, it would never let the loop end."""
    return request if request.tool_choice == "none" else replace(request, tool_choice="auto")


def _paused(request: Request, waiting: Sequence[PastCall]) -> Reply:
    calls = [ToolCall(c.name, {} if isinstance(c.arguments, str) else dict(c.arguments), c.id) for c in waiting]
    reply: Reply[Any] = Reply(request, ReplyBuilder(calls=calls, end=End("tool_calls", 0)))
    reply._turns = request.turns[request.system_turns :]
    return reply
