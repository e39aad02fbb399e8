"""A text model takes pictures of pages through the reader, in this process and on a server."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict

import pytest

from tests.multimodal.containers import message, zipped
from tests.multimodal.samples import pdf, photo, saved
from tests.sdk.reading.documents import CountingReader, named, printed, read_media, scan
from tests.sdk.server.serving import PATIENCE, eventually, serving
from tests.tiny import tiny_checkpoint
from treadle import LLM, Document, Image, Media, MediaError, ModelError, OverloadedError, ServerError
from treadle.cores import open_core
from treadle.cores.chat.local import SCAN_THREADS
from treadle.cores.reading.media_text import ReadRequest
from treadle.cores.remote.wire import JOB_ROUTE, READ_ROUTE
from treadle.intake import chat_request
from treadle.reading.jobs import submit_read
from treadle.server.registry.catalog import catalog
from treadle.server.settings import ServerSettings
from treadle.types.media import as_part
from treadle_multimodal import MediaPolicy

PICTURE = saved(printed("Total 42.50"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_checkpoint(folder := tmp_path_factory.mktemp("model"), tokenizer=True, num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def core(model, reader_folder):
    with closing(open_core(model, reader=reader_folder, media_policy=MediaPolicy(max_pages=3))) as core:
        yield core


@pytest.fixture(scope="module")
def server(core):
    with serving(core, api_key=["one", "two"]) as server:
        yield server


@pytest.fixture
def counting(monkeypatch):
    return CountingReader(monkeypatch)


def prompt(core, *parts):
    return core.tokenizer.decode(core.prompt_tokens(chat_request(list(parts))))


def test_a_picture_becomes_its_text_with_a_notice(core):
    assert not core.info.sees and "Total 42.50\nHow much?" in prompt(core, Image(PICTURE), "How much?")
    (notice,) = LLM(core).chat([Image(named(PICTURE, "a.png"))], max_tokens=1).notices
    assert notice == f"a.png is a picture, and {core.info.model} gets only the text"
    assert LLM(core).chat([Media(pdf("Typed"))], max_tokens=1).notices == []


def test_a_scanned_page_among_typed_ones_is_read(core, shared):
    document = Media(shared / "documents/awkward/cover-and-scan.pdf")
    assert "999.00" in prompt(core, document).partition("Page 2:")[2]
    assert "has pictures on page 2" in LLM(core).chat([document], max_tokens=1).notices[-1]


def test_a_file_with_no_text_fails_alone(core):
    inputs = [Image(photo()), Media(pdf("")), Image(PICTURE)]
    no_words, blank, reply = LLM(core).map(inputs, max_tokens=1)
    assert isinstance(no_words, MediaError) and "is a picture in which no text was found" in str(no_words)
    assert isinstance(blank, MediaError) and "no text was found in" in str(blank)
    assert reply.usage.completion_tokens == 1


def test_with_no_reader_pictures_are_refused_and_unread_pages_are_told(model):
    with LLM(model, reader="none") as llm:
        with pytest.raises(MediaError, match=r"is a picture, and .* takes only text"):
            llm.chat([Image(PICTURE)])
        with pytest.raises(MediaError, match="has no text layer"):
            llm.chat([Media(scan("Total"))])
        (notice,) = llm.chat([Media(pdf("Typed", b"0 0 50 50 re f"))], max_tokens=1).notices
    assert "has no text on page 2" in notice


def test_an_item_is_read_once_for_all_calls_and_turns(model, counting):
    with closing(open_core(model)) as core:
        assert read_media(core, Image(PICTURE, id="a")).contents.text == "page1"
        reply = LLM(core).chat([Image(None, id="a"), Image(PICTURE)], max_tokens=1)
        again = LLM(core).chat([*reply.messages, {"role": "user", "content": "Sure?"}], max_tokens=1)
    assert counting.pages == 1 and "the reader has a doubt" in again.notices


def test_scans_hold_up_no_other_request_and_count_as_waiting(model, counting):
    counting.may_finish.clear()
    with closing(open_core(model, max_waiting=SCAN_THREADS + 1, max_sequences=1)) as core:
        jobs = [submit_read(core, ReadRequest(Image(printed(str(number))))) for number in range(SCAN_THREADS + 1)]
        assert counting.started.wait(PATIENCE)
        assert LLM(core).chat([Media(pdf("Typed"))], max_tokens=1).usage.completion_tokens == 1
        eventually(lambda: len(core._in_flight) == len(jobs))
        jobs.append(submit_read(core, ReadRequest(Image(PICTURE))))
        with pytest.raises(OverloadedError):
            read_media(core, Image(PICTURE))
        for job in jobs:
            job.cancel()
        counting.may_finish.set()
        eventually(lambda: not core._in_flight)
    assert counting.pages == 1


def test_only_a_chosen_reader_changes_the_identity(model, reader_folder, monkeypatch):
    def identity(**options):
        with closing(open_core(model, **options)) as opened:
            return opened.identity

    monkeypatch.delenv("TREADLE_READER", raising=False)
    default = identity()
    assert len({default, identity(reader="none"), identity(reader=str(reader_folder))}) == 3 and "reader" not in default
    monkeypatch.setenv("TREADLE_READER", str(reader_folder))
    assert identity(reader="auto") == identity(reader=str(reader_folder)) == default


def test_a_checkpoint_of_the_first_release_is_replayed(shared, tmp_path):
    shutil.copyfile(stored := shared / "stored/01e9f75/map.ckpt", path := tmp_path / "map.ckpt")
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", quantization="int8") as llm:
        replies = llm.map(["Invent a name.", "Invent a town."], temperature=1.5, max_tokens=10, checkpoint=path)
        assert all(reply.text for reply in replies)
    assert path.read_bytes() == stored.read_bytes()


def test_a_reader_is_for_chat_models_alone(model, monkeypatch):
    whisper = "openai/whisper-tiny"
    with pytest.raises(ModelError, match="reader is for chat models"):
        LLM(whisper, reader="none")
    listings = catalog([str(model), whisper], {"reader": "none"}, ServerSettings())
    assert [listing.options for listing in listings.values()] == [{"reader": "none"}, {}]
    monkeypatch.setenv("TREADLE_READER", "none")
    LLM(whisper, reader="none").close()  # as `treadle serve` passes the variable on


def test_the_server_reads_as_this_process_does(server, core, reader_folder):
    with closing(open_core("m", base_url=server.url, api_key="one", reader=reader_folder)) as remote:
        for data in (PICTURE, pdf("One", "Two"), b"words"):
            here, there = (asdict(read_media(each, Media(named(data, "a")))) for each in (core, remote))
            assert json.dumps(there) == json.dumps(here)
        assert "gets only the text" in LLM(remote).chat([Image(PICTURE)], max_tokens=1).notices[0]
        with pytest.raises(MediaError, match="limit of 3 pages"):
            read_media(remote, Media(pdf(*"ABCD")))
    with pytest.raises(ModelError, match="reader='none' was asked for"):
        LLM("m", base_url=server.url, api_key="one", reader="none")


def test_a_mail_and_its_attachments_reach_a_text_model_here_and_on_a_server(server, core):
    mail = message(files=[("a.zip", zipped({"b.pdf": pdf("B-1"), "c.png": PICTURE}))]).as_bytes()
    shown = prompt(core, Media(mail))
    assert "Attachment a.zip/b.pdf, page 1:\nB-1\n\nAttachment a.zip/c.png, page 1:\nTotal 42.50" in shown
    with closing(open_core("m", base_url=server.url, api_key="one")) as remote:
        assert read_media(remote, Media(mail)).contents.text in shown
        assert "gets only the text" in LLM(remote).chat([Media(mail)], max_tokens=1).notices[0]
        (page,) = read_media(remote, Document(mail, attachment="a.zip/b.pdf")).contents.pages
        assert (page.attachment, page.text) == ("a.zip/b.pdf", "B-1")
        assert read_media(remote, Document(b"Gr\x9a\xa7e", encoding="mac_roman")).contents.text == "Größe"
        with pytest.raises(MediaError, match="limit of 3 pages and pictures in all"):
            read_media(remote, Media(zipped({"a.pdf": pdf("A", "B"), "b.pdf": pdf("C", "D")})))
    part = as_part(Document(mail, attachment="a.zip/c.pdf"))
    body = {"model": "m", "messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
    answer = server.http.post("/v1/chat/completions", json=body, headers={"X-Api-Key": "one"})
    assert answer.status_code == 400 and "a.zip has no attachment 'c.pdf'" in answer.text


def test_the_route_takes_a_key_and_bytes_alone(server, tmp_path):
    def post(route, request, key="one"):
        return server.http.post(route, json={"model": "m", "request": request}, headers={"X-Api-Key": key})

    (path := tmp_path / "private.txt").write_text("secret")
    by_path = {"$": "ReadRequest", "item": {"$": "Media", "source": str(path)}}
    assert [post(READ_ROUTE, by_path, key).status_code for key in ("wrong", "one")] == [401, 400]
    assert READ_ROUTE in post(JOB_ROUTE, {"$": "ReadRequest", "item": {"$": "Media", "source": None, "id": "a"}}).text
    with (
        closing(open_core("m", base_url=server.url, api_key="one")) as owner,
        closing(open_core("m", base_url=server.url, api_key="two")) as other,
    ):
        read_media(owner, Media(b"words", id="mine"))
        assert read_media(owner, Media(None, id="mine")).contents.text == "words"
        with pytest.raises(MediaError, match="no media with the id"):
            read_media(other, Media(None, id="mine"))


def test_a_client_that_leaves_stops_the_servers_reading(model, counting):
    counting.may_finish.clear()
    with (
        closing(open_core(model)) as core,
        serving(core) as server,
        closing(open_core("m", base_url=server.url)) as remote,
        ThreadPoolExecutor(1) as pool,
    ):
        reading = pool.submit(read_media, remote, Media(scan("A", "B")), cancelled=counting.started.is_set)
        with pytest.raises(ServerError, match="cancelled"):
            reading.result(PATIENCE)
        eventually(lambda: not core._in_flight)
        counting.may_finish.set()
    assert counting.pages == 1


def test_a_password_opens_a_pdf_everywhere_and_is_kept_only_in_messages(server, core, shared, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    locked = shared / "documents/awkward/locked.pdf"
    document = Document(locked, password="paper")
    with closing(open_core("m", base_url=server.url, api_key="one")) as remote:
        for number, each in enumerate((core, remote)):
            assert read_media(each, document).contents.text in prompt(core, document)
            (reply,) = LLM(each).map([document], max_tokens=1, checkpoint=tmp_path / str(number))
            assert b"paper" not in (tmp_path / str(number)).read_bytes()
            for password in (None, "wrong"):  # though the text is remembered by now
                with pytest.raises(MediaError, match="password"):
                    read_media(each, Document(locked, password=password))
    messages = [*reply.messages, {"role": "user", "content": "Sure?"}]
    body = {"model": "m", "messages": messages, "max_tokens": 1}
    assert server.http.post("/v1/chat/completions", json=body, headers={"X-Api-Key": "one"}).status_code == 200
    assert "paper" not in caplog.text + repr(reply) + repr(chat_request([document]))
