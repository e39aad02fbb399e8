"""The fields that the protocols for generation share. `treadle.intake` checks their values, as it does the SDK's."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import Field, SkipValidation, create_model

from treadle.cores import Info
from treadle.server.api.common.body import Body, FieldError, JsonObject, ModelName, only
from treadle.server.calls import HttpCall
from treadle.server.registry.metering import ServedCore
from treadle.structured.validation import read_json
from treadle_types.errors import SchemaError
from treadle_types.options import SAMPLING_OPTIONS

B = TypeVar("B", bound=Body)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ResponseFormat = Annotated[
    SkipValidation[JsonObject | None],
    Field(description="Of type text, json_object, structural_tag, or json_schema with json_schema.schema."),
]

# Bookkeeping and speed hints for OpenAI's own service.
OPENAI_HINTS = frozenset({"user", "safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_retention"})
# Sampling options that some protocol lacks, or has under another name. Every protocol takes all the others.
_PROTOCOL_SPECIFIC = ("n", "logprobs", "top_logprobs", "max_tokens", "max_completion_tokens", "stop")
_KEYWORDS = {*SAMPLING_OPTIONS, "priority", "show_schema", "chat_template_kwargs", "mm_processor_kwargs"}
_CONSTRAINT_KEYWORDS = {"regex": "regex", "choice": "choices", "grammar": "grammar", "structural_tag": "grammar"}


def sampling_field(name: str, **overrides: Any) -> Any:
    """The field for a sampling option, described from the table. `overrides` are keywords of its JSON Schema."""
    option, text = SAMPLING_OPTIONS[name], {"type": "string"}
    # A limit that the environment may change is left out.
    bounds = {"minimum": option.minimum} | ({} if callable(option.maximum) else {"maximum": option.maximum})
    schemas: dict[str, dict[str, Any]] = {
        "integer": {"type": "integer", **bounds},
        "number": {"type": "number", **bounds},
        "boolean": {"type": "boolean"},
        "string": text,
        "strings": {"type": ["string", "array"], "items": text},
        "token_ids": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        "token_biases": {"type": "object", "additionalProperties": {"type": "number", **bounds}},
        "plug_ins": {"type": ["array", "object"], "items": text, "additionalProperties": {"type": "object"}},
    }
    return Field(None, description=option.description, json_schema_extra=schemas[option.type] | overrides)


class _Switches(Body):
    """An object in which an unknown member that is false asks for nothing, and so is accepted."""

    @classmethod
    def accepts(cls, name: str, value: Any) -> bool:
        return value is False or super().accepts(name, value)


class StreamOptions(_Switches):
    include_usage: bool = False

    ignored = ("include_obfuscation",)  # it only pads chunks


class NoPrewarm(Body, extra="ignore"):
    prewarm: Any = only(False)


class StructuredOutputs(_Switches):
    """vLLM's constraints on an answer. Give at most one."""

    json_: SkipValidation[JsonObject | str | None] = None
    json_object: SkipValidation[bool | None] = None
    regex: SkipValidation[str | None] = None
    choice: SkipValidation[list[str] | None] = None
    grammar: SkipValidation[str | None] = None
    structural_tag: SkipValidation[JsonObject | str | None] = None

    def keywords(self) -> dict[str, Any]:
        """The constraint as a keyword of `treadle.intake`."""
        members = vars(self).items()
        given = {name.removesuffix("_"): value for name, value in members if value is not None and value is not False}
        if len(given) > 1:
            raise FieldError("structured_outputs", f"has {' and '.join(given)}; give one")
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
        return {_CONSTRAINT_KEYWORDS[name]: value for name, value in given.items()}


if TYPE_CHECKING:  # a type checker cannot follow a class that is made at run time
    _SamplingFields = Body
else:
    _fields = {name: (Any, sampling_field(name)) for name in SAMPLING_OPTIONS if name not in _PROTOCOL_SPECIFIC}
    _SamplingFields = create_model("SamplingFields", __base__=Body, **_fields)


class GenerationBody(_SamplingFields):
    """What every request to generate may have."""

    model: ModelName = None
    priority: SkipValidation[int | None] = Field(None, description="Lower goes first.")
    structured_outputs: StructuredOutputs = StructuredOutputs()

    def keywords(self) -> dict[str, Any]:
        """The fields that are keywords of `treadle.intake` too."""
        return self.pick(_KEYWORDS) | self.structured_outputs.keywords()


class ConversationBody(GenerationBody):
    """What every request that goes through a chat template may have."""

    show_schema: SkipValidation[bool | None] = None
    chat_template_kwargs: SkipValidation[JsonObject | None] = None
    mm_processor_kwargs: SkipValidation[JsonObject | None] = None


async def read_body(call: HttpCall, body_class: type[B]) -> tuple[B, ServedCore]:
    """Read and validate the call's body, and get the chat model that it names. A wrong name is reported first."""
    data = await call.json()
    core = await call.model(data.get("model"), "chat")
    return await call.offload(body_class.parse, data), core


def thinking_keywords(info: Info, thinking: bool | int | None, effort: str | None) -> dict[str, Any]:
    """The thinking keywords that suit the model. Agents send the same to every model, so they are only a ceiling."""
    if info.thinks is False:
        return {}
    if info.thinks and (thinking is False or effort == "none"):
        return {"reasoning_effort": "low"}
    return {"thinking": thinking, "reasoning_effort": effort}
