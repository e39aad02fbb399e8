"""`timeout=`, and the progress of long calls. The model here never answers, so nothing depends on its speed."""

import asyncio
import inspect
import io
import logging
import sqlite3
import sys
import threading
from dataclasses import replace

import pytest

import treadle
from tests.sdk.held import Held, echo, say
from tests.sdk.server.serving import Steered, serving
from tests.sdk.test_chat import Receipt
from treadle import LLM, AsyncLLM, RequestError, RequestTimeoutError, ServerError, ToolCall
from treadle.concurrency import progress
from treadle.cores import Job
from treadle.cores.reading import MediaReader
from treadle.extraction import defaults
from treadle.extraction.models import GivenModel
from treadle.testing import Scripted

SOON = 0.02
CALLS = {
    "chat": ("chat", ["x"], {}),
    "stream": ("chat", ["x"], {}),
    "generate": ("chat", ["x"], {}),
    "run": ("chat", ["x"], {}),
    "run_stream": ("chat", ["x"], {}),
    "extract": ("chat", ["x"], {"schema": Receipt}),
    "transcribe": ("speech", [b"sound"], {}),
    "transcribe_stream": ("speech", [b"sound"], {}),
    "embed": ("pooling", ["x"], {}),
    "classify": ("pooling", ["x"], {}),
    "rerank": ("pooling", ["x", ["y"]], {}),
}


class Silent(Scripted):
    def __init__(self, kind="chat"):
        super().__init__([])
        self.info, self.jobs = replace(self.info, kind=kind), []

    def submit(self, request):
        self.jobs.append(Job())
        return self.jobs[-1]


async def awaited(result):
    return await result if inspect.isawaitable(result) else [item async for item in result]


@pytest.mark.parametrize("kind", [LLM, AsyncLLM])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_past_its_timeout_raises_and_is_cancelled(kind, name):
    model_kind, arguments, options = CALLS[name]
    model = Silent(model_kind)
    with pytest.raises(RequestTimeoutError, match=r"timeout of 0\.02 s") as caught:
        result = getattr(kind(model), name)(*arguments, **options, timeout=SOON)
        list(result) if kind is LLM else asyncio.run(awaited(result))
    assert isinstance(caught.value, TimeoutError) and isinstance(caught.value, ServerError)
    assert all(job.cancelled for job in model.jobs) and (model.jobs or name == "extract")


@pytest.mark.parametrize("kind", [LLM, AsyncLLM])
def test_in_bulk_each_input_has_the_timeout_and_fails_alone(kind):
    model = Held(lambda job: job.text == "slow" or echo(job))
    results = kind(model).map(["a", "slow", "b", "slow", "c"], timeout=SOON, concurrency=2)
    results = list(results) if kind is LLM else asyncio.run(awaited(results))
    assert [getattr(result, "text", type(result)) for result in results] == [
        *("a", RequestTimeoutError, "b", RequestTimeoutError, "c")
    ]
    assert all(job.cancelled for job in model.jobs)
    results = kind(Silent()).extract_many(["a", "b"], schema=Receipt, timeout=SOON)
    results = list(results) if kind is LLM else asyncio.run(awaited(results))
    assert list(map(type, results)) == [RequestTimeoutError] * 2


def test_a_stream_that_never_pauses_is_ended_too():
    model = Held(lambda job: say(job, "more"))
    with pytest.raises(RequestTimeoutError):
        for _ in LLM(model).stream("x", timeout=SOON):
            say(model.jobs[0], "more")


def test_a_timeout_cancels_the_request_on_a_server():
    with serving(model := Steered()) as served, LLM("m", base_url=served.url) as llm:
        with pytest.raises(RequestTimeoutError):
            llm.chat("x", timeout=2)
        assert model.cancelled.wait(30)


def test_a_timeout_ends_the_wait_for_a_tool():
    release = threading.Event()

    def hang():
        release.wait(30)

    with pytest.raises(RequestTimeoutError, match="running hang"):
        LLM(Scripted([ToolCall("hang")])).run("x", tools=[hang], timeout=1)
    release.set()


def test_tools_that_must_stay_on_the_callers_thread_still_can():
    database = sqlite3.connect(":memory:")

    def count():
        return database.execute("select 7").fetchone()[0]

    model = Scripted([ToolCall("count"), "Seven."])
    reply = LLM(model).run("x", tools=[count], parallel_tool_calls=False, timeout=600)
    assert reply.messages[2]["content"] == "7"


def test_the_functions_that_need_no_model_take_a_timeout(monkeypatch):
    monkeypatch.setattr(defaults, "_default_models", lambda: GivenModel(Silent()))
    with pytest.raises(RequestTimeoutError):
        treadle.extract("x", schema=Receipt, timeout=SOON)
    assert treadle.read(b"some words", timeout=600).text == "some words"
    stopped = threading.Event()

    def read_until_cancelled(self, item, cache_scope, cancelled):
        while not cancelled():
            stopped.wait(0.005)
        stopped.set()

    monkeypatch.setattr(MediaReader, "read", read_until_cancelled)
    with pytest.raises(RequestTimeoutError):
        treadle.read(b"some words", timeout=SOON)
    assert stopped.wait(30)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5", True])
def test_a_bad_timeout_is_refused_at_once(timeout):
    for call in (LLM(Silent()).stream, LLM(Silent()).run_stream, LLM(Silent()).map, treadle.read):
        with pytest.raises(RequestError, match="timeout must be"):
            call(["x"], timeout=timeout)


@pytest.mark.parametrize("timeout", [None, 600, 9e9, 1e300, float("inf"), pytest.param(10**400, id="past a float")])
def test_a_call_within_its_timeout_is_answered(timeout):
    assert LLM(Held(lambda job: threading.Timer(0.01, echo, [job]).start())).chat("x", timeout=timeout).text == "x"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.005)
    monkeypatch.setattr(progress, "SECONDS_BEFORE_STATUS_LINE", 0)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LOG_LINES", 0)


class Watcher(io.StringIO):
    """Standard error, which has the model go on only once its progress has been shown."""

    def __init__(self, model, is_terminal):
        super().__init__()
        self.model, self.isatty = model, lambda: is_terminal

    def write(self, text):
        if "reading the prompt" in text and "reading the prompt" not in self.getvalue():
            say(self.model.jobs[0], "word")
        if "1 tokens written" in text or "0 of 1 done" in text:
            echo(self.model.jobs[0])
        return super().write(text)


def test_a_long_call_shows_its_progress_on_a_terminal_and_clears_it(impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Watcher(model := Held(), is_terminal=True))
    assert LLM(model).chat("x", timeout=30).text == "wordx"
    assert "chat: 1 tokens written [0:0" in terminal.getvalue() and "\n" not in terminal.getvalue()
    assert terminal.getvalue().endswith(" \r")


@pytest.mark.parametrize("name", ["chat", "map"])
def test_a_long_call_logs_its_progress_elsewhere(impatient, monkeypatch, caplog, capsys, name):
    log = Watcher(model := Held(), is_terminal=False)
    monkeypatch.setattr(progress.log, "handlers", [logging.StreamHandler(log)])
    monkeypatch.setattr(progress.log, "propagate", False)
    with caplog.at_level(logging.INFO, "treadle.progress"):
        result = getattr(LLM(model), name)(["x"], timeout=30)
        assert (next(result) if name == "map" else result).finish_reason == "stop"
    assert log.getvalue().startswith(f"{name}: ") and capsys.readouterr() == ("", "")


def test_a_quick_call_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_STATUS_LINE", 600)
    monkeypatch.setattr(sys, "stderr", terminal := Watcher(None, is_terminal=True))
    LLM(Scripted(["a"])).chat("x")
    assert not terminal.getvalue()
