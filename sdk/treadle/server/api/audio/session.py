"""A realtime session's settings, in the nested shape of the protocol and in the flat one of its beta."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from treadle.server.api.audio.body import SpeechHints
from treadle.server.api.common.body import Body, ListOf, ModelName
from treadle_multimodal.audio.samples import Encoding

LOGPROBS = "item.input_audio_transcription.logprobs"
ENCODINGS: dict[str, Encoding] = {"audio/pcm": "pcm16", "audio/pcmu": "g711_ulaw", "audio/pcma": "g711_alaw"}
MEDIA_TYPES: dict[str, str] = {encoding: media_type for media_type, encoding in ENCODINGS.items()}

Milliseconds = Annotated[float, Field(ge=0, le=10_000), AfterValidator(round)]


class PatchBody(Body):
    """Changes to settings. Unlike in other bodies, a null is not absent: it restores the field's default."""

    def changes(self) -> dict[str, Any]:
        """The fields that the client named."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    @model_validator(mode="wrap")
    @classmethod
    def _count_nulls_as_set(cls, data: Any, handler: Callable[[Any], Self]) -> Self:
        body = handler(data)
        body.model_fields_set.update(name for name in cls.model_fields if name in data)
        return body


class PcmFormat(Body):
    """The encoding and the rate of a session's audio."""

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma", Encoding] = "audio/pcm"
    rate: int | None = Field(None, ge=8000, le=192_000)


class TurnDetection(Body):
    """How silence ends a turn."""

    type: Literal["server_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500

    ignored = ("create_response", "interrupt_response")


class HintsPatch(SpeechHints, PatchBody):
    """Changes to a session's hints."""


NamedFormat = Annotated[PcmFormat, BeforeValidator(lambda given: {"type": given} if isinstance(given, str) else given)]


class InputPatch(PatchBody):
    format: NamedFormat | None = None
    transcription: HintsPatch | None = None
    turn_detection: TurnDetection | None = None


class AudioPatch(Body):
    input: InputPatch = InputPatch()


class SessionPatch(PatchBody):
    """The `session` of a `session.update` event. The last three fields are the beta's names for `audio.input`."""

    type: Literal["transcription", "realtime"] | None = None
    model: ModelName = None
    include: ListOf[Literal["item.input_audio_transcription.logprobs"]] = Field([])
    audio: AudioPatch = AudioPatch()
    input_audio_format: NamedFormat | None = None
    input_audio_transcription: HintsPatch | None = None
    turn_detection: TurnDetection | None = None

    ignored = ("id", "object")


@dataclass(frozen=True, slots=True)
class RealtimeSession:
    """The settings in force."""

    id: str
    model: str | None
    encoding: Encoding = "pcm16"
    rate: int = 24000
    hints: SpeechHints = SpeechHints()  # noqa: RUF009 (it is frozen)
    detection: TurnDetection | None = TurnDetection()  # noqa: RUF009
    logprobs: bool = False

    def updated(self, patch: SessionPatch) -> Self:
        """The session after a `session.update`. What is not given stays as it is."""
        flat = {name.removeprefix("input_audio_"): value for name, value in patch.changes().items()}
        given = patch.audio.input.changes() | flat
        hints = (given.get("transcription") or HintsPatch()).changes()
        model = hints.pop("model", None) or patch.model or self.model
        if hints.keys() & {"language", "languages"}:  # either replaces both
            hints = {"language": None, "languages": []} | hints
        session = replace(self, model=model, hints=self.hints.model_copy(update=hints))
        if "include" in given:
            session = replace(session, logprobs=bool(patch.include))
        if pcm := given.get("format"):
            encoding = ENCODINGS.get(pcm.type, pcm.type)
            session = replace(session, encoding=encoding, rate=pcm.rate or (24000 if encoding == "pcm16" else 8000))
        if detection := given.get("turn_detection"):
            detection = (self.detection or detection).model_copy(update=detection.model_dump(exclude_unset=True))
        return replace(session, detection=detection) if "turn_detection" in given else session

    def to_json(self, beta: bool) -> dict[str, Any]:
        nested = {"type": MEDIA_TYPES[self.encoding]} | ({"rate": self.rate} if self.encoding == "pcm16" else {})
        audio_input = {
            "format": self.encoding if beta else nested,
            "transcription": {"model": self.model, **self.hints.model_dump(exclude_defaults=True)},
            "noise_reduction": None,
        }
        detection = {"turn_detection": self.detection and vars(self.detection)}
        common = {"id": self.id, "object": "realtime.transcription_session", "include": [LOGPROBS] * self.logprobs}
        if beta:
            return common | {f"input_audio_{name}": value for name, value in audio_input.items()} | detection
        return common | {"type": "transcription", "audio": {"input": audio_input | detection}}
