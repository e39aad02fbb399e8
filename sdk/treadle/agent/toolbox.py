"""Runs a turn's calls. Whatever goes wrong in one becomes its result, for the model to read."""

import asyncio
import inspect
import json
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

from treadle.agent.mcp import ToolFailed
from treadle.agent.threads import background_loop, on_thread
from treadle.core.flow import Wait, aside, until
from treadle.media import fetched
from treadle.request import PastCall, Turn
from treadle_types.events import ToolResultEvent
from treadle_types.media import Image, Media


class Runnable(Protocol):
    name: str
    is_async: bool

    @property
    def spec(self) -> Mapping[str, Any]: ...

    def bind(self, arguments: str) -> Callable[[], Any]:
        """The call, ready to make. ValueError if the arguments, as JSON text, are invalid."""


class Toolbox:
    def __init__(self, tools: Sequence[Runnable], asynchronous: bool) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._asynchronous = asynchronous

    def run(
        self, calls: Sequence[PastCall], refusals: Mapping[str, str], parallel: bool
    ) -> Generator[Wait | ToolResultEvent, None, list[Turn]]:
        """Yield each call's result, in the calls' order, and return the turns that hold them."""
        started: dict[int, Future[Any]] = {}

        def start(index: int) -> None:
            alone = len(calls) == 1 or not parallel
            started[index] = self._start(calls[index], refusals.get(calls[index].id), alone)

        turns = []
        try:
            for index in range(len(calls) if parallel else 0):
                start(index)
            for index, call in enumerate(calls):
                if not parallel:
                    start(index)
                event, parts = yield from self._result(call, started[index])
                turns.append(Turn("tool", parts, call_id=call.id, name=call.name))
                yield event
        finally:
            for future in started.values():
                future.cancel()
        return turns

    def _start(self, call: PastCall, refusal: str | None, alone: bool) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            if refusal is not None:
                raise ToolFailed(refusal)
            tool = self._tools.get(call.name)
            if tool is None:
                raise ToolFailed(f"there is no tool named {call.name}; the tools are {', '.join(self._tools)}")
            try:
                work = tool.bind(call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments))
            except ValueError as complaint:
                raise ToolFailed(f"the arguments are invalid: {complaint}") from None
            if tool.is_async:
                return self._on_loop(work())
            if self._asynchronous or not alone:
                return on_thread(work)
            future.set_result(work())  # in the caller's thread, where its connections were opened and Ctrl-C lands
        except Exception as error:
            future.set_exception(error)
        return future

    def _on_loop(self, awaitable: Any) -> Future[Any]:
        async def wait() -> Any:
            return await awaitable

        loop = asyncio.get_running_loop() if self._asynchronous else background_loop()
        return asyncio.run_coroutine_threadsafe(wait(), loop)

    def _result(
        self, call: PastCall, future: Future[Any]
    ) -> Generator[Wait, None, tuple[ToolResultEvent, Sequence[str | Media]]]:
        try:
            value = yield from until(future)
            if inspect.isawaitable(value):  # an async function behind a plain decorator
                future = self._on_loop(value)
                value = yield from until(future)
            parts = _parts(value)
            if len(parts) == 1 and isinstance(parts[0], str):
                return ToolResultEvent(call.id, parts[0]), parts
            # Read now: the next screenshot may be saved over this one.
            return ToolResultEvent(call.id, parts), (yield from aside(partial(_fetch_all, parts)))
        except Exception as error:
            cause = str(error) if isinstance(error, ToolFailed) else f"{type(error).__name__}: {error}"
            text = _text(f"Error: {cause}")
            return ToolResultEvent(call.id, text, is_error=True), [text]
        finally:
            future.cancel()


def _parts(value: Any) -> list[str | Media]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    items = [Image(item) if hasattr(item, "getbands") else item for item in items]  # PIL's
    if not any(isinstance(item, Media) for item in items):
        return [_text(value)]
    return [item if isinstance(item, Media) else _text(item) for item in items]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        from pydantic_core import to_jsonable_python

        data = to_jsonable_python(value, fallback=lambda other: getattr(other, "tolist", other.__str__)())
        value = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    text: str = value.encode(errors="replace").decode()  # a file name can hold lone surrogates
    return text


def _fetch_all(parts: Sequence[str | Media]) -> list[str | Media]:
    return [part if isinstance(part, str) else fetched(part) for part in parts]
