"""Encodes a request as an HTTP body and decodes it. Decoding validates everything again, as intake does."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import accumulate, pairwise
from types import NoneType
from typing import Any

from treadle.cores.pooling import PoolingRequest, pooling_request
from treadle.cores.reading.media_text import ReadRequest
from treadle.cores.remote import codec
from treadle.cores.speech import SpeechOptions, SpeechRequest, speech_request
from treadle.cores.speech.languages import language_code
from treadle.intake import text_request
from treadle.intake.sampling import read_sampling
from treadle.intake.shapes import read_answer_format
from treadle.intake.tools import read_tool_choice, read_tools
from treadle.types.media import fetched
from treadle.types.request import AnswerFormat, Conversation, Request
from treadle_multimodal import Content, MediaPolicy
from treadle_types import grammar as nodes
from treadle_types.errors import RequestError
from treadle_types.media import Media
from treadle_types.options import check_int

AnyRequest = Request | SpeechRequest | PoolingRequest | ReadRequest

# A source is bytes, never a path or a URL for the server to read.
_WIRE_TYPES = {
    "source": Content | None,
    "path": NoneType,
    "cache_until": NoneType,  # an event of the client's process
    "pages": str | None,
    "shape": Mapping[str, Any] | None,  # the keyword that makes it
    "prompt_embeddings": bytes | None,  # little-endian float32
}


def write_request(request: AnyRequest, policy: MediaPolicy) -> tuple[dict[str, Any], list[bytes]]:
    """The JSON, and the files that follow it. This reads the media."""

    def with_bytes(item: Media) -> Any:
        return item if item.source is None else fetched(item, policy)

    sent: Any = request
    if isinstance(request, SpeechRequest):
        sent = replace(request, audio=with_bytes(request.audio))
    elif isinstance(request, ReadRequest):
        sent = replace(request, item=with_bytes(request.item))
    elif isinstance(request, Request):
        policy.check_items(len(request.media))
        _check_json(getattr(request.prompt, "template_kwargs", {}))
        keywords: Any = request.shape and _format_keywords(request.shape)
        rows: Any = None if request.prompt_embeddings is None else request.prompt_embeddings.astype("<f4").tobytes()
        sent = _without_written_arguments(request).with_media(with_bytes)
        sent = replace(sent, shape=keywords, prompt_embeddings=rows, cache_until=None)
    files: dict[bytes, int] = {}
    written = codec.write(sent, lambda data: files.setdefault(data, len(files)))
    return {"request": written, "sizes": list(map(len, files))}, list(files)


def read_request(written: Mapping[str, Any], sizes: Sequence[int], data: memoryview) -> AnyRequest:
    """Decode and validate a client's request. `data` holds the files that followed the JSON, of these `sizes`."""
    if sum(sizes) != len(data):
        raise RequestError("sizes must list the lengths of the files that follow")
    files = [data[start:end].tobytes() for start, end in pairwise(accumulate(sizes, initial=0))]

    def file(index: Any) -> bytes:
        return files[check_int("a file's index", index, 0, len(files) - 1)]

    try:
        request = codec.WireReader(file, _WIRE_TYPES).read(written, AnyRequest, "request")
        if isinstance(request, Request):
            return _validate_chat(request)
        if isinstance(request, ReadRequest):
            return request
        given = {field.name: getattr(request, field.name) for field in fields(request)}
        if isinstance(request, PoolingRequest):
            return pooling_request(**given)
        options = {name: value for name, value in given.items() if name in SpeechOptions.__annotations__}
        return replace(speech_request(request.audio, **options), likely_language=language_code(request.likely_language))
    except (codec.DecodeError, TypeError) as error:  # the second is intake's, for an unknown keyword
        raise RequestError(f"the server cannot read the request: {error!s:.200}") from None


def _without_written_arguments(request: Request) -> Request:
    """Drop the calls' original argument text, which only tools need. Tools run in the client."""
    turns = [replace(turn, calls=tuple(replace(call, written="") for call in turn.calls)) for turn in request.turns]
    return request.with_turns(turns) if turns else request


def _validate_chat(request: Request) -> Request:
    options = dict(request.sampling)
    sampling = read_sampling(options, options.pop("prompt_logprobs", False) is True)
    prompt = request.prompt
    if isinstance(prompt, Conversation):
        prompt = replace(prompt, tools=read_tools(prompt.tools))
        if not prompt.turns or (prompt.continue_final_message and prompt.turns[-1].role != "assistant"):
            raise RequestError("the conversation is empty, or has no message of the assistant's to continue")
    if request.thinking_budget is not None:
        check_int("thinking", request.thinking_budget, 1, 2**63)
    check_int("priority", request.priority, -(2**31))
    if request.prompt_embeddings is not None:
        request = replace(request, prompt_embeddings=_read_embeddings(request.prompt_embeddings, prompt))
    keywords: Any = request.shape
    shape = None if keywords is None else _answer_format(**keywords)
    tool_choice = read_tool_choice(request.tool_choice, getattr(prompt, "tools", ()))
    return replace(request, prompt=prompt, sampling=sampling, shape=shape, tool_choice=tool_choice)


def _read_embeddings(data: Any, prompt: Any) -> Any:
    import numpy as np

    if not (isinstance(prompt, tuple) and prompt) or len(data) % (4 * len(prompt)):
        raise RequestError("prompt_embeddings must have a row for each token of the prompt")
    return text_request(np.frombuffer(data, "<f4").reshape(len(prompt), -1)).prompt_embeddings


def _format_keywords(shape: AnswerFormat) -> dict[str, Any]:
    match shape.node:
        case nodes.Json(schema):
            return {"schema": json.loads(schema)}
        case nodes.Regex(pattern):
            return {"regex": pattern}
        case nodes.GrammarText(text):
            return {"grammar": text}
        case nodes.OneOf(options):
            return {"choices": [option.text for option in options if isinstance(option, nodes.Text)]}
    raise AssertionError(f"intake makes no shape of {shape.node!r:.60}")


def _answer_format(
    schema: Any = None, regex: Any = None, choices: Any = None, grammar: Any = None
) -> AnswerFormat | None:
    if not isinstance(schema, dict | bool | None):
        raise RequestError("schema must be a JSON Schema")
    return read_answer_format(schema=schema, regex=regex, choices=choices, grammar=grammar)


def _check_json(template_kwargs: Mapping[str, Any]) -> None:
    try:
        json.dumps(dict(template_kwargs))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"with base_url, chat_template_kwargs must be JSON data: {error}") from None
