"""Refuses a bad request by name before it can reach a batch."""

import re
import reprlib
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from treadle_engine.generation.media.rows import runs
from treadle_engine.request import EngineRequest, MediaInput, SamplingParams
from treadle_types.errors import ContextLengthError, MediaError, RequestError
from treadle_types.system.settings import max_choices, max_stops

MAX_BAD_WORDS = 4096
MAX_TOP_LOGPROBS = 1024

_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMBER_RANGES = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "length_penalty": (-10, 10),
}


@dataclass(frozen=True, slots=True)
class RequestLimits:
    vocab_size: int
    max_context: int
    cache_tokens: int
    has_tokenizer: bool
    has_encoder: bool
    width: int = 0  # of a prompt's embeddings; 0 if the model takes none
    embedding_width: int = 0  # of a media item's, which may add to later layers too
    bidirectional_media: bool = False
    step_tokens: int = sys.maxsize
    short_context: int = 0
    layers_read_tokens: bool = False


def check_request(request: EngineRequest, limits: RequestLimits) -> None:
    sampling, budget, length = request.sampling, request.thinking_budget, len(request.prompt)
    check_sampling(sampling, limits.vocab_size)
    if length == 0:
        raise RequestError("the prompt is empty")
    if length >= limits.max_context:
        raise ContextLengthError(
            f"the prompt has {length} tokens, and the model's context holds {limits.max_context}, answer included"
        )
    if length >= limits.cache_tokens:
        raise ContextLengthError(
            f"the prompt has {length} tokens, and the KV cache holds {limits.cache_tokens}, answer included; "
            "raise kv_cache_size"
        )
    _check_ids("the prompt", request.prompt, limits.vocab_size)
    if budget is not None:
        _check_whole("the thinking budget", budget.tokens, 0)
        _check_ids("the thinking budget's closing_ids", budget.closing_ids, limits.vocab_size)
        if not budget.closer or not budget.closing_ids:
            raise RequestError("a thinking budget needs a closer and closing_ids")
    if not limits.has_tokenizer:
        textual = {"stop": sampling.stop, "bad_words": sampling.bad_words, "a grammar": request.grammar}
        for name, value in (*textual.items(), ("a thinking budget", budget)):
            if value:
                raise RequestError(f"{name} needs a tokenizer, and this checkpoint has none")
    if request.media:
        if not limits.has_encoder:
            raise MediaError("this model takes only text")
        _check_positions(request.media, length)
    _check_whole("priority", request.priority, -(2**31), 2**31 - 1)
    _check_inputs(request, limits)


def _check_inputs(request: EngineRequest, limits: RequestLimits) -> None:
    length, rope = len(request.prompt), request.rope_positions
    if rope is not None and (
        rope.shape != (length, 3) or rope.dtype != np.int32 or not 0 <= rope.min() <= rope.max() < 2**30
    ):
        raise RequestError(f"rope_positions must be int32 of shape ({length}, 3), from 0 to 2**30")
    if request.prompt_embeddings is not None:
        if request.media or request.sampling.prompt_logprobs:
            raise RequestError("prompt embeddings cannot be combined with media or prompt_logprobs")
        if limits.layers_read_tokens:
            raise RequestError("prompt embeddings cannot be used: each layer of this model embeds the tokens again")
        _check_rows("the prompt's embeddings", request.prompt_embeddings, length, limits.width, RequestError)
    for item in request.media:
        if item.embedding is not None:
            _check_rows(
                "a media item's embeddings", item.embedding, len(item.positions), limits.embedding_width, MediaError
            )
        longest = max(end - start for start, end in runs(item.positions)) if limits.bidirectional_media else 0
        if longest > limits.step_tokens:
            raise MediaError(
                f"a media item needs {longest} tokens in one step; raise step_tokens from {limits.step_tokens}"
            )


def _check_rows(name: str, rows: Any, count: int, width: int, error: type[Exception]) -> None:
    if not width:
        raise error(f"{name} cannot be used: this model runs through transformers")
    if np.shape(rows) != (count, width):
        raise error(f"{name} must have the shape ({count}, {width}), not {np.shape(rows)}")
    if not np.isfinite(rows).all():
        raise error(f"{name} must be finite numbers")


def check_sampling(sampling: SamplingParams, vocab_size: int) -> None:
    for name, (least, most) in _NUMBER_RANGES.items():
        _check_number(name, getattr(sampling, name), least, most)
    for name in ("ignore_eos", "skip_special_tokens", "prompt_logprobs"):
        if not isinstance(value := getattr(sampling, name), bool):
            raise RequestError(f"{name} must be true or false, not {reprlib.repr(value)}")
    _check_whole("n", sampling.n, 1, max_choices())
    _check_whole("beam_width", sampling.beam_width, 1, max_choices())
    if 1 < sampling.beam_width < sampling.n:
        raise RequestError(f"n ({sampling.n}) is more than beam_width ({sampling.beam_width})")
    _check_whole("top_k", sampling.top_k, -1)
    _check_whole("min_tokens", sampling.min_tokens, 0)
    if sampling.max_tokens is not None:
        _check_whole("max_tokens", sampling.max_tokens, 1)
        if sampling.min_tokens > sampling.max_tokens:
            raise RequestError(f"min_tokens ({sampling.min_tokens}) is more than max_tokens ({sampling.max_tokens})")
    if sampling.seed is not None:
        _check_whole("seed", sampling.seed, -(2**63), 2**64 - 1)
    if sampling.logprobs is not None:
        _check_whole("logprobs", sampling.logprobs, 0, min(MAX_TOP_LOGPROBS, vocab_size))
    _check_strings("stop", sampling.stop, max_stops())
    _check_strings("bad_words", sampling.bad_words, MAX_BAD_WORDS)
    _check_ids("stop_token_ids", sampling.stop_token_ids, vocab_size)
    processors = sampling.logits_processors
    if not isinstance(processors, Mapping) or not all(isinstance(each, Mapping) for each in processors.values()):
        raise RequestError("logits_processors must map the names of plug-ins to their arguments")
    if not isinstance(sampling.logit_bias, Mapping):
        raise RequestError("logit_bias must map token ids to numbers")
    _check_ids("logit_bias", sampling.logit_bias, vocab_size)
    for bias in sampling.logit_bias.values():
        _check_number("each logit_bias", bias, -100, 100)


def _check_number(name: str, value: Any, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= value <= most:  # type: ignore[operator]
        raise RequestError(f"{name} must be a number from {least} to {most}, not {reprlib.repr(value)}")


def _check_whole(name: str, value: Any, least: int, most: int = sys.maxsize) -> None:
    if not _is_whole(value) or not least <= value <= most:
        bounds = f"from {least} to {most}" if most != sys.maxsize else f"of at least {least}"
        raise RequestError(f"{name} must be a whole number {bounds}, not {reprlib.repr(value)}")


def _check_ids(name: str, ids: Any, vocab_size: int) -> None:
    if not isinstance(ids, Collection):
        raise RequestError(f"{name} must be a list of token ids, not {reprlib.repr(ids)}")
    for token in ids:
        if not _is_whole(token) or not 0 <= token < vocab_size:
            raise RequestError(f"{name} has {reprlib.repr(token)}, which is not a token id from 0 to {vocab_size - 1}")


def _check_strings(name: str, strings: Any, most: int) -> None:
    if isinstance(strings, str) or not isinstance(strings, Collection):
        raise RequestError(f"{name} must be a list of strings, not {reprlib.repr(strings)}")
    if len(strings) > most:
        raise RequestError(f"{name} has {len(strings)} strings, and the limit is {most}")
    for text in strings:
        if not isinstance(text, str) or not text or _SURROGATE.search(text):
            raise RequestError(f"each of {name} must be text that is not empty, not {reprlib.repr(text)}")


def _check_positions(media: Sequence[MediaInput], length: int) -> None:
    for item in media:
        bounded = [-1, *item.positions, length]
        if len(bounded) == 2 or not all(map(_is_whole, bounded)) or any(a >= b for a, b in pairwise(bounded)):
            raise RequestError("a media item's positions must rise, and lie within the prompt")
    positions = [position for item in media for position in item.positions]
    if len(set(positions)) < len(positions):
        raise RequestError("two media items claim the same position in the prompt")


def _is_whole(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
