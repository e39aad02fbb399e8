"""Estimates the memory that a model's weights will take, before they are loaded."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from treadle_engine.options import EngineOptions
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError

BITS = {"int8": 9, "fp8": 9, "float32": 32, "bfloat16": 16, "float16": 16}  # scales included


def engine_options(keywords: Mapping[str, Any]) -> EngineOptions:
    """Those of `LLM`'s keywords that are the engine's."""
    names = {field.name for field in fields(EngineOptions)}
    return EngineOptions(**{name: value for name, value in keywords.items() if name in names})


def estimate_weight_bytes(checkpoint: Checkpoint, keywords: Mapping[str, Any]) -> int:
    """The size of the weights once loaded with these keywords of `LLM`. They are downloaded if need be."""
    from treadle_engine.weights.loader import open_source

    options = engine_options(keywords)
    number = options.quantization or options.dtype
    may_convert = number != "auto" and "quantization_config" not in checkpoint.config
    if may_convert and not (source := open_source(checkpoint)).method:
        return converted_bytes(checkpoint, source.count, number, options)
    return sum(file.stat().st_size for file in checkpoint.weight_files())


def converted_bytes(checkpoint: Checkpoint, weights: int, number: str, options: EngineOptions) -> int:
    """What a checkpoint of so many float `weights` takes in the dtype or quantization `number`."""
    if number != "int4":
        return weights * BITS[number] // 8
    from treadle_engine.backends.select import choose_platform
    from treadle_engine.models.config import Config
    from treadle_engine.models.families import decoder_spec
    from treadle_engine.quantization.mix import Int4Mix

    platform = choose_platform(options.backend, options.device)
    mix = Int4Mix(weights, any_bits=platform.device == "cpu" and platform.backend != "triton")
    with suppress(ModelError):  # it is no decoder of ours
        mix.width = decoder_spec(Config(checkpoint.config)).width
    return int(weights * mix.average_bits / 8)
