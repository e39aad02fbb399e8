"""Reading an item into words with no language model."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.multimodal.samples import movie, pdf, recording, saved, tone
from tests.sdk.reading.documents import CountingReader, named, printed, read_media, scan
from treadle import Audio, Document, Embedding, Image, Media, MediaError, ModelError, Segment, ServerError, Video
from treadle.cores import open_core
from treadle.cores.reading import MediaReader, media_reader
from treadle.cores.reading.readers import LazyReader
from treadle.cores.reading.transcripts import timed_lines
from treadle.testing import Scripted
from treadle_multimodal import MediaPolicy, Picture
from treadle_multimodal.document import reading

PICTURE = saved(printed("A"))


@pytest.fixture
def counting(monkeypatch):
    return CountingReader(monkeypatch)


@pytest.fixture
def reader(counting):
    return MediaReader(None, MediaPolicy(), open_core)


def test_each_kind_of_file(reader):
    tiff = scan("A", "B", format="TIFF")
    files = b"words", pdf("One"), tiff, PICTURE, recording(tone()), movie(3)
    texts = [reader.read(Media(file)) for file in files]
    assert [text.kind for text in texts] == ["text", "pages", "pages", "picture", "audio", "video"]
    wanted = ["words", "One", "Page 1:\npage1\n\nPage 2:\npage2", "page3", None, None]
    assert [text.contents and text.contents.text for text in texts] == wanted
    assert list(texts[3].notices) == ["the reader has a doubt"] and texts[4].segments is None
    assert [reader.read(Document(tiff, pages=page)).kind for page in (1, 2)] == ["pages", "pages"]
    with pytest.raises(MediaError, match="is an embedding"):
        reader.read(Embedding(np.zeros((2, 2))))


def test_a_result_is_remembered_by_content_and_pages_within_a_scope(reader, counting):
    document = scan("A", "B")
    assert reader.read(Media(document)) == reader.read(Document(document, detail="low")) and counting.pages == 2
    assert reader.read(Document(document, pages=2)).contents.pages[0].number == 2
    before = counting.pages
    reader.read(Media(document), "another key")
    assert counting.pages == before + 2


def test_old_results_leave_when_the_budget_is_spent(counting, monkeypatch):
    monkeypatch.setattr(media_reader, "CONTENTS_BYTES", 2000)
    reader = MediaReader(None, MediaPolicy(), open_core)
    for text in "AABA":
        reader.read(Image(printed(text)))
    assert counting.pages == 3


def test_a_remembered_result_has_the_name_that_it_is_asked_for_by():
    reader = MediaReader("none", MediaPolicy(), open_core)
    first, second = (reader.read(Media(named(PICTURE, name))) for name in ("a", r"b\1.png"))
    assert second.name == second.contents.name == r"b\1.png"
    assert list(second.notices) == [first.notices[0].replace("of a is", r"of b\1.png is")] != list(first.notices)


def test_threads_share_their_work_and_read_one_page_at_a_time(reader, counting):
    counting.may_finish.clear()
    with ThreadPoolExecutor(6) as pool:
        results = [pool.submit(reader.read, Image(saved(printed(text)))) for text in "AAABBC"]
        assert counting.started.wait(20)
        assert reader.read(Media(pdf("Typed"))).contents.text == "Typed"  # it does not wait for the reader
        counting.may_finish.set()
    assert len({result.result().contents.text for result in results}) == counting.pages == 3
    assert counting.most_at_work == 1


def test_large_pictures_wait_undecoded_and_small_ones_do_not_wait_for_them(reader, counting, monkeypatch):
    large = [saved(printed(text).resize((900, 900))) for text in "ABC"]
    monkeypatch.setattr(reading, "LARGE_PIXELS", 900 * 900)
    pages_read_before, decode = [], Picture.decode
    small_is_decoded = threading.Event()

    def noting(picture):
        if picture.width == 900:
            pages_read_before.append(counting.pages - counting.at_work)
        else:
            small_is_decoded.set()
        return decode(picture)

    monkeypatch.setattr(Picture, "decode", noting)
    counting.may_finish.clear()
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(reader.read, Image(data)) for data in large]
        assert counting.started.wait(20)
        results.append(pool.submit(reader.read, Image(saved(printed("D").resize((300, 300))))))
        assert small_is_decoded.wait(20) and pages_read_before == [0]
        counting.may_finish.set()
    assert all(result.result().contents.text for result in results)
    assert len(set(pages_read_before)) == 3


def test_cancelling_stops_between_pages_and_remembers_nothing(reader, counting):
    document = Media(scan("A", "B", "C"))
    with pytest.raises(ServerError, match="cancelled"):
        reader.read(document, cancelled=lambda: counting.pages > 0)
    assert counting.pages == 1 and all(page.text for page in reader.read(document).contents.pages)


def test_a_text_layer_is_still_read_when_the_default_reader_cannot_be_had(monkeypatch):
    def unavailable():
        raise ModelError("the reader is not available")

    monkeypatch.setattr(media_reader, "open_reader", lambda name, _: LazyReader(name, unavailable))
    mixed = Media(pdf("Typed", b"0 0 50 50 re f"))
    text = MediaReader("auto", MediaPolicy(), open_core).read(mixed)
    assert "Typed" in text.contents.text and "page 2 of" in text.notices[0] and "not available" in text.notices[1]
    for name, item in (("auto", Media(scan("A"))), ("owner/chosen", mixed)):
        with pytest.raises(ModelError, match="not available"):
            MediaReader(name, MediaPolicy(), open_core).read(item)


def test_a_transcriber_is_loaded_only_for_sound_and_gives_timed_segments():
    assert (
        MediaReader("none", MediaPolicy(), open_core, pytest.fail)
        .read(Video(movie(3, sound=tone()), sound=False))
        .segments
        is None
    )
    with closing(open_core("openai/whisper-tiny")) as whisper:
        clip = Audio(Path(__file__).parents[1] / "speech/clips/train.opus", channels=["guard"], language="en")
        segments = MediaReader("none", MediaPolicy(), open_core, lambda: whisper).read(clip).segments
    assert "train" in " ".join(segment.text for segment in segments).lower()
    assert all(segment.channel == "guard" and segment.start < segment.end for segment in segments)


def test_a_transcript_has_a_timed_line_for_each_turn():
    said = [("A.", 0, 1, "agent"), ("B.", 2, 3, "agent"), ("C.", 3, 4, "caller"), ("D.", 3700, 3701, "caller")]
    assert (
        timed_lines([Segment(*each) for each in said]) == "[0:00] agent: A. B.\n[0:03] caller: C.\n[1:01:40] caller: D."
    )
    assert timed_lines([]) == "(no speech)"


def test_a_core_with_no_reader_uses_the_default(reader_folder, monkeypatch):
    monkeypatch.setenv("TREADLE_READER", str(reader_folder))
    assert read_media(Scripted([]), Image(printed("Total 42.50"))).contents.text == "Total 42.50"
    with pytest.raises(MediaError, match=r"absent\.pdf"):
        read_media(Scripted([]), Media("absent.pdf"))
