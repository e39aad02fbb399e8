"""A message dictionary may be anyone's JSON, so it cannot name local files or private addresses unless allowed."""

import json
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.sdk.server.serving import serving
from tests.tiny import tiny_checkpoint
from treadle import LLM, Media, MediaError
from treadle.intake.parts import PARTS
from treadle.testing import Scripted
from treadle_multimodal import MediaPolicy

SECRET = "The combination is 4711."
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_checkpoint(folder := tmp_path_factory.mktemp("model"), tokenizer=True, num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, media_policy=MediaPolicy(max_pages=5)) as llm:  # a policy about other things allows nothing
        yield llm


@pytest.fixture
def secret(tmp_path):
    (path := tmp_path / "secret.txt").write_text(SECRET)
    return path


@pytest.fixture
def intranet(secret, monkeypatch):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.asked += 1

    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), lambda *given: Handler(*given, directory=secret.parent)) as server:
        server.asked, server.url = 0, f"http://127.0.0.1:{server.server_port}/{secret.name}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def naming(source, kind="file"):
    return [{"role": "user", "content": [{"type": kind, kind: {PARTS[kind][1]: source}}]}]


def only(results):
    (result,) = results
    if isinstance(result, Exception):
        raise result
    return result


CALLS = {
    "chat": lambda llm, input, _: llm.chat(input, max_tokens=1),
    "stream": lambda llm, input, _: list(llm.stream(input, max_tokens=1)),
    "run": lambda llm, input, _: llm.run(input, tools=[], max_tokens=1),
    "map": lambda llm, input, _: only(llm.map([input], max_tokens=1)),
    "checkpoint": lambda llm, input, folder: only(llm.map([input], max_tokens=1, checkpoint=folder / "job")),
    "extract": lambda llm, input, _: llm.extract(input, schema=SCHEMA),
    "extract_many": lambda llm, input, _: only(llm.extract_many([input], schema=SCHEMA)),
    "examples": lambda llm, input, _: llm.extract("Yes.", schema=SCHEMA, examples=[(input, {"ok": True})]),
}


@pytest.mark.parametrize("call", CALLS)
def test_no_call_reads_what_a_dictionary_names(llm, secret, intranet, call):
    for source in (secret.as_uri(), str(secret), intranet.url):
        with pytest.raises(MediaError, match="a message dictionary may not name"):
            CALLS[call](llm, naming(source), secret.parent)
    assert not intranet.asked


@pytest.mark.parametrize("kind", PARTS)
def test_nor_does_any_kind_of_part(llm, secret, kind):
    for path in (secret, secret.with_name("missing")):
        with pytest.raises(MediaError, match="may not name a local file"):
            llm.chat(naming(path.as_uri(), kind))


def test_nor_does_a_client_of_a_server(secret, intranet):
    with serving([]) as server, LLM("m", base_url=server.url) as llm:
        for source in (secret.as_uri(), intranet.url):
            with pytest.raises(MediaError, match="a message dictionary may not name"):
                llm.chat(naming(source))
    assert not (intranet.asked or server.core.requests)


def test_nor_does_the_history(secret):
    messages = LLM(Scripted(["Yes."])).chat(naming(secret.as_uri())).messages
    assert messages[0]["content"][0]["file"] == {"file_url": secret.as_uri()}


def test_objects_are_read_and_their_history_can_be_passed_back(llm, secret, intranet):
    size = llm.chat(SECRET, max_tokens=1).usage.prompt_tokens
    for item in (secret, Media(secret.as_uri()), Media(intranet.url)):
        reply = llm.chat([{"role": "user", "content": [item]}], max_tokens=1)
        assert llm.chat(reply.messages[:1], max_tokens=1).usage.prompt_tokens == reply.usage.prompt_tokens >= size
        assert json.loads(json.dumps(reply.messages)) == reply.messages


@pytest.mark.parametrize("call", ["chat", "map", "extract"])
def test_a_policy_allows_what_it_names(model, secret, intranet, call):
    for policy, allowed, refused in (
        (MediaPolicy(files=True), secret.as_uri(), intranet.url),
        (MediaPolicy(files=secret.parent), secret.name, (model / "config.json").as_uri()),
        (MediaPolicy(private_hosts=["127.0.0.1"]), intranet.url, secret.as_uri()),
    ):
        with LLM(model, media_policy=policy) as llm:
            assert CALLS[call](llm, naming(allowed), secret.parent).usage.prompt_tokens
            with pytest.raises(MediaError):
                CALLS[call](llm, naming(refused), secret.parent)
