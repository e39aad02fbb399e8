"""Files and batches through the real `openai` client."""

import io
import json
import random
import sqlite3
import time
from contextlib import closing

import openai
import pytest
from openai.types import Batch, FileObject

from tests.sdk.server.serving import PATIENCE, Replay, Steered, serving
from treadle.cores import End, Update
from treadle.server.api import batches
from treadle.server.api.batches import rows, worker
from treadle.server.settings import ServerSettings
from treadle.server.store import files
from treadle.testing import Scripted
from treadle_types.errors import OverloadedError
from treadle_types.events import TextEvent

CHAT = "/v1/chat/completions"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(worker, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(rows, "OVERLOAD_PAUSE", 0.01)


def row(name, url=CHAT, **body):
    asked = {"messages": [{"role": "user", "content": str(name)}]} if url == CHAT else {}
    return json.dumps({"custom_id": str(name), "method": "POST", "url": url, "body": {"model": "m", **asked, **body}})


def start(server, lines, endpoint=CHAT):
    data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    file = server.client.files.create(file=("in.jsonl", data), purpose="batch")
    return server.client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


def until(server, batch, reached=lambda batch: batch.status in ("completed", "cancelled", "failed")):
    deadline = time.monotonic() + 3 * PATIENCE
    while not reached(batch := server.client.batches.retrieve(batch.id)):
        assert time.monotonic() < deadline, batch
        time.sleep(0.01)
    return batch


def results(server, file_id):
    return [json.loads(line) for line in server.client.files.content(file_id).text.splitlines()]


def finish(job, text="ok"):
    job.put(Update(0, [TextEvent(text)], [1], end=End("stop", 1)), last=True)


def test_files_are_kept_listed_and_deleted(tmp_path):
    contents = [random.Random(0).randbytes(size) for size in (0, 1, files.CHUNK, 2 * files.CHUNK + 5)]
    with serving([], data_folder=tmp_path) as server:
        made = [server.client.files.create(file=("Zoë.bin", data), purpose="user_data") for data in contents]
    with serving([], data_folder=tmp_path) as server:
        store = server.client.files
        described = FileObject.model_validate_json(store.with_raw_response.retrieve(made[1].id).text, strict=True)
        assert (described.filename, described.bytes) == ("Zoë.bin", 1)
        assert [store.content(file.id).content for file in made] == contents
        assert [file.id for file in store.list(limit=3, order="asc")] == [file.id for file in made]
        assert not list(store.list(purpose="batch"))
        assert [store.delete(file.id).id for file in store.list(limit=1)] == [file.id for file in reversed(made)]
        with pytest.raises(openai.NotFoundError):
            store.content(made[1].id)
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as db:
        assert db.execute("SELECT count(*) FROM chunks").fetchone() == (0,)


def test_a_file_expires(monkeypatch):
    with serving([]) as server:
        file = server.client.files.create(
            file=b"a", purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600}
        )
        assert server.client.files.retrieve(file.id).expires_at == file.created_at + 3600
        monkeypatch.setattr(time, "time", lambda: file.expires_at)
        assert not list(server.client.files.list())


def test_bad_rows_fail_alone_and_results_keep_their_order():
    lines = [row(n) for n in range(70)]
    lines[3:3] = [row("hot", temperature=-1), "", row("lost", model="absent"), row("live", stream=True)]
    with serving(Replay(Update(0, [TextEvent("ok")], [1, 2], end=End("stop", 5, 3)))) as server:
        batch = until(server, start(server, ["\ufeff" + lines[0], *(line + "\r" for line in lines[1:])]))
        Batch.model_validate_json(server.http.get(f"/v1/batches/{batch.id}").text, strict=True)
        good, bad = results(server, batch.output_file_id), results(server, batch.error_file_id)
        assert [listed.id for listed in server.client.batches.list()] == [batch.id]
    assert (batch.status, batch.request_counts.to_dict()) == ("completed", {"total": 73, "completed": 70, "failed": 3})
    assert (batch.usage.input_tokens, batch.usage.output_tokens, batch.usage.input_tokens_details.cached_tokens) == (
        350,
        140,
        210,
    )
    assert [line["custom_id"] for line in good] == list(map(str, range(70)))
    assert {(line["error"], line["response"]["body"]["choices"][0]["message"]["content"]) for line in good} == {
        (None, "ok")
    }
    assert [(line["custom_id"], line["error"]["code"]) for line in bad] == [
        ("hot", "invalid_request_error"),
        ("lost", "model_not_found"),
        ("live", "unsupported_parameter"),
    ]


@pytest.mark.parametrize(("url", "body"), [("/v1/responses", {"input": "Hi"}), ("/v1/completions", {"prompt": "Hi"})])
def test_other_endpoints_and_an_overload_is_waited_out(url, body):
    with serving([OverloadedError("busy"), "Hello"]) as server:
        batch = until(server, start(server, [row("a", url, **body)], url))
        (line,) = results(server, batch.output_file_id)
    assert "Hello" in json.dumps(line["response"]["body"])
    assert (batch.error_file_id, batch.usage.total_tokens) == (None, 2)
    assert server.core.requests[0].priority > 0


def test_a_malformed_file_fails_with_its_lines(monkeypatch):
    monkeypatch.setattr(batches, "MAX_ROWS", 6)
    lines = [row("a"), "{broken", row("a"), row("b", "/v1/completions"), '{"body": {}}', "[]"]
    with serving([]) as server:
        malformed, long, empty = (start(server, each) for each in (lines, [*lines, row("c")], []))
    assert (malformed.status, server.core.requests) == ("failed", [])
    assert [(error.line, error.code) for error in malformed.errors.data] == [
        (2, "invalid_json_line"),
        (3, "duplicate_custom_id"),
        (4, "url_mismatch"),
        (5, "missing_required_parameter"),
        (6, "invalid_json_line"),
    ]
    assert [batch.errors.data[0].code for batch in (long, empty)] == ["too_many_tasks", "empty_file"]


def test_cancelling_keeps_what_is_done_and_stops_the_rest():
    with serving(Steered()) as server:
        batch = start(server, [row(n) for n in range(3)])
        done, *others = (server.core.next_job() for _ in range(3))
        finish(done)
        until(server, batch, lambda batch: batch.request_counts.completed)
        assert server.client.batches.cancel(batch.id).status == "cancelling"
        batch = until(server, batch)
        assert (batch.status, len(results(server, batch.output_file_id))) == ("cancelled", 1)
        assert [line["error"]["code"] for line in results(server, batch.error_file_id)] == ["batch_cancelled"] * 2
        assert all(job.cancelled for job in others)


def test_a_restart_goes_on_even_without_the_input_file(tmp_path):
    with serving(Steered(), data_folder=tmp_path) as server:
        batch = start(server, [row(n) for n in range(40)])
        for _ in range(5):
            finish(server.core.next_job(), "before")
        until(server, batch, lambda batch: batch.request_counts.completed == 5)
        server.client.files.delete(batch.input_file_id)
    with serving(["after"] * 35, data_folder=tmp_path) as server:
        lines = results(server, until(server, batch).output_file_id)
    texts = [line["response"]["body"]["choices"][0]["message"]["content"] for line in lines]
    assert ([line["custom_id"] for line in lines], texts.count("before")) == (list(map(str, range(40))), 5)


def test_servers_that_share_a_store_take_only_free_rows_of_their_own_models(tmp_path):
    lines = [row(n, model="ours") for n in range(worker.ROWS_AT_ONCE + 8)]
    slow, quick = Steered(), Scripted(["ok"] * 8)
    with serving([], {"ours": slow}, data_folder=tmp_path) as first, serving([], data_folder=tmp_path) as stranger:
        batch = start(first, lines)
        held = [slow.next_job() for _ in range(worker.ROWS_AT_ONCE)]
        with serving([], {"ours": quick}, data_folder=tmp_path):
            until(stranger, batch, lambda batch: batch.request_counts.completed == 8)
            for job in held:
                finish(job)
            batch = until(stranger, batch)
        assert (len(results(stranger, batch.output_file_id)), batch.request_counts.failed) == (len(lines), 0)
        assert len(list(stranger.client.files.list(purpose="batch_output"))) == 1
    assert (len(quick.requests), slow.jobs.qsize()) == (8, 0)


def test_a_key_sees_only_its_own():
    with serving(["ok"], api_key=["unused", "other"]) as server:
        batch, theirs = until(server, start(server, [row("a")])), server.client.with_options(api_key="other")
        assert not [*theirs.files.list(), *theirs.batches.list()]
        part = {"type": "file", "file": {"file_id": batch.input_file_id}}
        for absent in (
            lambda: theirs.batches.retrieve(batch.id),
            lambda: theirs.batches.cancel(batch.id),
            lambda: theirs.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"),
            lambda: theirs.files.content(batch.output_file_id),
            lambda: theirs.files.delete(batch.input_file_id),
            lambda: theirs.chat.completions.create(model="m", messages=[{"role": "user", "content": [part]}]),
        ):
            with pytest.raises(openai.NotFoundError):
                absent()
    assert server.core.requests[0].cache_scope


def test_a_store_of_another_version_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    before = (tmp_path / "store.sqlite").read_bytes()
    with serving(["ok"], data_folder=tmp_path) as server:
        with pytest.raises(openai.InternalServerError, match="version 99"):
            server.client.files.list()
        assert server.create().choices[0].message.content == "ok"
    assert (tmp_path / "store.sqlite").read_bytes() == before


def test_a_model_that_is_no_name_is_not_kept_and_fails_alone():
    lines = [row("odd", model=[[]] * 9), row("good")]
    assert [line.model for line in rows.scan(io.BytesIO("\n".join(lines).encode()), ServerSettings())] == ["", "m"]
    with serving(["ok"]) as server:
        counts = until(server, start(server, lines)).request_counts
        assert (counts.completed, counts.failed) == (1, 1)


def test_anthropics_files_are_refused():
    with serving([]) as server:
        response = server.http.get("/v1/files", headers={"anthropic-version": "2023-06-01"})
        assert response.status_code == 404 and "Anthropic's files" in response.json()["error"]["message"]


@pytest.mark.parametrize(("form", "encoding"), [("{}\r\r{}\r", "utf-8-sig"), ("[\r\n{},\r\n{}]", "utf-16")])
def test_a_file_as_people_save_it(form, encoding):
    saved = form.format(row("a", max_tokens=5.0), row("b").replace('"b"', '"é"')).encode(encoding)
    with serving(["ok"] * 2) as server:
        batch = until(server, start(server, saved))
        assert [line["custom_id"] for line in results(server, batch.output_file_id)] == ["a", "é"]


@pytest.mark.parametrize(
    "repeated",
    [("file", ("b.txt", b"second")), ("purpose", (None, "vision")), ("expires_after[seconds]", (None, "7200"))],
)
def test_an_upload_that_gives_a_field_twice_is_refused(repeated):
    form = [("file", ("a.txt", b"first")), ("purpose", (None, "batch")), ("expires_after[seconds]", (None, "3600"))]
    with serving([]) as server:
        response = server.http.post("/v1/files", files=[*form, repeated])
        assert response.status_code == 400 and response.json()["error"]["message"] == f"{repeated[0]} is given twice"
        assert not list(server.client.files.list())
