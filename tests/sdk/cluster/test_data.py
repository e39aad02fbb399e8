"""Ray Data's stages and `treadle extract --ray`, on a real Ray."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.multimodal.containers import zipped
from tests.multimodal.samples import pdf
from tests.sdk.cluster.offline import offline, until
from tests.sdk.cores.speech.recordings import close_to
from tests.sdk.server.serving import interruptible
from treadle.cli import main

pytestmark = pytest.mark.slow
pytest.importorskip("ray")

SCHEMA = {"type": "object", "properties": {"month": {"enum": list("abcdefghijkl")}, "paid": {"type": "boolean"}}}


def test_a_job_that_loses_a_worker_gives_each_row_once(tmp_path, model, whisper):
    command = [sys.executable, "-m", "tests.sdk.cluster.job", model, whisper, tmp_path / "rows.json"]
    with offline() as network:
        subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=600)
        assert network.left_behind() == {}
    assert (tmp_path / "died").exists()
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert sorted(row["n"] for row in rows["extracted"]) == list(range(256))
    for row in rows["extracted"]:
        if row["n"] == 7:
            assert row["data"] is None and "None" in row["error"]
        else:
            assert (row["note"], row["error"], list(json.loads(row["data"]))) == (f"Invoice {row['n']}", None, ["paid"])
    heard = {Path(row["path"]).name: row for row in rows["heard"]}
    assert close_to(json.loads(heard["train.opus"]["data"])["text"], "train")
    assert heard["job.py"]["data"] is None and heard["job.py"]["error"]


def test_extract_is_interrupted_resumes_loses_a_worker_and_writes_what_one_process_does(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for n in range(160):
        Path(f"in/{n:03}.txt").write_text(f"Invoice {n} " * (20 + n % 7) if n != 5 else "")
    Path("s.json").write_text(json.dumps(SCHEMA | {"required": ["month", "paid"], "additionalProperties": False}))
    job = ["extract", "in", "--schema", "s.json", "-m", model, "--deterministic", "--confidence"]
    assert main([*job, "-o", "alone.jsonl"]) == 1
    command = [sys.executable, "-m", "treadle", *job, "-o", "ray.jsonl", "--ray", "--replicas", "2"]
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}

    def written():
        return Path("ray.jsonl").read_text().count("\n") if Path("ray.jsonl").exists() else 0

    with offline() as network:
        first = interruptible(command, **piped)
        until(lambda: written() or first.poll() is not None, 300)
        os.killpg(first.pid, signal.SIGINT)
        assert (first.communicate(timeout=60), first.returncode)[1] == 130
        assert network.left_behind() == {}
        done = written()
        assert 0 < done < 160

        second = interruptible(command, **piped)
        until(lambda: written() > done or second.poll() is not None, 300)
        os.kill(min(pid for pid, line in network.processes().items() if "Map(FileWorker)" in line), signal.SIGKILL)
        out, err = second.communicate(timeout=300)
        assert (second.returncode, out) == (1, ""), err
        kept = int(re.search(r"1 failed, (\d+) already in ray.jsonl", err)[1])
        assert kept - (done - (done > 5)) in (0, 1)  # Ctrl-C may come between a row's journal entry and its line
        assert network.left_behind() == {}
    assert Path("ray.jsonl").read_text() == Path("alone.jsonl").read_text()


def test_extract_gives_each_page_of_an_archives_files_as_one_process_does(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    Path("in.zip").write_bytes(zipped({"a.pdf": pdf("Invoice 1", "Invoice 2"), "b.txt": "Invoice 3", "c": bytes(9)}))
    Path("s.json").write_text(json.dumps(SCHEMA | {"required": ["month", "paid"], "additionalProperties": False}))
    job = ["extract", "in.zip", "--schema", "s.json", "-m", model, "--deterministic", "--each", "page"]
    assert main([*job, "-o", "alone.jsonl"]) == 1
    with offline():
        command = [sys.executable, "-m", "treadle", *job, "-o", "ray.jsonl", "--ray", "--replicas", "1"]
        assert subprocess.run(command, check=False, timeout=300).returncode == 1
    lines = Path("ray.jsonl").read_text().splitlines()
    assert lines == Path("alone.jsonl").read_text().splitlines()
    assert ["data" in json.loads(line) for line in lines] == [True, True, True, False]
