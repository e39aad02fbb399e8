"""The command as a process: what it imports, and how it ends."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.sdk.server.serving import interruptible

TREADLE = [sys.executable, "-m", "treadle"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDLESS_CHAT = """
import sys, treadle.testing
from treadle.cli import main, models
models.open_core = lambda name, **_: treadle.testing.Scripted(["word " * 50_000])
sys.exit(main(["chat", "Hello", "-m", "any"]))
"""


def run(*words, **options):
    return subprocess.run([*TREADLE, *map(str, words)], capture_output=True, text=True, **options)


def test_help_and_cheap_errors_load_nothing_heavy(tmp_path):
    (tmp_path / "s.json").write_text('{"type": "object"}')
    timed = {"env": os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, "cwd": tmp_path}
    for words, status in ((["--help"], 0), (["--version"], 0), (["extract", "absent.png", "--schema", "s.json"], 1)):
        done = run(*words, **timed)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == status and "argparse" in imported
        assert not imported & {"torch", "transformers", "fastapi", "xgrammar"}


def test_doctor():
    found = json.loads(run("doctor", "--json", env=os.environ | {"TREADLE_ISA": "generic"}).stdout)
    assert found["isa"] == "generic" and found["backend"] and found["device"]


def test_a_wrong_model_is_one_line():
    done = run("chat", "Hello", "-m", "./absent")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "./absent" in done.stderr


def test_a_port_in_use_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("serve", "./absent", "--port", taken.getsockname()[1])
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "in use" in done.stderr


@pytest.mark.parametrize(("end", "status"), [("close", 141), ("interrupt", 130)])
def test_a_closed_pipe_and_ctrl_c_end_quietly(end, status):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with interruptible([sys.executable, "-c", ENDLESS_CHAT], **pipes) as process:
        assert process.stdout.read(4) == b"word"
        if end == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        assert (process.stderr.read(), process.wait()) == (b"", status)


def test_extract_with_a_real_model(tmp_path):
    schema = {"type": "object", "properties": {"city": {"enum": ["Lima", "Oslo"]}}, "required": ["city"]}
    (tmp_path / "s.json").write_text(json.dumps(schema | {"additionalProperties": False}))
    (tmp_path / "a.txt").write_text("Ada lives in the city of Oslo.")
    (tmp_path / "long.txt").write_text("word " * 600)
    words = ["extract", "long.txt", "a.txt", "--schema", "s.json", "--confidence", "-m", MODEL, "--max-context", 512]
    done = run(*words, cwd=tmp_path)
    long, short = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 1 and "512" in long["error"]
    assert short["data"]["city"] in ("Lima", "Oslo") and 0 < short["confidence"]["/city"] < 1
