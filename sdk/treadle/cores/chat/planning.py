"""Turns a `Request` into an `EngineRequest`: tokens, sampling options, a grammar and a thinking budget."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from treadle.cores.chat.decoding import OutputDecoder, OutputProcessorFactory
from treadle.cores.chat.tool_schemas import enforceable_tools
from treadle.render import Prompt, Renderer
from treadle.types.request import Conversation, Request
from treadle_engine import Engine, EngineRequest, SamplingParams, ThinkingBudget, build_processors
from treadle_parsers import Parser, turn_grammar
from treadle_types.errors import ContextLengthError, ModelError, RequestError
from treadle_types.grammar import GrammarText, Node
from treadle_types.options import CHECKPOINT_OPTIONS

ANSWER_TOKENS = 2048  # tokens that thinking leaves for the answer, or half the limit if that is less
MAX_TOKEN_CHARACTERS = 256  # characters; with it, a text too long for the context is refused without tokenizing it
MAX_TRUNCATED_TOKENS = 1 << 20  # tokens in a conversation that is to be cut short, unless the context holds more
_NOT_FOR_SAMPLING = ("adapter", "truncate_prompt_tokens", "input_processors", "output_processors")


class Planner:
    """Makes a request's prompt with `prompt`, and then what the engine takes with `plan`."""

    def __init__(self, engine: Engine, renderer: Renderer) -> None:
        self._engine, self._renderer, self._tokenizer = engine, renderer, engine.tokenizer
        greedy = {"do_sample": False} if engine.is_encoder_decoder else {}  # as in transformers, unless it says
        self._defaults = checkpoint_defaults(greedy | engine.checkpoint.json("generation_config.json"))
        added, markers = engine.tokenizer.added if engine.tokenizer else {}, renderer.format.markers
        self._marker_ids = frozenset(token for text, token in added.items() if any(text in mark for mark in markers))

    def plan(self, request: Request, prompt: Prompt) -> tuple[EngineRequest, OutputDecoder]:
        """Return the engine's request, without its media, and the decoder of its outputs."""
        if request.prompt_embeddings is not None:
            request = replace(request, prompt_embeddings=request.prompt_embeddings[-len(prompt.token_ids) :])
        processors = partial(build_processors, "output_processors", request.sampling.get("output_processors", {}))
        if isinstance(request.prompt, Conversation):
            return self._chat(request, prompt, processors)
        sampling = self._sampling(request, greedy=request.shape is not None)
        planned = _engine_request(request, prompt, sampling, request.shape.node if request.shape else None)
        return planned, OutputDecoder(planned, self._tokenizer, processors=processors)

    def prompt(self, request: Request, limit: int | None = None) -> Prompt:
        """Render and truncate the prompt. It is refused beyond `limit` tokens, by default the model's context."""
        request, keep = _processed(request), request.sampling.get("truncate_prompt_tokens")
        if keep is None:
            return self._render(request, limit)
        context = self._engine.max_context
        answer = 0 if self._engine.is_encoder_decoder else request.sampling.get("max_tokens", 1)
        if keep == -1 and (keep := context - answer) < 1:
            raise ContextLengthError(f"max_tokens leaves no room for a prompt in the model's context of {context}")
        return _truncated(keep, self._render(request, limit or max(context, MAX_TRUNCATED_TOKENS)))

    def _render(self, request: Request, limit: int | None) -> Prompt:
        conversation = request.prompt
        if not isinstance(conversation, Conversation):
            return Prompt(self._encode(conversation, limit) if isinstance(conversation, str) else list(conversation))
        if not self._renderer.reads_effort:  # the effort then only sets the thinking budget
            conversation = replace(conversation, reasoning_effort=None)
        if request.tool_choice == "none":  # a model that is told to call, and then may not, writes a mangled call
            conversation = replace(conversation, tools=())
        return self._renderer.render(conversation, limit=limit)

    def _chat(
        self, request: Request, prompt: Prompt, processors: OutputProcessorFactory
    ) -> tuple[EngineRequest, OutputDecoder]:
        """As `plan`, for a conversation: its turn gets a grammar, a thinking budget and a parser."""
        format = self._renderer.format
        must_call = request.tool_choice not in ("auto", "none")
        tools = enforceable_tools(request.tools)
        grammar = turn_grammar(
            format,
            tools=tools,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            answer=request.shape.node if request.shape else None,
            thinking=prompt.thinking,
            starts_in_reasoning=prompt.starts_in_reasoning,
        )
        sampling = self._sampling(request, greedy=(request.shape is not None or must_call) and not prompt.thinking)
        planned = replace(
            _engine_request(request, prompt, sampling, grammar),
            thinking_budget=self._budget(request, prompt),
            keep_special=self._marker_ids,
        )
        new_parser = partial(
            Parser,
            format,
            tools=None if request.tool_choice == "none" else tools,
            starts_in_reasoning=prompt.starts_in_reasoning,
            structured=request.shape is not None,
            thinking=prompt.thinking,
            first_call_index=sum(len(turn.calls) for turn in request.turns),
        )
        return planned, OutputDecoder(
            planned, self._tokenizer, new_parser, must_call, format.markers, processors, prompt.notices
        )

    def _encode(self, text: str, limit: int | None) -> list[int]:
        if self._tokenizer is None:
            raise ModelError(f"{self._engine.checkpoint.name} has no tokenizer; give token ids")
        if (minimum := len(text) // MAX_TOKEN_CHARACTERS) > (limit or self._engine.max_context):
            raise ContextLengthError(f"the prompt has over {minimum} tokens; the context is {self._engine.max_context}")
        return self._tokenizer.encode(text, add_special_tokens=True)

    def _sampling(self, request: Request, greedy: bool) -> SamplingParams:
        """The caller's options, over those that the request implies, over the checkpoint's defaults."""
        implied: dict[str, Any] = {"temperature": 0.0} if greedy else {}
        if request.shape and isinstance(request.shape.node, GrammarText):  # a grammar may name special tokens
            implied["skip_special_tokens"] = False
        given = {name: value for name, value in request.sampling.items() if name not in _NOT_FOR_SAMPLING}
        return SamplingParams(**{**self._defaults, **implied, **given})

    def _budget(self, request: Request, prompt: Prompt) -> ThinkingBudget | None:
        """How long the model may think, so that the answer still fits. None if it does not think."""
        format = self._renderer.format
        if not (prompt.thinking and format.reasoning_closer and self._tokenizer):
            return None
        limit = min(request.sampling.get("max_tokens", math.inf), self._engine.max_context - len(prompt.token_ids))
        closing = self._tokenizer.encode("\n" + format.reasoning_closer)
        tokens = request.thinking_budget
        if tokens is None or request.budget_is_a_hint or tokens + len(closing) >= limit:
            tokens = min(tokens or limit, max(limit - min(ANSWER_TOKENS, limit // 2) - len(closing), 1))
        opener = "" if prompt.starts_in_reasoning else format.reasoning_opener
        return ThinkingBudget(tokens, format.reasoning_closer, closing, opener)


def _engine_request(request: Request, prompt: Prompt, sampling: SamplingParams, grammar: Node | None) -> EngineRequest:
    return EngineRequest(
        prompt.token_ids,
        sampling,
        grammar=grammar,
        cache_scope=request.cache_scope,
        rope_positions=prompt.rope_positions,
        prompt_embeddings=request.prompt_embeddings,
        adapter=request.sampling.get("adapter"),
        priority=request.priority,
        cache_until=request.cache_until,
    )


def _processed(request: Request) -> Request:
    """The request once its input processors have seen each text from a user or a tool."""
    for process in build_processors("input_processors", request.sampling.get("input_processors", {})):
        if isinstance(request.prompt, str):
            request = replace(request, prompt=process(request.prompt))
        elif isinstance(request.prompt, Conversation):
            turns = list(request.turns)
            for index, turn in enumerate(turns):
                if turn.role in ("user", "tool"):
                    turns[index] = replace(turn, parts=[process(p) if isinstance(p, str) else p for p in turn.parts])
            request = request.with_turns(turns)
        else:
            raise RequestError("input_processors need a prompt that is text")
    return request


def _truncated(count: int, prompt: Prompt) -> Prompt:
    """The prompt's last `count` tokens, with the media items that lie among them."""
    cut = len(prompt.token_ids) - count
    if cut <= 0:
        return prompt
    kept = [item for item in prompt.media if item.positions[-1] >= cut]
    if any(item.positions[0] < cut for item in kept):
        raise RequestError(f"truncate_prompt_tokens would cut a media item in two, keeping the last {count} tokens")
    media = [replace(item, positions=[position - cut for position in item.positions]) for item in kept]
    rope = None if prompt.rope_positions is None else prompt.rope_positions[cut:] - prompt.rope_positions[cut:].min()
    return replace(prompt, token_ids=prompt.token_ids[cut:], media=media, rope_positions=rope)


def checkpoint_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling options that a generation_config.json sets."""
    defaults = {name: config[name] for name in CHECKPOINT_OPTIONS if config.get(name) is not None}
    if defaults.get("top_k") == -1:
        defaults["top_k"] = 0
    return defaults | ({"temperature": 0.0} if config.get("do_sample") is False else {})
