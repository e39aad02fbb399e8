"""OpenAI's custom and namespace tools, as the plain functions that models are trained to call."""

import asyncio
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, FailFast

from treadle.server.api.common.body import Body, FieldError
from treadle.structured.grammar import Grammar
from treadle_types.errors import OutputError, RequestError
from treadle_types.events import ToolCall
from treadle_types.grammar import GrammarText, Node, Regex
from treadle_types.system.settings import max_tools

T = TypeVar("T")

_INPUT_OPENS = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# As much of a JSON string as can be decoded: no escape or surrogate pair is cut.
_COMPLETE_CHARACTERS = re.compile(r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*+')


def _check_count(count: int) -> None:
    if count > max_tools():
        raise RequestError(f"there are more tools than the limit of {max_tools()}")


def _limit_tools(tools: Any) -> Any:
    _check_count(len(tools) if isinstance(tools, list) else 0)
    return tools


def _check_callers(callers: list[Any]) -> list[Any]:
    if callers and "direct" not in callers:  # the others are hosted tools
        raise FieldError.unsupported()
    return callers


AllowedCallers = Annotated[list[Any], AfterValidator(_check_callers)]
ToolList = Annotated[list[T], FailFast(), BeforeValidator(_limit_tools)]


class TextInput(Body, extra="ignore"):
    """A custom tool's input may be any text."""

    type: Literal["text"] = "text"


class ToolGrammar(Body):
    """What a custom tool's input must follow."""

    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True, slots=True)
class ClientToolInfo:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False
    grammar: Node | None = None


def qualified_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class Toolset:
    """A request's tools as plain functions, and the way back to the client's names.

    A custom tool becomes a function of one string. A tool in a namespace has the namespace before its name.
    """

    def __init__(self) -> None:
        self.functions: list[Any] = []  # for `treadle.intake`
        self._infos: dict[str, ClientToolInfo] = {}
        self._grammars: dict[str, Grammar] = {}

    def add_function(self, function: dict[str, Any], info: ClientToolInfo) -> None:
        _check_count(len(self.functions) + 1)
        name = qualified_name(info.name, info.namespace)
        self.functions.append({"type": "function", "function": {**function, "name": name}})
        self._infos[name] = info

    def add_custom(self, name: str, namespace: str | None, description: str, grammar: ToolGrammar | None) -> None:
        text, node = {"type": "string", "description": "The tool's whole input, as plain text."}, None
        if grammar:
            syntax, definition = grammar.syntax, grammar.definition
            if syntax == "regex":
                text["pattern"] = f"^(?:{definition})$"
            else:
                text["description"] += f" It must follow this Lark grammar:\n{definition}"
            node = Regex(definition) if syntax == "regex" else GrammarText(definition, "lark")
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        function = {"description": description or None, "parameters": parameters | {"additionalProperties": False}}
        self.add_function(function, ClientToolInfo(name, namespace, custom=True, grammar=node))

    def restrict_to(self, names: Iterable[str]) -> None:
        """Keep only the tools that `allowed_tools` names. A namespace's name stands for all of its tools."""
        allowed = set(names)
        if unknown := allowed - self._infos.keys() - {info.namespace for info in self._infos.values()}:
            raise RequestError(f"tool_choice allows {min(unknown)!r:.60}, which is not among the tools")
        kept = [name for name, info in self._infos.items() if name in allowed or info.namespace in allowed]
        self.functions = [tool for tool in self.functions if tool["function"]["name"] in kept]

    def resolve_name(self, name: str, namespace: str | None) -> str:
        """The model's name for a tool that `tool_choice` names, perhaps without its namespace."""
        same_name = [known for known, info in self._infos.items() if info.name == name]
        return same_name[0] if len(same_name) == 1 and not namespace else qualified_name(name, namespace)

    def info(self, name: str) -> ClientToolInfo:
        return self._infos.get(name) or ClientToolInfo(name)

    async def compile_grammars(self) -> None:
        for name, info in self._infos.items():
            if info.grammar:
                self._grammars[name] = await asyncio.to_thread(Grammar, info.grammar)

    def check(self, call: ToolCall) -> None:
        """Check a custom tool's input once it is written: no Lark grammar can constrain a JSON string's inside."""
        info, text = self.info(call.name), call.arguments.get("input")
        if info.custom and not isinstance(text, str):
            raise OutputError(f"the model called {info.name} without its input")
        if call.name in self._grammars and not self._grammars[call.name].accepts(str(text)):
            raise OutputError(f"the input that the model wrote for {info.name} does not follow the tool's grammar")


class CustomInputDecoder:
    """Decodes a custom tool's input from the streamed pieces of its function's arguments."""

    def __init__(self) -> None:
        self._held = ""
        self._open = False

    def feed(self, piece: str) -> str:
        self._held += piece
        if not self._open:
            if not (opening := _INPUT_OPENS.match(self._held)):
                return ""
            self._held, self._open = self._held[opening.end() :], True
        complete = _COMPLETE_CHARACTERS.match(self._held)
        assert complete
        self._held = self._held[complete.end() :]
        text: str = json.loads(f'"{complete[0]}"', strict=False)
        return text
