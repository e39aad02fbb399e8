"""A transcript in OpenAI's formats, whole or as events."""

import math
import statistics
import zlib
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from starlette.responses import PlainTextResponse, Response

from treadle.concurrency.flow import Flow, Wait
from treadle.cores import Core
from treadle.cores.speech import Segment, SpeechRequest, Transcript
from treadle.cores.speech.flows import build_transcript, transcript_updates
from treadle.cores.speech.languages import NAMES
from treadle.cores.speech.transcript import separator
from treadle.server.api.audio.body import AudioForm
from treadle.server.api.common.replies import data_event
from treadle.server.http.errors import json_response


def logprobs(segments: Sequence[Segment], wanted: bool) -> dict[str, Any]:
    tokens = (token for segment in segments for token in segment.logprobs)
    listed = ({"token": token.token, "logprob": token.logprob, "bytes": list(token.token_bytes)} for token in tokens)
    return {"logprobs": list(listed)} if wanted else {}


def languages(segments: Sequence[Segment]) -> dict[str, Any]:
    return {"languages": [{"code": code} for code in dict.fromkeys(segment.language for segment in segments)]}


def complete_response(transcript: Transcript, request: SpeechRequest, form: AudioForm) -> Response:
    if form.response_format in ("text", "srt", "vtt"):
        return PlainTextResponse(_plain_text(transcript, form))
    usage = {"usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
    return json_response(_json_body(transcript, request, form) | usage)


def _plain_text(transcript: Transcript, form: AudioForm) -> str:
    return {"srt": transcript.srt, "vtt": transcript.vtt}.get(form.response_format, lambda: f"{transcript.text}\n")()


def _json_body(transcript: Transcript, request: SpeechRequest, form: AudioForm) -> dict[str, Any]:
    found = transcript.segments
    body = {"text": transcript.text} | logprobs(found, form.logprobs)
    if transcript.notices:
        body["notices"] = list(transcript.notices)
    if form.response_format not in ("verbose_json", "diarized_json"):
        return body | languages(found)
    body |= {"task": "translate" if request.translate else "transcribe", "duration": transcript.duration}
    if form.response_format == "diarized_json":
        return body | {"segments": [_diarized_segment(number, segment) for number, segment in enumerate(found)]}
    body["language"] = "english" if request.translate else NAMES.get(transcript.language or "", "")
    if "segment" in form.timestamp_granularities:
        body["segments"] = [_verbose_segment(number, segment, request) for number, segment in enumerate(found)]
    if "word" in form.timestamp_granularities:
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


def events(core: Core, request: SpeechRequest, form: AudioForm) -> Flow[str, None]:
    """A streamed transcript's events. The deltas add up to the last one's text: for subtitles, the whole file."""
    found: list[Segment] = []
    sent = ""
    with closing(transcript_updates(core, request)) as items:
        for update in items:
            if isinstance(update, Wait):
                yield update
                continue
            pending = []
            for segment in update.segments:
                if form.response_format == "diarized_json":
                    pending.append(_diarized_segment(len(found), segment))
                    delta = ""
                elif form.response_format in ("srt", "vtt"):
                    delta = _more_subtitles(segment, sent, form)
                else:
                    delta = separator(sent, segment.text) + segment.text
                if delta:
                    pending.append(
                        {"type": "transcript.text.delta", "delta": delta} | logprobs([segment], form.logprobs)
                    )
                found.append(segment)
                sent += delta
            if update.last:
                complete = build_transcript(found, update)
                text = sent or (complete.vtt() if form.response_format == "vtt" else complete.text)
                pending.append(_json_body(complete, request, form) | {"type": "transcript.text.done", "text": text})
            yield "".join(map(data_event, pending)) + ("data: [DONE]\n\n" if update.last else "")


def _more_subtitles(segment: Segment, sent: str, form: AudioForm) -> str:
    part = Transcript([segment], None, segment.end)
    if form.response_format == "srt":
        return part.srt(first=sent.count("\n\n") + 1)
    return part.vtt().partition("\n\n")[2] if sent else part.vtt()
