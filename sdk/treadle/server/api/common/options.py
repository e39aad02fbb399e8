"""Options that several protocols take, as keywords of `treadle.intake`, which checks their values."""

from typing import Any

from treadle.cores import Info
from treadle.server.api.common.fields import Fields
from treadle.structured.validation import read_json
from treadle.types.options import Sampling
from treadle_types.errors import SchemaError

SAMPLING = {*Sampling.__annotations__, "priority"}
PROMPTING = {"show_schema", "chat_template_kwargs", "mm_processor_kwargs"}
# For the protocols whose own fields set the length, and that have no way to give several choices.
EXTRAS = (SAMPLING | PROMPTING) - {"n", "logprobs", "top_logprobs", "max_tokens", "max_completion_tokens"}
# Bookkeeping and speed hints for OpenAI's own service. Only `prompt_cache_options.prewarm` changes an answer.
OPENAI_HINTS = {
    *("user", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
_CONSTRAINTS = {
    "json": "schema",
    "json_object": "schema",
    "regex": "regex",
    "choice": "choices",
    "grammar": "grammar",
    "structural_tag": "grammar",
}


def read_streaming(fields: Fields) -> tuple[bool, bool]:
    """Whether to stream, and whether a stream ends with its usage."""
    options = fields.inner("stream_options")
    with_usage = options.flag("include_usage")
    options.finish({"include_obfuscation", *_switched_off(options)})  # obfuscation only pads chunks
    return fields.flag("stream"), with_usage


def read_constraint(fields: Fields) -> dict[str, Any]:
    """vLLM's `structured_outputs`."""
    structured = fields.inner("structured_outputs")
    given = {name: value for name, value in structured.among(_CONSTRAINTS).items() if value is not False}
    structured.finish(_switched_off(structured))
    if len(given) > 1:
        raise fields.wrong("structured_outputs", f"has {' and '.join(given)}; give one")
    match given:
        case {"json_object": _}:
            return {"schema": {"type": "object"}}
        case {"json": schema}:
            try:
                schema = read_json(schema) if isinstance(schema, str) else schema
            except ValueError as error:
                raise SchemaError(f"cannot read structured_outputs.json: {error}") from None
            if not isinstance(schema, dict):
                raise SchemaError("structured_outputs.json must be a JSON Schema, as an object or its text")
            return {"schema": schema}
    return {_CONSTRAINTS[name]: value for name, value in given.items()}


def thinking_allowed(info: Info, thinking: bool | int | None, effort: str | None) -> dict[str, Any]:
    """Agents send the same thinking options to every model, so here they are a ceiling and not a demand."""
    if info.thinks is False:
        return {}
    if info.thinks and (thinking is False or effort == "none"):
        return {"reasoning_effort": "low"}
    return {"thinking": thinking, "reasoning_effort": effort}


def _switched_off(fields: Fields) -> list[str]:
    return [name for name, value in fields.given.items() if value is False]
