"""Heartbeats, and clients that must not hold up others."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.sdk.server.serving import HELLO, PATIENCE, Steered, eventually, serving
from treadle import SchemaError
from treadle.cores import Update
from treadle.server import calls, guard
from treadle.server.http import streaming
from treadle.structured import answer
from treadle.testing import Scripted
from treadle_multimodal import MediaPolicy
from treadle_types.events import TextEvent

CHAT = "/v1/chat/completions"


@contextmanager
def sent(server, body, length=None):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), PATIENCE) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: h\r\nContent-Length: {length or len(body)}\r\n\r\n".encode())
        connection.sendall(body.encode())
        yield connection


def test_a_stream_that_waits_for_its_grammar_beats_and_then_fails_within(monkeypatch):
    monkeypatch.setattr(streaming, "STATUS_DELAY", 0.02)
    monkeypatch.setattr(streaming, "HEARTBEAT", 0.02)
    body = {"messages": HELLO, "stream": True, "response_format": {"type": "json_object"}}
    with serving(Steered()) as server, server.http.stream("POST", CHAT, json=body) as response:
        lines = filter(None, response.iter_lines())
        assert "assistant" in next(lines) and next(lines) == next(lines) == ": waiting"
        server.core.next_job().fail(SchemaError("too slow"))
        assert "invalid_schema" in list(lines)[-1]


def test_a_reader_that_reads_nothing_holds_up_nobody():
    with serving(Steered(), {"other": Scripted(["ok"])}) as server:
        with sent(server, json.dumps({"model": "m", "messages": HELLO, "stream": True})):
            job = server.core.next_job()
            for _ in range(2):  # far more than the sockets hold
                job.put(Update(0, [TextEvent("x" * (8 << 20))], [1]))
                eventually(lambda: not job._items)
            job.put(Update(0, [TextEvent("unsent")], [1]))
            assert server.post(model="other").status_code == 200
        eventually(lambda: job.cancelled)


@pytest.mark.parametrize(
    ("module", "work", "fields"),
    [
        (calls, "parse_json", {"metadata": {"large": "x" * 100_000}}),
        (answer, "json_reader", {"structured_outputs": {"json": {"description": "x" * 5000}}}),
    ],
)
def test_a_large_body_or_schema_is_worked_on_aside(monkeypatch, module, work, fields):
    begun, resume, real = threading.Event(), threading.Event(), getattr(module, work)

    def slow(first, *rest):
        if len(first) > 1000:
            begun.set()
            assert resume.wait(PATIENCE)
        return real(first, *rest)

    monkeypatch.setattr(module, work, slow)
    with serving(["1", "2"]) as server, ThreadPoolExecutor(1) as pool:
        large = pool.submit(server.post, **fields)
        assert begun.wait(PATIENCE) and server.post().status_code == 200 and not large.done()
        resume.set()
        assert large.result().status_code == 200


def test_a_body_that_stops_coming(monkeypatch):
    monkeypatch.setattr(guard, "BODY_PAUSE", 0.05)
    with serving([]) as server, sent(server, "{", length=100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_large_bodies_together_are_bounded(monkeypatch):
    monkeypatch.setattr(calls, "LARGEST_BODIES_AT_ONCE", 1)
    large = {"metadata": {"large": "x" * (2 << 20)}}
    with serving(["ok", "ok"], max_body=3 << 20) as server:
        service = server.server.service
        with sent(server, " " * (2 << 20), length=3 << 20):
            eventually(lambda: service.body_bytes == 2 << 20)
            assert (server.post(**large).status_code, server.post().status_code) == (429, 200)
        eventually(lambda: service.body_bytes == 0)
        assert server.post(**large).status_code == 200


def test_so_is_what_short_bodies_stand_for(monkeypatch, tmp_path):
    monkeypatch.setattr(calls, "LARGEST_BODIES_AT_ONCE", 1)
    large = "x" * (2 << 20)
    (tmp_path / "large.txt").write_text(large)
    with serving(["ok"] * 4, max_body=3 << 20, media=MediaPolicy(files=tmp_path)) as server:
        service = server.server.service
        file = server.client.files.create(file=("large.txt", large.encode()), purpose="user_data")
        parts = [{"file_id": file.id}, {"file_url": str(tmp_path / "large.txt")}]
        bodies = [{"input": [{"role": "user", "content": [{"type": "input_file", **part}]}]} for part in parts]
        bodies.append({"input": "Go on", "previous_response_id": server.client.responses.create(input=large).id})
        eventually(lambda: service.body_bytes == 0)
        with sent(server, " " * (2 << 20), length=3 << 20):
            eventually(lambda: service.body_bytes == 2 << 20)
            assert [server.http.post("/v1/responses", json=body).status_code for body in bodies] == [429] * 3
        for body in bodies:
            eventually(lambda: service.body_bytes == 0)
            assert server.http.post("/v1/responses", json=body).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_short_schema_is_read_and_applied_aside_too(monkeypatch, stream):
    """References can make either take exponential time."""
    threads = []

    def reader(schema):
        threads.append(threading.current_thread().name)
        return lambda text: threads.append(threading.current_thread().name)

    monkeypatch.setattr(answer, "json_reader", reader)
    monkeypatch.setattr("treadle.intake.shapes.json_reader", reader)
    schema = {"$defs": {"a": {"const": stream}}, "$ref": "#/$defs/a"}
    with serving([stream]) as server:
        server.post(structured_outputs={"json": schema}, stream=stream).raise_for_status()
    assert len(threads) == 3 and all(name.startswith("treadle-io") for name in threads)
