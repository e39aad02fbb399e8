"""The body of a message, for the OpenAPI description."""

from treadle.server.api.common import schemas
from treadle.server.api.common.schemas import BOOLEAN, INTEGER, OBJECT, STRING, either, list_of, record, tagged, word

_TEXT = tagged("text", "text", text=STRING)
_SOURCES = [
    tagged("base64", "data", media_type=STRING, data=STRING),
    tagged("url", "url", url=STRING),
    tagged("file", "file_id", file_id=STRING),
]
_PARTS = [
    _TEXT,
    tagged("image", "source", source=either(*_SOURCES)),
    tagged("document", "source", source=either(*_SOURCES, tagged("text", "data", data=STRING)), title=STRING),
]
_RESULT = {"tool_use_id": STRING, "content": either(STRING, list_of(either(*_PARTS))), "is_error": BOOLEAN}
_BLOCK = either(
    *_PARTS,
    tagged("thinking", "thinking", thinking=STRING, signature=STRING),
    tagged("tool_use", "id", "name", "input", id=STRING, name=STRING, input=OBJECT),
    tagged("tool_result", "tool_use_id", **_RESULT),
)
_PROMPT = {
    "messages": list_of(
        record("role", "content", role=word("user", "assistant", "system"), content=either(STRING, list_of(_BLOCK)))
    ),
    "system": either(STRING, list_of(_TEXT)),
    "tools": list_of(record("name", "input_schema", name=STRING, description=STRING, input_schema=OBJECT)),
    "tool_choice": record("type", type=word("auto", "any", "tool", "none"), name=STRING),
    "thinking": record("type", type=word("enabled", "adaptive", "disabled"), budget_tokens=INTEGER),
    "output_config": record(
        format=tagged("json_schema", "schema", schema=OBJECT), effort=word("low", "medium", "high")
    ),
    **schemas.PROMPTING,
}
_SAMPLING = {"stop_sequences" if name == "stop" else name: schema for name, schema in schemas.SAMPLING.items()}
BODY = record(
    "messages", "max_tokens", max_tokens=INTEGER, **_PROMPT, **_SAMPLING | {"stop_sequences": list_of(STRING)}
)
COUNTED = record("messages", model=STRING, **_PROMPT)
