"""Which model a command loads, and how."""

import sys
from argparse import Namespace
from typing import Any

from treadle.cli.arguments import PICTURE_MODEL, TEXT_MODEL
from treadle.cli.console import notice
from treadle.llm import LLM
from treadle.options import LoadOptions


def load_options(args: Namespace, default_model: bool = False) -> dict[str, Any]:
    options = {name: value for name, value in vars(args).items() if name in LoadOptions.__annotations__}
    if options.get("quantization") == "none":
        options["quantization"] = None
    elif default_model and "quantization" not in options and _runs_on_cpu(options.get("device", "auto")):
        options["quantization"] = "int8"
    return options


def model_name(args: Namespace, pictures: bool) -> str:
    chosen: str | None = args.model
    return chosen if chosen is not None else PICTURE_MODEL if pictures else TEXT_MODEL


def load(args: Namespace, name: str) -> LLM:
    if sys.stderr.isatty():
        notice(f"loading {name}")
    return LLM(name, **load_options(args, default_model=args.model is None))


def _runs_on_cpu(device: str) -> bool:
    if device == "auto":
        from treadle_engine.backends.select import describe  # loads the extension

        device = str(describe()["device"])
    return device.startswith("cpu")
