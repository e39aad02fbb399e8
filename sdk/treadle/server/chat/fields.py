"""From the body of a chat completion to a `Request`. Values are checked by `treadle.intake`, as the SDK's are."""

from typing import Any

from treadle.intake import chat_request
from treadle.intake.sampling import whole
from treadle.options import Sampling
from treadle.request import Request
from treadle.server.errors import Refusal
from treadle.validation import read_json
from treadle_types.errors import SchemaError

SAME_AS_THE_SDK = {
    *Sampling.__annotations__,
    *("response_format", "show_schema", "tools", "tool_choice", "parallel_tool_calls"),
    *("thinking", "reasoning_effort", "chat_template_kwargs", "continue_final_message"),
}
READ_HERE = {"model", "messages", "stream", "stream_options", "structured_outputs", "thinking_token_budget"}
# Bookkeeping and speed hints for OpenAI's own service. None of them can change an answer.
WITHOUT_EFFECT = {
    *("user", "metadata", "safety_identifier", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
KNOWN = SAME_AS_THE_SDK | READ_HERE | WITHOUT_EFFECT
CONSTRAINTS = {
    "json": "schema",
    "json_object": "schema",
    "regex": "regex",
    "choice": "choices",
    "grammar": "grammar",
    "structural_tag": "grammar",
}


def read_request(body: dict[str, Any]) -> Request:
    given = {name: value for name, value in body.items() if value is not None}
    # Fields that are accepted only with the value that says what happens anyway.
    usual = {
        "modalities": ["text"],
        "verbosity": "medium",
        "echo": False,
        "add_generation_prompt": not given.get("continue_final_message"),
    }
    for name, value in given.items():
        if name not in KNOWN and (name not in usual or value != usual[name]):
            raise _unsupported(name)
    messages = given.get("messages")
    if not isinstance(messages, list) or not all(isinstance(item, dict) and "role" in item for item in messages):
        raise Refusal(400, "messages must be a list of objects, each with a role", param="messages")

    options = {name: value for name, value in given.items() if name in SAME_AS_THE_SDK}
    if (budget := whole("thinking_token_budget", given.get("thinking_token_budget", -1), -1)) >= 0:
        if options.get("thinking", True) is not True:
            raise Refusal(400, "thinking and thinking_token_budget cannot be combined; give one", param="thinking")
        options["thinking"] = budget
    return chat_request(messages, **options, **_constraint(_object(given, "structured_outputs")))


def read_streaming(body: dict[str, Any]) -> tuple[bool, bool]:
    """Whether to stream, and whether a stream ends with its usage."""
    options = _object(body, "stream_options")
    for name in options:
        if name not in ("include_usage", "include_obfuscation"):  # the second only pads chunks
            raise _unsupported(f"stream_options.{name}")
    flags = {"stream": body.get("stream"), "stream_options.include_usage": options.get("include_usage")}
    for name, value in flags.items():
        if not isinstance(value, bool | None):
            raise Refusal(400, f"{name} must be true or false, not {value!r:.60}", param=name)
    streamed, with_usage = map(bool, flags.values())
    return streamed, with_usage


def _constraint(structured: dict[str, Any]) -> dict[str, Any]:
    """vLLM's `structured_outputs`, as a keyword of the SDK."""
    for name in structured:
        if name not in CONSTRAINTS:
            raise _unsupported(f"structured_outputs.{name}")
    if len(structured) > 1:
        raise Refusal(400, f"structured_outputs has {' and '.join(structured)}; give one", param="structured_outputs")
    match structured:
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
    return {CONSTRAINTS[name]: value for name, value in structured.items()}


def _object(body: dict[str, Any], name: str) -> dict[str, Any]:
    """The members of an optional object that are switched on."""
    value = body.get(name)
    if not isinstance(value, dict | None):
        raise Refusal(400, f"{name} must be an object", param=name)
    return {key: member for key, member in (value or {}).items() if member is not None and member is not False}


def _unsupported(name: str) -> Refusal:
    return Refusal(400, f"{name:.100} is not supported; leave it out", "unsupported_parameter", name[:100])
