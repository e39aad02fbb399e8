"""What goes through `core.submit` to a speech model, and what comes back. Both are plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypedDict

from treadle.cores.speech.languages import language_code
from treadle.cores.speech.transcript import Segment
from treadle.intake.messages import check_text
from treadle_types.errors import RequestError
from treadle_types.media import Audio, Media
from treadle_types.options import check_bool, check_int, check_keywords

PROMPT_CHARACTERS = 1 << 16
MAX_BEAMS = 5


class SpeechOptions(TypedDict, total=False):
    """The keywords of `transcribe`."""

    language: str | None  # a code or a name; None detects it
    translate: bool  # into English
    prompt: str | None  # names, terms and spellings to expect
    temperature: float | None
    beams: int  # 1 is greedy
    voice_detection: bool  # False shows the model every part of the recording, even a silent one
    rate: int | None  # of samples in memory
    priority: int


@dataclass(frozen=True, slots=True)
class SpeechRequest:
    """A validated request to a speech model. `speech_request` builds it."""

    audio: Audio
    language: str | None = None
    translate: bool = False
    prompt: str = ""
    temperature: float = 0.0
    beams: int = MAX_BEAMS
    voice_detection: bool = True
    priority: int = 0
    languages: Sequence[str] = ()  # the only ones that detection may choose
    likely_language: str | None = None  # that of a conversation's earlier turns, which decides a doubtful case


@dataclass(frozen=True, slots=True)
class TranscriptUpdate:
    """An item of a speech job. The first has no segments, and means that the recording was accepted."""

    duration: float
    segments: Sequence[Segment] = ()
    language: str | None = None  # the most spoken so far
    last: bool = False
    notices: Sequence[str] = ()  # of the whole recording, in the last item


def speech_request(audio: Any, **options: Any) -> SpeechRequest:
    """Check a call's arguments. Raises `RequestError`, or `TypeError` for an unknown keyword."""
    check_keywords(options, SpeechOptions.__annotations__)
    given = {name: value for name, value in options.items() if value is not None}
    if not isinstance(audio, Audio):
        shared = [field.name for field in fields(Audio) if isinstance(audio, Media) and hasattr(audio, field.name)]
        audio = Audio(**{name: getattr(audio, name) for name in shared}) if shared else Audio(audio)
    if "rate" in given:
        audio = replace(audio, rate=given.pop("rate"))
    for name in ("translate", "voice_detection"):
        check_bool(name, given.get(name, True))
    if len(check_text(given.get("prompt", ""), "prompt")) > PROMPT_CHARACTERS:
        raise RequestError(f"prompt is longer than the limit of {PROMPT_CHARACTERS:,} characters")
    temperature = given.get("temperature", 0)
    if isinstance(temperature, bool) or not isinstance(temperature, int | float) or not 0 <= temperature <= 1:
        raise RequestError(f"temperature must be a number from 0 to 1, not {temperature!r:.60}")
    if check_int("beams", given.get("beams", 1), 1) > MAX_BEAMS:
        raise RequestError(f"beams must be from 1 to {MAX_BEAMS}, not {given['beams']}")
    given["priority"] = check_int("priority", given.get("priority", 0), -(2**31))
    given["language"] = language_code(given.get("language", audio.language))
    return SpeechRequest(audio, **given)
