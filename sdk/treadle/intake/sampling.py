"""Check sampling options, and give them the names of the engine's `SamplingParams`."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike, fspath
from typing import Any

from treadle_types.errors import RequestError
from treadle_types.options import SAMPLING_OPTIONS, Option, check_keywords


def read_sampling(options: Mapping[str, Any], prompt_logprobs: bool = False) -> dict[str, Any]:
    """The options that are set, checked alone and against each other, with their aliases resolved."""
    check_keywords(options, SAMPLING_OPTIONS)
    checked = {name: _read(SAMPLING_OPTIONS[name], value) for name, value in options.items() if value is not None}

    limit = checked.pop("max_completion_tokens", None)
    if limit is not None and checked.setdefault("max_tokens", limit) != limit:
        raise RequestError("max_tokens and max_completion_tokens disagree; give one")
    if checked.get("min_tokens", 0) > checked.get("max_tokens", math.inf):
        raise RequestError(f"min_tokens ({checked['min_tokens']}) is above max_tokens ({checked['max_tokens']})")
    if checked.get("top_k") == -1:
        checked["top_k"] = 0
    if checked.get("truncate_prompt_tokens") == 0:
        raise RequestError("truncate_prompt_tokens must be -1 or at least 1, not 0")
    _check_beams(checked)
    if checked.get("top_p") == 0:  # the smallest nucleus is the likeliest token
        checked |= {"top_p": 1.0, "top_k": 1}

    wanted, top = checked.pop("logprobs", None), checked.pop("top_logprobs", None)
    if wanted is False and top:
        raise RequestError("top_logprobs needs logprobs to be true")
    if wanted is not False and (wanted is not None or top):
        checked["logprobs"] = top or (0 if wanted is True else wanted)
    if prompt_logprobs:
        checked["prompt_logprobs"] = True
    return checked


def _check_beams(checked: Mapping[str, Any]) -> None:
    width = checked.get("beam_width", 1)
    if width == 1:
        if checked.get("length_penalty", 1) != 1:
            raise RequestError("length_penalty needs a beam_width above 1")
        return
    if checked.get("n", 1) > width:
        raise RequestError(f"n ({checked['n']}) is more than beam_width ({width})")
    for name, option in SAMPLING_OPTIONS.items():
        if option.off is not None and checked.get(name, option.off) != option.off:
            raise RequestError(f"{name} cannot be combined with beam_width, which draws nothing at random")


def _read(option: Option, value: Any) -> Any:
    """Check one value. Callers may use some shorter forms than the engine takes."""
    match option.type, value:
        case "integer", bool() if option.name == "logprobs":
            return value
        case "string", PathLike():
            value = fspath(value)
        case "strings", str():
            value = [value]
        case "token_biases", Mapping():
            value = {_token_id(key): bias for key, bias in value.items()}
        case "plug_ins", _:
            value = _plug_ins(option.name, value)
    return option.check(value)


def _plug_ins(name: str, value: Any) -> dict[str, dict[str, Any]]:
    """Each plug-in's arguments, by its name."""
    if isinstance(value, list | tuple) and all(isinstance(key, str) for key in value):
        return {key: {} for key in value}
    if isinstance(value, Mapping) and all(isinstance(key, str) and isinstance(value[key], Mapping) for key in value):
        with suppress(TypeError, ValueError, RecursionError):
            return {key: json.loads(json.dumps(dict(arguments))) for key, arguments in value.items()}
    raise RequestError(f"{name} must list the names of plug-ins, or map them to objects of JSON arguments")


def _token_id(key: Any) -> Any:
    """JSON's keys are strings, so a token id may come as one."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) <= 10 else key
