"""Writes docs/reference.md from the docstrings, the tables of options and the command's parser.

python docs/make_reference.py
"""

import argparse
import inspect
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import treadle
from treadle.flags.arguments import build_parsers
from treadle.testing import Scripted
from treadle_engine import EngineOptions
from treadle_types.load_options import LOAD_OPTIONS
from treadle_types.options import SAMPLING_OPTIONS

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

Generated from the code by `python docs/make_reference.py`. It covers [Python](#python), the
[load options](#load-options), the [sampling options](#sampling-options) and the [commands](#commands). A server
describes its own routes at `/docs`."""


def public_objects() -> dict[str, Any]:
    """The exported classes and functions, and the public methods and properties that each class defines."""
    found = {}
    exports = {name: getattr(treadle, name) for name in treadle.__all__} | {"testing.Scripted": Scripted}
    for name, value in exports.items():
        if inspect.isfunction(value) or (inspect.isclass(value) and value.__module__.startswith("treadle")):
            found[name] = value
            for key, member in vars(value).items():
                member = getattr(member, "fget", None) or getattr(member, "func", member)
                if not key.startswith("_") and inspect.isfunction(member) and value is not Scripted:
                    found[f"{name}.{key}"] = member
    return found


def signature(name: str, value: Any) -> str:
    """The name with its parameters. Types are left to the editor, since their spelling differs between Pythons."""
    owner, _, member = name.partition(".")
    is_property = member and not callable(getattr(getattr(treadle, owner), member))
    if is_property or typing.is_typeddict(value) or (inspect.isclass(value) and "Args:" not in value.__doc__):
        return name
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    return f"{name}{inspect.Signature([each for each in parameters if each.name != 'self'])}"


def markdown(docstring: str) -> str:
    """A docstring in Google's style, with each section as a list."""
    text = re.sub(r"\n {8}(?=\S)", " ", inspect.cleandoc(docstring))
    text = re.sub(r"^(Args|Returns|Yields|Raises|Attributes):$", r"**\1**\n", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}([*\w]+(?:, [*\w]+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"\bdocs/(\w+\.md)", r"[\1](\1)", text)
    return re.sub(r"^ {4}", "", text, flags=re.MULTILINE)


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def option_rows() -> Iterator[list[str]]:
    for option in SAMPLING_OPTIONS.values():
        limits = "{} to {}".format(*option.range) if option.type in ("integer", "number", "token_biases") else ""
        yield [f"`{option.name}`", option.type.replace("_", " "), limits, option.description]


def load_option_rows() -> Iterator[list[str]]:
    for name, option in LOAD_OPTIONS.items():
        values = ", ".join(f"`{choice!r}`" for choice in option.choices) if option.kind == "choice" else option.kind
        default = getattr(EngineOptions(), name, None)
        meaning = option.description + " Chat models only." * (option.scope == "chat")
        yield [f"`{name}`", values, "" if default is None else f"`{default!r}`", meaning]


def flag_rows(parser: argparse.ArgumentParser) -> Iterator[list[str]]:
    for action in parser._actions[1:]:  # argparse has no public list of them; the first is --help
        value = action.metavar or "|".join(map(str, action.choices or [action.dest.upper()]))
        words = [", ".join(action.option_strings), "" if action.nargs == 0 else str(value)]
        yield [f"`{' '.join(words).strip()}`", (action.help or "") % vars(action)]


def paragraphs() -> Iterator[str]:
    yield from (INTRODUCTION, "## Python")
    for name, value in public_objects().items():
        yield f"{'####' if inspect.isfunction(value) and '.' in name else '###'} `{signature(name, value)}`"
        yield markdown(value.__doc__)
    yield "## Load options"
    yield "Keywords of `LLM` and `AsyncLLM`, and flags of the commands. `media_policy` is in [media.md](media.md)."
    yield table(["Option", "Value", "Default", "Meaning"], list(load_option_rows()))
    yield "## Sampling options"
    yield "Keywords of `chat`, `stream`, `map` and `run`, and fields of the server's chat and completion requests."
    yield table(["Option", "Type", "Range", "Meaning"], list(option_rows()))
    yield "## Commands"
    shown: list[list[str]] = []
    for name, parser in build_parsers()[1].items():
        rows = list(flag_rows(parser))
        yield from (f"### `treadle {name}`", parser.description or "")
        if new_rows := [row for row in rows if row not in shown]:
            yield table(["Argument", "Meaning"], new_rows)
        if repeated := [row[0] for row in rows if row in shown]:
            yield f"As above: {', '.join(repeated)}."
        shown += new_rows


def page() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
