"""`transcribe_stream`, which takes either a whole recording or live sound."""

from collections.abc import AsyncIterable, Iterator
from typing import Any

from treadle.concurrency.flow import Flow
from treadle.cores.speech.flows import transcribe
from treadle.cores.speech.request import speech_request
from treadle.cores.speech.transcript import Segment, Transcript
from treadle.types.job import Core


def transcribe_stream(core: Core, audio: Any, **options: Any) -> Flow[Segment, Transcript]:
    """Like `transcribe`, but `audio` may also be an iterable of PCM pieces, which are taken as they arrive."""
    pieces = isinstance(audio, list) and all(hasattr(piece, "__len__") for piece in audio)
    if not (pieces or isinstance(audio, Iterator | AsyncIterable)) or hasattr(audio, "read"):
        return transcribe(core, audio, **options)
    from treadle.cores.speech.live import transcribe_live  # loads numpy

    return transcribe_live(core, audio, speech_request(b"", **options))
