"""The body of an Anthropic message.

Clients send blocks back with members of their own added, so unknown members of a message or a block are ignored.
"""
# ruff: noqa: RUF012  (pydantic copies a field's default)

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, SkipValidation, model_validator

from treadle.server.api.common.body import (
    Body,
    ByType,
    FieldError,
    JsonObject,
    ListOf,
    NonNegativeInt,
    PositiveInt,
    TextOrList,
    only,
    without_nulls,
)
from treadle.server.api.common.generation import ConversationBody
from treadle.server.api.common.tools import AllowedCallers

T = TypeVar("T")


def _none_if_empty(value: Any) -> Any:
    return None if isinstance(value, dict) and not without_nulls(value) else value


UnlessEmpty = Annotated[T | None, BeforeValidator(_none_if_empty)]  # an empty object is the same as an absent one


class AnthropicTool(Body):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: JsonObject
    input_examples: ListOf[JsonObject] = []
    strict: bool | None = None
    defer_loading: bool = False
    allowed_callers: AllowedCallers = []

    ignored = ("cache_control", "eager_input_streaming")  # every prefix is cached, and arguments always stream


ClientTool = Annotated[AnthropicTool, ByType("custom", "only tools with an input_schema of their own are supported")]


class DataSource(Body, extra="ignore"):
    type: Literal["base64"]
    data: str


class UrlSource(Body, extra="ignore"):
    type: Literal["url"]
    url: str


class FileSource(Body, extra="ignore"):
    type: Literal["file"]
    file_id: str


class TextSource(Body, extra="ignore"):
    type: Literal["text"]
    data: str


class ContentSource(Body, extra="ignore"):
    type: Literal["content"]
    content: "Parts" = []


class Transformations(Body, extra="ignore"):
    oversized_image: Any = only("downsize")


class Citations(Body, extra="ignore"):
    enabled: Any = only(False)


class TextBlock(Body, extra="ignore"):
    type: Literal["text"]
    text: str


class ImageBlock(Body, extra="ignore"):
    type: Literal["image"]
    source: Annotated[DataSource | UrlSource | FileSource, ByType()]
    transformations: Transformations | None = None


class DocumentBlock(Body, extra="ignore"):
    type: Literal["document"]
    source: Annotated[DataSource | UrlSource | FileSource | TextSource | ContentSource, ByType()]
    title: str = ""
    context: str = ""
    citations: Citations | None = None


class SearchResultBlock(Body, extra="ignore"):
    type: Literal["search_result"]
    content: "Parts" = []
    title: str = ""
    source: str = ""
    citations: Citations | None = None


class ToolReferenceBlock(Body, extra="ignore"):
    type: Literal["tool_reference"]
    tool_name: str


PartBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
Parts = TextOrList[Annotated[PartBlock, ByType()]]


class ToolResultBlock(Body, extra="ignore"):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts = []
    is_error: bool = False
    status: Any = None


class ToolUseBlock(Body, extra="ignore"):
    type: Literal["tool_use"]
    id: str
    name: str
    input: SkipValidation[JsonObject | None] = None


class ThinkingBlock(Body, extra="ignore"):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(Body, extra="ignore"):
    type: Literal["redacted_thinking"]


class ToolByName(Body, extra="ignore"):
    type: Literal["tool_reference"]
    name: str


class ToolByDefinition(Body, extra="ignore"):
    type: Literal["tool_definition"]
    definition: ClientTool


class ToolChangeBlock(Body, extra="ignore"):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolByName | ToolByDefinition, ByType()]


SystemContent = TextOrList[Annotated[TextBlock | ToolChangeBlock, ByType()]]


class EffortConfig(Body, extra="ignore"):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class UserMessage(Body, extra="ignore"):
    role: Literal["user"]
    content: TextOrList[Annotated[PartBlock | ToolResultBlock, ByType()]]


class AssistantMessage(Body, extra="ignore"):
    role: Literal["assistant"]
    content: TextOrList[Annotated[TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock, ByType()]]


class SystemMessage(Body, extra="ignore"):
    role: Literal["system"]
    content: SystemContent = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortConfig = EffortConfig()


AnthropicMessage = Annotated[UserMessage | AssistantMessage | SystemMessage, ByType(key="role")]


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: JsonObject


class OutputConfig(EffortConfig, extra="forbid"):
    format: UnlessEmpty[OutputFormat] = None


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: PositiveInt | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    ignored = ("block_binding",)  # thinking from any model is accepted back


class ModeChoice(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedChoice(Body):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class ContextEdit(Body, extra="ignore"):
    """Only an edit that clears nothing is accepted. Agents send one with every request."""

    type: str
    keep: Any = None

    @model_validator(mode="after")
    def _clears_nothing(self) -> Self:
        if not (self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})):
            raise FieldError("type", "is not supported: the server does not edit a conversation")
        return self


class ContextManagement(Body):
    edits: ListOf[ContextEdit] = []


class CountTokensBody(ConversationBody):
    messages: SkipValidation[list[AnthropicMessage]]  # validated one by one, after they are counted
    system: SystemContent = []
    max_tokens: NonNegativeInt | None = None
    stop_sequences: list[Any] | None = Field(None, json_schema_extra={"items": {"type": "string"}})
    tools: ListOf[ClientTool] = []
    tool_choice: UnlessEmpty[Annotated[ModeChoice | NamedChoice, ByType()]] = None
    thinking: UnlessEmpty[ThinkingConfig] = None
    output_config: OutputConfig = OutputConfig()
    output_format: UnlessEmpty[OutputFormat] = None
    context_management: ContextManagement | None = None

    # Bookkeeping and speed hints for Anthropic's own service.
    ignored = ("metadata", "service_tier", "inference_geo", "speed", "cache_control", "diagnostics")


class MessagesBody(CountTokensBody):
    max_tokens: NonNegativeInt = Field(description="0 only fills the prefix cache.")
    stream: bool = False

    @property
    def shows_thinking(self) -> bool:
        return not self.thinking or self.thinking.display != "omitted"
