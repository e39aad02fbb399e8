"""From a model's name and the keywords of `LLM` to a core."""

import os
from collections.abc import Mapping
from typing import Any, Unpack

from treadle.core.job import Core
from treadle.options import LoadOptions
from treadle_types.errors import ModelError

# Keywords whose only supported value is their default.
_FIXED: dict[str, Any] = {
    "transcriber": None,
    "tensor_parallel": 1,
    "pipeline_parallel": 1,
    "base_url": None,
    "api_key": None,
}


def check_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in LoadOptions.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if name in _FIXED and value != _FIXED[name]:
            raise ModelError(f"{name} is not supported in this version; leave it at {_FIXED[name]}")


def open_core(model: str | os.PathLike[str] | Core, **options: Unpack[LoadOptions]) -> Core:
    """Load a model. This blocks."""
    check_options(options)
    if not isinstance(model, str | os.PathLike):
        if not hasattr(model, "submit"):
            raise TypeError(f"model must be a hub name, a folder or a Scripted, not {type(model).__name__}")
        return model
    from treadle.core.local import LocalCore  # loads torch

    local: dict[str, Any] = {name: value for name, value in options.items() if name not in _FIXED}
    return LocalCore(os.fspath(model), **local)
