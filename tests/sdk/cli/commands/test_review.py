import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from treadle.cli.output.results import ExtractOutput

RIGHT = {"shop": "007", "items": [{"name": "Tea", "price": 2.5}]}


@contextmanager
def reviewing(*words, **variables):
    """The command in a process of its own, and a client for the address that it prints."""
    command = [sys.executable, "-m", "treadle", "review", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().strip(), trust_env=False, timeout=60) as http:
                yield process, http
        finally:
            process.kill()


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.xlsx"])
def test_a_correction_survives_a_kill_and_reaches_the_results(treadle, output):
    treadle(f"extract --schema s.json -m any a.txt b.txt -o {output}", {"shop": "A"}, {"shop": "B"})
    with reviewing(output, "--no-browser") as (process, http):
        assert http.base_url.host == "127.0.0.1" and "Treadle review" in http.get("").text
        assert http.get("records/1/pages").json()[0]["text"] == "Receipt B"
        assert http.put("records/1", json={"shop": 7}).status_code == 422
        assert http.put("records/1", json=RIGHT).status_code == 200
        if (maps := Path(f"/proc/{process.pid}/maps")).exists():
            assert "libtorch" not in maps.read_text()
    labels = Path("out.labels.jsonl")
    assert json.loads(labels.read_text()) == {"file": "b.txt", "data": RIGHT} and labels.stat().st_mode & 0o77 == 0
    assert [record["data"] for record in ExtractOutput(Path(output)).records] == [{"shop": "A"}, RIGHT]


def test_the_browser_is_opened_through_a_private_file(treadle, tmp_path):
    Path("out.jsonl").write_text('{"file": "a.txt", "data": {"shop": "A"}}\n')
    Path("labels").mkdir()
    os.mkfifo("opened")
    browser = f"sh -c 'echo \"$0\" > {tmp_path}/opened' %s"
    with reviewing("out.jsonl", "--labels", "labels/mine.jsonl", BROWSER=browser) as (process, http):
        opened = Path(Path("opened").read_text().strip().removeprefix("file://"))
        assert str(http.base_url) in opened.read_text() and opened.stat().st_mode & 0o77 == 0
        http.put("records/0", json=RIGHT)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0 and not opened.exists()
    assert json.loads(Path("labels/mine.jsonl").read_text())["file"] == "../a.txt"


def test_what_would_fail_later_is_refused_at_the_start(treadle):
    Path("out.jsonl").write_text('{"file": "a.txt", "data": {"shop": "A"}}\n')
    Path("empty.jsonl").touch()
    Path("bad.jsonl").write_text("{")
    assert treadle("review absent.jsonl").refused("absent.jsonl")
    assert treadle("review empty.jsonl").refused("has no records")
    assert treadle("review out.jsonl --labels out.jsonl").refused("another file")
    assert treadle("review out.jsonl --labels l.csv").refused(".jsonl")
    assert treadle("review out.jsonl --labels absent/l.jsonl").refused("missing or read-only")
    assert treadle("review out.jsonl --labels bad.jsonl").refused("line 1")
    assert treadle("review out.jsonl --encoding nope").refused("--encoding")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert treadle(f"review out.jsonl --port {taken.getsockname()[1]}").refused("cannot listen")
