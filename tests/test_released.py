"""Every released name, parameter, flag and route is still there.

released.json lists them. To add new ones to it, run `python -m tests.test_released`.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pkgutil
import re
import typing
from pathlib import Path

import treadle
import treadle.server
import treadle_parsers
from treadle.flags.arguments import parse

RELEASED = Path(__file__).with_name("released.json")
OTHER_NAMES = """
treadle.testing.Scripted treadle_multimodal.MediaPolicy treadle_engine.platforms.Platform
treadle_engine.models.config.Config treadle_engine.models.spec.DecoderSpec
treadle_engine.models.families.common.with_mixers treadle_engine.models.families.dense.llama
""".split()


def parameters(function):
    """Each parameter as `name` and `name=default`, with `position:name` if it can be given by position."""
    found = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == "self" or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        found.append(parameter.name)
        if parameter.kind != parameter.KEYWORD_ONLY:
            found.append(f"{position}:{parameter.name}")
        if isinstance(parameter.default, int | float | str | None):
            found.append(f"{parameter.name}={parameter.default}".replace(" ", "").replace("\n", ""))
    for variant in [function, *(typing.get_overloads(function) if inspect.isfunction(function) else ())]:
        for keywords in typing.get_args(getattr(variant, "__annotations__", {}).get("options")):
            found += getattr(keywords, "__annotations__", ())
    return found


def python_names():
    exports = [f"{package.__name__}.{name}" for package in (treadle, treadle_parsers) for name in package.__all__]
    for name in exports + OTHER_NAMES:
        value = pkgutil.resolve_name(name)
        if name.startswith("treadle_engine.models"):  # only their import paths are promised
            yield name, []
        elif typing.is_typeddict(value):
            yield name, value.__annotations__
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield name, [base.__name__ for base in value.__mro__]
        elif inspect.isclass(value):
            fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            fields += re.findall(r"self\.(\w+)(?=[:,]| =)", inspect.getsource(value))
            members = [member for member in [*dir(value), *fields] if not member.startswith("_")]
            yield name, members
            for member in members if issubclass(value, treadle.Reply) else ["__init__", *members]:
                if inspect.isfunction(method := getattr(value, member, None)):
                    yield f"{name}.{member}", [each for each in parameters(method) if not re.match(r"(\d+:)?_", each)]
        else:
            yield name, parameters(value) if inspect.isfunction(value) else []
    yield "treadle.cluster", importlib.import_module("treadle.cluster").__all__


def help_text(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        parse([*command, "--help"])
    return printed.getvalue()


def commands():
    for command in re.findall(r"^    (\w+)", help_text(), re.MULTILINE):
        yield f"treadle {command}", re.findall(r"(?:^  |, )(--?\w[\w-]*)", help_text(command), re.MULTILINE)


def routes():
    for module in pkgutil.walk_packages(treadle.server.__path__, "treadle.server."):
        for route in getattr(getattr(importlib.import_module(module.name), "router", None), "routes", ()):
            for method in getattr(route, "methods", ["WEBSOCKET"]) if hasattr(route, "path") else ():
                yield method + " " + re.sub(r"\{.*?}", "{}", route.path), []


def missing(released, current):
    gone = [name for name in released if name not in current]
    return gone + [
        f"{name}: {part}" for name in current for part in released.get(name, ()) if part not in current[name]
    ]


def interface():
    return {name: set(parts) for name, parts in (*python_names(), *commands(), *routes())}


def released():
    return {name: set(parts.split()) for name, parts in json.loads(RELEASED.read_bytes()).items()}


def test_nothing_that_was_released_is_gone():
    assert missing(released(), interface()) == []


def test_a_removed_name_or_parameter_is_noticed():
    assert missing({"a": {"x"}, "b": {"x", "y"}}, {"b": {"x", "z"}}) == ["a", "b: y"]


if __name__ == "__main__":
    old, new = released(), interface()
    merged = {name: " ".join(sorted(old.get(name, set()) | new.get(name, set()))) for name in sorted(old | new)}
    RELEASED.write_text(json.dumps(merged, indent=1) + "\n")
