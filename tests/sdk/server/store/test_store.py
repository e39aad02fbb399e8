"""The store's files are private to their owner, and keep nothing that was deleted."""

import asyncio
import json
import os
import random
import re
import shutil
import sqlite3
import stat
from contextlib import closing

import pytest

from tests.sdk.server.serving import eventually, serving
from treadle.cli.output.batch import BatchOutput
from treadle.server.store import responses
from treadle.server.store.database import Database


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def on_disk(folder):
    # The -shm file has no rows, and closing it here would drop this process's locks on it.
    return b"".join(file.read_bytes() for file in folder.glob("store.sqlite*") if not file.name.endswith("-shm"))


def modes(folder):
    return {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.glob("store.*")}


PRIVATE = dict.fromkeys(["store.lock", "store.sqlite", "store.sqlite-shm", "store.sqlite-wal"], 0o600)


def test_a_store_in_a_folder_that_others_can_read_is_private(tmp_path):
    tmp_path.chmod(0o755)
    with serving(["Yes."], data_folder=tmp_path) as server:
        server.client.responses.create(model="m", input="Hello")
        assert modes(tmp_path) == PRIVATE


def test_the_output_of_the_batch_command_is_private(tmp_path):
    with closing(BatchOutput(tmp_path / "out.jsonl", [], overwrite=False)) as results:
        results.begin()
    assert stat.S_IMODE((tmp_path / "out.jsonl").stat().st_mode) == 0o600


@pytest.mark.parametrize("repeats", [1, 5000])
def test_what_is_deleted_is_gone_from_the_disk(tmp_path, repeats):
    with serving(["Kept.", "The secret answer."], data_folder=tmp_path) as server:
        client = server.client
        kept = client.responses.create(model="m", input="Hello")
        response = client.responses.create(model="m", input="The secret question. " * repeats)
        file = client.files.create(file=("secret-name", b"The secret file. " * repeats), purpose="user_data")
        assert b"secret question" in on_disk(tmp_path)
        client.responses.delete(response.id)
        assert not re.search(b"secret (question|answer)", on_disk(tmp_path))
        client.files.delete(file.id)
        assert b"secret" not in on_disk(tmp_path)
        assert client.responses.retrieve(kept.id).output_text == "Kept."


def test_the_log_is_emptied_once_another_reader_lets_go(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.server.store.erasure.LOG_WAIT_MS", 1)
    with serving(["The secret answer."], data_folder=tmp_path) as server:
        response = server.client.responses.create(model="m", input="Hello")
        with closing(sqlite3.connect(tmp_path / "store.sqlite", isolation_level=None)) as reader:
            reader.execute("BEGIN")
            assert reader.execute("SELECT count(*) FROM responses").fetchone() == (1,)
            server.client.responses.delete(response.id)
        eventually(lambda: b"secret" not in on_disk(tmp_path))


def test_copies_left_by_rows_that_moved_between_pages_go_too(tmp_path, monkeypatch):
    def save_and_delete(db):
        chance, kept = random.Random(0), set()
        for number in range(6000):
            if kept and chance.random() < 0.45:
                kept.remove(deleted := chance.choice(sorted(kept)))
                responses.delete(db, "", str(deleted))
            else:
                text = f"<{number}>" * chance.choice([1, 3, 10, 30, 60, 150])
                responses.save(db, "", {"id": str(number), "output": [{"id": "item", "text": text}]}, [])
                kept.add(number)
        return kept

    database = Database(tmp_path)
    asyncio.run(database.write(responses.sweep))
    kept = asyncio.run(database.write(save_and_delete))
    monkeypatch.setattr("treadle.server.store.erasure.VACUUM_BYTES_A_SECOND", 1e15)
    asyncio.run(database.write(responses.sweep))
    assert set(map(int, re.findall(rb"<(\d+)>", on_disk(tmp_path)))) == kept


def test_a_store_of_version_1_opens_whole_and_becomes_private(shared, tmp_path):
    stored = shared / "stored/01e9f75"
    expected = json.loads((stored / "expected.json").read_text())
    folder = shutil.copytree(stored / "server", tmp_path / "server", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    with closing(sqlite3.connect(folder / "store.sqlite", isolation_level=None)) as old:
        old.execute("PRAGMA secure_delete = OFF")
        old.execute("UPDATE responses SET expires_at = 1 << 40")
        old.execute("INSERT INTO items VALUES (NULL, 'deleted', '', 'An old secret.')")
        old.execute("DELETE FROM items WHERE id = 'deleted'")
        (content,) = old.execute("SELECT data FROM chunks").fetchone()
        with serving(["More."], data_folder=folder) as server:
            assert server.client.responses.retrieve(expected["response"]).output_text == expected["response_text"]
            assert server.client.files.content(expected["file"]).content == content
            server.client.responses.create(model="m", input="Go on.", previous_response_id=expected["response"])
            assert server.core.requests[0].turns[1].parts == (expected["response_text"],)
            assert modes(folder) == PRIVATE and b"old secret" not in on_disk(folder)
