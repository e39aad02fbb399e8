"""Runs a turn's tool calls. An error in one becomes its result, for the model to read."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

from treadle.concurrency.flow import Task, Wait, in_thread, until
from treadle.concurrency.threads import background_loop, on_thread
from treadle.tools.mcp import ToolFailed
from treadle.tools.results import result_parts, result_text
from treadle.types.media import fetched
from treadle.types.request import PastCall, Turn
from treadle_types.events import ToolResultEvent
from treadle_types.media import Media

# Arguments and results are the user's data, so they are logged only at DEBUG.
log = logging.getLogger("treadle.tools")


class RunnableTool(Protocol):
    """A tool that the agent loop can call: a Python function, or one of an MCP server."""

    name: str
    is_async: bool

    @property
    def spec(self) -> Mapping[str, Any]: ...

    def bind(self, arguments: str) -> Callable[[], Any]:
        """The call, ready to make. ValueError if the arguments, as JSON text, are invalid."""


class Toolbox:
    """Runs tools on the caller's thread, on threads of their own, or on an event loop."""

    def __init__(self, tools: Sequence[RunnableTool], asynchronous: bool, has_timeout: bool) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._asynchronous, self._has_timeout = asynchronous, has_timeout

    def run(
        self, calls: Sequence[PastCall], refusals: Mapping[str, str], parallel: bool
    ) -> Generator[Wait | ToolResultEvent, None, list[Turn]]:
        """Yield each call's result, in the calls' order, and return the turns that hold them."""
        futures: dict[int, Future[Any]] = {}
        # A timeout can end the wait for a tool on another thread, but not a tool on this one.
        on_this_thread = not self._asynchronous and (not parallel or (len(calls) == 1 and not self._has_timeout))

        def start(index: int) -> None:
            call, started_at = calls[index], time.monotonic()
            log.info("tool call %s: %s", call.id, call.name)
            log.debug("tool call %s has the arguments %s", call.id, call.arguments_json)
            futures[index] = self._start(call, refusals.get(call.id), on_this_thread)
            futures[index].add_done_callback(partial(_log_end, call, started_at))

        turns = []
        try:
            for index in range(len(calls) if parallel else 0):
                start(index)
            for index, call in enumerate(calls):
                if not parallel:
                    start(index)
                event, parts = yield from self._result(call, futures[index])
                log.debug("tool call %s has the result %r", call.id, event.content)
                turns.append(Turn("tool", parts, call_id=call.id, name=call.name))
                yield event
        finally:
            for future in futures.values():
                future.cancel()
        return turns

    def _start(self, call: PastCall, refusal: str | None, on_this_thread: bool) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            if refusal is not None:
                raise ToolFailed(refusal)
            tool = self._tools.get(call.name)
            if tool is None:
                raise ToolFailed(f"there is no tool named {call.name}; the tools are {', '.join(self._tools)}")
            try:
                work = tool.bind(call.arguments_json)
            except ValueError as error:
                raise ToolFailed(f"the arguments are invalid: {error}") from None
            if tool.is_async:
                return self._on_loop(work())
            if not on_this_thread:
                return on_thread(work, "tool")
            future.set_result(work())  # in the caller's thread, where its connections were opened and Ctrl-C lands
        except Exception as error:
            future.set_exception(error)
        return future

    def _on_loop(self, awaitable: Any) -> Future[Any]:
        async def wait() -> Any:
            return await awaitable

        loop = asyncio.get_running_loop() if self._asynchronous else background_loop()
        return asyncio.run_coroutine_threadsafe(wait(), loop)

    def _result(self, call: PastCall, future: Future[Any]) -> Task[tuple[ToolResultEvent, Sequence[str | Media]]]:
        status = f"running {call.name}"
        try:
            value = yield from until(future, status, shares_terminal=True)
            if inspect.isawaitable(value):  # an async function behind a plain decorator
                future = self._on_loop(value)
                value = yield from until(future, status, shares_terminal=True)
            parts = result_parts(value)
            if len(parts) == 1 and isinstance(parts[0], str):
                return ToolResultEvent(call.id, parts[0]), parts
            # Read now: the next screenshot may be saved over this one.
            return ToolResultEvent(call.id, parts), (yield from in_thread(_fetch_all, parts))
        except Exception as error:
            cause = str(error) if isinstance(error, ToolFailed) else f"{type(error).__name__}: {error}"
            text = result_text(f"Error: {cause}")
            return ToolResultEvent(call.id, text, is_error=True), [text]
        finally:
            future.cancel()


def _log_end(call: PastCall, started_at: float, future: Future[Any]) -> None:
    seconds = time.monotonic() - started_at
    if future.cancelled():
        log.info("tool call %s: %s was cancelled after %.2f s", call.id, call.name, seconds)
    elif (error := future.exception()) is None:
        log.info("tool call %s: %s returned after %.2f s", call.id, call.name, seconds)
    elif isinstance(error, ToolFailed):
        log.info("tool call %s: %s was refused or failed after %.2f s", call.id, call.name, seconds)
    else:
        log.warning("tool call %s: %s raised %s after %.2f s", call.id, call.name, type(error).__name__, seconds)
        log.debug("tool call %s has the traceback", call.id, exc_info=error)


def _fetch_all(parts: Sequence[str | Media]) -> list[str | Media]:
    return [part if isinstance(part, str) else fetched(part) for part in parts]
