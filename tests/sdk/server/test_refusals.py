"""Bad requests, limits, the key, the media policy and clients that go away."""

import base64
import json
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import repeat
from typing import get_type_hints

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from tests.sdk.server.serving import HELLO, PATIENCE, Steered, serving
from treadle.cores import End, Update
from treadle.server.api.chat.body import ChatBody
from treadle.server.http import bodies as intake
from treadle.server.http.errors import MAX_MESSAGE
from treadle.testing import Scripted
from treadle_multimodal import MediaPolicy
from treadle_types import errors
from treadle_types.events import TextEvent

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server():
    with serving(Scripted(["ok"] * 2000), max_body=1 << 20, max_nesting=20) as served:
        yield served


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert "\n" not in error["message"]
    return error["message"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"best_of": 2}, "best_of"),
        ({"guided_json": {}}, "guided_json"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"verbosity": "low"}, "verbosity"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"cache_scope": "theirs"}, "cache_scope"),
        ({"stream_options": {"continuous_usage_stats": True}}, "continuous_usage_stats"),
        ({"structured_outputs": {"json": {}, "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "regex and choice"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "text"}}}}, "text"),
        ({"thinking": False, "thinking_token_budget": 5}, "thinking_token_budget"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"n": 129}, "128"),
        ({"stream": "yes"}, "stream"),
        ({"messages": ["Hello"]}, "messages"),
        ({"messages": []}, "message"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_refused_by_name(server, fields, named, stream):
    assert named in refusal(server.post(**{"stream": stream, **fields}))


def test_what_changes_nothing_is_accepted(server):
    unset = dict.fromkeys(get_type_hints(CompletionCreateParamsStreaming).keys() - {"messages"})
    assert server.post(**unset).status_code == 200
    usual = {"user": "u", "metadata": {"a": "b"}, "store": False, "modalities": ["text"], "tools": []}
    assert server.post(**usual, response_format={"type": "text"}).status_code == 200


def test_no_field_with_a_value_of_any_kind_fails_the_server(server):
    values = [True, -1, 1e308, float("nan"), 10**30, "", "\ud800", [], [None], [{}], {}, {"type": []}, {"json": 5}]
    for name in sorted({*ChatBody.model_fields, *ChatBody.ignored}):
        for value in values:
            response = server.http.post(CHAT, content=json.dumps({"messages": HELLO, name: value}))
            assert response.status_code < 500, (name, value)


def test_no_error_quotes_a_huge_value_whole(server):
    huge = "x" * 50_000
    for name in ("messages", "model", "temperature", "stop", "stream", "tools", "tool_choice", "response_format"):
        assert len(refusal(server.post(**{name: {"type": huge}}))) < 300, name
    assert len(refusal(server.post(tools=[{"function": {"name": huge}}] * 2))) <= MAX_MESSAGE
    message = refusal(server.post(structured_outputs={"json": f'{{"{huge}": 1, "{huge}": 2}}'}))
    assert len(message) <= MAX_MESSAGE and message.startswith("cannot read") and message.endswith("appears twice")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\x00\x01", b'{"n": ' + b"9" * 5000 + b"}"])
def test_a_body_that_is_not_a_json_object(server, body):
    assert "JSON" in refusal(server.http.post(CHAT, content=body))


def test_unknown_routes_and_methods_have_the_same_shape(server):
    refusal(server.http.post("/v1/nothing"), 404)
    refusal(server.http.get(CHAT), 405)


def test_the_size_limit(server):
    body = json.dumps({"messages": HELLO}).encode().ljust(1 << 20)
    assert server.http.post(CHAT, content=body).status_code == 200
    assert "1,048,576" in refusal(server.http.post(CHAT, content=body + b" "), 413)
    assert "1,048,576" in refusal(server.http.post(CHAT, content=repeat(b" " * 65536, 17)), 413)  # of unstated length


def test_the_limit_on_values(server, monkeypatch):
    monkeypatch.setattr(intake, "MAX_PUNCTUATION", 1000)
    assert "1,000 values" in refusal(server.post(metadata=[[]] * 501), 413)


@pytest.mark.parametrize("quick_values", [0, 1_000_000])
def test_the_nesting_limit(server, monkeypatch, quick_values):
    monkeypatch.setattr(intake, "QUICK_VALUES", quick_values)

    def nested(levels):
        inner = "[" * (levels - 1) + "]" * (levels - 1)
        return server.http.post(CHAT, content=f'{{"messages": {json.dumps(HELLO)}, "metadata": {inner}}}')

    assert nested(20).status_code == 200
    assert "20 levels" in refusal(nested(21))
    assert "20 levels" in refusal(nested(100_000))
    assert server.post(messages=[{"role": "user", "content": "[{" * 100}]).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_the_status_of_each_error(stream):
    cases = [
        (errors.ContextLengthError("too long"), openai.BadRequestError, "context_length_exceeded"),
        (errors.MediaError("damaged"), openai.BadRequestError, "invalid_media"),
        (errors.ServerError("a step failed"), openai.InternalServerError, None),
        (KeyError("private detail"), openai.InternalServerError, None),
        (errors.OverloadedError("busy"), openai.RateLimitError, "rate_limit_exceeded"),
    ]
    with serving([*(error for error, _, _ in cases), "still up"]) as server:
        for _, kind, code in cases:
            with pytest.raises(kind) as caught:
                server.create(stream=stream)
            assert caught.value.code == code
            assert "private detail" not in caught.value.message
        assert caught.value.response.headers["retry-after"] == "1"
        assert server.create().choices[0].message.content == "still up"


def test_the_key_covers_everything_but_health():
    with serving(["ok"], api_key="sesame") as server:
        assert server.http.get("/health").status_code == 200
        for path in ("/v1/models", "/v1/nothing", "/health/", "/docs"):
            refusal(server.http.get(path), 401)
        for given in (b"Bearer sesam", b"Bearer", b"Basic sesame", b"sesame", b"Bearer s\xe9same"):
            refusal(server.http.get("/v1/models", headers={"Authorization": given}), 401)
        with pytest.raises(openai.AuthenticationError):
            server.create()
        assert not server.core.requests
        server.client.api_key = "sesame"
        assert server.create().choices[0].message.content == "ok"


def test_other_sites_pages_are_refused(server):
    body = json.dumps({"messages": HELLO})
    for origin in ("https://elsewhere.example", "null"):
        refusal(server.http.post(CHAT, content=body, headers={"Origin": origin}), 403)
    assert server.http.post(CHAT, content=body, headers={"Origin": server.url}).status_code == 200


def pictures(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    return [{"role": "user", "content": parts}]


@pytest.fixture
def hosted(tmp_path):
    """The URL of a file on a loopback server, and the paths that this server was asked for."""
    (tmp_path / "a.png").write_bytes(b"0123456789")
    asked = []

    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as files:
        threading.Thread(target=files.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{files.server_port}/a.png", asked
        files.shutdown()


def test_by_default_media_comes_from_no_file_and_no_private_host(server, hosted, tmp_path):
    url, asked = hosted
    for local in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
        assert "local files are not allowed" in refusal(server.post(messages=pictures(local)))
    assert "not a public address" in refusal(server.post(messages=pictures(url)))
    assert not asked


def test_allowed_media_reaches_the_core_as_bytes(hosted, tmp_path):
    url, _ = hosted
    folder = tmp_path / "allowed"
    folder.mkdir()
    (folder / "b.png").write_bytes(b"file")
    inline = "data:image/png;base64," + base64.b64encode(b"inline").decode()
    policy = MediaPolicy(files=folder, private_hosts=frozenset({"127.0.0.1"}), max_bytes=25)
    with serving(["ok"], media=policy) as server:
        assert server.post(messages=pictures(url, "b.png", inline)).status_code == 200
        assert "folder allowed" in refusal(server.post(messages=pictures("../a.png")))
        assert "25 bytes" in refusal(server.post(messages=pictures(url, url, url)))
    (request,) = server.core.requests
    assert [item.source.data for item in request.media] == [b"0123456789", b"file", b"inline"]
    assert {item.detail for item in request.media} == {"low"}


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"stream": True, "structured_outputs": {"choice": ["a"]}}])
def test_a_dropped_connection_cancels_even_while_nothing_is_being_sent(fields, caplog):
    body = json.dumps({"messages": HELLO, **fields})
    with serving(Steered()) as server:
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
            connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: h\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            server.core.next_job()
            assert not server.core.cancelled.is_set()
        assert server.core.cancelled.wait(PATIENCE)
    assert not caplog.records


def test_text_is_sent_as_it_comes():
    with serving(Steered()) as server, server.create(stream=True) as stream:
        job = server.core.next_job()
        assert next(stream).choices[0].delta.role == "assistant"
        for word in ("one", "two"):
            job.put(Update(0, [TextEvent(word)], [1]))
            assert next(stream).choices[0].delta.content == word
        job.put(Update(0, end=End("stop", 1)), last=True)
        assert [chunk.choices[0].finish_reason for chunk in stream] == ["stop"]
