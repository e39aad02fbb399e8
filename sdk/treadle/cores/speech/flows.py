"""Transcribes a whole recording on any core, as a flow of segments."""

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any

from treadle.concurrency.flow import Flow, Wait
from treadle.concurrency.progress import clock
from treadle.cores.speech.request import SpeechRequest, TranscriptUpdate, speech_request
from treadle.cores.speech.transcript import Segment, Transcript
from treadle.types.job import Core
from treadle_types.errors import ModelError


def transcribe(core: Core, audio: Any, **options: Any) -> Flow[Segment, Transcript]:
    """Transcribe a recording, yielding each segment as it is ready."""
    return segments(core, speech_request(audio, **options))


def segments(core: Core, request: SpeechRequest) -> Flow[Segment, Transcript]:
    """As `transcribe`, for a request that is already checked."""
    found: list[Segment] = []
    with closing(transcript_updates(core, request)) as flow:
        for item in flow:
            if isinstance(item, Wait):
                yield item
            else:
                found += item.segments
                update = item
                yield from item.segments
    return build_transcript(found, update)


def build_transcript(found: Iterable[Segment], last: TranscriptUpdate) -> Transcript:
    """The transcript of a job's segments and its last item."""
    ordered = sorted(found, key=lambda segment: segment.start)
    return Transcript(ordered, last.language, last.duration, tuple(last.notices))


def transcript_updates(core: Core, request: SpeechRequest) -> Generator[TranscriptUpdate | Wait, None, None]:
    """Submit a request, and yield its job's updates as they come."""
    check_is_speech(core)
    with core.submit(request) as job:
        while True:
            items: list[Any] = job.take()
            if not items:
                yield Wait(partial(job.when_ready, each=True))
            for update in items:
                yield update
                if update.last:
                    return


def check_is_speech(core: Core) -> None:
    if core.info.kind != "speech":
        raise ModelError(f"{core.info.model} is not a speech model; transcribe with one such as openai/whisper-base")


def transcription_status(last: Segment | None) -> str:
    return f"transcribed up to {clock(last.end)}" if last else "transcribing"
