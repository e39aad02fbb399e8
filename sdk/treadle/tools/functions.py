"""A typed Python function as a tool."""

import inspect
import re
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.structured.typed import TypeSchema
from treadle_types.errors import RequestError, SchemaError

_ARGS_SECTION = re.compile(r"^(?:Args|Arguments|Parameters):\n((?:(?:[ \t]+.*)?\n)+)", re.MULTILINE)
_ARGS_ENTRY = re.compile(r"^([ \t]+)(\w+)(?: \(.*?\))?:(.*(?:\n\1[ \t]+.*)*)", re.MULTILINE)
_SPHINX_ENTRY = re.compile(r"^:param (?:\S+ )?(\w+):(.*(?:\n[ \t]+.*)*)\n", re.MULTILINE)


class FunctionTool:
    """A Python function as a tool. The model is told its name, docstring and signature."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        unwrapped = function.func if isinstance(function, partial) else function
        self.name: str = getattr(function, "__name__", None) or getattr(unwrapped, "__name__", type(unwrapped).__name__)
        if not self.name.isidentifier():
            raise RequestError(f"a tool needs a name, and {self.name} has none; define it with def")
        self.is_async = inspect.iscoroutinefunction(unwrapped) or inspect.iscoroutinefunction(type(unwrapped).__call__)
        bound = function.keywords if isinstance(function, partial) else {}  # these are the program's, not the model's
        try:
            signature = inspect.signature(function)
            self._parameters = [
                p for p in signature.parameters.values() if p.name not in bound and p.kind is not p.VAR_POSITIONAL
            ]
            self._arguments = TypeSchema(_argument_collector(self._parameters, unwrapped))
        except (NameError, ValueError, SchemaError) as error:
            raise SchemaError(f"the parameters of the tool {self.name} cannot be described: {error}") from error

        description, parameter_docs = _read_docstring(inspect.getdoc(unwrapped) or "")
        parameters = self._arguments.closed_schema()
        for name in parameter_docs.keys() & parameters.get("properties", {}).keys():
            parameters["properties"][name].setdefault("description", parameter_docs[name])
        definition = {"name": self.name, "description": description, "parameters": parameters, "strict": True}
        self.spec = {"type": "function", "function": definition}

    def bind(self, arguments: str) -> Callable[[], Any]:
        """The call, ready to make. ValueError if the arguments, as JSON text, are invalid."""
        values = self._arguments.reader()(arguments)
        positional = [values.pop(p.name) for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        return partial(self.function, *positional, **values)


def _argument_collector(
    parameters: list[inspect.Parameter], function: Callable[..., Any]
) -> Callable[..., dict[str, Any]]:
    """A function that takes the same parameters by name and returns them, so pydantic validates and nothing runs."""

    def arguments(**values: Any) -> dict[str, Any]:
        return values

    defining_function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    arguments.__annotations__ = {p.name: Any if p.annotation is p.empty else p.annotation for p in parameters}
    arguments.__annotations__ = typing.get_type_hints(
        arguments, getattr(defining_function, "__globals__", {}), include_extras=True
    )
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
