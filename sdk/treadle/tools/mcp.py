"""The tools of an MCP server, through the `mcp` package."""

from __future__ import annotations

import asyncio
import base64
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from importlib.util import find_spec
from typing import Any, Self

from treadle.concurrency.threads import background_loop
from treadle.structured.validation import json_reader, read_json, schema_text
from treadle.types.options import ToolServer
from treadle_engine import spell_checked
from treadle_types.errors import RequestError, SchemaError, ServerError
from treadle_types.media import Image, Media


class ToolFailed(Exception):
    """A tool call was declined or failed. The model gets the message unchanged."""


class MCP(ToolServer):
    """An MCP server, to list among the `tools` of `run`.

    Each run connects and disconnects. Inside `with` or `async with`, runs share one connection.

    Args:
        server: A command as a list of words, a URL, or anything else that `mcp.Client` takes.
        env: Variables to add for a command, which otherwise gets only the `mcp` package's few safe ones.
        only: The names of the tools to offer. By default all.
        timeout: The most seconds for each request to the server.

    Raises:
        RequestError: The `mcp` package is not installed, or an argument is not valid.
        ServerError: On connecting, the server did not start.
    """

    def __init__(
        self,
        server: Sequence[str | os.PathLike[str]] | object,
        *,
        env: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
        timeout: float | None = 300,
    ) -> None:
        if find_spec("mcp") is None:
            raise RequestError("MCP servers need the mcp package: pip install 'treadle[mcp]'")
        self._command = [os.fspath(word) for word in server] if isinstance(server, list | tuple) else None
        if self._command == [] or (isinstance(server, str) and not server.startswith(("http://", "https://"))):
            raise RequestError(f"an MCP server is a URL, or a command as a list of words, not {server!r:.80}")
        if env is not None and not self._command:
            raise RequestError("env applies only to an MCP server that is given as a command")
        self._server, self._env, self._timeout = server, env, timeout
        self._only = [only] if isinstance(only, str) else only
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> Self:
        try:
            self._acquire().result()
        except BaseException:
            self._release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._release().result()

    async def __aenter__(self) -> Self:
        try:
            await asyncio.shield(asyncio.wrap_future(self._acquire()))
        except BaseException:
            self._release()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.wrap_future(self._release())

    def _acquire(self) -> Future[list[MCPTool]]:
        """Connect, or share the open connection. Always follow it with `_release`, even if it fails."""
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._tools: Future[list[MCPTool]] = Future()
                self._disconnect: Future[None] = Future()
                self._disconnected = asyncio.run_coroutine_threadsafe(
                    self._hold_connection(self._tools, self._disconnect), background_loop()
                )
            return self._tools

    def _release(self) -> Future[None]:
        """Give up a share of the connection. The last user's future completes once it has closed."""
        with self._lock:
            self._users -= 1
            if self._users:
                done: Future[None] = Future()
                done.set_result(None)
                return done
            if self._tools.done():
                self._disconnect.set_result(None)
            else:
                self._disconnected.cancel()
            return self._disconnected

    async def _hold_connection(self, tools: Future[list[MCPTool]], disconnect: Future[None]) -> None:
        """Keep the connection open until `disconnect`. One task must both enter and leave the client."""
        try:
            async with self._client() as client:
                tools.set_result(await self._list_tools(client))
                await asyncio.shield(asyncio.wrap_future(disconnect))
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            if not tools.done():  # a later failure shows in the calls' results
                name = self._command[0] if self._command else re.sub(r"(?<=//)[^/]*@|\?.*", "", str(self._server))
                failure = ServerError(f"the MCP server {name} did not start: {' '.join(str(cause).split()) or cause!r}")
                tools.set_exception(cause if isinstance(cause, RequestError) else failure)

    def _client(self) -> Any:
        import mcp

        server: Any = self._server
        if self._command:
            env = None if self._env is None else dict(self._env)
            command = mcp.StdioServerParameters(command=self._command[0], args=self._command[1:], env=env)
            server = mcp.stdio_client(command, errlog=sys.__stderr__ or sys.stderr)  # a notebook's is not a real file
        return mcp.Client(server, read_timeout_seconds=self._timeout)

    async def _list_tools(self, client: Any) -> list[MCPTool]:
        page = await client.list_tools()
        listed, seen = list(page.tools), {None}
        while page.next_cursor not in seen:
            seen.add(page.next_cursor)
            page = await client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        if unknown := set(self._only or ()) - {tool.name for tool in listed}:
            raise RequestError(f"the MCP server has no tool named {', '.join(sorted(unknown))}")
        return [MCPTool(client, tool) for tool in listed if self._only is None or tool.name in self._only]


class MCPTool:
    """One tool of a connected server."""

    is_async = True

    def __init__(self, client: Any, tool: Any) -> None:
        self._client, self._schema = client, spell_checked(tool.input_schema, published=True)
        self.name: str = tool.name
        function = {"name": tool.name, "description": tool.description or "", "parameters": self._schema}
        self.spec = {"type": "function", "function": function}

    def bind(self, arguments: str) -> Callable[[], Any]:
        try:
            read = json_reader(schema_text(self._schema))
        except SchemaError:  # only the server can then validate the arguments
            read = read_json
        return partial(self._call, read(arguments))

    async def _call(self, arguments: dict[str, Any]) -> Any:
        calling = asyncio.run_coroutine_threadsafe(self._client.call_tool(self.name, arguments), background_loop())
        result = await asyncio.wrap_future(calling)
        parts = [_part(block) for block in result.content]
        if not parts and result.structured_content is not None:
            parts = [json.dumps(result.structured_content, ensure_ascii=False)]
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise ToolFailed(text)
        return parts if any(isinstance(part, Media) for part in parts) else text


def _part(block: Any) -> str | Media:
    item = block.resource if block.type == "resource" else block
    if isinstance(text := getattr(item, "text", None), str):
        return text
    if block.type == "resource_link":
        return str(block.model_dump_json(exclude_none=True, by_alias=True))
    if (item.mime_type or "").startswith("image/"):
        return Image(base64.b64decode(item.data if block.type == "image" else item.blob))
    return f"[The tool also returned {item.mime_type or block.type} data, which cannot be shown.]"
