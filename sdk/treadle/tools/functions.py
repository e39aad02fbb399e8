"""A typed Python function as a tool."""

import inspect
import re
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.structured.typed import Typed
from treadle_types.errors import RequestError, SchemaError

_ARGS_SECTION = re.compile(r"^(?:Args|Arguments|Parameters):\n((?:(?:[ \t]+.*)?\n)+)", re.MULTILINE)
_ARGS_ENTRY = re.compile(r"^([ \t]+)(\w+)(?: \(.*?\))?:(.*(?:\n\1[ \t]+.*)*)", re.MULTILINE)
_SPHINX_ENTRY = re.compile(r"^:param (?:\S+ )?(\w+):(.*(?:\n[ \t]+.*)*)\n", re.MULTILINE)


class FunctionTool:
    """Its name, docstring and signature are what the model is told."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        plain = function.func if isinstance(function, partial) else function
        self.name: str = getattr(function, "__name__", None) or getattr(plain, "__name__", type(plain).__name__)
        if not self.name.isidentifier():
            raise RequestError(f"a tool needs a name, and {self.name} has none; define it with def")
        self.is_async = inspect.iscoroutinefunction(plain) or inspect.iscoroutinefunction(type(plain).__call__)
        bound = function.keywords if isinstance(function, partial) else {}  # these are the program's, not the model's
        try:
            signature = inspect.signature(function)
            self._parameters = [
                p for p in signature.parameters.values() if p.name not in bound and p.kind is not p.VAR_POSITIONAL
            ]
            self._arguments = Typed(_collector(self._parameters, plain))
        except (NameError, ValueError, SchemaError) as error:
            raise SchemaError(f"the parameters of the tool {self.name} cannot be described: {error}") from error

        description, notes = _read_docstring(inspect.getdoc(plain) or "")
        parameters = self._arguments.closed_schema()
        for name in notes.keys() & parameters.get("properties", {}).keys():
            parameters["properties"][name].setdefault("description", notes[name])
        described = {"name": self.name, "description": description, "parameters": parameters, "strict": True}
        self.spec = {"type": "function", "function": described}

    def bind(self, arguments: str) -> Callable[[], Any]:
        """The call, ready to make. ValueError if the arguments, as JSON text, are invalid."""
        values = self._arguments.reader()(arguments)
        positional = [values.pop(p.name) for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        return partial(self.function, *positional, **values)


def _collector(parameters: list[inspect.Parameter], function: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """A function that takes the same parameters by name and returns them, so pydantic validates and nothing runs."""

    def arguments(**values: Any) -> dict[str, Any]:
        return values

    home = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    arguments.__annotations__ = {p.name: Any if p.annotation is p.empty else p.annotation for p in parameters}
    arguments.__annotations__ = typing.get_type_hints(arguments, getattr(home, "__globals__", {}), include_extras=True)
    by_name = [p if p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
    arguments.__signature__ = inspect.Signature(by_name)  # type: ignore[attr-defined]
    return arguments


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and what a Google- or Sphinx-style docstring says of each parameter."""
    text += "\n"
    entries = _SPHINX_ENTRY.findall(text)
    if section := _ARGS_SECTION.search(text):
        entries += [(name, note) for _, name, note in _ARGS_ENTRY.findall(section[1])]
    if entries:
        text = _SPHINX_ENTRY.sub("", _ARGS_SECTION.sub("", text))
    return text.strip(), {name: " ".join(note.split()) for name, note in entries}
