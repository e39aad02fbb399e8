"""The body of a response.

Clients send items back with members of their own added, so unknown members of an item or a part are ignored.
"""
# ruff: noqa: RUF012  (pydantic copies a field's default)

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SkipValidation, field_validator, model_validator

from treadle.server.api.common.body import (
    MISSING,
    UNSUPPORTED_VALUE,
    Body,
    ByType,
    FieldError,
    JsonObject,
    ListOf,
    Metadata,
    PositiveInt,
    RetainedBody,
    TextOrList,
    only,
)
from treadle.server.api.common.generation import OPENAI_HINTS, ConversationBody, Effort, sampling_field
from treadle.server.api.common.tools import AllowedCallers, TextInput, ToolGrammar, ToolList
from treadle_types.options import MAX_TOP_LOGPROBS

MAX_NAMESPACE_DESCRIPTION = 64 << 10  # characters; each of its tools repeats it

INCLUDE_LOGPROBS, INCLUDE_REASONING = "message.output_text.logprobs", "reasoning.encrypted_content"
# The others ask for more about the calls of hosted tools, and there are never any.
INCLUDABLE = (
    *(INCLUDE_LOGPROBS, INCLUDE_REASONING, "message.input_image.image_url", "computer_call_output.output.image_url"),
    *("web_search_call.results", "web_search_call.action.sources"),
    *("file_search_call.results", "code_interpreter_call.outputs"),
)
_CLIENT_TOOLS_ONLY = "only function, custom and namespace tools, which the client runs, are supported"

Summary = Literal["none", "auto", "concise", "detailed"]


class _Tool(RetainedBody):
    name: str
    description: str = ""
    async_: Any = only(False)
    allowed_callers: AllowedCallers = []

    ignored = ("defer_loading", "output_schema")  # every tool is loaded, and its output is the client's to check


class ResponseFunctionTool(_Tool):
    type: Literal["function"]
    parameters: SkipValidation[JsonObject | None] = None
    strict: SkipValidation[bool | None] = None


class GrammarFormat(ToolGrammar):
    type: Literal["grammar"]


class ResponseCustomTool(_Tool):
    type: Literal["custom"]
    format: Annotated[TextInput | GrammarFormat, ByType("text")] = TextInput()


class OfflineWebSearch(Body, extra="ignore"):
    """It may search only the server's own copy of the web. There is none, so the model is not told of it."""

    type: Literal["web_search"]
    external_web_access: SkipValidation[Literal[False] | None] = None

    @model_validator(mode="after")
    def _is_offline(self) -> Self:
        if self.external_web_access is not False:
            raise FieldError("type", f"is 'web_search'; {_CLIENT_TOOLS_ONLY}", UNSUPPORTED_VALUE)
        return self


MemberTool = ResponseFunctionTool | ResponseCustomTool | OfflineWebSearch


class NamespaceTool(_Tool):
    type: Literal["namespace"]
    description: str = Field("", max_length=MAX_NAMESPACE_DESCRIPTION)
    tools: ToolList[Annotated[MemberTool, ByType(hint=_CLIENT_TOOLS_ONLY)]] = []


ResponseTools = ToolList[Annotated[MemberTool | NamespaceTool, ByType(hint=_CLIENT_TOOLS_ONLY)]]


class QualifiedName(Body, extra="ignore"):
    name: str
    namespace: str | None = None


class OneToolChoice(QualifiedName):
    type: Literal["function", "custom"]


class SomeToolsChoice(Body, extra="ignore"):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: ToolList[QualifiedName] = []


ToolChoiceMode = Literal["auto", "none", "required"]
ToolChoiceObject = Annotated[OneToolChoice | SomeToolsChoice, ByType()]


class TextPart(Body, extra="ignore"):
    type: Literal["input_text", "output_text", "text"]
    text: str


class RefusalPart(Body, extra="ignore"):
    type: Literal["refusal"]
    refusal: str


class AudioPart(RetainedBody, extra="ignore"):
    type: Literal["input_audio"]
    audio_url: str = ""
    input_audio: SkipValidation[JsonObject | None] = None


class FilePart(Body, extra="ignore"):
    """An image has image_url or file_id. Any other file has file_data, file_url or file_id."""

    type: Literal["input_image", "input_file"]
    detail: Literal["auto", "low", "high", "original"] = "auto"
    file_id: str = ""
    file_url: str = ""
    file_data: str | None = None
    image_url: str | None = None
    password: Any = Field(None, description="Refused.")

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.password is not None:
            raise FieldError("password", "is not taken here, as input items are stored; use /v1/chat/completions")
        if self.type == "input_image" and not self.file_id and self.image_url is None:
            raise FieldError("image_url", "is required", MISSING)
        if self.type == "input_file" and not (self.file_id or self.file_url) and self.file_data is None:
            raise FieldError("file_data", "is required", MISSING)
        return self


ItemContent = TextOrList[Annotated[TextPart | RefusalPart | AudioPart | FilePart, ByType()]]


class _Item(Body, extra="ignore"):
    id: str | None = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: ItemContent


class ReasoningText(Body, extra="ignore"):
    text: str


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: ListOf[ReasoningText] = []
    encrypted_content: str | None = None
    summary: ListOf[ReasoningText] = []


class FunctionCallItem(_Item, QualifiedName):
    type: Literal["function_call"]
    call_id: str
    arguments: str


class CustomCallItem(_Item, QualifiedName):
    type: Literal["custom_tool_call"]
    call_id: str
    input: str


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: ItemContent


class AdditionalToolsItem(_Item):
    type: Literal["additional_tools"]
    tools: ResponseTools = []


class ItemReference(Body, extra="ignore"):
    type: Literal["item_reference"] = "item_reference"
    id: str


InputItem = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem | AdditionalToolsItem,
    ByType("message"),
]


class PlainFormat(RetainedBody):
    type: Literal["text", "json_object"] = "text"

    ignored = ("name", "strict")


class SchemaFormat(RetainedBody):
    type: Literal["json_schema"]
    schema_: JsonObject
    description: SkipValidation[str | None] = None

    ignored = ("name", "strict")  # every schema is enforced


class TextConfig(Body):
    format: Annotated[PlainFormat | SchemaFormat, ByType("text")] = PlainFormat()
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningConfig(Body):
    effort: Effort | None = None
    summary: Summary | None = None
    generate_summary: Summary = Field(default="none", description="The older name of summary.")
    context: Literal["auto", "all_turns", "current_turn"] = "auto"
    mode: Any = only("standard")


class PromptCacheOptions(Body, extra="ignore"):
    prewarm: bool = Field(default=False, description="Only compute the prompt, and give no answer.")


class InputTokensBody(ConversationBody):
    input: SkipValidation[str | list[InputItem | ItemReference]] = []  # validated one by one, after they are counted
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: ResponseTools = []
    tool_choice: SkipValidation[ToolChoiceMode | ToolChoiceObject] = "auto"
    parallel_tool_calls: SkipValidation[bool] = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[Any] = Field([], json_schema_extra={"items": {"enum": [*INCLUDABLE]}})
    max_output_tokens: PositiveInt | None = None
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    stop: Any = sampling_field("stop")
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    prompt_cache_key: str | None = None
    metadata: Metadata = {}
    user: str | None = None
    background: Any = only(False)
    context_management: Any = only([])

    # `max_tool_calls` counts hosted tools' calls. `stream_options` only pads or times events.
    ignored = OPENAI_HINTS | {"client_metadata", "storage_routing", "max_tool_calls", "stream_options"}

    @field_validator("include")
    @classmethod
    def _check_includable(cls, names: list[Any]) -> list[Any]:
        if unknown := [name for name in names if name not in INCLUDABLE]:
            raise FieldError("", f"cannot hold {unknown[0]!r:.60}", UNSUPPORTED_VALUE)
        return names


class ResponseBody(InputTokensBody):
    stream: bool = False
