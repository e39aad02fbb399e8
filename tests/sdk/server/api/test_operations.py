"""Metrics, request ids, logs, priorities, health, draining and traces."""

import json
import logging
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest

from tests.sdk.server.serving import HELLO, PATIENCE, Steered, eventually, serve_command, serving
from tests.tiny import tiny_checkpoint
from treadle import SchemaError, ServerError, ToolCall
from treadle.cores import End, Update, open_core
from treadle.flags.arguments import parse
from treadle.flags.errors import UsageError
from treadle.server.http import logs
from treadle_engine.runtime import compute

TOOLS = [{"type": "function", "function": {"name": "f"}}]
ENDLESS = {"stream": True, "max_tokens": 30_000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_checkpoint(folder, tokenizer=True, num_hidden_layers=1, max_position_embeddings=32768)
    return str(folder)


@pytest.fixture(scope="module")
def real(folder):
    with closing(open_core(folder)) as core, serving(core, allow_profile=True) as served:
        yield served


def test_outcomes_are_counted():
    script = [ToolCall("f"), "no call", ToolCall("f", {"a": "b c d"}), {}, "{ cut off", SchemaError("bad"), ServerError]
    with serving(script) as server:
        for fields in ({}, {}, {"max_tokens": 2}):
            server.post(tools=TOOLS, **fields)
        for fields in ({}, {"max_tokens": 1}, {}, {}):
            server.post(response_format={"type": "json_object"}, **fields)
        server.http.request("PURGE", "/made/up")
        counted = {
            "parser_outcomes_total": {"tool_calls": 1, "text": 1, "unfinished_call": 1},
            "grammar_outcomes_total": {"completed": 2, "cut_off": 1, "refused": 1},
            "requests_total": {"stop": 2, "length": 2, "tool_calls": 1, "error": 2},
        }
        for name, counts in counted.items():
            assert {outcome: server.metric(name, outcome=outcome) for outcome in counts} == counts
        assert server.metric("http_requests_total", route="/v1/chat/completions", status="200") == 5
        assert server.metric("errors_total", code="invalid_schema") == 1
        assert not re.search("PURGE|made/up", server.http.get("/metrics").text)


@pytest.mark.parametrize("stream", [False, True])
def test_times_tokens_and_cache_hits(real, stream):
    names = ("time_to_first_token_seconds_count", "time_between_tokens_seconds_count", "completion_tokens_total")
    before = [real.metric(name) for name in (*names, "cached_tokens_total")]
    for _ in range(2):
        messages = [{"role": "user", "content": "word " * 50}]
        real.post(messages=messages, max_tokens=5, ignore_eos=True, stream=stream, seed=0).raise_for_status()
    *counts, cached = [
        real.metric(name) - old for name, old in zip((*names, "cached_tokens_total"), before, strict=True)
    ]
    assert counts == [2, 8, 10] and cached >= 48


def test_a_forced_opening_is_not_timed_as_a_first_token(real):
    """It needs no step, so it would hide the prompt's time."""
    names = ("time_to_first_token_seconds_count", "time_between_tokens_seconds_count", "forward_passes_total")
    for _ in range(2):  # the second time, no step is taken while the grammar compiles
        before = list(map(real.metric, names))
        real.post(structured_outputs={"regex": "The answer is surely [a-z]"}, max_tokens=20).raise_for_status()
    first, later, steps = (real.metric(name) - old for name, old in zip(names, before, strict=True))
    assert first == 1 and first + later <= steps


def test_a_dropped_connection_frees_its_work_within_a_step(real):
    """The compute thread is held from before the drop until the server has noticed, and then takes one step at most."""
    engine, held, resume = real.core.engine, threading.Event(), threading.Event()
    with real.create(**ENDLESS) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert real.metric("requests_running") == 1 and real.metric("kv_cache_usage_ratio") > 0
        compute.compute_thread.post(lambda: (held.set(), resume.wait(PATIENCE)))
        assert held.wait(PATIENCE)
    eventually(lambda: real.metric("requests_total", outcome="cancelled"))
    steps = engine.stats.forward_passes
    resume.set()
    eventually(lambda: not engine.stats.requests)
    assert engine.stats.forward_passes <= steps + 1 and engine.stats.pages_free == engine.stats.pages


def test_a_trace_shows_the_steps(real):
    with real.create(**ENDLESS):
        trace = real.http.post("/profile", params={"seconds": 0.3}, timeout=120).json()
    assert any("treadle_engine/generation/runner.py" in event.get("name", "") for event in trace["traceEvents"])
    assert real.http.post("/profile", params={"seconds": 31}).status_code == 400


def test_health_fails_while_a_step_is_stuck():
    resume = threading.Event()
    with serving([], stuck_seconds=0.05) as server:
        compute.compute_thread.start()
        compute.compute_thread.post(lambda: resume.wait(PATIENCE))
        try:
            eventually(lambda: server.http.get("/health").json() == {"status": "stuck"})
            assert server.http.head("/health").status_code == 503
        finally:
            resume.set()
        eventually(lambda: server.http.get("/health").status_code == 200)


def test_request_ids_and_priorities():
    with serving(["ok"] * 3) as server:
        assert server.create()._request_id != server.http.get("/nothing").headers["x-request-id"]
        assert server.create(extra_headers={"X-Request-Id": "mine", "X-Priority": "-2"})._request_id == "mine"
        assert server.http.get("/health", headers={"X-Request-Id": "a b"}).headers["x-request-id"].startswith("req_")
        server.create(extra_headers={"X-Priority": "-2"}, extra_body={"priority": 7})
        assert server.http.get("/v1/models", headers={"X-Priority": "high"}).status_code == 400
    assert [request.priority for request in server.core.requests] == [0, -2, 7]


def test_a_log_that_nobody_reads_stops_nothing(monkeypatch):
    monkeypatch.setattr(logs, "BACKLOG", 10)
    unread, written = os.pipe()
    log = logs.JsonLog(written)
    for _ in range(1000):
        log.emit(logging.makeLogRecord({"msg": "x" * 10_000, "levelname": "INFO"}))
    with os.fdopen(unread) as lines:
        assert json.loads(lines.readline())["level"] == "info"
    log.close()
    os.close(written)


def test_a_log_goes_on_after_a_failed_write(monkeypatch):
    written = []

    def write(_, line):
        if b"lost" in line:
            raise OSError("no space left on device")
        written.append(json.loads(line)["message"])
        return len(line)

    monkeypatch.setattr(logs, "os", SimpleNamespace(write=write))
    log = logs.JsonLog()
    for message in ("lost", "kept"):
        log.emit(logging.makeLogRecord({"msg": message, "levelname": "INFO"}))
    log.close()
    assert written == ["kept"]


def test_draining_finishes_what_has_begun_and_takes_nothing_new():
    with serving(Steered()) as server, ThreadPoolExecutor(1) as pool:
        begun = pool.submit(server.post)
        job = server.core.next_job()
        server.server.handle_exit(signal.SIGTERM, None)
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert (refused := server.post()).status_code == 503 and refused.headers["retry-after"]
        job.put(Update(0, end=End("stop", 1)), last=True)
        assert begun.result(PATIENCE).status_code == 200


def test_the_command_from_the_environment_to_sigterm(folder):
    variables = {"MODELS": folder, "LOG_LEVEL": "info", "DRAIN_TIMEOUT": "0.3", "API_KEY": "unused"}
    with serve_command(env=os.environ | {f"TREADLE_{k}": v for k, v in variables.items()}) as (server, process):
        secret = [{"role": "user", "content": "A secret."}]
        answer = server.create(model=folder, messages=secret, max_tokens=3, extra_body={"ignore_eos": True})
        assert server.post(messages=HELLO).status_code == 401
        endless = server.create(model=folder, **ENDLESS)
        process.terminate()
        with pytest.raises(openai.APIError, match="closed"):
            list(endless)
        assert process.wait(PATIENCE) == 0
        text = process.stderr.read()
    first, *rest = (line for line in map(json.loads, text.splitlines()) if line["message"] == "request")
    expected = {"request_id": answer._request_id, "status": 200, "model": folder, "completion_tokens": 3}
    assert expected.items() <= first.items() and rest[0]["error"] == "invalid_api_key" and "secret" not in text


def test_flags_win_over_the_environment(monkeypatch):
    given = {"PORT": "1", "MAX_BODY_MIB": "2", "ALLOW_HOST": "a,b", "ALLOW_SLEEP": "true", "QUANTIZATION": "int8"}
    for name, value in (given | {"MODELS": "x y", "HOST": "", "API_KEY": "a,b\nc"}).items():
        monkeypatch.setenv(f"TREADLE_{name}", value)
    args = parse(["serve", "--port=3"])
    assert (args.port, args.max_body_mib, args.allow_host, args.allow_sleep) == (3, 2, ["a", "b"], True)
    assert (args.models, args.quantization, args.host, args.keys) == (["x", "y"], "int8", "127.0.0.1", ["a,b", "c"])
    assert (parse(["serve", "z"]).models, parse(["serve", "--allow-host", "c"]).allow_host) == (["z"], ["c"])
    for name in ("BACKEND", "PORT"):
        monkeypatch.setenv(f"TREADLE_{name}", "tcp")
        with pytest.raises(UsageError, match=f"TREADLE_{name}"):
            parse(["serve"])
