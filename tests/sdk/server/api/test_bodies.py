"""Request bodies: the errors that name a field, and the fields that OpenAPI lists."""

import json

import pytest

from tests.sdk.server.serving import HELLO, serving
from treadle.server.api.common import body
from treadle.server.api.messages.body import MessagesBody
from treadle.testing import Scripted
from treadle_types.options import SAMPLING_OPTIONS

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"


@pytest.fixture(scope="module")
def server():
    with serving(Scripted(["ok"] * 10)) as served:
        yield served


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"max_output_tokens": "5"}, "max_output_tokens", None),
        ({"store": 0}, "store", None),
        ({"instructions": "\ud800"}, "instructions", None),
        ({"text": {"colour": "red"}}, "text.colour", "unsupported_parameter"),
        ({"background": True}, "background", "unsupported_parameter"),
        ({"truncation": "middle"}, "truncation", "unsupported_value"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "missing_required_parameter"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type", "unsupported_value"),
        (
            {"input": [*HELLO, {"role": "user", "content": [{"type": "text", "text": 1}]}]},
            "input[1].content[0].text",
            None,
        ),
    ],
)
def test_an_error_has_the_path_of_its_field(server, fields, param, code):
    error = server.http.post(RESPONSES, content=json.dumps({"input": "Hello", **fields})).json()["error"]
    assert (error["param"], error["code"]) == (param, code)
    assert error["message"].startswith(f"{param} ")


@pytest.mark.parametrize("nested", [False, True])
def test_a_function_reaches_the_prompt_in_the_clients_order(server, nested):
    function = {"parameters": {"type": "object"}, "name": "f", "description": "Does it."}
    server.post(tools=[{"function": function} if nested else function]).raise_for_status()
    assert list(server.core.requests[-1].tools[0]["function"].items()) == list(function.items())


def test_openapi_lists_every_sampling_option_that_a_route_takes(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    for path, lacking in {
        CHAT: set(),
        "/v1/completions": {"max_completion_tokens", "top_logprobs"},
        RESPONSES: {"n", "logprobs", "max_tokens", "max_completion_tokens"},
        "/v1/messages": {"n", "logprobs", "top_logprobs", "max_completion_tokens", "stop"},
    }.items():
        listed = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
        assert SAMPLING_OPTIONS.keys() - listed.keys() == lacking
        assert (listed["temperature"]["minimum"], listed["temperature"]["maximum"]) == (0, 100)
        assert "service_tier" in listed
    assert "$ref" not in json.dumps([item.get("requestBody") for path in paths.values() for item in path.values()])


def test_a_long_list_of_objects_gives_way_after_each(monkeypatch):
    calls = []
    monkeypatch.setattr(body, "pace", lambda: calls.append(None))
    MessagesBody.parse({"messages": HELLO, "max_tokens": 1, "system": [{"type": "text", "text": "Hello"}] * 100})
    assert len(calls) > 100
