"""The key and the rule on other sites, on every route that there is."""

import re
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.sdk.server.serving import HELLO, serving
from treadle import LLM, TreadleError
from treadle.flags.arguments import parse
from treadle.flags.errors import UsageError
from treadle.flags.serving import settings_of

KEY = {"Authorization": "Bearer sesame"}
BROWSER = {"User-Agent": "Mozilla/5.0"}
FOREIGN = {"Origin": "https://elsewhere.example"}


@pytest.fixture(scope="module")
def server():
    with serving(["ok"] * 20, api_key=["sesame", "other"]) as served:
        yield served


def every_route(server):
    paths = server.http.get("/openapi.json", headers=KEY).json()["paths"]
    listed = [(method, re.sub(r"\{.*?\}", "x", path)) for path in paths.keys() - {"/health"} for method in paths[path]]
    assert len(listed) > 25
    return [*listed, ("get", "/"), ("get", "/docs"), ("get", "/openapi.json"), ("post", "/playground/run")]


def handshake(server, headers=None, **options):
    try:
        with connect(f"ws{server.url[4:]}/v1/realtime", additional_headers=headers, proxy=None, **options):
            return 101
    except InvalidStatus as refused:
        return refused.response.status_code


def test_every_route_needs_the_key_and_refuses_other_sites(server):
    for method, path in every_route(server):
        assert server.http.request(method, path).status_code == 401, path
        response = server.http.request(method, path, headers=KEY | FOREIGN, files={"file": b"form"})
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers, path


def test_so_does_the_websocket(server):
    assert handshake(server) == handshake(server, {"Authorization": "Bearer wrong"}) == 401
    assert handshake(server, KEY | FOREIGN) == 403
    assert handshake(server, KEY) not in (401, 403)
    assert handshake(server, subprotocols=["realtime", "openai-insecure-api-key.sesame"]) not in (401, 403)


def test_each_way_of_giving_the_key(server):
    assert server.http.get("/v1/models", headers={"X-Api-Key": "other"}).status_code == 200
    assert server.http.get("/docs", auth=("anyone", "sesame")).status_code == 200
    assert server.http.get("/docs", auth=("sesame", "")).status_code == 401
    assert server.http.get("/", headers={"Accept": "text/html"}).headers["www-authenticate"].startswith("Basic")
    assert server.http.post("/v1/messages").json()["error"]["type"] == "authentication_error"


def test_keys_share_no_cache(server):
    for key in ("sesame", "other", "sesame"):
        server.http.post("/v1/chat/completions", json={"messages": HELLO}, headers={"X-Api-Key": key})
    first, second, third = (request.cache_scope for request in server.core.requests[-3:])
    assert first == third != second and "sesame" not in first


def test_counting_tokens_has_the_keys_scope_too(server, monkeypatch):
    """It opens media, which is remembered by the id that its sender gave it."""
    scopes = []
    monkeypatch.setattr(server.core, "prompt_tokens", lambda request: scopes.append(request.cache_scope) or [1])
    for path, body in (
        ("/tokenize", {"messages": HELLO}),
        ("/v1/messages/count_tokens", {"messages": HELLO}),
        ("/v1/responses/input_tokens", {"input": "Hello"}),
        ("/v1/responses", {"input": "Hello", "truncation": "auto"}),
    ):
        server.http.post(path, json=body, headers=KEY).raise_for_status()
    assert scopes == [server.core.requests[-1].cache_scope] * 4 and all(scopes)


def test_with_no_key_no_route_answers_to_another_sites_name():
    with serving([]) as server:
        host = f"rebound.example:{server.http.base_url.port}"
        for headers in ({}, BROWSER, {"Origin": f"http://{host}"}):  # a page's own GET has no Origin
            for method, path in [*every_route(server), ("get", "/health")]:
                response = server.http.request(method, path, headers={"Host": host} | headers)
                assert response.status_code == 403 and f"--allow-origin http://{host}" in response.text, path
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
            assert handshake(SimpleNamespace(url=f"http://{host}"), sock=connection) == 403


def test_the_names_that_a_server_with_no_key_answers_to():
    with serving([], host="box.example", origins=frozenset(["https://proxy.example"])) as server:

        def answered(hosts, headers):
            get = server.http.get
            return [host for host in hosts if get("/v1/models", headers={"Host": host} | headers).is_success]

        own = ["127.0.0.1", "[::1]:1", "10.1.2.3:80", "LocalHost.:1", "a.localhost", "box.example:1", "proxy.example"]
        others = ["localhost.example", "127.0.0.1.example", "a.example@localhost", "a.proxy.example", "[::1", ""]
        assert answered([*own, *others, "treadle:8000"], BROWSER) == own
        assert answered([*own, *others, "treadle:8000"], {}) == [*own, "treadle:8000"]


def test_with_a_key_any_name_will_do(server):
    assert server.http.get("/v1/files", headers={"Host": "proxy.example"} | BROWSER | KEY).status_code == 200


def test_the_docker_image_does_not_start_without_a_key(monkeypatch):
    dockerfile = (Path(__file__).parents[4] / "Dockerfile").read_text()
    for name, value in re.findall(r"(TREADLE_\w+)=(\S+)", " ".join(re.findall(r"^ENV .*", dockerfile, re.MULTILINE))):
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("TREADLE_API_KEY", raising=False)
    with pytest.raises(UsageError, match="set TREADLE_API_KEY"):
        settings_of(parse(["serve", "m"]))
    assert settings_of(parse(["serve", "m", "--api-key", "sesame"])).keys == ["sesame"]
    monkeypatch.setenv("TREADLE_REQUIRE_API_KEY", "0")
    assert not settings_of(parse(["serve", "m"])).keys


def test_a_site_that_is_allowed():
    with serving([], api_key="sesame", origins=frozenset(FOREIGN.values())) as server:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        assert server.http.options("/v1/chat/completions", headers=FOREIGN | asking).status_code == 200
        assert server.http.get("/v1/models", headers=FOREIGN).status_code == 401
        response = server.http.get("/v1/models", headers=FOREIGN | KEY)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, FOREIGN["Origin"])
        assert server.http.get("/v1/models", headers={"Origin": "https://third.example"} | KEY).status_code == 403


def test_routes_that_change_the_server_are_off(server):
    for path in ("/profile", "/sleep", "/wake_up"):
        response = server.http.post(path, headers=KEY)
        assert response.status_code == 403 and "--allow-" in response.text


def test_no_route_lets_a_request_name_a_folder_to_load(tmp_path):
    bodies = {
        "/v1/chat/completions": {"messages": HELLO},
        "/v1/completions": {"prompt": [1]},
        "/v1/responses": {"input": "Hello"},
        "/v1/messages": {"messages": HELLO, "max_tokens": 1},
        "/playground/run": {"messages": HELLO},
    }
    with serving([]) as server:
        for path, body in bodies.items():
            assert server.http.post(path, json=body | {"model": str(tmp_path)}).status_code == 404, path
            assert "--adapter" in server.http.post(path, json=body | {"adapter": str(tmp_path)}).text, path
        with pytest.raises(TreadleError, match="no model"):
            LLM(str(tmp_path), base_url=server.url)
        with LLM("m", base_url=server.url) as llm, pytest.raises(TreadleError, match="--adapter"):
            llm.chat("Hello", adapter=str(tmp_path))
    assert not server.core.requests


def test_only_listed_adapters_can_be_named():
    with serving(["ok"], adapters={"legal": "some/folder"}) as server:
        assert server.post(adapter="some/folder").status_code == 400
        assert server.post(adapter="legal").status_code == 200
    assert [request.sampling["adapter"] for request in server.core.requests] == ["some/folder"]
