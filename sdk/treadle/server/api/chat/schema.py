"""The body of a chat completion, for the OpenAPI description."""

from treadle.server.api.common import schemas
from treadle.server.api.common.schemas import BOOLEAN, INTEGER, OBJECT, STRING, either, list_of, record, tagged, word

_PART = either(
    tagged("text", "text", text=STRING),
    tagged("image_url", "image_url", image_url=record("url", url=STRING, detail=word("auto", "low", "high"))),
    tagged("input_audio", "input_audio", input_audio=record("data", data=STRING, format=STRING)),
    tagged("audio_url", "audio_url", audio_url=record("url", url=STRING)),
    tagged("video_url", "video_url", video_url=record("url", url=STRING)),
    tagged("file", "file", file=record(file_data=STRING, file_id=STRING, filename=STRING)),
)
MESSAGES = list_of(
    record(
        "role",
        role=word("system", "developer", "user", "assistant", "tool"),
        content=either(STRING, list_of(_PART)),
        reasoning=STRING,
        tool_calls=list_of(tagged("function", id=STRING, function=record("name", name=STRING, arguments=STRING))),
        tool_call_id=STRING,
    )
)
TOOLS = list_of(
    either(
        tagged("function", "function", function=record("name", **schemas.FUNCTION)),
        tagged("custom", "custom", custom=record("name", name=STRING, description=STRING, format=OBJECT)),
    )
)
BODY = record(
    "messages",
    messages=MESSAGES,
    tools=TOOLS,
    tool_choice=either(word("auto", "none", "required"), OBJECT),
    parallel_tool_calls=BOOLEAN,
    max_completion_tokens=INTEGER,
    logprobs=BOOLEAN,
    top_logprobs=INTEGER,
    reasoning_effort=schemas.EFFORT,
    thinking=either(BOOLEAN, INTEGER),
    thinking_token_budget=INTEGER,
    continue_final_message=BOOLEAN,
    **schemas.SAMPLING,
    **schemas.PROMPTING,
    **schemas.COMPLETING,
)
