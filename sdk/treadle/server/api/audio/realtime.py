"""/v1/realtime: PCM in over a websocket, and a transcript for each turn out."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from treadle.concurrency.flow import AsyncStream
from treadle.cores.speech import Segment, SpeechRequest
from treadle.cores.speech.live import LiveTranscriber
from treadle.cores.speech.transcript import separator
from treadle.server.api.audio.body import AppendEvent
from treadle.server.api.audio.replies import languages, logprobs
from treadle.server.api.audio.session import RealtimeSession, SessionPatch
from treadle.server.calls import HttpCall
from treadle.server.encoding import new_id
from treadle.server.http.bodies import parse_json
from treadle.server.http.errors import HttpError, openai_error
from treadle_multimodal.audio.samples import PcmDecoder
from treadle_multimodal.audio.turns import SpeechStarted, SpeechTurn, TurnDetector
from treadle_multimodal.audio.voice import SPEECH_THRESHOLD_DB

MAX_BUFFER_SECONDS = 600.0
MIN_COMMIT_SECONDS = 0.1
MAX_QUEUED_TURNS = 4  # after which the socket is not read until the model catches up
CHUNK_BYTES = 1 << 16  # anything larger is processed on another thread, in such pieces

TRANSCRIPTION = "conversation.item.input_audio_transcription"


class RealtimeConnection:
    """One websocket. One task receives audio and splits it into turns, and another transcribes them."""

    def __init__(self, socket: WebSocket, call: HttpCall) -> None:
        self._socket, self._call = socket, call
        self._models = self._call.service.models
        self._offered = socket.scope.get("subprotocols") or ()
        self._beta = (
            "realtime=v1" in socket.headers.get("openai-beta", "") or "openai-beta.realtime-v1" in self._offered
        )
        self._session = RealtimeSession(new_id("sess_"), socket.query_params.get("model") or None)
        self._request = self._session.hints.request()
        self._pcm, self._turns = PcmDecoder(), TurnDetector(self._session.rate)
        self._queue = asyncio.Queue[tuple[str, SpeechTurn, RealtimeSession, SpeechRequest]](MAX_QUEUED_TURNS)
        self._item = new_id("item_")  # the id of the item that the buffered audio will become
        self._previous: str | None = None

    async def serve(self) -> None:
        if self._session.model is not None:
            self._models.resolve(self._session.model, "speech")
        with suppress(HttpError):  # with several to choose from, the session must name one later
            self._session = RealtimeSession(self._session.id, self._models.resolve(self._session.model, "speech"))
        await self._socket.accept("realtime" if "realtime" in self._offered else None)
        transcribing = self._beta and self._socket.query_params.get("intent") == "transcription"
        await self._send_session("transcription_session.created" if transcribing else "session.created", self._beta)
        tasks = [asyncio.create_task(self._receive()), asyncio.create_task(self._transcribe())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _receive(self) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            data = bytearray(message.get("bytes") or (message.get("text") or "").encode())
            event: dict[str, Any] = {}
            try:
                if len(data) > CHUNK_BYTES:
                    event = await asyncio.to_thread(parse_json, data, self._call.settings)
                else:
                    event = parse_json(data, self._call.settings)
                await self._handle(event)
            except WebSocketDisconnect:
                return
            except Exception as error:
                cause = event["event_id"] if isinstance(event.get("event_id"), str) else None
                await self._send("error", error=openai_error(HttpError.of(error))["error"] | {"event_id": cause})

    async def _handle(self, event: dict[str, Any]) -> None:
        match kind := event.get("type"):
            case "input_audio_buffer.append":
                await self._append(AppendEvent.parse(event).audio)
            case "input_audio_buffer.commit":
                if self._turns.held_seconds < MIN_COMMIT_SECONDS:
                    message = f"the buffer holds less than {1000 * MIN_COMMIT_SECONDS:g} ms of audio"
                    raise HttpError(400, message, "input_audio_buffer_commit_empty")
                await self._commit(self._turns.take())
            case "input_audio_buffer.clear":
                self._turns.take()
                self._pcm, self._item = PcmDecoder(self._session.encoding), new_id("item_")
                await self._send("input_audio_buffer.cleared")
            case "session.update" | "transcription_session.update":
                self._configure(self._session.updated(SessionPatch.parse(event.get("session") or {}, "session")))
                await self._send_session(f"{kind}d", self._beta or kind != "session.update")
            case _:
                message = (
                    f"the event type {kind!r:.60} is not supported: this server's realtime sessions only transcribe"
                )
                raise HttpError(400, message, "invalid_value", "type")

    def _configure(self, session: RealtimeSession) -> None:
        if session.model is not None:
            self._models.resolve(session.model, "speech")
        self._request = session.hints.request()
        if (session.encoding, session.rate) != (self._session.encoding, self._session.rate):
            self._pcm = PcmDecoder(session.encoding)
            self._turns.set_rate(session.rate)
        self._session, self._turns.silence = session, None
        if detection := session.detection:
            self._turns.silence = detection.silence_duration_ms / 1000
            self._turns.prefix = detection.prefix_padding_ms / 1000
            self._turns.rise = SPEECH_THRESHOLD_DB * 4 ** (detection.threshold - 0.5)

    async def _append(self, data: bytes) -> None:
        maximum = min(MAX_BUFFER_SECONDS, self._call.settings.media.max_seconds)
        seconds = self._turns.held_seconds + len(data) / self._pcm.width / self._session.rate
        if self._session.detection is None and seconds > maximum:
            raise HttpError(
                400, f"the buffer would pass its limit of {maximum:g} seconds; commit it first", param="audio"
            )
        for start in range(0, len(data), CHUNK_BYTES):
            found = self._turns.feed(self._pcm(data[start : start + CHUNK_BYTES]))
            for event in await asyncio.to_thread(list, found) if len(data) > CHUNK_BYTES else list(found):
                if isinstance(event, SpeechStarted):
                    await self._send_buffer_event("speech_started", audio_start_ms=round(1000 * event.start))
                else:
                    await self._send_buffer_event("speech_stopped", audio_end_ms=round(1000 * event.end))
                    await self._commit(event)

    async def _commit(self, turn: SpeechTurn) -> None:
        await self._send_buffer_event("committed", previous_item_id=self._previous)
        content = [{"type": "input_audio", "transcript": None}]
        item = {"id": self._item, "object": "realtime.item", "type": "message", "status": "completed", "role": "user"}
        for stage in ("created",) if self._beta else ("added", "done"):
            await self._send(
                f"conversation.item.{stage}", previous_item_id=self._previous, item=item | {"content": content}
            )
        self._previous, self._item = self._item, new_id("item_")
        await self._queue.put((self._previous, turn, self._session, self._request))

    async def _transcribe(self) -> None:
        transcriber = LiveTranscriber(self._request)
        while True:
            item, turn, session, transcriber.settings = await self._queue.get()
            try:
                await self._transcribe_turn(transcriber, item, turn, session)
            except WebSocketDisconnect:
                return
            except Exception as error:
                await self._send(
                    f"{TRANSCRIPTION}.failed", item_id=item, content_index=0, **openai_error(HttpError.of(error))
                )

    async def _transcribe_turn(
        self, transcriber: LiveTranscriber, item: str, turn: SpeechTurn, session: RealtimeSession
    ) -> None:
        found: list[Segment] = []
        text, part = "", {"item_id": item, "content_index": 0}
        # Held for the turn only, so that an idle socket keeps no model in memory.
        model = self._models.use(self._models.resolve(session.model, "speech"), self._call.owner, self._call.priority)
        async with model as core, AsyncStream(transcriber.transcribe(core, turn)) as segments:
            async for segment in segments:
                delta = separator(text, segment.text) + segment.text
                text += delta
                found.append(segment)
                await self._send(f"{TRANSCRIPTION}.delta", **part, delta=delta, **logprobs([segment], session.logprobs))
        usage = {"type": "duration", "seconds": round(turn.end - turn.start, 3)}
        details = languages(found) | logprobs(found, session.logprobs)
        await self._send(f"{TRANSCRIPTION}.completed", **part, transcript=text, usage=usage, **details)

    async def _send_session(self, kind: str, beta: bool) -> None:
        await self._send(kind, session=self._session.to_json(beta))

    async def _send_buffer_event(self, kind: str, **fields: Any) -> None:
        await self._send(f"input_audio_buffer.{kind}", item_id=self._item, **fields)

    async def _send(self, kind: str, **fields: Any) -> None:
        try:
            await self._socket.send_text(json.dumps({"type": kind, "event_id": new_id("event_"), **fields}))
        except RuntimeError as error:  # the other task has seen the socket close
            raise WebSocketDisconnect from error
