"""The body of a chat completion."""
# ruff: noqa: RUF012  (pydantic copies a field's default)

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SkipValidation, model_validator

from treadle.server.api.common.body import Body, ByType, JsonObject, RetainedBody, only
from treadle.server.api.common.generation import (
    OPENAI_HINTS,
    ConversationBody,
    Effort,
    NoPrewarm,
    ResponseFormat,
    StreamOptions,
    sampling_field,
)
from treadle.server.api.common.tools import TextInput, ToolGrammar, ToolList
from treadle_types.options import MAX_INT


# `ChatPart` and `ChatMessage` only describe messages in OpenAPI. `treadle.intake` checks them, as it does the SDK's.
class ChatPart(Body, extra="ignore"):
    """Text or media. The member that is named after its `type` holds it."""

    type: Literal["text", "image_url", "input_audio", "audio_url", "video_url", "image_embeds", "file"]
    text: str | None = None
    image_url: JsonObject | None = Field(None, description="url, and perhaps detail")
    input_audio: JsonObject | None = Field(None, description="data, as base64, and perhaps format")
    audio_url: JsonObject | None = Field(None, description="url")
    video_url: JsonObject | None = Field(None, description="url")
    image_embeds: JsonObject | None = Field(None, description="url, or data as base64")
    file: JsonObject | None = Field(None, description="file_data, file_url or file_id, and perhaps filename")


class ChatMessage(Body, extra="ignore"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ChatPart] | None = None
    reasoning: str | None = None
    tool_calls: list[JsonObject] | None = Field(None, description="As a reply gave them.")
    tool_call_id: str | None = None
    name: str | None = None


class FunctionDefinition(RetainedBody, extra="ignore"):  # `treadle.intake` refuses other members
    name: str
    description: SkipValidation[str | None] = None
    parameters: SkipValidation[JsonObject | None] = None
    strict: SkipValidation[bool | None] = None


class ChatFunctionTool(Body, extra="ignore"):
    type: Literal["function"] = "function"
    function: FunctionDefinition
    strict: SkipValidation[bool | None] = None  # some clients put it beside the function

    @model_validator(mode="wrap")
    @classmethod
    def _nest_bare_function(cls, tool: dict[str, Any], handler: Callable[[Any], Self]) -> Self:
        return handler({"function": tool, "strict": tool.get("strict")} if tool.get("function") is None else tool)


class GrammarInput(Body, extra="ignore"):
    type: Literal["grammar"]
    grammar: ToolGrammar


class CustomDefinition(Body):
    name: str
    description: str = ""
    format: Annotated[TextInput | GrammarInput, ByType("text")] = TextInput()


class ChatCustomTool(Body, extra="ignore"):
    type: Literal["custom"]
    custom: CustomDefinition


class ToolName(Body, extra="ignore"):
    name: str


class FunctionChoice(Body, extra="ignore"):
    type: Literal["function"]
    function: ToolName


class CustomChoice(Body, extra="ignore"):
    type: Literal["custom"]
    custom: ToolName


class AllowedTools(Body, extra="ignore"):
    mode: Literal["auto", "required"]
    tools: ToolList[Annotated[FunctionChoice | CustomChoice, ByType()]] = []


class AllowedToolsChoice(Body, extra="ignore"):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatBody(ConversationBody):
    """The body of a chat completion."""

    messages: SkipValidation[list[ChatMessage]]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    tools: ToolList[Annotated[ChatFunctionTool | ChatCustomTool, ByType("function")]] = []
    tool_choice: SkipValidation[
        Literal["auto", "none", "required"] | FunctionChoice | CustomChoice | AllowedToolsChoice | None
    ] = None
    parallel_tool_calls: SkipValidation[bool | None] = None
    response_format: ResponseFormat = None
    n: Any = sampling_field("n")
    max_tokens: Any = sampling_field("max_tokens")
    max_completion_tokens: Any = sampling_field("max_completion_tokens")
    stop: Any = sampling_field("stop")
    logprobs: Any = sampling_field("logprobs", type=["boolean", "integer"])
    top_logprobs: Any = sampling_field("top_logprobs")
    reasoning_effort: SkipValidation[Effort | None] = None
    thinking: SkipValidation[bool | int | None] = None
    thinking_token_budget: int = Field(-1, ge=-1, le=MAX_INT, description="-1 is no limit.")
    continue_final_message: SkipValidation[bool | None] = None
    add_generation_prompt: SkipValidation[bool | None] = Field(None, description="Not continue_final_message.")
    add_special_tokens: Any = only(False)  # the template writes them
    echo: Any = only(False)
    modalities: Any = only(["text"])
    verbosity: Any = only("medium")
    prompt_cache_options: NoPrewarm | None = None

    ignored = OPENAI_HINTS | {"metadata", "store", "prediction"}
