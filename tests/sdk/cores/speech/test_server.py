import base64
import json

import numpy as np
import openai
import pytest
from openai.types.audio import TranscriptionDiarized, TranscriptionVerbose, TranslationVerbose
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.sdk.cores.speech.recordings import CLIPS, arranged, clip, close_to, encoded, noise, pcm, silence
from tests.sdk.server.serving import serving
from treadle.cores import open_core
from treadle.server.api.audio.session import LOGPROBS, RealtimeSession, SessionPatch
from treadle.testing import Scripted
from treadle_multimodal.audio import open_audio

TRAIN = CLIPS / "train.opus"
COMPLETED = "conversation.item.input_audio_transcription.completed"


@pytest.fixture(scope="module")
def served():
    with serving(open_core("openai/whisper-tiny", quantization="int8"), others={"chat": Scripted([])}) as served:
        yield served


@pytest.fixture
def transcribe(served):
    return lambda file=TRAIN, **fields: served.client.audio.transcriptions.create(model="m", file=file, **fields)


def test_every_format(transcribe):
    plain = transcribe(include=["logprobs"], extra_body={"keywords": ["Monday"], "languages": ["en", "de"]})
    assert close_to(plain.text, "train") and plain.usage.type == "duration" and plain.languages[0].code == "en"
    assert "".join(token.token for token in plain.logprobs).strip() == plain.text
    assert close_to(transcribe(response_format="text", language="en", temperature=0.01), "train")
    assert transcribe(response_format="srt").startswith("1\n00:00:00,")
    assert transcribe(response_format="vtt", chunking_strategy="auto").startswith("WEBVTT\n\n00:00:00.")
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    TranscriptionVerbose.model_validate(verbose.to_dict())
    assert verbose.language == "english" and verbose.words[-1].end == verbose.segments[-1].end <= verbose.duration
    assert transcribe(encoded(silence(2)), response_format="verbose_json").segments == []


def test_speakers_are_channels(transcribe):
    left, right = arranged("train", 9)[0], arranged(4, "window")[0]
    call = transcribe(encoded(np.c_[left[: len(right)], right]), response_format="diarized_json")
    TranscriptionDiarized.model_validate(call.to_dict())
    assert [segment.speaker for segment in call.segments] == ["A", "B"]


def test_identical_channels_are_not_two_speakers(transcribe):
    twice = encoded(np.c_[clip("train"), clip("train")])
    for fields in ({}, {"known_speaker_names": ["agent", "customer"]}):
        with pytest.raises(openai.BadRequestError, match="hold the same sound"):
            transcribe(twice, response_format="diarized_json", **fields)


@pytest.mark.parametrize("layout", ["json", "verbose_json"])
def test_notices_reach_the_client(transcribe, layout):
    data = bytearray(encoded(noise(8, 0.01), "mp4", "aac"))
    data[9000:10000] = b"\xff" * 1000
    file = ("call.m4a", bytes(data))
    (notice,) = transcribe(file, response_format=layout).notices
    assert notice.startswith("call.m4a is damaged")
    assert list(transcribe(file, response_format=layout, stream=True))[-1].notices == [notice]
    assert "notices" not in transcribe(encoded(silence(1)), response_format=layout).to_dict()


@pytest.mark.filterwarnings("ignore:deprecated")
def test_translation(served):
    create = served.client.audio.translations.create
    translated = create(model="m", file=CLIPS / "spanish.opus", response_format="verbose_json")
    assert "family" in TranslationVerbose.model_validate(translated.to_dict()).text


@pytest.mark.parametrize("layout", ["json", "srt"])
def test_a_stream_adds_up_to_the_whole(transcribe, layout):
    recording = encoded(arranged("train", 4, "window")[0])
    *deltas, done = transcribe(recording, response_format=layout, stream=True)
    assert [event.type for event in (*deltas, done)] == ["transcript.text.delta"] * 2 + ["transcript.text.done"]
    whole = transcribe(recording, response_format=layout)
    assert "".join(event.delta for event in deltas) == done.text == getattr(whole, "text", whole)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"file": ("call.wav", b"")}, "call.wav is empty"),
        ({"file": ("call.wav", encoded(silence(2))[:9000]), "stream": True}, "call.wav is truncated"),
        ({"language": "xx"}, "language"),
        ({"temperature": 7}, "temperature"),
        ({"temperature": "warm"}, "temperature must be a number"),
        ({"language": "en", "extra_body": {"languages": ["de"]}}, "cannot be combined"),
        ({"extra_body": {"prompt": ["a", "b"]}}, "prompt is given twice"),
        ({"extra_body": {"stream": "maybe"}}, "stream must be true or false"),
        ({"response_format": "pdf"}, "response_format"),
        ({"response_format": "diarized_json"}, "by their channels"),
        ({"timestamp_granularities": ["word"]}, "verbose_json"),
        ({"known_speaker_references": ["data:,"]}, "known_speaker_references"),
        ({"extra_body": {"model": "chat"}}, "chat model"),
    ],
)
def test_refusals(transcribe, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        transcribe(**fields)


def until(connection, kind, count=1):
    events = []
    while sum(event.type == kind for event in events) < count:
        events.append(connection.recv())
        TypeAdapter(RealtimeServerEvent).validate_python(events[-1].to_dict())
        assert kind == "error" or not events[-1].type.endswith(("error", "failed")), events[-1]
    return events


def append(connection, data, piece=4801):
    for at in range(0, len(data), piece):
        connection.input_audio_buffer.append(audio=base64.b64encode(data[at : at + piece]).decode())


def test_realtime_finds_the_turns(served):
    samples, spans = arranged(1, "train", 2, "window", 1.5)
    with served.client.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        assert connection.recv().session.audio.input.turn_detection.type == "server_vad"
        heard = {"format": {"type": "audio/pcm", "rate": 24000}, "transcription": {"model": "m", "language": "en"}}
        connection.session.update(session={"type": "transcription", "audio": {"input": heard}})
        append(connection, pcm(open_audio(samples).samples(24000)))
        updated, *events = until(connection, COMPLETED, 2)
    assert updated.session.audio.input.transcription.language == "en"
    items = [event.item_id for event in events if event.type == COMPLETED]
    for item, previous, name, (start, end) in zip(items, [None, *items], ("train", "window"), spans, strict=False):
        started, stopped, committed, *deltas, done = [e for e in events if getattr(e, "item_id", None) == item]
        assert (started.audio_start_ms, stopped.audio_end_ms) == pytest.approx((1000 * start, 1000 * end), abs=700)
        assert (committed.type, committed.previous_item_id) == ("input_audio_buffer.committed", previous)
        assert "".join(event.delta for event in deltas) == done.transcript and close_to(done.transcript, name)


def test_realtime_commits_by_hand_and_survives_bad_events(served):
    with served.client.realtime.connect(model="m") as connection:
        heard = {"format": {"type": "audio/pcmu"}, "turn_detection": None}
        connection.session.update(session={"type": "transcription", "audio": {"input": heard}})
        append(connection, encoded(clip("letter"), "mulaw", "pcm_mulaw", 8000))
        connection.input_audio_buffer.clear()
        for event, cause in [
            ({"type": "input_audio_buffer.commit"}, "less than 100 ms"),
            ({"type": "input_audio_buffer.append", "audio": "???"}, "base64"),
            ({"type": "input_audio_buffer.append", "audio": "A" * (8000 * 601 * 4 // 12 * 4)}, "600 seconds"),
            ({"type": "response.create"}, "only transcribe"),
            ({"type": "session.update", "session": {"instructions": "Be nice"}}, "session.instructions"),
            ({"type": "session.update", "session": {"turn_detection": {"threshold": "x"}}}, "threshold"),
            ({"type": "session.update", "session": {"model": "chat"}}, "chat model"),
            ({"type": "session.update", "session": {"input_audio_noise_reduction": {}}}, "noise_reduction"),
            ({"type": "session.update", "session": {"input_audio_transcription": {"delay": "low"}}}, "delay"),
        ]:
            connection.send(event | {"event_id": "mine"})
            error = until(connection, "error")[-1].error
            assert cause in error.message and error.event_id == "mine"
        append(connection, encoded(clip("window"), "mulaw", "pcm_mulaw", 8000), piece=1 << 20)
        connection.input_audio_buffer.commit()
        assert close_to(until(connection, COMPLETED)[-1].transcript, "window")


def test_a_session_update_keeps_what_it_omits_and_a_null_clears():
    def updated(session, **fields):
        return session.updated(SessionPatch.parse(fields))

    hints = {"model": "m", "languages": ["de", "en"], "prompt": "Hello"}
    first = updated(
        RealtimeSession("s", None),
        input_audio_transcription=hints,
        turn_detection={"threshold": 0.7},
        include=[LOGPROBS],
    )
    changes = {"transcription": {"language": "fr"}, "turn_detection": {"silence_duration_ms": 200, "threshold": None}}
    second = updated(first, audio={"input": changes})
    shown = second.to_json(beta=False)["audio"]["input"]
    assert second.logprobs and shown["transcription"] == {"model": "m", "language": "fr", "prompt": "Hello"}
    assert json.dumps(shown["turn_detection"]) == (
        '{"type": "server_vad", "threshold": 0.7, "prefix_padding_ms": 300, "silence_duration_ms": 200}'
    )
    third = updated(second, input_audio_transcription={"prompt": None}, turn_detection=None, include=None)
    assert (third.hints.language, third.hints.prompt, third.detection, third.logprobs) == ("fr", None, None, False)
    assert updated(third, turn_detection={}).detection.threshold == 0.5


def test_realtime_in_its_beta_shape(served):
    url = served.url.replace("http", "ws") + "/v1/realtime?intent=transcription"
    with connect(url, additional_headers={"OpenAI-Beta": "realtime=v1"}, proxy=None) as socket:
        assert json.loads(socket.recv())["type"] == "transcription_session.created"
        socket.send("not JSON")
        assert json.loads(socket.recv())["type"] == "error"
        socket.send(
            json.dumps({"type": "transcription_session.update", "session": {"input_audio_format": "g711_alaw"}})
        )
        assert json.loads(socket.recv())["session"]["input_audio_format"] == "g711_alaw"
    with pytest.raises(InvalidStatus, match="404"):
        connect(url + "&model=absent", proxy=None)
