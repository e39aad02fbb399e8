"""`POST /v1/extract`: a record with its sources and review flags."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field, SkipValidation, field_validator

from treadle.concurrency.flow import finish_async
from treadle.intake.parts import read_media
from treadle.server.api.chat.body import ChatPart
from treadle.server.api.chat.request import with_uploaded_file
from treadle.server.api.common.body import Body, FieldError, JsonObject, ModelName
from treadle.server.api.common.generation import read_body, sampling_field
from treadle.server.api.common.length import check_message_count
from treadle.server.api.common.prompts import with_media
from treadle.server.calls import CurrentCall
from treadle.server.http.errors import json_response
from treadle.server.http.openapi import json_body
from treadle.types.options import Each
from treadle.types.request import Conversation
from treadle.types.request import Request as ChatRequest
from treadle_types.media import Media

_EXTRACTOR_KEYWORDS = (
    *("prompt", "locale", "each", "max_tokens", "temperature", "seed"),
    *("thinking", "chat_template_kwargs", "mm_processor_kwargs"),
)

router = APIRouter(tags=["Extraction"])


class ExtractBody(Body):
    model: ModelName = None
    input: SkipValidation[str | list[ChatPart]]
    schema_: JsonObject
    # Never a path, as in the SDK, since that would name a file on the server.
    examples: list[Any] = Field([], json_schema_extra={"items": {"type": "array", "minItems": 2, "maxItems": 2}})
    each: Each = "file"
    confidence: bool = False
    prompt: SkipValidation[str | None] = None
    locale: SkipValidation[str | None] = None
    max_tokens: Any = sampling_field("max_tokens")
    temperature: Any = sampling_field("temperature")
    seed: Any = sampling_field("seed")
    thinking: SkipValidation[bool | int | None] = None
    chat_template_kwargs: SkipValidation[JsonObject | None] = None
    mm_processor_kwargs: SkipValidation[JsonObject | None] = None

    @field_validator("examples")
    @classmethod
    def _check_pairs(cls, examples: list[Any]) -> list[Any]:
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in examples):
            raise FieldError("", "must be a list of [input, answer] pairs")
        return examples


@router.post("/v1/extract", openapi_extra=json_body(ExtractBody))
async def extract(call: CurrentCall) -> Response:
    """Read a record from text, documents, pictures or recordings, or one for each page or document."""
    from treadle.extraction.extractor import Extractor  # these load the locales' data
    from treadle.extraction.models import GivenModel
    from treadle.extraction.record import Extraction

    body, core = await read_body(call, ExtractBody)
    names: dict[Media, str] = {}

    def read_request() -> tuple[Extractor, ChatRequest]:
        inputs = (body.input, *(pair[0] for pair in body.examples))
        check_message_count([{"content": given} for given in inputs], core.info)
        examples = [(_parts(given, names), answer) for given, answer in body.examples]
        extractor = Extractor(schema=body.schema_, examples=examples, **body.pick(_EXTRACTOR_KEYWORDS))
        return extractor, extractor.request(_parts(body.input, names))

    extractor, request = await call.offload(read_request)
    # All the media is fetched in one go, since it shares the limits on size and count.
    turns = [*(turn for example in extractor.examples for turn in example.turns), *request.turns]
    fetched = list((await with_media(ChatRequest(Conversation(turns)), call, names)).turns)
    for index, example in enumerate(extractor.examples):
        extractor.examples[index] = example._replace(turns=tuple(fetched.pop(0) for _ in example.turns))
    request = request.with_turns(fetched)
    reply = await finish_async(extractor.extract_each(GivenModel(core), request, untrusted=True))
    first = next((getattr(item.source, "name", None) for item in request.media), None)

    def line(record: Extraction[Any]) -> dict[str, Any]:
        return {"file": record.record.file or first, **record.to_dict(body.confidence)}

    lines = await call.offload(lambda: list(map(line, reply.records)))
    return json_response(lines[0] if body.each == "file" else {"records": lines})


def _parts(input: Any, names: dict[Media, str]) -> Any:
    """Content parts, with each file's `filename` kept in `names` for its sources."""
    if not isinstance(input, list):
        return input
    parts = []
    for given in input:
        part = with_uploaded_file(given)
        match given:
            case {"type": "file", "file": {"filename": str(name)}} if name and name.isprintable():
                part = part if isinstance(part, Media) else read_media(part, "input")
                names[part] = name[:300]
        parts.append(part)
    return parts
