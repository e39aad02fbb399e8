"""`POST /v1/extract`: a record with its sources and review flags."""

from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response

from treadle.concurrency.flow import finish_async
from treadle.intake.parts import read_media
from treadle.server.api.chat.fields import with_uploaded_file
from treadle.server.api.common.fields import Fields
from treadle.server.api.common.length import check_message_count
from treadle.server.api.common.prompts import with_media
from treadle.server.api.common.schemas import BOOLEAN, INTEGER, NUMBER, OBJECT, STRING, either, list_of, record
from treadle.server.calls import Call
from treadle.server.http.errors import json_response
from treadle.server.http.openapi import json_body
from treadle.types.request import Conversation, Turn
from treadle.types.request import Request as ChatRequest
from treadle_types.media import Media

_INPUT = either(STRING, list_of(OBJECT))
_OPTIONS = {
    "prompt": STRING,
    "locale": STRING,
    "max_tokens": INTEGER,
    "temperature": NUMBER,
    "seed": INTEGER,
    "thinking": either(BOOLEAN, INTEGER),
    "chat_template_kwargs": OBJECT,
    "mm_processor_kwargs": OBJECT,
}
_EXAMPLES = list_of({"type": "array", "minItems": 2, "maxItems": 2})
_BODY = record("input", "schema", model=STRING, input=_INPUT, schema=OBJECT, examples=_EXAMPLES, confidence=BOOLEAN)
_BODY["properties"] |= _OPTIONS

router = APIRouter(tags=["Extraction"])


@router.post("/v1/extract", openapi_extra=json_body(_BODY))
async def extract(http: Request) -> Response:
    """Read a record from text, documents, pictures or recordings."""
    from treadle.extraction.extractor import Extractor  # these load the locales' data
    from treadle.extraction.models import GivenModel

    call = Call.of(http)
    fields = Fields(await call.json())
    _, core = await call.model(fields.raw("model"), "chat")
    with_confidence, names = fields.flag("confidence"), dict[Media, str]()

    def read_body() -> tuple[Extractor, ChatRequest]:
        if (input := fields.raw("input")) is None:
            raise fields.wrong("input", "is required", "missing_required_parameter")
        pairs = fields.get("examples", list) or []  # never a path, which would name a file on the server
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise fields.wrong("examples", "must be a list of [input, answer] pairs")
        check_message_count([{"content": given} for given in (input, *(pair[0] for pair in pairs))], core.info)
        examples = [(_parts(given, names), answer) for given, answer in pairs]
        options: dict[str, Any] = fields.among(_OPTIONS) | {"schema": fields.need("schema", dict)}
        fields.finish()
        extractor = Extractor(examples=examples, **options)
        return extractor, extractor.request(_parts(input, names))

    extractor, request = await call.aside(read_body)
    # All the media is fetched in one go, since it shares the limits on size and count.
    turns = [*(turn for example in extractor.examples for turn in example.turns), *request.turns]
    fetched = await _fetched(turns, names, call)
    for index, example in enumerate(extractor.examples):
        extractor.examples[index] = example._replace(turns=tuple(fetched.pop(0) for _ in example.turns))
    request = request.with_turns(fetched)
    reply = await finish_async(extractor.extract(GivenModel(core), request, untrusted=True))
    files = [getattr(item.source, "name", None) for item in request.media]
    return json_response({"file": next(iter(files), None), **reply.to_dict(with_confidence)})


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


async def _fetched(turns: list[Turn], names: dict[Media, str], call: Call) -> list[Turn]:
    given = ChatRequest(Conversation(turns))
    request = await with_media(given, call)
    named = {
        new: names[old] for old, new in zip(given.media, request.media, strict=True) if old in names and new.source
    }

    def renamed(item: Media) -> Media:
        return replace(item, source=replace(item.source, name=named[item])) if item in named else item

    return list(request.with_media(renamed).turns)
