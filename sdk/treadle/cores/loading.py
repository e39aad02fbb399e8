"""Opens the right core for a model's name and the keywords of `LLM`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from treadle.types.job import Core, ModelKind
from treadle.types.options import LoadOptions
from treadle_types.errors import ModelError, RequestError
from treadle_types.load_options import LOAD_OPTIONS
from treadle_types.options import check_keywords

if TYPE_CHECKING:
    from treadle_engine import Checkpoint

# These values ask for nothing, so every kind of model and every server takes them.
_NEUTRAL = {
    "fallback": False,
    "tensor_parallel": 1,
    "pipeline_parallel": 1,
    "expert_parallel": False,
    "placement": "local",
}


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse an unknown keyword of `LLM`, or a key without a server, before anything loads."""
    check_keywords(options, LoadOptions.__annotations__)
    if options.get("api_key") is not None and options.get("base_url") is None:
        raise RequestError("api_key is for a server; give its base_url too")


def default_reader_name() -> str:
    return os.environ.get("TREADLE_READER") or "auto"


def kind_of(checkpoint: Checkpoint) -> ModelKind:
    from treadle.cores.speech.local import is_speech
    from treadle_engine import is_pooling

    return "speech" if is_speech(checkpoint) else "pooling" if is_pooling(checkpoint) else "chat"


def open_core(model: str | os.PathLike[str] | Core, **options: Unpack[LoadOptions]) -> Core:
    """Load a model, or find it on a server. This blocks."""
    check_options(options)
    if not isinstance(model, str | os.PathLike):
        if not hasattr(model, "submit"):
            raise TypeError(f"model must be a hub name, a folder or a Scripted, not {type(model).__name__}")
        return model
    given: dict[str, Any] = {name: value for name, value in options.items() if (name, value) not in _NEUTRAL.items()}
    base_url, api_key = given.pop("base_url", None), given.pop("api_key", None)
    if base_url is None:
        from treadle_engine import explain_memory_errors

        with explain_memory_errors("loading"):  # under `ulimit`, even an import or a new thread can fail
            return _open_local(os.fspath(model), given)
    from treadle.cores.remote.core import open_remote

    return open_remote(os.fspath(model), base_url, api_key or os.environ.get("TREADLE_API_KEY"), **given)


def _open_local(model: str, options: dict[str, Any]) -> Core:
    from treadle_engine import EngineOptions, open_checked

    kind = kind_of(open_checked(model, options))
    if kind == "chat":
        from treadle.cores.chat.local import ChatCore

        return ChatCore(model, default_reader=default_reader_name(), **options)
    if str(options.get("reader")) in ("auto", default_reader_name()):  # `serve` passes on $TREADLE_READER as given
        del options["reader"]
    if options.get("speculation") == "off":
        del options["speculation"]
    for name, option in LOAD_OPTIONS.items():
        if option.scope == "chat" and options.pop(name, None) not in (None, getattr(EngineOptions(), name, None)):
            raise ModelError(f"{name} is for chat models, and {model} is a {kind} model")
    from treadle.cores.pooling.local import PoolingCore
    from treadle.cores.speech.local import SpeechCore

    return SpeechCore(model, **options) if kind == "speech" else PoolingCore(model, **options)
