"""Check sampling options, and give them the names of the engine's `SamplingParams`."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any

from treadle.intake.messages import check_text
from treadle.types.options import Sampling
from treadle_types.errors import RequestError
from treadle_types.system.settings import max_choices, max_stops

MAX_TOP_LOGPROBS = 20

_LARGEST = 2**31 - 1
_WHOLE = {
    "max_tokens": (1, _LARGEST),
    "max_completion_tokens": (1, _LARGEST),
    "min_tokens": (0, _LARGEST),
    "top_k": (-1, _LARGEST),
    "seed": (-(2**63), 2**64 - 1),
    "top_logprobs": (0, MAX_TOP_LOGPROBS),
    "truncate_prompt_tokens": (-1, _LARGEST),
}
_REAL = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "length_penalty": (-10, 10),
}
_NOT_RANDOM = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0}


def read_sampling(options: Mapping[str, Any], prompt_logprobs: bool = False) -> dict[str, Any]:
    for name in options:
        if name not in Sampling.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
    read = {name: _read(name, value) for name, value in options.items() if value is not None}

    limit = read.pop("max_completion_tokens", None)
    if limit is not None and read.setdefault("max_tokens", limit) != limit:
        raise RequestError("max_tokens and max_completion_tokens disagree; give one")
    if read.get("min_tokens", 0) > read.get("max_tokens", math.inf):
        raise RequestError(f"min_tokens ({read['min_tokens']}) is above max_tokens ({read['max_tokens']})")
    if read.get("top_k") == -1:
        read["top_k"] = 0
    if read.get("truncate_prompt_tokens") == 0:
        raise RequestError("truncate_prompt_tokens must be -1 or at least 1, not 0")
    _check_beams(read)
    if read.get("top_p") == 0:  # the smallest nucleus is the likeliest token
        read |= {"top_p": 1.0, "top_k": 1}

    wanted, top = read.pop("logprobs", None), read.pop("top_logprobs", None)
    if wanted is False and top:
        raise RequestError("top_logprobs needs logprobs to be true")
    if wanted is not False and (wanted is not None or top):
        read["logprobs"] = top or (0 if wanted is True else wanted)
    if prompt_logprobs:
        read["prompt_logprobs"] = True
    return read


def _check_beams(read: Mapping[str, Any]) -> None:
    width = read.get("beam_width", 1)
    if width == 1:
        if read.get("length_penalty", 1) != 1:
            raise RequestError("length_penalty needs a beam_width above 1")
        return
    if read.get("n", 1) > width:
        raise RequestError(f"n ({read['n']}) is more than beam_width ({width})")
    for name, neutral in _NOT_RANDOM.items():
        if read.get(name, neutral) != neutral:
            raise RequestError(f"{name} cannot be combined with beam_width, which draws nothing at random")


def _read(name: str, value: Any) -> Any:
    if name in _WHOLE:
        return check_int(name, value, *_WHOLE[name])
    if name in _REAL:
        return _real(name, value, *_REAL[name])
    match name:
        case "n" | "beam_width":
            return check_int(name, value, 1, max_choices())
        case "adapter":
            if not check_text(value := fspath(value) if isinstance(value, PathLike) else value, name):
                raise RequestError("adapter cannot be an empty string")
            return value
        case "logits_processors" | "input_processors" | "output_processors":
            return _plug_ins(name, value)
        case "logprobs":
            return value if isinstance(value, bool) else check_int(name, value, 0, MAX_TOP_LOGPROBS)
        case "stop" | "bad_words":
            texts = tuple(check_text(text, name) for text in _list(name, [value] if isinstance(value, str) else value))
            if "" in texts:
                raise RequestError(f"{name} cannot hold an empty string")
            if name == "stop" and len(texts) > max_stops():
                raise RequestError(f"stop has {len(texts)} strings; the limit is {max_stops()}")
            return texts
        case "stop_token_ids":
            return tuple(check_int("each of stop_token_ids", token, 0) for token in _list(name, value))
        case "logit_bias":
            if not isinstance(value, Mapping):
                raise RequestError("logit_bias must map token ids to numbers")
            return {_token(key): _real("each value of logit_bias", bias, -100, 100) for key, bias in value.items()}
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {value!r:.60}")
    return value


def check_int(name: str, value: Any, least: int, most: int = _LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise RequestError(f"{name} must be a whole number from {least} to {most}, not {value!r:.60}")
    return int(value)


def _real(name: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < least or not value <= most:  # NaN too
        raise RequestError(f"{name} must be a number from {least} to {most}, not {value!r:.60}")
    return float(value)


def _list(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise RequestError(f"{name} must be a list, not {value!r:.60}")
    return value


def _plug_ins(name: str, value: Any) -> dict[str, dict[str, Any]]:
    """Each plug-in's arguments, by its name."""
    pairs: list[Any] = [*value.items()] if isinstance(value, Mapping) else [(each, {}) for each in _list(name, value)]
    if all(isinstance(key, str) and isinstance(arguments, Mapping) for key, arguments in pairs):
        with suppress(TypeError, ValueError, RecursionError):
            return {key: json.loads(json.dumps(dict(arguments))) for key, arguments in pairs}
    raise RequestError(f"{name} must list the names of plug-ins, or map them to objects of JSON arguments")


def _token(key: Any) -> int:
    written = isinstance(key, str) and key.isdecimal() and len(key) <= 10  # JSON's keys are strings
    return check_int("each key of logit_bias", int(key) if written else key, 0)
