"""`extract` over folders and patterns, and what it does with each kind of file."""

import os
import signal
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import pytest

from tests.multimodal.samples import movie, pdf, photo, recording, saved, tone
from treadle import Audio, Document, Video
from treadle.cli import models
from treadle.cores.default_models import EXTRACTION_MODEL, PICTURE_MODEL, SPEECH_MODEL, TEXT_MODEL, VIDEO_MODEL

A = {"shop": "A"}


@pytest.fixture
def inbox(treadle):
    for name in ("in/b.txt", "in/2024/a [1].txt", "in/2024/z.md", "in/.DS_Store", "in/Thumbs.db", "in/.git/HEAD"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    Path("in/2024/again").symlink_to("..")
    os.mkfifo("in/pipe")


@pytest.mark.parametrize(
    ("words", "files"),
    [
        (["in"], ["in/2024/a [1].txt", "in/2024/z.md", "in/b.txt"]),
        (["in/b.txt", "in/", "in/*.txt"], ["in/b.txt", "in/2024/a [1].txt", "in/2024/z.md"]),
        (["in/*/*.txt", "[ab].txt"], ["in/2024/a [1].txt", "a.txt", "b.txt"]),
        (["in/2024/a [1].txt"], ["in/2024/a [1].txt"]),
        (["?.*"], ["a.txt", "b.txt", "c.txt", "p.png"]),
    ],
)
def test_folders_and_patterns(treadle, inbox, words, files):
    ran = treadle(["extract", "--schema", "s.json", "-m", "any", *words], *[A] * len(files))
    assert (ran.status, [row["file"] for row in ran.rows]) == (0, files)


def test_a_pattern_that_matches_nothing_is_a_failure(treadle):
    ran = treadle("extract --schema s.json *.pdf")
    assert (ran.status, ran.rows) == (1, [{"file": "*.pdf", "error": "no file matches *.pdf"}])


def test_a_folder_that_holds_the_schema_and_the_output_resumes(treadle):
    job = "extract . --schema s.json -m any -o out.csv"
    assert treadle(job, *[A] * 4).status == 0
    Path("d.txt").write_text("New")
    assert "1 done, 0 failed, 4 already" in treadle(job, A).err
    assert len(Path("out.csv").read_text().splitlines()) == 6
    assert sorted(path.name for path in Path().glob("*out*")) == ["out.csv", "out.csv.resume"]


@pytest.mark.parametrize(
    ("make", "model", "hears"),
    [
        (lambda: pdf("Total 5", ""), TEXT_MODEL, False),
        (lambda: pdf("Total 5", b"0 0 9 9 re f"), PICTURE_MODEL, False),
        (lambda: saved(photo(), "PDF"), PICTURE_MODEL, False),
        (lambda: recording(tone(), "mp3", "libmp3lame"), TEXT_MODEL, True),
        (lambda: movie(10), VIDEO_MODEL, False),
        (lambda: movie(10, sound=tone()), VIDEO_MODEL, True),
    ],
)
def test_chats_defaults_go_by_the_content(treadle, make, model, hears):
    Path("misnamed.jpg").write_bytes(make())
    ran = treadle("chat Read. -a misnamed.jpg --device cpu", A)
    options = {"device": "cpu", "quantization": "int8"} | ({"transcriber": SPEECH_MODEL} if hears else {})
    assert (ran.status, ran.loads) == (0, [(model, options)])


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: pdf("Total 5", ""), [EXTRACTION_MODEL]),
        (lambda: pdf("Total 5", b"0 0 9 9 re f"), [EXTRACTION_MODEL]),
        (lambda: saved(photo()), [PICTURE_MODEL]),
        (lambda: saved(photo(), "PDF"), [PICTURE_MODEL]),
        (lambda: recording(tone(), "mp3", "libmp3lame"), [SPEECH_MODEL, EXTRACTION_MODEL]),
        (lambda: movie(10), [VIDEO_MODEL]),
        (lambda: movie(10, sound=tone()), [SPEECH_MODEL, VIDEO_MODEL]),
    ],
)
def test_extracts_defaults_go_by_the_content(treadle, monkeypatch, make, names):
    monkeypatch.setattr("treadle.cores.reading.media_reader.transcribed", lambda *_: [])
    Path("misnamed.jpg").write_bytes(make())
    ran = treadle("extract --schema s.json misnamed.jpg --device cpu", A)
    assert (ran.status, ran.data) == (0, [A])
    assert ran.loads == [(name, {"device": "cpu", "quantization": "int8"}) for name in names]


def test_a_picture_of_a_document_is_read_and_a_photo_is_looked_at(treadle, reader_folder):
    page = PIL.Image.new("RGB", (480, 200), "white")
    text = "Mill Bakery\nTwo loaves of rye bread\nThank you for coming"
    PIL.ImageDraw.Draw(page).text((20, 20), text, "black", font_size=32, spacing=20)
    page.save("page.png")
    photo().save("photo.png")
    job = ["extract", "--schema", "s.json", "--reader", str(reader_folder)]
    ran = treadle([*job, "page.png"], {"shop": "Mill Bakery"}, sees=False)
    assert [name for name, _ in ran.loads] == [EXTRACTION_MODEL] and not ran.model.requests[0].media
    (source,) = ran.rows[0]["sources"]["/shop"]
    assert (source["text"], source["page"]) == ("Mill Bakery", 1) and source["box"][3] < 0.4
    ran = treadle([*job, "photo.png"], A)
    assert [name for name, _ in ran.loads] == [PICTURE_MODEL] and len(ran.model.requests[0].media) == 1


def test_each_flag_reaches_its_kind(treadle, monkeypatch):
    monkeypatch.setattr(models, "_accepts_audio", lambda *_: True)
    for name, data in {"a.pdf": pdf("A", "B"), "a.wav": recording([tone(), tone()]), "a.mp4": movie(10)}.items():
        Path(name).write_bytes(data)
    job = "extract --schema s.json -m any -o out.jsonl a.pdf a.wav a.mp4 --channels me,you --fps 2 --media-tokens 99"
    ran = treadle(f"{job} --pages 2", A, A, A)
    document, audio, video = (request.media[0] for request in ran.model.requests)
    assert (type(document), type(audio), type(video), ran.loads) == (Document, Audio, Video, [("any", {})])
    assert (document.pages, audio.channels, video.fps, video.max_tokens) == ("2", ("me", "you"), 2, 99)
    assert video.channels == audio.channels
    assert treadle(f"{job} --pages 1").refused("different --pages")


@pytest.mark.parametrize("flag", ["--pages 0", "--fps nan", "--channels a,", "--language klingon"])
def test_a_bad_flag_stops_the_command(treadle, flag):
    assert treadle(f"extract --schema s.json a.txt {flag}").refused(flag.split()[0][2:])


def crash(content, policy):
    assert policy.isolated
    signal.raise_signal(signal.SIGKILL)


def test_a_file_that_crashes_its_decoder_fails_alone(treadle, monkeypatch):
    monkeypatch.setattr("treadle_multimodal.image.picture._read_sizes", crash)
    ran = treadle("extract --schema s.json -m any p.png a.txt", A)
    assert (ran.status, ran.rows[0]["error"], ran.rows[1]["data"]) == (1, "p.png crashed its decoder", A)
