"""The body of a response, for the OpenAPI description."""

from treadle.server.api.common import schemas
from treadle.server.api.common.schemas import BOOLEAN, INTEGER, OBJECT, STRING, either, list_of, record, tagged, word

_CONTENT = either(
    STRING,
    list_of(
        either(
            tagged("input_text", "text", text=STRING),
            tagged("output_text", "text", text=STRING),
            tagged("input_image", image_url=STRING, file_id=STRING, detail=word("auto", "low", "high", "original")),
            tagged("input_file", file_data=STRING, file_url=STRING, file_id=STRING, filename=STRING),
        )
    ),
)
_CALL = {"call_id": STRING, "name": STRING, "namespace": STRING}
_ITEM = either(
    record("role", "content", role=word("user", "assistant", "system", "developer"), content=_CONTENT),
    tagged("reasoning", content=list_of(tagged("reasoning_text", "text", text=STRING)), encrypted_content=STRING),
    tagged("function_call", "call_id", "name", "arguments", arguments=STRING, **_CALL),
    tagged("custom_tool_call", "call_id", "name", "input", input=STRING, **_CALL),
    tagged("function_call_output", "output", call_id=STRING, output=_CONTENT),
    tagged("custom_tool_call_output", "output", call_id=STRING, output=_CONTENT),
    tagged("item_reference", "id", id=STRING),
)
_GRAMMAR = tagged("grammar", "syntax", "definition", syntax=word("lark", "regex"), definition=STRING)
_TOOLS = [
    tagged("function", "name", **schemas.FUNCTION),
    tagged("custom", "name", name=STRING, description=STRING, format=either(tagged("text"), _GRAMMAR)),
]
_NAMESPACE = tagged("namespace", "name", "tools", name=STRING, description=STRING, tools=list_of(either(*_TOOLS)))
_FORMAT = either(tagged("text"), tagged("json_object"), tagged("json_schema", "schema", name=STRING, schema=OBJECT))
BODY = record(
    "input",
    input=either(STRING, list_of(_ITEM)),
    instructions=STRING,
    previous_response_id=STRING,
    store=BOOLEAN,
    prompt_cache_options=record(prewarm=BOOLEAN),
    tools=list_of(either(*_TOOLS, _NAMESPACE)),
    tool_choice=either(word("auto", "none", "required"), OBJECT),
    parallel_tool_calls=BOOLEAN,
    text=record(format=_FORMAT),
    reasoning=record(effort=schemas.EFFORT, summary=word("auto", "concise", "detailed")),
    include=list_of(word("reasoning.encrypted_content", "message.output_text.logprobs")),
    max_output_tokens=INTEGER,
    top_logprobs=INTEGER,
    truncation=word("auto", "disabled"),
    metadata={"type": "object", "additionalProperties": STRING},
    **schemas.SAMPLING,
    **schemas.PROMPTING,
)
