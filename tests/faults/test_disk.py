"""A disk that fills at any point is a clear error or a notice, and once there is room nothing has been lost."""

import logging
import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import torch

from tests.engine.weights.gguf.test_gguf import SIZES, write
from tests.engine.weights.test_loading import logits
from tests.sdk.cli.conftest import treadle  # noqa: F401
from tests.sdk.server.api.test_batches import finish, results, row, start, until
from tests.sdk.server.serving import Steered, eventually, serving
from tests.tiny import tiny_checkpoint
from treadle import LLM, ServerError, TreadleError
from treadle.cli import main, models
from treadle.cli.commands import transcribe
from treadle.server.api.batches import worker
from treadle.server.store import files
from treadle.testing import Scripted
from treadle_engine.weights.gguf import header

FULL = "File too large"


@contextmanager
def room_for(size):
    """No file may grow past this. Python ignores the signal, so a write is cut short and fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_weight_cache(tmp_path, cache, caplog):
    tiny_checkpoint(tmp_path / "model")
    expected, whole = logits(tmp_path / "model", quantization="int8"), contents(cache)
    shutil.rmtree(cache)
    with room_for(max(map(len, whole.values())) - 1):
        assert torch.equal(logits(tmp_path / "model", quantization="int8"), expected)
    assert caplog.text.count(FULL) == 1 and contents(cache).items() < whole.items()
    assert torch.equal(logits(tmp_path / "model", quantization="int8"), expected) and contents(cache) == whole


def test_the_gguf_cache(tmp_path, cache):
    file = write(tmp_path / "model.gguf", tiny_checkpoint(tmp_path, **SIZES), "llama", lambda name: "Q8_0")
    expected, whole = logits(file), contents(cache)
    shutil.rmtree(cache)
    with room_for(100), pytest.raises(TreadleError, match=f"{FULL}.*TREADLE_CACHE"):
        logits(file)
    assert not contents(cache / f"gguf-v{header.FORMAT_VERSION}")
    assert torch.equal(logits(file), expected) and contents(cache) == whole


def test_the_checkpoint_of_a_map(tmp_path):
    def run(path, answers):
        return LLM(Scripted(answers)).map(list("abcd"), checkpoint=path, concurrency=1)

    list(run(tmp_path / "whole", list("ABCD")))
    whole = (tmp_path / "whole").read_bytes()
    for size in range(0, len(whole) - 1, 41):
        path, got = tmp_path / str(size), []
        with room_for(size), pytest.raises(TreadleError, match=f"{size}.*{FULL}"):
            for reply in run(path, list("ABCD")):
                got.append(reply.text)
        stored = len(got) + (whole[size - 1 : size + 1] == b"}\n")  # a record that lacks only its newline is sound
        assert [reply.text for reply in run(path, list("ABCD")[stored:])] == list("ABCD")


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_extract(treadle, output):  # noqa: F811
    job, answer = f"extract --schema s.json -m any -o {output} a.txt b.txt c.txt", {"shop": "é" * 200}
    inputs = contents(Path())
    treadle(job, *[answer] * 3)
    whole = contents(Path())
    for size in range(0, max(len(whole[path]) for path in whole.keys() - inputs.keys()), 401):
        for path in contents(Path()).keys() - inputs.keys():
            path.unlink()
        with room_for(size):
            full = treadle(job, *[answer] * 3)
        assert (full.status, full.err.count("\n")) == (2, 1) and FULL in full.err
        journal = Path(f"{output}.resume")
        done = max(journal.read_bytes().count(b"\n") - 1, 0) if journal.exists() else 0
        assert treadle(job, *[answer] * (3 - done)).status == 0
        assert contents(Path()) == whole


def test_results_outlive_a_run_that_has_no_room_at_all(treadle):  # noqa: F811
    job = "extract --schema s.json -m any -o out.jsonl a.txt"
    treadle(job, {"shop": "A"})
    before = contents(Path())
    with room_for(0):
        assert treadle(f"{job} b.txt", {"shop": "B"}).status == 2
    assert contents(Path()) == before


def test_transcribe_keeps_an_earlier_transcript(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(transcribe, "_results", lambda *_: iter([ServerError("a step failed")]))
    monkeypatch.setattr(models, "load", lambda *_: Scripted([]))
    (output := tmp_path / "a.json").write_text("Earlier.")
    with room_for(4):
        assert main(["transcribe", "a.wav", "-o", str(output)]) == 2
    assert FULL in capsys.readouterr().err and contents(tmp_path) == {Path("a.json"): b"Earlier."}
    assert main(["transcribe", "a.wav", "-o", str(output)]) == 1 and "a step failed" in output.read_text()


def test_an_upload_that_fills_the_disk_gives_its_room_back(tmp_path, monkeypatch):
    room = iter([files.KEPT_FREE] * 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(room, files.KEPT_FREE - 1)))
    with serving([], data_folder=tmp_path) as server, pytest.raises(openai.InternalServerError, match="No space"):
        server.client.files.create(file=("a", bytes(3 * files.CHUNK)), purpose="user_data")
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as db:
        assert db.execute("SELECT count(*) FROM chunks").fetchone() == (0,)


def test_the_servers_store(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("treadle"), "handlers", [])  # the command's would write to a file
    monkeypatch.setattr(worker, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(worker, "PAUSE_AFTER_FAILURE", 0.02)
    with serving(core := Steered(), {"other": Scripted(["Kept.", "Not kept.", "Kept too."])}) as server:
        responses, uploads = server.client.responses, server.client.files
        kept, batch = responses.create(model="other", input="One."), start(server, [row(1), row(2)])
        jobs = [core.next_job(), core.next_job()]
        with room_for(0):
            with pytest.raises(openai.InternalServerError, match="store"):
                responses.create(model="other", input="Two.", previous_response_id=kept.id)
            with pytest.raises(openai.InternalServerError, match="store"):
                uploads.create(file=("a", b"some bytes"), purpose="user_data")
            finish(jobs[0])
            eventually(lambda: "batches are held up" in caplog.text)
            assert responses.retrieve(kept.id).output_text == "Kept."
        finish(jobs[1])
        finish(core.next_job())  # the one whose result could not be kept
        assert [result["custom_id"] for result in results(server, until(server, batch).output_file_id)] == ["1", "2"]
        assert responses.create(model="other", input="Two.", previous_response_id=kept.id).output_text == "Kept too."
        assert [file.id for file in uploads.list(purpose="user_data")] == []
