import io
import struct
import tracemalloc

import av
import numpy as np
import pytest

from tests.sdk.cores.speech.recordings import RATE, clip, encoded, noise, pcm, silence, tone
from treadle import MediaError
from treadle_multimodal import MediaPolicy
from treadle_multimodal.audio import log_mel, open_audio
from treadle_multimodal.audio.samples import PcmDecoder

FORMATS = {
    "wav": ("wav", "pcm_s16le", 44100),
    "8-bit": ("wav", "pcm_u8", 11025),
    "24-bit": ("wav", "pcm_s24le", 96000),
    "telephone": ("wav", "pcm_mulaw", 8000),
    "w64": ("w64", "pcm_s16le", 16000),
    "caf": ("caf", "pcm_s16le", 16000),
    "aiff": ("aiff", "pcm_s16be", 22050),
    "au": ("au", "pcm_alaw", 8000),
    "flac": ("flac", "flac", 48000),
    "mp3": ("mp3", "libmp3lame", 44100),
    "m4a": ("mp4", "aac", 32000),
    "opus": ("ogg", "libopus", 48000),
    "webm": ("webm", "libopus", 48000),
    "mka": ("matroska", "flac", 16000),
    "wma": ("asf", "wmav2", 44100),
    "avi": ("avi", "pcm_s16le", 16000),
    "aac": ("adts", "aac", 44100),
    "ts": ("mpegts", "aac", 48000),
}
MARKED = np.concatenate([silence(1), tone(1, 440), silence(1)])


def heard_between(samples):
    loud = np.abs(samples) > 0.15
    return loud.argmax() / RATE, (len(loud) - loud[::-1].argmax()) / RATE


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_keeps_its_sound_in_place(kind, channels):
    recording = open_audio(encoded(np.tile(MARKED[:, None], channels), *FORMATS[kind]))
    assert (recording.duration, recording.channels) == (pytest.approx(3, abs=0.15), channels)
    assert heard_between(recording.samples(RATE)) == pytest.approx((1, 2), abs=0.06)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("kept", [0.001, 0.55])
def test_a_truncated_file_is_refused_by_name(kind, kept, tmp_path):
    data = encoded(noise(6, 0.1), *FORMATS[kind])
    (path := tmp_path / "call.bin").write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(MediaError, match=r"call\.bin .*truncated"):
        open_audio(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "is empty"), (b"Dear diary\n" * 99, "not a recording"), (encoded(silence(0.001))[:78], "no sound")],
)
def test_what_holds_no_sound_is_refused(data, cause, tmp_path):
    (path := tmp_path / "call.mp3").write_bytes(data)
    with pytest.raises(MediaError, match=rf"call\.mp3 .*{cause}"):
        open_audio(path)


@pytest.mark.parametrize("kind", ["wav", "flac", "opus", "aac"])
def test_the_limit_on_length_is_met_before_decoding(kind):
    data = encoded(silence(4), *FORMATS[kind])
    assert open_audio(data, MediaPolicy(max_seconds=4))
    with pytest.raises(MediaError, match="longer than the limit"):
        open_audio(data, MediaPolicy(max_seconds=3))


def test_a_stream_saved_without_its_length_is_whole():
    data = bytearray(encoded(MARKED))
    for at in (4, data.index(b"data") + 4):
        struct.pack_into("<I", data, at, 0x7FFFF000)
    assert open_audio(data).duration == pytest.approx(3, abs=0.01)
    assert open_audio(encoded(MARKED, "webm", "libopus", 48000, live="1")).duration == pytest.approx(3, abs=0.1)


def test_tags_and_padding_after_a_stream_are_not_truncation():
    for kind, end in (("aac", b"TAG" + b"A title".ljust(125)), ("ts", bytes(1000))):
        assert open_audio(encoded(MARKED, *FORMATS[kind]) + end).duration == pytest.approx(3, abs=0.15)


def test_a_stream_cut_inside_a_header_is_truncated():
    data = encoded(MARKED, *FORMATS["aac"])
    with pytest.raises(MediaError, match="truncated"):
        open_audio(data + data[:3])


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encoded(MARKED))
    with pytest.raises(MediaError):
        open_audio(b"ffconcat version 1.0\nfile private.wav\n")


def test_damage_becomes_silence_and_later_times_stay_true(caplog):
    data = bytearray(encoded(np.concatenate([noise(8, 0.01), MARKED]), "mp4", "aac"))
    data[9000:10000] = b"\xff" * 1000
    assert heard_between(open_audio(data).samples(RATE))[1] == pytest.approx(10, abs=0.15)
    assert "taken as silence" in caplog.text


def test_recordings_joined_end_to_end_may_differ():
    first, second = encoded(MARKED, "adts", "aac", 44100), encoded(np.c_[MARKED, MARKED], "adts", "aac", 22050)
    assert heard_between(open_audio(first + second).samples(RATE)) == pytest.approx((1, 5), abs=0.3)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_recording_of_a_joined_file_is_heard(kind):
    recording = open_audio(encoded(silence(2), *FORMATS[kind]) + encoded(MARKED, *FORMATS[kind]))
    samples = recording.samples(RATE)
    assert (recording.duration, len(samples) / RATE) == pytest.approx((5, 5), abs=0.2)
    assert heard_between(samples[int(2.5 * RATE) :]) == pytest.approx((0.5, 1.5), abs=0.15)


def test_joined_recordings_of_other_forms_have_their_true_length():
    for first, second in ((FORMATS["wav"], FORMATS["telephone"]), (FORMATS["aac"], ("adts", "aac", 22050))):
        data = encoded(MARKED, *first) + encoded(np.c_[MARKED, MARKED], *second)
        recording = open_audio(data)
        assert (recording.duration, *heard_between(recording.samples(RATE))) == pytest.approx((6, 1, 5), abs=0.3)
    with pytest.raises(MediaError, match="truncated"):
        open_audio(encoded(MARKED) + encoded(MARKED)[:50_000])


@pytest.mark.parametrize("kind", ["wav", "w64", "caf", "aiff", "au", "rf64"])
def test_sound_past_the_length_in_the_header_is_heard(kind):
    form, options = FORMATS.get(kind, FORMATS["wav"]), {"rf64": "always"} if kind == "rf64" else {}
    short, whole = encoded(MARKED[:RATE], *form, **options), encoded(MARKED, *form, **options)
    header = len(whole) - (len(whole) - len(short)) * 3 // 2
    recording = open_audio(stale := short[:header] + whole[header:])
    assert (recording.duration, *heard_between(recording.samples(RATE))) == pytest.approx((3, 1, 2), abs=0.06)
    with pytest.raises(MediaError, match="longer than the limit"):
        open_audio(stale, MediaPolicy(max_seconds=2))


def test_what_describes_a_recording_is_not_heard_as_its_sound():
    text = b"words " * 2000
    for end in (b"LIST" + struct.pack("<I", len(text)) + text, b"ID3\x03\0\0" + text, bytes(100)):
        assert len(open_audio(encoded(MARKED) + end).samples(RATE)) == len(MARKED)


@pytest.mark.parametrize("kind", ["wav", "mp3", "opus"])
def test_channels_with_the_same_sound_are_one_speaker(kind):
    def speakers(left, right):
        return open_audio(encoded(np.c_[left, right], *FORMATS[kind])).speakers(["a", "b"])

    one, other = clip("train")[:32000], clip("window")[:32000]
    assert speakers(one, one) == speakers(one, -0.8 * one) == {0: None}
    assert speakers(one, other) == speakers(np.r_[one, one], np.r_[one, other]) == {0: "a", 1: "b"}
    assert speakers(one / 10, one) == {1: "b"}


def test_channels_come_apart_and_do_not_cancel():
    six = np.zeros((len(MARKED), 6), np.float32)
    six[:, 4] = MARKED
    apart = np.concatenate(list(open_audio(encoded(six)).blocks(RATE, split_channels=True)))
    assert np.abs(apart - six).max() < 1e-3
    assert np.abs(open_audio(encoded(np.c_[MARKED, -MARKED])).samples(RATE)).max() > 0.29


def test_samples_in_memory():
    eight = tone(1, 440, 8000)
    for source, rate in [
        ((eight, 8000), None),
        ((8000, (eight * 32767).astype(np.int16)), None),
        ({"array": eight.astype(np.float64), "sampling_rate": 8000}, None),
        (np.stack([eight, eight]), 8000),
        (pcm(eight), 8000),
        (eight * 32768, 8000),
        ((eight * 32767).astype(np.int16).tolist(), 8000),
        *(((eight * 2.0**depth).astype(np.int32), 8000) for depth in (15, 23, 31)),
        (tone(1, 440), None),
        (io.BytesIO(encoded(tone(1, 440))), None),
    ]:
        assert np.abs(open_audio(source, rate=rate).samples(RATE) - tone(1, 440))[400:-400].max() < 1e-3
    for source in (np.zeros((2, 2, 2)), np.array(["a"]), (eight, 5), np.zeros(0), {}):
        with pytest.raises(MediaError, match="the given samples"):
            open_audio(source)


def test_a_long_file_is_never_whole_in_memory(tmp_path):
    (path := tmp_path / "long.wav").write_bytes(encoded(silence(400)))
    open_audio(path)
    with path.open("rb") as file:
        tracemalloc.start()
        count = sum(map(len, open_audio(file).blocks(RATE)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert count == 400 * RATE and peak < 4 << 20


def test_a_server_decodes_the_same_in_another_process():
    data = encoded(MARKED, *FORMATS["mp3"])
    assert np.array_equal(open_audio(data, MediaPolicy(isolated=True)).samples(RATE), open_audio(data).samples(RATE))


@pytest.mark.parametrize(("encoding", "codec"), [("g711_ulaw", "pcm_mulaw"), ("g711_alaw", "pcm_alaw")])
def test_telephone_bytes_match_ffmpeg(encoding, codec):
    decoder = av.CodecContext.create(codec, "r")
    decoder.sample_rate, decoder.layout = 8000, "mono"
    (frame,) = decoder.decode(av.Packet(bytes(range(256))))
    assert np.array_equal(PcmDecoder(encoding)(bytes(range(256))) * 32768, frame.to_ndarray()[0])


@pytest.mark.slow  # librosa compiles its kernels as it is imported
def test_resampling_in_blocks_matches_librosa():
    from librosa import resample

    samples = noise(20, 0.1)
    expected = resample(samples, orig_sr=44100, target_sr=RATE)
    found = open_audio((samples, 44100)).samples(RATE)
    assert len(expected) - len(found) in (0, 1) and np.abs(found - expected[: len(found)]).max() < 1e-5


@pytest.mark.parametrize("bands", [80, 128])
def test_log_mel_matches_transformers(bands):
    from transformers import WhisperFeatureExtractor

    for samples in (clip("train"), noise(30, 0.1), silence(0.01)):
        expected = WhisperFeatureExtractor(bands)(samples, sampling_rate=RATE).input_features[0]
        assert np.abs(log_mel(samples, bands).T - expected).max() < 1e-3
