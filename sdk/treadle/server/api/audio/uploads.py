"""/v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import math
import shutil
import statistics
import string
import tempfile
import zlib
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from treadle.concurrency.flow import AsyncStream, Flow, Wait, finish_async
from treadle.cores import Core
from treadle.cores.speech import Segment, SpeechRequest, Transcript, segments
from treadle.cores.speech.flows import build_transcript, transcript_updates
from treadle.cores.speech.languages import NAMES
from treadle.cores.speech.transcript import join, separator
from treadle.server.api.audio.fields import hinted_request, languages, logprobs, strings
from treadle.server.api.common.replies import data_event, error_event
from treadle.server.calls import Call
from treadle.server.http.errors import HttpError, json_response
from treadle.server.http.streaming import EventStream
from treadle_multimodal import Content, locate
from treadle_types.errors import MediaError

FORMATS = ("json", "text", "srt", "vtt", "verbose_json", "diarized_json")
GRANULARITIES = ("segment", "word")

_TEXT = {"type": "string"}
_FIELDS: dict[str, Any] = {
    "file": {"type": "string", "format": "binary"},
    "model": _TEXT,
    "language": _TEXT,
    "prompt": _TEXT,
    "response_format": {"type": "string", "enum": FORMATS},
    "temperature": {"type": "number", "minimum": 0, "maximum": 1},
    "stream": {"type": "boolean"},
    "chunking_strategy": {"type": "string", "enum": ["auto"]},
    "timestamp_granularities[]": {"type": "array", "items": {"type": "string", "enum": GRANULARITIES}},
    "include[]": {"type": "array", "items": {"type": "string", "enum": ["logprobs"]}},
    "languages[]": {"type": "array", "items": _TEXT},
    "keywords[]": {"type": "array", "items": _TEXT},
    "known_speaker_names[]": {"type": "array", "items": _TEXT},
}
FORM = {"type": "object", "properties": _FIELDS, "required": ["file"]}


@dataclass(frozen=True, slots=True)
class TranscriptFormat:
    format: str
    granularities: list[str]
    logprobs: bool
    streamed: bool


async def transcribe(http: Request, translate: bool) -> Response:
    call = Call.of(http)
    fields = _fields(await call.form())
    output = _transcript_format(fields)
    request = hinted_request(b"", fields, translate=translate, temperature=_number(fields.get("temperature")))
    call.service.models.resolve(fields.get("model"), "speech")
    content = await _spool(call, fields.get("file"))
    speakers = strings(fields, "known_speaker_names")
    if output.format == "diarized_json":
        speakers = await asyncio.to_thread(_speakers, content, speakers, call)
    request = replace(request, audio=replace(request.audio, source=content, channels=speakers or None))
    _, core = await call.model(fields.get("model"), "speech")
    if output.streamed:
        return await EventStream(AsyncStream(_events(core, request, output)), error_event).wait_for_first()
    transcript = await finish_async(segments(core, request))
    return await asyncio.to_thread(_complete_response, transcript, request, output)


def _fields(form: FormData) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in form.multi_items():
        name = key.removesuffix("[]")
        if (name, value) == ("chunking_strategy[type]", "server_vad") or value == "":
            continue
        if name not in _FIELDS and f"{name}[]" not in _FIELDS:
            raise HttpError(400, f"{name:.60} is not supported", "unsupported_parameter", name[:60])
        if isinstance(value, str) == (name == "file"):
            raise HttpError(400, f"{name} must be {'an uploaded file' if name == 'file' else 'text'}", param=name)
        if name in _FIELDS and name in fields:
            raise HttpError(400, f"{name} is given twice", param=name)
        fields[name] = value if name in _FIELDS else [*fields.get(name, ()), value]
    return fields


def _transcript_format(fields: Mapping[str, Any]) -> TranscriptFormat:
    _choice(fields, "chunking_strategy", ("auto", "server_vad"))
    output = TranscriptFormat(
        _choice(fields, "response_format", FORMATS),
        strings(fields, "timestamp_granularities", GRANULARITIES) or ["segment"],
        bool(strings(fields, "include", ["logprobs"])),
        _choice(fields, "stream", ("false", "true", "0", "1")) in ("true", "1"),
    )
    for name, used, formats in (
        ("timestamp_granularities", "word" in output.granularities, ["verbose_json"]),
        ("include", output.logprobs, ["json", "verbose_json"]),
        ("known_speaker_names", "known_speaker_names" in fields, ["diarized_json"]),
    ):
        if used and output.format not in formats:
            raise HttpError(400, f"{name} needs a response_format of {' or '.join(formats)}", param=name)
    return output


def _choice(fields: Mapping[str, Any], name: str, choices: tuple[str, ...]) -> str:
    value: str = fields.get(name, choices[0]).lower()
    if value not in choices:
        raise HttpError(400, f"{name} must be one of {', '.join(choices)}, not {value!r:.60}", param=name)
    return value


def _number(text: str | None) -> float | str | None:
    try:
        return float(text) if text else None
    except ValueError:
        return text  # to be refused with the other bad values


async def _spool(call: Call, upload: UploadFile | None) -> Content:
    """The upload as a file with a path, which a decoding process can open."""
    if upload is None:
        raise HttpError(400, "file is missing", param="file")
    name = upload.filename if upload.filename and upload.filename.isprintable() else "the upload"
    if not upload.size:
        raise MediaError(f"{name:.200} is empty")
    spooled = call.exit_stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115 (it lasts as long as the call)
    await asyncio.to_thread(shutil.copyfileobj, upload.file, spooled, 1 << 20)
    spooled.flush()
    await upload.close()
    return replace(locate(spooled.name), name=name[:200])


def _speakers(content: Content, names: list[str], call: Call) -> list[str]:
    """A name for each channel. Every segment must have a speaker, so a file that cannot tell them apart is refused."""
    from treadle_multimodal.audio import open_audio

    recording, rule = open_audio(content, call.settings.media), "diarized_json tells speakers apart by their channels"
    if not names and not 2 <= recording.channels <= len(string.ascii_uppercase):
        raise HttpError(400, f"{rule}, and {content.name} has {recording.channels}", param="response_format")
    if any(len(group) > 1 for group in recording.channel_groups()):
        raise HttpError(400, f"{rule}, and those of {content.name} hold the same sound", param="response_format")
    return names or list(string.ascii_uppercase[: recording.channels])


def _complete_response(transcript: Transcript, request: SpeechRequest, output: TranscriptFormat) -> Response:
    if output.format in ("text", "srt", "vtt"):
        return PlainTextResponse(_plain_text(transcript, output))
    usage = {"usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
    return json_response(_json_body(transcript, request, output) | usage)


def _plain_text(transcript: Transcript, output: TranscriptFormat) -> str:
    return {"srt": transcript.srt, "vtt": transcript.vtt}.get(output.format, lambda: f"{transcript.text}\n")()


def _json_body(transcript: Transcript, request: SpeechRequest, output: TranscriptFormat) -> dict[str, Any]:
    found = transcript.segments
    body = {"text": transcript.text} | logprobs(found, output.logprobs)
    if transcript.notices:
        body["notices"] = list(transcript.notices)
    if output.format not in ("verbose_json", "diarized_json"):
        return body | languages(found)
    body |= {"task": "translate" if request.translate else "transcribe", "duration": transcript.duration}
    if output.format == "diarized_json":
        return body | {"segments": [_diarized_segment(number, segment) for number, segment in enumerate(found)]}
    body["language"] = "english" if request.translate else NAMES.get(transcript.language or "", "")
    if "segment" in output.granularities:
        body["segments"] = [_verbose_segment(number, segment, request) for number, segment in enumerate(found)]
    if "word" in output.granularities:
        body["words"] = [{"word": word.text, "start": word.start, "end": word.end} for word in transcript.words]
    return body


def _verbose_segment(number: int, segment: Segment, request: SpeechRequest) -> dict[str, Any]:
    written = segment.text.encode()
    return {
        "id": number,
        "seek": round(100 * segment.start),
        "start": segment.start,
        "end": segment.end,
        "text": separator(segment.text, segment.text) + segment.text,  # clients join segments with nothing between
        "tokens": [token.token_id for token in segment.logprobs],
        "temperature": request.temperature,
        "avg_logprob": statistics.fmean([token.logprob for token in segment.logprobs] or [0]),
        "compression_ratio": len(written) / len(zlib.compress(written)),
        "no_speech_prob": segment.no_speech,
    }


def _diarized_segment(number: int, segment: Segment) -> dict[str, Any]:
    members = {"start": segment.start, "end": segment.end, "speaker": segment.channel, "text": segment.text}
    return {"type": "transcript.text.segment", "id": f"seg_{number}", **members}


def _events(core: Core, request: SpeechRequest, output: TranscriptFormat) -> Flow[str, None]:
    """A streamed transcript's events. The deltas add up to the last one's text: for subtitles, the whole file."""
    found: list[Segment] = []
    sent = ""
    with closing(transcript_updates(core, request)) as items:
        for update in items:
            if isinstance(update, Wait):
                yield update
                continue
            events = []
            for segment in update.segments:
                if output.format == "diarized_json":
                    events.append(_diarized_segment(len(found), segment))
                    delta = ""
                elif output.format in ("srt", "vtt"):
                    delta = _more_subtitles(segment, sent, output)
                else:
                    delta = separator(sent, segment.text) + segment.text
                if delta:
                    events.append(
                        {"type": "transcript.text.delta", "delta": delta} | logprobs([segment], output.logprobs)
                    )
                found.append(segment)
                sent += delta
            if update.last:
                complete = build_transcript(found, update)
                text = sent or (
                    _plain_text(complete, output)
                    if output.format == "vtt"
                    else join([s.text for s in complete.segments])
                )
                events.append(_json_body(complete, request, output) | {"type": "transcript.text.done", "text": text})
            yield "".join(map(data_event, events)) + ("data: [DONE]\n\n" if update.last else "")


def _more_subtitles(segment: Segment, sent: str, output: TranscriptFormat) -> str:
    part = Transcript([segment], None, segment.end)
    if output.format == "srt":
        return part.srt(first=sent.count("\n\n") + 1)
    return part.vtt().partition("\n\n")[2] if sent else part.vtt()
