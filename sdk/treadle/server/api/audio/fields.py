"""The fields that uploads and realtime sessions share: hints for the model, and logprobs and languages in replies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.cores.speech import Segment, SpeechRequest, speech_request
from treadle.cores.speech.languages import language_code
from treadle.server.http.errors import HttpError

HINTS = ("language", "languages", "prompt", "keywords")


def hinted_request(audio: Any, hints: Mapping[str, Any], **options: Any) -> SpeechRequest:
    languages, keywords = (strings(hints, name) for name in ("languages", "keywords"))
    if languages and hints.get("language"):
        raise HttpError(400, "give language or languages, not both", param="languages")
    prompt = hints.get("prompt")
    if keywords and isinstance(prompt, str | None):  # Whisper takes them as a prompt
        prompt = f"{prompt or ''} {', '.join(keywords)}."
    request = speech_request(audio, language=hints.get("language"), prompt=prompt, **options)
    return replace(request, languages=tuple(filter(None, map(language_code, languages))))


def strings(fields: Mapping[str, Any], name: str, allowed: Sequence[str] = ()) -> list[str]:
    values = fields.get(name) or []
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise HttpError(400, f"{name} must be a list of strings", param=name)
    for value in values:
        if allowed and value not in allowed:
            raise HttpError(400, f"{name} may hold {' or '.join(allowed)}, not {value!r:.60}", param=name)
    return values


def logprobs(segments: Sequence[Segment], wanted: bool) -> dict[str, Any]:
    tokens = (token for segment in segments for token in segment.logprobs)
    listed = ({"token": each.token, "logprob": each.logprob, "bytes": list(each.token_bytes)} for each in tokens)
    return {"logprobs": list(listed)} if wanted else {}


def languages(segments: Sequence[Segment]) -> dict[str, Any]:
    return {"languages": [{"code": code} for code in dict.fromkeys(segment.language for segment in segments)]}
