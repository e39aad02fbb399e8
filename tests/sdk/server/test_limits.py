"""Each limit at its default, tried just past its value on the real command, under a cap on memory and time."""

import base64
import itertools
import json
import os
import re
import resource
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.multimodal.samples import pdf, photo, saved
from tests.sdk.server.serving import HELLO, PATIENCE, eventually, serve_command

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="caps another process's memory")

SEES, HEARS, EMBEDS = (
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
)
CHAT = "/v1/chat/completions"
HEADROOM = 1 << 30  # of address space for data, threads' stacks included: a hard cap
GROWTH = 450 << 20  # of resident memory: the 384 MiB that a body may take, and a little more
SECONDS = 30


def status_figure(process, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with serve_command(SEES, HEARS, EMBEDS, "--kv-cache-size", "256MiB", "--data-folder", folder) as (served, process):
        served.http.timeout, served.process = SECONDS, process
        ask(served, response_format={"type": "json_object"}).raise_for_status()
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (status_figure(process, "VmData") + HEADROOM,) * 2)
        yield served


def ask(server, **fields):
    return server.post(**{"model": SEES, "max_tokens": 1, **fields})


def showing(*files, kind="file", **options):
    urls = ["data:;base64," + base64.b64encode(data).decode() for data in files]
    parts = [{"type": kind, kind: {"file_data" if kind == "file" else "url": url, **options}} for url in urls]
    return {"messages": [{"role": "user", "content": parts}]}


def png_header(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(1000))) + chunk(b"IEND", b"")


def silence(seconds, rate=1000):
    size = seconds * rate
    header = struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", size + 36, b"WAVEfmt ", 16, 1, 1, rate, rate, 1, 8, b"data", size)
    return header + b"\x80" * size


def nested(levels, key):
    return {} if levels == 1 else {key: nested(levels - 1, key)}


def schema(value):
    return {"structured_outputs": {"json": value}}


def spaces(size):
    return itertools.chain(itertools.repeat(b" " * (1 << 20), size >> 20), [b" " * (size % (1 << 20))])


def declared_body(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), SECONDS) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: h\r\nContent-Length: {(384 << 20) + 1}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"  # before any of it was sent
    return server.http.post(CHAT, content=spaces((384 << 20) + 1), headers={"Content-Length": str((384 << 20) + 1)})


def upload(server):
    opening = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=edge"}
    return server.http.post("/v1/files", content=itertools.chain([opening], spaces(384 << 20)), headers=headers)


def long_prompt(server):
    return server.http.post("/v1/completions", json={"model": SEES, "prompt": [5] * 8193, "max_tokens": 1})


def long_recording(server):
    files = {"file": silence(4 * 3600 + 1)}
    return server.http.post("/v1/audio/transcriptions", data={"model": HEARS}, files=files)


def many_inputs(server):
    return server.http.post("/v1/embeddings", json={"model": EMBEDS, "input": ["a"] * 2049})


def many_frames(server):
    from tests.multimodal.samples import movie, numbered

    return ask(server, **showing(movie([numbered(0, 16, 16)] * 2049), kind="video_url", frames=2049))


def fields(make):
    return lambda server: ask(server, **make())


def tools(count):
    return [{"type": "function", "function": {"name": f"f{n}"}} for n in range(count)]


LIMITS = {  # a request just past it, the status, and how the refusal names it
    "declared body": (declared_body, 413, "402,653,184"),
    "undeclared body": (lambda server: server.http.post(CHAT, content=spaces((384 << 20) + 1)), 413, "402,653,184"),
    "upload": (upload, 413, "402,653,184"),
    "nesting": (fields(lambda: {"metadata": nested(256, "a")}), 400, "256 levels"),
    "values": (fields(lambda: {"metadata": [0] * 4_000_000}), 413, "4,000,000"),
    "n": (fields(lambda: {"n": 129}), 400, "128"),
    "stop strings": (fields(lambda: {"stop": list(map(str, range(65)))}), 400, "64"),
    "tools": (fields(lambda: {"tools": tools(513)}), 400, "512"),
    "pixels": (fields(lambda: showing(png_header(16_000, 16_001))), 400, "256 megapixels"),
    "audio": (long_recording, 400, "4 hours"),
    "pages": (fields(lambda: showing(pdf(*[""] * 2049))), 400, "2,?048"),
    "frames": (many_frames, 400, "2,?048"),
    "media items": (fields(lambda: showing(*[saved(photo(8, 8))] * 257)), 400, "256"),
    "schema size": (fields(lambda: schema({"description": "x" * ((1 << 20) - 18)})), 400, "1,048,576"),
    "schema depth": (fields(lambda: schema(nested(66, "items"))), 400, "64 levels"),
    "prompt": (long_prompt, 400, "8,?193.*8,?192"),
    "inputs": (many_inputs, 400, "2,?048"),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_just_past_a_limit(server, limit):
    request, status, named = LIMITS[limit]
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
    before = status_figure(server.process, "VmRSS")
    with ThreadPoolExecutor(1) as pool:
        good = pool.submit(ask, server, max_tokens=4, ignore_eos=True)
        response = request(server)
        assert response.status_code == status, response.text
        assert re.search(named, response.json()["error"]["message"])
        assert good.result().json()["usage"]["completion_tokens"] == 4
    assert status_figure(server.process, "VmHWM") - before < GROWTH


def test_at_the_limits(server):
    at = {"metadata": nested(255, "a"), "stop": [f"stop {n}" for n in range(64)], **schema(nested(64, "items"))}
    assert ask(server, **at).status_code == ask(server, n=128).status_code == 200


@pytest.mark.slow
def test_a_grammar_that_takes_too_long_is_given_up():
    """With a shorter limit, which no machine is fast enough for."""
    with serve_command(SEES, env=os.environ | {"TREADLE_GRAMMAR_SECONDS": "0.5"}) as (server, _):
        assert_given_up(server)


def assert_given_up(server):
    members = {
        f"p{n}": {"type": "string", "pattern": f"^(a|b)*a(a|b){{{12 + n % 3}}}{n}$", "maxLength": 900}
        for n in range(9000)
    }
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(ask, server, show_schema=False, **schema({"properties": members, "required": [*members]}))
        answered = 0
        while not slow.done():
            answered += ask(server).raise_for_status().is_success
    assert answered and slow.result().status_code == 400 and "0.5 s" in slow.result().text


@pytest.mark.slow
def test_the_queue_holds_4096(server):
    """Beyond the 128 that run."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def opened(stack, **fields):
        body = json.dumps({"model": SEES, "messages": HELLO, "stream": True, "ignore_eos": True, **fields})
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port), PATIENCE))
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: h\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        return connection

    with ExitStack() as stack:
        for _ in range((128 + 4096) // 128):
            connections = [opened(stack) for _ in range(128)]
            assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 200"}
        refused = ask(server)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1") and "4096" in refused.text
        assert server.http.post("/v1/embeddings", json={"model": EMBEDS, "input": "a"}).status_code == 200
    eventually(lambda: server.metric("requests_waiting") == 0)
    assert ask(server).status_code == 200
