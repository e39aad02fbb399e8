"""OpenAI's transcriptions, translations and realtime transcription."""

from fastapi import APIRouter, Response, WebSocket

from treadle.server.api.audio import uploads
from treadle.server.api.audio.body import AudioForm
from treadle.server.calls import CurrentCall
from treadle.server.http.openapi import form_body

router = APIRouter(tags=["Audio"])


@router.post("/v1/audio/transcriptions", openapi_extra=form_body(AudioForm))
async def transcriptions(call: CurrentCall) -> Response:
    """A recording's words, in its own language."""
    return await uploads.transcribe(call, translate=False)


@router.post("/v1/audio/translations", openapi_extra=form_body(AudioForm))
async def translations(call: CurrentCall) -> Response:
    """A recording's words, in English."""
    return await uploads.transcribe(call, translate=True)


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket, call: CurrentCall) -> None:
    from treadle.server.api.audio.realtime import RealtimeConnection

    await RealtimeConnection(socket, call).serve()
