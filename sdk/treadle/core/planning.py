"""From a request to what the engine needs: tokens, settled sampling options, a grammar and a thinking budget."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from treadle.core.decoding import Decoder
from treadle.render import Prompt, Renderer
from treadle.request import Conversation, Request
from treadle.validation import json_reader, schema_text
from treadle_engine.engine import Engine
from treadle_engine.request import EngineRequest, SamplingParams, ThinkingBudget
from treadle_parsers import Parser, turn_grammar
from treadle_types.errors import ContextLengthError, ModelError, SchemaError
from treadle_types.grammar import Source

ANSWER_ROOM = 2048  # tokens that thinking leaves for the answer, or half the limit if that is less
LONGEST_TOKEN = 256  # characters; with it, a text too long for the context is refused without tokenizing it


class Planner:
    def __init__(self, engine: Engine, renderer: Renderer) -> None:
        self._engine, self._renderer, self._tokenizer = engine, renderer, engine.tokenizer
        self._defaults = checkpoint_defaults(engine.checkpoint.json("generation_config.json"))
        added, markers = engine.tokenizer.added if engine.tokenizer else {}, renderer.format.markers
        self._marker_ids = frozenset(token for text, token in added.items() if any(text in mark for mark in markers))

    def plan(self, request: Request) -> tuple[EngineRequest, Sequence[Any], Decoder]:
        """The engine's request, the media that is still to be added to it, and the reader of its output."""
        if isinstance(request.prompt, Conversation):
            return self._chat(request, request.prompt)
        tokens = self._encode(request.prompt) if isinstance(request.prompt, str) else request.prompt
        sampling = self._sampling(request, greedy=request.shape is not None)
        grammar = request.shape.node if request.shape else None
        planned = EngineRequest(tokens, sampling, grammar=grammar, cache_scope=request.cache_scope)
        return planned, (), Decoder(planned, self._tokenizer)

    def _chat(self, request: Request, conversation: Conversation) -> tuple[EngineRequest, Sequence[Any], Decoder]:
        if not self._renderer.reads_effort:  # the effort is then only the budget that it stands for
            conversation = replace(conversation, reasoning_effort=None)
        if request.tool_choice == "none":  # a model that is told to call, and then may not, writes a mangled call
            conversation = replace(conversation, tools=())
        prompt, format = self._renderer.render(conversation), self._renderer.format
        must_call = request.tool_choice not in ("auto", "none")
        grammar = turn_grammar(
            format,
            tools=request.tools,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            answer=request.shape.node if request.shape else None,
            thinking=prompt.thinking,
            starts_in_reasoning=prompt.starts_in_reasoning,
            loose=_loose(request.tools),
        )
        sampling = self._sampling(request, greedy=(request.shape is not None or must_call) and not prompt.thinking)
        planned = EngineRequest(
            prompt.token_ids,
            sampling,
            grammar=grammar,
            thinking_budget=self._budget(request, prompt),
            keep_special=self._marker_ids,
            cache_scope=request.cache_scope,
        )
        new_parser = partial(
            Parser,
            format,
            tools=None if request.tool_choice == "none" else request.tools,
            starts_in_reasoning=prompt.starts_in_reasoning,
            structured=request.shape is not None,
            thinking=prompt.thinking,
            first_call_index=sum(len(turn.calls) for turn in request.turns),
        )
        return planned, prompt.media, Decoder(planned, self._tokenizer, new_parser, must_call, format.markers)

    def _encode(self, text: str) -> list[int]:
        if self._tokenizer is None:
            raise ModelError(f"{self._engine.checkpoint.name} has no tokenizer; give token ids")
        if (least := len(text) // LONGEST_TOKEN) > self._engine.max_context:
            raise ContextLengthError(f"the prompt has over {least} tokens; the context is {self._engine.max_context}")
        return self._tokenizer.encode(text, add_special_tokens=True)

    def _sampling(self, request: Request, greedy: bool) -> SamplingParams:
        implied: dict[str, Any] = {"temperature": 0.0} if greedy else {}
        if request.shape and isinstance(request.shape.node, Source):  # a grammar may name special tokens
            implied["skip_special_tokens"] = False
        return SamplingParams(**{**self._defaults, **implied, **request.sampling})

    def _budget(self, request: Request, prompt: Prompt) -> ThinkingBudget | None:
        format = self._renderer.format
        if not (prompt.thinking and format.reasoning_closer and self._tokenizer):
            return None
        limit = min(request.sampling.get("max_tokens", math.inf), self._engine.max_context - len(prompt.token_ids))
        closing = self._tokenizer.encode("\n" + format.reasoning_closer)
        tokens = request.thinking_budget
        if tokens is None or request.budget_is_a_hint or tokens + len(closing) >= limit:
            tokens = min(tokens or limit, max(limit - min(ANSWER_ROOM, limit // 2) - len(closing), 1))
        opener = "" if prompt.starts_in_reasoning else format.reasoning_opener
        return ThinkingBudget(tokens, format.reasoning_closer, closing, opener)


def checkpoint_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling options that a generation_config.json sets."""
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {name: config[name] for name in names if config.get(name) is not None}
    if defaults.get("top_k") == -1:
        defaults["top_k"] = 0
    return defaults | ({"temperature": 0.0} if config.get("do_sample") is False else {})


def _loose(tools: Sequence[Mapping[str, Any]]) -> list[str]:
    """The tools that did not ask to be strict, and whose schemas no grammar can hold: they take any object."""
    functions = (tool["function"] for tool in tools if not tool["function"].get("strict"))
    return [f["name"] for f in functions if "parameters" in f and not _compiles(schema_text(f["parameters"]))]


@lru_cache(maxsize=2048)
def _compiles(schema: str) -> bool:
    try:
        json_reader(schema)
    except SchemaError:
        return False
    return True
