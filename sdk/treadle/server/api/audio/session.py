"""A realtime session's settings, in the nested shape of the protocol and in the flat one of its beta."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.server.api.audio.fields import HINTS, strings
from treadle.server.http.errors import HttpError
from treadle_multimodal.audio.samples import Encoding

LOGPROBS = "item.input_audio_transcription.logprobs"
ENCODINGS: dict[str, Encoding] = {"audio/pcm": "pcm16", "audio/pcmu": "g711_ulaw", "audio/pcma": "g711_alaw"}
DEFAULT_DETECTION = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 300, "silence_duration_ms": 500}
DETECTION_MAXIMA = {"threshold": 1, "prefix_padding_ms": 10_000, "silence_duration_ms": 10_000}
BETA_NAMES = {
    "input_audio_format": "format",
    "input_audio_transcription": "transcription",
    "input_audio_noise_reduction": "noise_reduction",
    "turn_detection": "turn_detection",
}


@dataclass(frozen=True, slots=True)
class RealtimeSession:
    id: str
    model: str | None
    encoding: Encoding = "pcm16"
    rate: int = 24000
    hints: Mapping[str, Any] = field(default_factory=dict)
    detection: Mapping[str, Any] | None = field(default_factory=DEFAULT_DETECTION.copy)
    logprobs: bool = False

    def updated(self, given: Any) -> RealtimeSession:
        """The session after a `session.update`. What is not given stays as it is."""
        given = _fields(given, "session", ("type", "id", "object", "model", "audio", "include", *BETA_NAMES))
        if given.get("type") not in (None, "transcription", "realtime"):
            raise HttpError(400, "session.type must be 'transcription'", param="session.type")
        audio = _fields(given.get("audio"), "session.audio", ("input",))
        audio_input = _fields(audio.get("input"), "session.audio.input", BETA_NAMES.values())
        audio_input |= {name: given[flat] for flat, name in BETA_NAMES.items() if flat in given}
        if audio_input.get("noise_reduction") is not None:
            message = "noise_reduction is not supported: the model hears the sound as it is sent; leave it out"
            raise HttpError(400, message, "unsupported_parameter", "session.audio.input.noise_reduction")
        hints = _fields(audio_input.get("transcription"), "transcription", ("model", *HINTS))
        model = hints.pop("model", None) or given.get("model") or self.model
        cleared = {"language": None, "languages": None} if hints.keys() & {"language", "languages"} else {}
        session = replace(self, model=model, hints={**self.hints, **cleared, **hints})
        if "include" in given:
            session = replace(session, logprobs=bool(strings(given, "include", [LOGPROBS])))
        if audio_input.get("format") is not None:
            encoding, rate = _format(audio_input["format"])
            session = replace(session, encoding=encoding, rate=rate)
        if "turn_detection" in audio_input:
            session = replace(session, detection=_detection(audio_input["turn_detection"], self.detection))
        return session

    def to_json(self, beta: bool) -> dict[str, Any]:
        kind = next(name for name, encoding in ENCODINGS.items() if encoding == self.encoding)
        nested = {"type": kind} | ({"rate": self.rate} if self.encoding == "pcm16" else {})
        audio_input = {
            "format": self.encoding if beta else nested,
            "transcription": {"model": self.model, **self.hints},
            "noise_reduction": None,
            "turn_detection": self.detection,
        }
        common = {"id": self.id, "object": "realtime.transcription_session", "include": [LOGPROBS] * self.logprobs}
        if beta:
            return common | {flat: audio_input[name] for flat, name in BETA_NAMES.items()}
        return common | {"type": "transcription", "audio": {"input": audio_input}}


def _fields(value: Any, name: str, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise HttpError(400, f"{name} must be an object", param=name)
    for key, given in (value or {}).items():
        if key not in known and given is not None:
            message = (
                f"{name}.{key:.60} is not supported by this server's sessions, which only transcribe; leave it out"
            )
            raise HttpError(400, message, "unsupported_parameter", f"{name}.{key:.60}")
    return {key: given for key, given in (value or {}).items() if key in known}


def _format(given: Any) -> tuple[Encoding, int]:
    given = _fields({"type": given} if isinstance(given, str) else given, "format", ("type", "rate"))
    kind = given.get("type") or "audio/pcm"
    encoding = next((encoding for name, encoding in ENCODINGS.items() if kind in (name, encoding)), None)
    if encoding is None:
        raise HttpError(400, f"format must be one of {', '.join(ENCODINGS)}, not {kind!r:.60}", param="format")
    rate = given.get("rate") or (24000 if encoding == "pcm16" else 8000)
    if type(rate) is not int or not 8000 <= rate <= 192_000:
        raise HttpError(400, f"format.rate must be from 8000 to 192000, not {rate!r:.60}", param="format.rate")
    return encoding, rate


def _detection(given: Any, before: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if given is None:
        return None
    if isinstance(given, dict) and (kind := given.get("type", "server_vad")) != "server_vad":
        raise HttpError(400, f"turn_detection.type must be 'server_vad', not {kind!r:.60}", param="turn_detection.type")
    given = _fields(given, "turn_detection", (*DEFAULT_DETECTION, "create_response", "interrupt_response"))
    detection = dict(before or DEFAULT_DETECTION) | {
        name: given[name] for name in DETECTION_MAXIMA if given.get(name) is not None
    }
    for name, maximum in DETECTION_MAXIMA.items():
        value: Any = detection[name]
        if type(value) not in (int, float) or not 0 <= value <= maximum:
            raise HttpError(400, f"turn_detection.{name} must be from 0 to {maximum}", param=f"turn_detection.{name}")
    return detection
