"""Checks a request to an encoder-decoder, and lays it out as the one sequence that `EncoderDecoderModel` reads."""

import json
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

from treadle_engine.generation.encoder_decoder.json_tokens import ValueEnds
from treadle_engine.generation.request_state import RequestState
from treadle_engine.generation.tokens.generation_config import SuppressedTokens
from treadle_engine.generation.validation import RequestLimits, check_request
from treadle_engine.grammar.json_values import has_json
from treadle_engine.grammar.nodes import nodes
from treadle_engine.request import EngineOutput, EngineRequest
from treadle_engine.runtime.compute import Steppable
from treadle_engine.scheduling.plan import PAGE_TOKENS
from treadle_engine.tokenizer import Tokenizer
from treadle_types.errors import ContextLengthError, RequestError, SchemaError
from treadle_types.grammar import Json, Node, Series, Text


def checked_request(request: EngineRequest, limits: RequestLimits, tokenizer: Tokenizer | None) -> EngineRequest:
    """Raise as `check_request` does. The prompt and the answer each have the whole context."""
    given = {
        "prompt_logprobs": request.sampling.prompt_logprobs is True,
        "prompt_embeddings": request.prompt_embeddings is not None,
        "rope_positions": request.rope_positions is not None,
    }
    if name := next(filter(given.get, given), None):
        raise RequestError(f"{name} does not apply to an encoder-decoder")
    if (length := len(request.prompt)) > limits.max_context:
        raise ContextLengthError(f"the prompt has {length} tokens, and the model's encoder reads {limits.max_context}")
    available = limits.cache_tokens - -length % PAGE_TOKENS - len(limits.decoder_start)
    check_request(request, replace(limits, max_context=sys.maxsize, cache_tokens=available))
    if request.grammar is not None and tokenizer is not None:
        _check_choices(request.grammar, tokenizer, limits.byte_tokens or {})
    if request.grammar is not None and _opens_with_space(tokenizer):
        return replace(request, grammar=Series((Text(" "), request.grammar)))
    return request


def _check_choices(grammar: Node, tokenizer: Tokenizer, spelled_bytes: Container[int]) -> None:
    """Refuse a choice that the model cannot write, since it would always give one of the others."""
    texts = [node.text for node in nodes(grammar) if isinstance(node, Text)]

    def collect(schema: dict[str, Any]) -> None:
        options = [schema.get("const"), *(enum if isinstance(enum := schema.get("enum"), list) else ())]
        texts.extend(option for option in options if isinstance(option, str))

    for node in nodes(grammar):
        if isinstance(node, Json):
            json.loads(node.schema, object_hook=collect)
    for character in filter(str.isprintable, dict.fromkeys("".join(texts))):  # JSON writes the others as escapes
        wanted, written = character.encode(), b"".join(map(tokenizer.token_bytes, tokenizer.encode(character)))
        if wanted not in written and not all(byte in spelled_bytes for byte in wanted):
            raise SchemaError(f"a choice needs {character!r}, which the model has no token for")


def _opens_with_space(tokenizer: Tokenizer | None) -> bool:
    """SentencePiece begins every text with a space, which decoding drops. A grammar must ask for it all the same."""
    return tokenizer is not None and any(
        tokenizer.opening_bytes(token) != tokenizer.token_bytes(token) for token in tokenizer.encode("a")[:1]
    )


class EncoderDecoderState(RequestState):
    """Its `prompt` is the padding, the request's prompt and the decoder's start tokens."""

    __slots__ = ("_prompt_length",)

    def __init__(
        self,
        request: EngineRequest,
        on_output: Callable[[EngineOutput], None],
        worker: Steppable,
        tokenizer: Tokenizer | None,
        eos_ids: Sequence[int],
        limits: RequestLimits,
        adapter: int,
        suppressed: SuppressedTokens,
    ) -> None:
        self._prompt_length = len(request.prompt)
        encoded = [limits.vocab_size] * (-len(request.prompt) % PAGE_TOKENS) + list(map(int, request.prompt))
        # Each token of a prompt is encoded with all the others, so only equal prompts may share pages.
        scope = ascii((request.cache_scope, encoded))
        request = replace(request, prompt=[*encoded, *limits.decoder_start], cache_scope=scope)
        limits = replace(limits, max_context=len(encoded) + limits.max_context)
        super().__init__(request, on_output, worker, tokenizer, eos_ids, limits, adapter, suppressed)
        self.inputs.spans = [(0, len(encoded))]
        self.prompt_ids = list(limits.decoder_start)  # as in transformers, penalties leave the encoder's tokens alone
        self.opens_text = True
        if tokenizer and has_json(request.grammar):
            self.processors = [ValueEnds(tokenizer, limits.byte_tokens or {}, eos_ids), *self.processors]
            self.reads_logits = True

    @property
    def prompt_length(self) -> int:
        return self._prompt_length
