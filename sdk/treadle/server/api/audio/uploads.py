"""/v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import shutil
import string
import tempfile
from dataclasses import replace

from starlette.datastructures import UploadFile
from starlette.responses import Response

from treadle.concurrency.flow import AsyncStream, finish_async
from treadle.cores.speech import segments
from treadle.server.api.audio import replies
from treadle.server.api.audio.body import AudioForm
from treadle.server.api.common.replies import error_event
from treadle.server.calls import HttpCall
from treadle.server.http.errors import HttpError
from treadle.server.http.streaming import EventStream
from treadle_multimodal import Content, locate
from treadle_types.errors import MediaError


async def transcribe(call: HttpCall, translate: bool) -> Response:
    form = AudioForm.read(await call.form())
    request = form.request(translate=translate, temperature=form.temperature)
    call.service.models.resolve(form.model, "speech")
    content = await _spool(call, form.file)
    if form.response_format == "diarized_json":
        speakers = await asyncio.to_thread(_speakers, content, form.known_speaker_names, call)
        request = replace(request, audio=replace(request.audio, channels=speakers))
    request = replace(request, audio=replace(request.audio, source=content))
    core = await call.model(form.model, "speech")
    if form.stream:
        return await EventStream(AsyncStream(replies.events(core, request, form)), error_event).wait_for_first()
    transcript = await finish_async(segments(core, request))
    return await asyncio.to_thread(replies.complete_response, transcript, request, form)


async def _spool(call: HttpCall, upload: UploadFile) -> Content:
    """The upload as a file with a path, which a decoding process can open."""
    name = upload.filename if upload.filename and upload.filename.isprintable() else "the upload"
    if not upload.size:
        raise MediaError(f"{name:.200} is empty")
    spooled = call.exit_stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115 (it lasts as long as the call)
    await asyncio.to_thread(shutil.copyfileobj, upload.file, spooled, 1 << 20)
    spooled.flush()
    await upload.close()
    return replace(locate(spooled.name), name=name[:200])


def _speakers(content: Content, names: list[str], call: HttpCall) -> list[str]:
    """A name for each channel. Every segment must have a speaker, so a file that cannot tell them apart is refused."""
    from treadle_multimodal.audio import open_audio

    recording, rule = open_audio(content, call.settings.media), "diarized_json tells speakers apart by their channels"
    if not names and not 2 <= recording.channels <= len(string.ascii_uppercase):
        raise HttpError(400, f"{rule}, and {content.name} has {recording.channels}", param="response_format")
    if any(len(group) > 1 for group in recording.channel_groups()):
        raise HttpError(400, f"{rule}, and those of {content.name} hold the same sound", param="response_format")
    return names or list(string.ascii_uppercase[: recording.channels])
