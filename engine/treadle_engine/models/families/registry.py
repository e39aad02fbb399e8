"""The decoder families, by `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from treadle_engine import plugins
from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.spec import DecoderSpec

Family = Callable[[Config], DecoderSpec]
F = TypeVar("F", bound=Family)

FAMILIES: dict[str, Family] = {}


def family(model_type: str, defaults: Mapping[str, Any] | None = None, **more_defaults: Any) -> Callable[[F], F]:
    """A decorator that registers a family under its `model_type`.

    The defaults are transformers' for keys that a config may leave out, as a `text_config` often does. They are for
    this `model_type` alone: those that families built on it share belong in the function.
    """
    if model_type in FAMILIES:
        raise ValueError(f"the family {model_type!r} is already registered")
    values = {**(defaults or {}), **more_defaults}

    def register(function: F) -> F:
        FAMILIES[model_type] = lambda config: function(Config({**values, **config.values}))
        return function

    return register


def decoder_spec(config: Config) -> DecoderSpec:
    """The spec of the family that `model_type` names, built in or from a plug-in. Raises `Unsupported` if none."""
    kind = str(config.get("model_type"))
    spec_of = FAMILIES.get(kind) or plugins.find("models", kind)
    if spec_of is None:
        raise Unsupported(f"model type {kind!r:.60} is not supported by Treadle's own decoder")
    return spec_of(config)
