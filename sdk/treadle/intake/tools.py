"""Check `tools` and `tool_choice`, and give them OpenAI's form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.intake.messages import check_text
from treadle.types.options import ToolServer
from treadle_engine import spell_checked
from treadle_types.errors import RequestError, SchemaError
from treadle_types.system.settings import max_tools


def read_tools(tools: Any) -> tuple[Mapping[str, Any], ...]:
    """Functions and tool dicts as OpenAI's function tools, with their schemas' spelling checked."""
    if tools is None:
        return ()
    if not isinstance(tools, list | tuple):
        raise RequestError(f"tools must be a list, not {type(tools).__name__}")
    if len(tools) > max_tools():
        raise RequestError(f"there are {len(tools)} tools; the limit is {max_tools()}")
    named: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = _function(tool, f"tools[{index}]")
        if function["name"] in named:
            raise RequestError(f"two tools are named {function['name']!r}")
        named[function["name"]] = {"type": "function", "function": function}
    return tuple(named.values())


def _function(tool: Any, where: str) -> dict[str, Any]:
    if callable(tool):
        from treadle.tools.functions import FunctionTool  # loads pydantic

        tool = FunctionTool(tool).spec
    if isinstance(tool, ToolServer):
        raise RequestError(f"{where}: an MCP server's tools can be used only by run and run_stream")
    if not isinstance(tool, Mapping):
        raise RequestError(f"{where} must be a function, an OpenAI tool or a treadle.MCP, not {type(tool).__name__}")
    if tool.get("type", "function") != "function":
        raise RequestError(f"{where}: only tools of type function are supported, not {tool['type']!r:.60}")
    given = tool.get("function", tool)
    if not isinstance(given, Mapping) or not given.get("name"):
        raise RequestError(f"{where} must have a function with a name")
    function = {key: value for key, value in given.items() if value is not None and key != "type"}
    kinds = {"name": str, "description": str, "parameters": dict, "strict": bool}
    for key, value in function.items():
        if key not in kinds:
            raise RequestError(f"{where}.function has an unknown field, {key!r:.60}")
        if not isinstance(value, kinds[key]):
            raise RequestError(f"{where}.function.{key} must be a {kinds[key].__name__}, not {type(value).__name__}")
    try:
        written = json.dumps(function, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{where} is not JSON data: {error}") from None
    check_text(written, where)
    if "parameters" in function:
        try:
            function["parameters"] = spell_checked(function["parameters"])
        except SchemaError as error:
            raise SchemaError(f"tool {function['name']!r:.60}: {error}") from None
    return function


def read_tool_choice(choice: Any, tools: Sequence[Mapping[str, Any]]) -> str | Mapping[str, Any]:
    match choice:
        case None | "auto":
            return "auto"
        case "none":
            return "none"
        case "required":
            if not tools:
                raise RequestError("tool_choice is 'required', but there are no tools")
            return "required"
        case str(name) | {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            if all(tool["function"]["name"] != name for tool in tools):
                raise RequestError(f"tool_choice names {name!r:.60}, which is not among the tools")
            return {"type": "function", "function": {"name": name}}
    raise RequestError(f"tool_choice must be auto, none, required or a function's name, not {choice!r:.60}")
