"""Refuses a bad request by name before it can reach a batch."""

import reprlib
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from treadle_engine.generation.media.rows import runs
from treadle_engine.request import EngineRequest, MediaInput, SamplingParams
from treadle_types.errors import ContextLengthError, MediaError, RequestError
from treadle_types.options import SAMPLING_OPTIONS, check_int


@dataclass(frozen=True, slots=True)
class RequestLimits:
    """What a loaded model can take."""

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
    decoder_start: Sequence[int] = ()  # the tokens that an encoder-decoder's answer follows
    byte_tokens: dict[int, int] | None = None  # its token for each byte that has one


def check_request(request: EngineRequest, limits: RequestLimits) -> None:
    """Raise `RequestError`, `ContextLengthError` or `MediaError` if the model cannot run the request."""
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
        check_int("the thinking budget", budget.tokens, 0, sys.maxsize)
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
    check_int("priority", request.priority, -(2**31))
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
        if longest > limits.step_tokens and not item.is_sound:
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
    """Check each option against the table, then against the other options and the vocabulary."""
    for field in fields(sampling):
        value, option = getattr(sampling, field.name), SAMPLING_OPTIONS.get(field.name)
        if option and value is not field.default:
            option.check(value)
            if option.type in ("token_ids", "token_biases"):
                _check_ids(field.name, value, vocab_size)
    if not isinstance(sampling.prompt_logprobs, bool):
        raise RequestError(f"prompt_logprobs must be true or false, not {reprlib.repr(sampling.prompt_logprobs):.200}")
    if 1 < sampling.beam_width < sampling.n:
        raise RequestError(f"n ({sampling.n}) is more than beam_width ({sampling.beam_width})")
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise RequestError(f"min_tokens ({sampling.min_tokens}) is more than max_tokens ({sampling.max_tokens})")
    check_int("logprobs", sampling.logprobs or 0, 0, vocab_size)


def _check_ids(name: str, ids: Any, vocab_size: int) -> None:
    if not isinstance(ids, Collection):
        raise RequestError(f"{name} must be a list of token ids, not {reprlib.repr(ids):.200}")
    for token in ids:
        if not _is_int(token) or not 0 <= token < vocab_size:
            shown = reprlib.repr(token)
            raise RequestError(f"{name} has {shown:.200}, which is not a token id from 0 to {vocab_size - 1}")


def _check_positions(media: Sequence[MediaInput], length: int) -> None:
    for item in media:
        bounded = [-1, *item.positions, length]
        if len(bounded) == 2 or not all(map(_is_int, bounded)) or any(a >= b for a, b in pairwise(bounded)):
            raise RequestError("a media item's positions must rise, and lie within the prompt")
    positions = [position for item in media for position in item.positions]
    if len(set(positions)) < len(positions):
        raise RequestError("two media items claim the same position in the prompt")


def _is_int(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
