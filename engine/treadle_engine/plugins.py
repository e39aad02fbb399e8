"""Finds what other installed packages add through entry points. docs/plugins.md describes each kind."""

from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from treadle_types.errors import RequestError, ServerError, TreadleError

PluginKind = Literal["models", "logits_processors", "input_processors", "output_processors", "adapter_resolvers"]


def find(kind: PluginKind, name: str) -> Any:
    """A plug-in's object, or None. Only the plug-ins that are asked for are imported."""
    entry = _installed(kind).get(name)
    return None if entry is None else _with_plugin_errors(name, entry.load)()


def build_processors(
    kind: PluginKind, wanted: Mapping[str, Mapping[str, Any]], *given: Any
) -> list[Callable[..., Any]]:
    """The processors that a request names, each made by its plug-in from `given` and the request's arguments."""
    built = []
    for name, arguments in wanted.items():
        if (factory := find(kind, name)) is None:
            known = ", ".join(sorted(_installed(kind))) or "none"
            raise RequestError(f"{kind} names {name!r:.60}, which is not installed (installed: {known})")
        try:
            built.append(_with_plugin_errors(name, factory(*given, **arguments)))
        except Exception as error:
            raise RequestError(f"the plug-in {name!r} refused its arguments: {_one_line(error)}") from error
    return built


def resolve_adapter(name: str) -> str:
    """Where the first resolver that knows an adapter says it is; otherwise the name itself."""
    for resolver in sorted(_installed("adapter_resolvers")):
        if (location := _with_plugin_errors(resolver, find("adapter_resolvers", resolver))(name)) is not None:
            return str(location)
    return name


@cache
def _installed(kind: PluginKind) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=f"treadle.{kind}")}


def _with_plugin_errors(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except TreadleError:
            raise
        except Exception as error:
            raise ServerError(f"the plug-in {name!r} failed: {_one_line(error)}") from error

    return call


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
