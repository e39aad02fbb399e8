"""The one validator: from a caller's arguments, or the fields of an OpenAI-style body, to a `Request`.

Nothing here does I/O. A bad value raises `RequestError` (or `SchemaError`), and an unknown keyword `TypeError`.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

from treadle.intake.messages import check_text, read_turns
from treadle.intake.sampling import read_sampling
from treadle.intake.shapes import FORMAT_READERS, read_answer_format
from treadle.intake.tools import read_tool_choice, read_tools
from treadle.types.request import Conversation, Request, Turn
from treadle_types.errors import RequestError
from treadle_types.options import check_bool, check_int

__all__ = ["chat_request", "chat_settings", "text_request", "with_input"]

# The thinking budget that each `reasoning_effort` stands for. Templates that know the word get it too.
EFFORT_BUDGETS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": 8192, "xhigh": None, "max": None}


def chat_request(input: Any, **options: Any) -> Request:
    """A request for a conversation. `options` are `schema`, `cache_scope` and the keys of `ChatOptions`."""
    return with_input(chat_settings(**options), input)


def chat_settings(
    *,
    system: Any = None,
    show_schema: Any = True,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: Any = None,
    thinking: Any = None,
    reasoning_effort: Any = None,
    chat_template_kwargs: Any = None,
    continue_final_message: Any = None,
    mm_processor_kwargs: Any = None,
    priority: Any = None,
    cache_scope: str = "",
    **options: Any,
) -> Request:
    """A request that lacks only its input, for `with_input`."""
    formats = {name: options.pop(name, None) for name in FORMAT_READERS}
    sampling = read_sampling(options)
    answer_format = read_answer_format(**formats, show=_flag("show_schema", show_schema, True))
    functions = read_tools(tools)
    template_kwargs = _object("chat_template_kwargs", chat_template_kwargs)
    budget_is_a_hint = thinking is None or isinstance(thinking, bool)
    thinking, budget = _thinking(thinking, reasoning_effort, template_kwargs)
    continues = _flag("continue_final_message", continue_final_message, False)
    if continues and answer_format:
        raise RequestError("continue_final_message cannot be combined with a schema, regex, choices or grammar")
    turns = () if system is None else (Turn("system", (check_text(system, "system"),)),)
    effort = None if reasoning_effort == "none" else reasoning_effort
    media_kwargs = _object("mm_processor_kwargs", mm_processor_kwargs)
    return Request(
        Conversation(turns, functions, thinking, effort, template_kwargs, continues, media_kwargs),
        sampling,
        answer_format,
        read_tool_choice(tool_choice, functions),
        _flag("parallel_tool_calls", parallel_tool_calls, True),
        thinking_budget=budget,
        budget_is_a_hint=budget_is_a_hint,
        system_turns=len(turns),
        cache_scope=cache_scope,
        priority=_priority(priority),
    )


def with_input(settings: Request, input: Any) -> Request:
    """The request of `chat_settings`, with the turns of `input` added."""
    assert isinstance(settings.prompt, Conversation)
    turns = read_turns(input)
    if settings.prompt.continue_final_message and turns[-1].role != "assistant":
        raise RequestError("continue_final_message needs the last message to be the assistant's")
    return settings.with_turns([*settings.turns, *turns])


def text_request(
    prompt: Any, *, prompt_logprobs: Any = False, priority: Any = None, cache_scope: str = "", **options: Any
) -> Request:
    """Text, token ids or embeddings, with no chat template. `options` are `schema` and those of `GenerateOptions`."""
    formats = {name: options.pop(name, None) for name in FORMAT_READERS}
    scoring = _flag("prompt_logprobs", prompt_logprobs, False)
    sampling = read_sampling(options, scoring)
    embeddings = _embeddings(prompt)
    if isinstance(prompt, str):
        check_text(prompt, "the prompt")
    elif embeddings is not None:
        prompt = (0,) * len(embeddings)
    else:
        ids: list[Any] = (
            list(prompt) if isinstance(prompt, Iterable) and not isinstance(prompt, bytes | Mapping) else [None]
        )
        if not all(isinstance(token, Integral) and not isinstance(token, bool) for token in ids):
            raise RequestError("the prompt must be text or a list of token ids")
        prompt = tuple(map(int, ids))
    answer_format = read_answer_format(**formats)
    return Request(
        prompt,
        sampling,
        answer_format,
        cache_scope=cache_scope,
        priority=_priority(priority),
        prompt_embeddings=embeddings,
    )


def _embeddings(prompt: Any) -> Any:
    """A prompt that is rows of floats, as a float32 array of its own; otherwise None."""
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    if getattr(prompt, "ndim", 0) < 2 and not (isinstance(first, list | tuple) and float in map(type, first)):
        return None
    import numpy as np

    if hasattr(prompt, "detach") and prompt.is_floating_point():  # a torch tensor, of a type that numpy may lack
        prompt = prompt.detach().float().cpu().numpy()
    with suppress(TypeError, ValueError), np.errstate(over="ignore"):
        if (rows := np.asarray(prompt)).ndim == 2 and rows.dtype.kind == "f":
            return rows.astype(np.float32)
    raise RequestError("the prompt must be text, a list of token ids, or floats of the shape (tokens, width)")


def _flag(name: str, value: Any, default: bool) -> bool:
    return default if value is None else check_bool(name, value)


def _priority(value: Any) -> int:
    return 0 if value is None else check_int("priority", value, -(2**31))


def _object(name: str, value: Any) -> dict[str, Any]:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise RequestError(f"{name} must be an object")
    return dict(value or {})


def _thinking(thinking: Any, effort: Any, template_kwargs: Mapping[str, Any]) -> tuple[bool | None, int | None]:
    """Whether to think, and for how many tokens at most."""
    if effort is not None and (not isinstance(effort, str) or effort not in EFFORT_BUDGETS):
        raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORT_BUDGETS)}, not {effort!r:.60}")
    if thinking is not None and (not isinstance(thinking, int) or thinking < 0):
        raise RequestError(f"thinking must be true, false or a number of tokens, not {thinking!r:.60}")
    switch = template_kwargs.get("enable_thinking")
    switches = {
        "thinking": None if thinking is None else bool(thinking),
        "reasoning_effort": None if effort is None else effort != "none",
        "chat_template_kwargs.enable_thinking": switch if isinstance(switch, bool) else None,
    }
    stated = {name: is_on for name, is_on in switches.items() if is_on is not None}
    if len(set(stated.values())) > 1:
        raise RequestError(f"{' and '.join(stated)} disagree on whether to think")
    counted = thinking is not None and not isinstance(thinking, bool)
    return next(iter(stated.values()), None), (thinking if counted else EFFORT_BUDGETS.get(effort or "")) or None
