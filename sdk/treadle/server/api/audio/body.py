"""The bodies of the audio routes: the form of an upload, hints about the speech, and realtime audio."""

import base64
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, get_origin

from pydantic import AfterValidator, BeforeValidator, Field, SkipValidation, WithJsonSchema
from starlette.datastructures import FormData

from treadle.cores.speech import SpeechRequest, speech_request
from treadle.cores.speech.languages import language_code
from treadle.server.api.common.body import Body, FieldError, ListOf, ModelName

MAX_APPEND_BYTES = 15 << 20  # of audio in one realtime event

AnyCase = BeforeValidator(str.lower)


class SpeechHints(Body):
    """What a client tells the model about the speech."""

    model: ModelName = None
    language: SkipValidation[str | None] = Field(default=None, description="A code or a name; default: detected.")
    languages: ListOf[str] = Field(default=[], description="The only ones that detection may choose.")
    prompt: str | None = None
    keywords: ListOf[str] = Field(default=[], description="Names and terms to expect.")

    def request(self, **options: Any) -> SpeechRequest:
        """The checked request, with no audio yet. `options` are keywords of `transcribe`."""
        if self.languages and self.language:
            raise FieldError("languages", "cannot be combined with language; give one")
        # Whisper takes keywords as a prompt.
        prompt = f"{self.prompt or ''} {', '.join(self.keywords)}." if self.keywords else self.prompt
        request = speech_request(b"", language=self.language, prompt=prompt, **options)
        return replace(request, languages=tuple(filter(None, map(language_code, self.languages))))


class AudioForm(SpeechHints):
    """A recording, and how to write its transcript."""

    file: Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
    response_format: Annotated[Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"], AnyCase] = "json"
    temperature: float | None = Field(None, ge=0, le=1, strict=False)
    stream: bool = Field(False, strict=False)
    chunking_strategy: Annotated[Literal["auto", "server_vad"], AnyCase] = "auto"
    timestamp_granularities: ListOf[Literal["segment", "word"]] = Field(["segment"])
    include: ListOf[Literal["logprobs"]] = Field([])
    known_speaker_names: ListOf[str] = Field([], description="For diarized_json: a name for each channel.")

    @property
    def logprobs(self) -> bool:
        return "logprobs" in self.include

    @classmethod
    def read(cls, form: FormData) -> Self:
        """Validate a form, in which a list is a repeated `name[]` and an empty value is absent."""
        members: dict[str, Any] = {}
        for key, value in form.multi_items():
            name = key.removesuffix("[]")
            if (name, value) == ("chunking_strategy[type]", "server_vad") or value == "":
                continue
            if name not in cls.model_fields:
                raise FieldError.unsupported(name)
            if isinstance(value, str) == (name == "file"):
                raise FieldError(name, f"must be {'an uploaded file' if name == 'file' else 'text'}")
            if get_origin(cls.model_fields[name].annotation) is list:
                members.setdefault(name, []).append(value)
            elif name in members:
                raise FieldError(name, "is given twice")
            else:
                members[name] = value
        body = cls.parse(members)
        for name, is_used, formats in (
            ("timestamp_granularities", "word" in body.timestamp_granularities, ["verbose_json"]),
            ("include", body.logprobs, ["json", "verbose_json"]),
            ("known_speaker_names", body.known_speaker_names, ["diarized_json"]),
        ):
            if is_used and body.response_format not in formats:
                raise FieldError(name, f"needs a response_format of {' or '.join(formats)}")
        return body


def _decode_audio(text: Any) -> bytes:
    try:
        data = base64.b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise FieldError("", "must be base64 text", "invalid_value") from None
    if len(data) > MAX_APPEND_BYTES:
        raise FieldError("", f"is larger than the limit of {MAX_APPEND_BYTES:,} bytes", "invalid_value")
    return data


class AppendEvent(Body, extra="ignore"):
    """The realtime event `input_audio_buffer.append`."""

    audio: Annotated[Any, AfterValidator(_decode_audio)] = Field(None, validate_default=True)
