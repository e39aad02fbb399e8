"""Transcribes sound as it arrives, a turn of speech at a time."""

import asyncio
import threading
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from treadle.concurrency.flow import Flow, Task, Wait
from treadle.concurrency.mailbox import Mailbox
from treadle.cores.speech.flows import check_is_speech, transcribe, transcript_updates
from treadle.cores.speech.request import SpeechRequest, speech_request
from treadle.cores.speech.transcript import Segment, Transcript, moved
from treadle.types.job import Core
from treadle_multimodal.audio import SAMPLE_RATE, to_wav
from treadle_multimodal.audio.samples import DEFAULT_RATE, RATES, PcmDecoder, as_floats, downmix
from treadle_multimodal.audio.turns import SpeechTurn, TurnDetector
from treadle_types.errors import RequestError
from treadle_types.media import Audio

TURNS_AHEAD = 16  # beyond this many unprocessed turns, reading the source pauses
MIN_DETECTION_SECONDS = 2.0  # a shorter turn is too short to detect the language


class LiveTranscriber:
    """Transcribes successive turns of speech. One too short for language detection uses the earlier language."""

    def __init__(self, settings: SpeechRequest) -> None:
        self.settings = settings
        self.language = settings.language
        self.notices: Sequence[str] = ()

    def transcribe(self, core: Core, turn: SpeechTurn) -> Flow[Segment, None]:
        audio = Audio(to_wav(turn.samples, SAMPLE_RATE))
        # Someone is waiting for it, so it goes before recordings.
        urgent = replace(self.settings, priority=max(self.settings.priority - 1, -(2**31)))
        with closing(transcript_updates(core, replace(urgent, audio=audio, likely_language=self.language))) as items:
            for item in items:
                if isinstance(item, Wait):
                    yield item
                    continue
                yield from (moved(segment, turn.start, turn.end) for segment in item.segments)
                self.notices = item.notices or self.notices
                if item.language and item.duration >= MIN_DETECTION_SECONDS:
                    self.language = item.language


def transcribe_stream(core: Core, audio: Any, **options: Any) -> Flow[Segment, Transcript]:
    """Like `transcribe`, but `audio` may also be an iterable of PCM pieces, which are taken as they arrive."""
    pieces = isinstance(audio, list) and all(hasattr(piece, "__len__") for piece in audio)
    if not (pieces or isinstance(audio, Iterator | AsyncIterable)) or hasattr(audio, "read"):
        return transcribe(core, audio, **options)
    return _transcribe_live(core, audio, speech_request(b"", **options))


def _transcribe_live(
    core: Core, pieces: Iterable[Any] | AsyncIterable[Any], settings: SpeechRequest
) -> Flow[Segment, Transcript]:
    """Transcribe pieces of PCM as they arrive, yielding each segment."""
    check_is_speech(core)
    if (rate := settings.audio.rate or DEFAULT_RATE) not in RATES:
        raise RequestError(f"rate must be from 1,000 to 768,000, not {rate}")
    transcriber = LiveTranscriber(settings)
    segments: list[Segment] = []
    with closing(_TurnSource(pieces, rate)) as source:
        while not isinstance(turn := (yield from source.next()), float):
            with closing(transcriber.transcribe(core, turn)) as items:
                for item in items:
                    if isinstance(item, Segment):
                        segments.append(item)
                    yield item
    language = transcriber.language or next((segment.language for segment in segments), None)
    return Transcript(segments, language, turn, tuple(transcriber.notices))


class _TurnSource:
    """Splits live sound into turns on its own thread, so that a microphone never waits for the model."""

    def __init__(self, pieces: Iterable[Any] | AsyncIterable[Any], rate: int) -> None:
        self._turns: Mailbox[SpeechTurn | float] = Mailbox()
        self._ready: list[SpeechTurn | float] = []
        self._capacity = threading.Semaphore(TURNS_AHEAD)
        self._next_piece: Future[Any] = Future()
        self._closed = False
        if not isinstance(pieces, Iterable):
            try:
                pieces = self._awaited(pieces, asyncio.get_running_loop())
            except RuntimeError:
                raise RequestError("an async iterable of samples needs AsyncLLM") from None
        threading.Thread(target=self._read, args=(pieces, rate), name="treadle-live-audio", daemon=True).start()

    def next(self) -> Task[SpeechTurn | float]:
        """A turn or, at the end, the seconds that were read."""
        while not self._ready:
            self._ready = self._turns.drain()
            if not self._ready:
                yield Wait(partial(self._turns.when_ready, each=True))
        self._capacity.release()
        return self._ready.pop(0)

    def close(self) -> None:
        self._closed = True
        self._capacity.release()
        self._next_piece.cancel()

    def _read(self, pieces: Iterable[Any], rate: int) -> None:
        try:
            pcm, turns, count = PcmDecoder(), TurnDetector(rate), 0
            for piece in pieces:
                samples = pcm(piece) if isinstance(piece, bytes | bytearray | memoryview) else downmix(as_floats(piece))
                count += len(samples)
                for event in turns.feed(samples):
                    if isinstance(event, SpeechTurn) and not self._closed and self._capacity.acquire():
                        self._turns.put(event)
                if self._closed:
                    return
            if len((last := turns.take()).samples):
                self._turns.put(last)
            self._turns.put(round(count / rate, 3), last=True)
        except BaseException as error:  # raised again in the reader's thread
            self._turns.fail(error)

    def _awaited(self, pieces: AsyncIterable[Any], loop: asyncio.AbstractEventLoop) -> Iterator[Any]:
        iterator, end = aiter(pieces), object()

        async def pull() -> Any:
            return await anext(iterator, end)

        while not self._closed:
            self._next_piece = asyncio.run_coroutine_threadsafe(pull(), loop)
            if (piece := self._next_piece.result()) is end:
                return
            yield piece
