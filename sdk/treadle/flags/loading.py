"""The flags that say how a model is loaded."""

from argparse import Namespace
from typing import Any

from treadle.cores.default_models import default_quantization
from treadle_types.load_options import LOAD_OPTIONS


def load_options(args: Namespace, default_model: bool = False) -> dict[str, Any]:
    """The keywords of `LLM` that the flags give. A default model also gets its default quantization."""
    options = {name: value for name, value in vars(args).items() if name in LOAD_OPTIONS}
    options |= {name: None for name in ("quantization", "transcriber") if options.get(name) == "none"}
    chosen = "quantization" in options or "base_url" in options
    if default_model and not chosen and (quantization := default_quantization(options.get("device", "auto"))):
        options["quantization"] = quantization
    return options
