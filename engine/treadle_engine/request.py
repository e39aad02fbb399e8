"""The engine's requests and outputs. Plain data, importable without torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from treadle_types.errors import TreadleError
from treadle_types.grammar import Node

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """The options of `treadle_types.options`, with the engine's defaults. The caller applies the checkpoint's."""

    max_tokens: int | None = None  # None is the context that is left
    min_tokens: int = 0
    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bad_words: Sequence[str] = ()
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to give beside each token's own
    prompt_logprobs: bool = False
    beam_width: int = 1  # above 1, the choices are the best `n` of a beam search, and nothing is sampled
    length_penalty: float = 1.0  # a finished beam's logprob is divided by its length to this power
    logits_processors: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # plug-ins and their arguments


@dataclass(frozen=True, slots=True)
class MediaInput:
    """One media item, whose embedding rows replace the prompt's tokens at `positions`, in order."""

    key: str  # SHA-256 of the content and of every option that changes the embedding
    positions: Sequence[int]
    tensors: Mapping[str, NDArray[Any]] | None = None  # the encoder's inputs
    embedding: NDArray[Any] | None = None  # or [positions, width]; both may be None only under `Engine.pin(key)`
    is_sound: bool = False  # its rows stay causal in a model that sees pictures in both directions


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """After `tokens` generated tokens, `closing_ids` are forced, unless `closer` has appeared by then."""

    tokens: int
    closer: str
    closing_ids: Sequence[int]
    opener: str = ""  # when the prompt does not end inside the reasoning: nothing is forced unless this has appeared


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """A prompt's tokens and media, with how to sample and constrain what follows them."""

    prompt: Sequence[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    media: Sequence[MediaInput] = ()
    grammar: Node | None = None
    thinking_budget: ThinkingBudget | None = None
    keep_special: frozenset[int] = frozenset()  # ids that appear in the text even under `skip_special_tokens`
    cache_scope: str = ""  # requests share cached pages only within one scope
    rope_positions: NDArray[Any] | None = None  # int32 [prompt, 3]; later tokens go on from its maximum + 1
    prompt_embeddings: NDArray[Any] | None = None  # [prompt, width]; the prompt's ids are then placeholders
    adapter: str | None = None
    priority: int = 0  # lower goes first
    cache_until: Event | None = None  # once it is set, no request is expected to begin as this one does


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log probability, with the likeliest tokens at its position."""

    token_id: int
    logprob: float  # of the model's own distribution: before the mask, penalties and temperature
    top: Sequence[tuple[int, float]] = ()


class Candidate(NamedTuple):
    """A token that the model found likely at some place in its answer."""

    token_id: int
    probability: float  # of the model's own distribution: before the mask, penalties and temperature
    allowed: bool  # by the mask; False for every candidate where the token was forced


@dataclass(slots=True)
class EngineOutput:
    """What one choice gained in one step. A choice's last output has a `finish_reason` or an `error`."""

    index: int
    token_ids: Sequence[int] = ()
    text: str = ""  # whole characters; what may still become a stop string is held back
    logprobs: Sequence[TokenLogprob] = ()
    # Under a grammar, a pair for each token: how many characters of the choice's text exist once it is decoded,
    # and its probability among the allowed tokens (None if it was forced).
    certainty: Sequence[tuple[int, float | None]] = ()
    finish_reason: Literal["stop", "length", "cancelled"] | None = None
    error: TreadleError | None = None
    cached_tokens: int = 0  # on the last output
    prompt_logprobs: Sequence[float] | None = None  # on the last output
    prompt_top: Sequence[Sequence[tuple[int, float]]] = ()  # likewise: the likeliest tokens at each of those places
    stop: str | None = None  # likewise: the stop string that ended the choice
    reasoning_tokens: int = 0  # likewise, under a thinking budget: those generated up to the closer's end
    # Under a JSON Schema, the likeliest tokens at each sampled token and at each forced token of a value, by that
    # token's index in the choice. A forced token's come in a later output than the token itself.
    candidates: Sequence[tuple[int, Sequence[Candidate]]] = ()
