"""Ctrl-C ends each command and a script at once, whatever their subprocesses are doing, and leaves none of those."""

import json
import os
import re
import select
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.faults.processes import descendants, lives
from tests.faults.test_workers import has_work, see
from tests.sdk.cores.speech.recordings import CLIPS
from tests.sdk.server.serving import HELLO, PATIENCE, eventually, interruptible, serve_command
from tests.tiny_media import picture
from treadle import LLM, ServerError

ENDLESS = "(?=.*a.{20}x)(?=.*b.{20}y)(?!.*c.{20})[a-z]{40}a"  # to compile
TREADLE = [sys.executable, "-m", "treadle"]
SCRIPT = """
import sys, treadle
from treadle_multimodal import MediaPolicy

model, endless, tools = sys.argv[1:]
reached = []
sys.addaudithook(lambda event, what: event in ("socket.connect", "socket.getaddrinfo") and reached.append(what))
llm = treadle.LLM(model, media_policy=MediaPolicy(isolated=True))
llm.chat([treadle.Image("p.png"), "What is it?"], max_tokens=1)
assert not reached
with treadle.MCP([sys.executable, tools]):
    llm.chat("Hello", regex=endless)
"""
STUCK = """
import time
from treadle_multimodal import MediaPolicy
from treadle_multimodal.io.isolation import run_decoder

frames = run_decoder(MediaPolicy(isolated=True), "a.png", map, time.sleep, [0, 600])
next(frames)
print(flush=True)
time.sleep(600)
"""


@contextmanager
def started(command, folder):
    """In a process group of its own, as a shell would start it."""
    picture(30, 20).save(folder / "p.png")
    options = {"cwd": folder, "env": os.environ | {"TREADLE_GRAMMAR_SECONDS": "600"}, "start_new_session": True}
    with interruptible([*map(str, command)], stdin=PIPE, stdout=PIPE, stderr=PIPE, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def until_compiling(process):
    def compiles():
        assert process.poll() is None, process.stderr.read()
        return any(sum(child.cpu_times()[:2]) > 0.5 for child in descendants(process.pid, "grammar"))

    eventually(compiles, 3 * PATIENCE)


def until_it_writes(stream):
    assert select.select([stream], [], [], 3 * PATIENCE)[0]


def interrupt(process, children):
    """Its status and its last words, but for progress."""
    started = descendants(process.pid)
    assert len(started) >= children
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=PATIENCE)[1].decode()
    eventually(lambda: not any(map(lives, started)))
    return process.returncode, re.sub(r"treadle: \d+ of \d+ files\n", "", errors)


def test_a_script_that_closes_nothing_and_reaches_no_network(seer, tmp_path):
    tools = Path(__file__).parents[1] / "sdk/tools/mcp_server.py"
    with started([sys.executable, "-c", SCRIPT, seer, ENDLESS, tools], tmp_path) as process:
        until_compiling(process)
        status, errors = interrupt(process, children=3)
    assert status == -signal.SIGINT and errors.endswith("\nKeyboardInterrupt\n")


def test_a_killed_process_takes_its_busy_workers_with_it(tmp_path):
    with started([sys.executable, "-c", STUCK], tmp_path) as process:
        until_it_writes(process.stdout)
        (worker,) = descendants(process.pid)
    eventually(lambda: not lives(worker))


@pytest.mark.slow
def test_extract(seer, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps({"enum": ["a", "b"]}))
    for number in range(2000):
        (tmp_path / f"{number}.png").symlink_to("p.png")
    with started(
        [*TREADLE, "extract", "*.png", "--schema", "s.json", "-m", seer, "--reader", "none"], tmp_path
    ) as process:
        until_it_writes(process.stdout)
        assert interrupt(process, children=0) == (130, "")


@pytest.mark.slow
def test_batch(seer, tmp_path):
    body = {"messages": HELLO, "structured_outputs": {"regex": ENDLESS}}
    row = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(row))
    with started([*TREADLE, "batch", "in", "-m", seer, "-o", "out"], tmp_path) as process:
        until_compiling(process)
        assert interrupt(process, children=1) == (130, "")


@pytest.mark.slow
def test_serve_with_a_stuck_decoder(seer, tmp_path):
    with (
        serve_command(seer, "--data-folder", tmp_path, start_new_session=True) as (server, process),
        LLM(str(seer), base_url=server.url) as llm,
        ThreadPoolExecutor(1) as pool,
    ):
        see(llm, 1)
        (worker,) = descendants(process.pid)
        worker.suspend()
        unlucky = pool.submit(see, llm, 2)
        eventually(lambda: has_work(worker))
        os.killpg(process.pid, signal.SIGINT)
        assert (process.wait(PATIENCE), process.stderr.read(), lives(worker)) == (130, "", False)
        assert isinstance(unlucky.exception(), ServerError)


@pytest.mark.slow
def test_chat_with_a_split_model(tmp_path):
    model = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "--tensor-parallel", 2]
    with started([*TREADLE, "chat", *model], tmp_path) as process:
        process.stdin.write(b"Tell a long story.\n" * 100)
        process.stdin.flush()
        until_it_writes(process.stdout)
        assert interrupt(process, children=2) == (130, "")


@pytest.mark.slow
def test_transcribe(tmp_path):
    with started(
        [*TREADLE, "transcribe", *[CLIPS / "train.opus"] * 200, "-m", "openai/whisper-tiny"], tmp_path
    ) as process:
        until_it_writes(process.stdout)
        assert interrupt(process, children=0) == (130, "")


@pytest.mark.slow
def test_bench(tmp_path):
    with started([*TREADLE, "bench", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct"], tmp_path) as process:
        assert b"measuring" in process.stderr.readline()
        assert interrupt(process, children=0) == (130, "")
