"""Requests with the fields that Codex 0.177 and Claude Code 2.1 were seen to send, and bodies of any shape."""

import json
from functools import reduce
from operator import getitem

import pytest

from tests.sdk.server.serving import Replay, serving
from treadle.cores import End, Update
from treadle_types.events import TextEvent

COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
CACHED = {"cache_control": {"type": "ephemeral"}}
FUNCTION = {"type": "function", "name": "run", "description": "Run it.", "strict": False, "parameters": COMMAND}
CODEX = {
    "model": "m",
    "stream": True,
    "input": [
        {"type": "message", "id": "msg_1", "role": "developer", "content": [{"type": "input_text", "text": "Code."}]},
        {"type": "message", "id": "msg_2", "role": "user", "content": [{"type": "input_text", "text": "List."}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Easy."}], "encrypted_content": "gAAAA"},
        {
            "type": "message",
            "status": "completed",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "OK."}],
        },
        {"type": "function_call", "id": "fc_1", "name": "run", "arguments": '{"cmd": "ls"}', "call_id": "call_1"},
        {"type": "function_call_output", "id": "fco_1", "call_id": "call_1", "output": "a.py"},
    ],
    "tools": [
        FUNCTION,
        {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [FUNCTION]},
        {"type": "custom", "name": "patch", "format": {"type": "text"}},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread-1",
    "client_metadata": {"thread_id": "thread-1"},
}
CLAUDE_CODE = {
    "model": "m",
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "List."}]},
        {"role": "system", "content": "# Environment"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Easy.", "signature": "EqQB"},
                {"type": "text", "text": "OK."},
                {"type": "tool_use", "id": "call_1", "name": "run", "input": {"cmd": "ls"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "call_1",
                    "content": [{"type": "tool_reference", "tool_name": "found"}],
                    "is_error": False,
                    **CACHED,
                }
            ],
        },
    ],
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1;"},
        {"type": "text", "text": "Code.", **CACHED},
    ],
    "tools": [
        {"name": "run", "description": "Run it.", "input_schema": COMMAND},
        {"name": "found", "input_schema": COMMAND, "defer_loading": True},
        {"name": "hidden", "input_schema": COMMAND, "defer_loading": True},
    ],
    "metadata": {"user_id": "someone"},
    "max_tokens": 32000,
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
    "stream": True,
}
COMPLETION = {
    "prompt": [[1]],
    "echo": False,
    "logprobs": 1,
    "max_tokens": 1,
    "n": 1,
    "stream_options": {"include_usage": True},
}


@pytest.mark.parametrize(
    ("path", "body", "last_event", "roles", "tools"),
    [
        ("/v1/responses", CODEX, "response.completed", "system user assistant tool", "run goals__run patch"),
        ("/v1/messages?beta=true", CLAUDE_CODE, "message_stop", "system user system assistant tool", "run found"),
    ],
)
def test_a_turn(path, body, last_event, roles, tools):
    with serving(["Done."]) as server:
        assert f"event: {last_event}\n" in server.http.post(path, json=body).text
    (request,) = server.core.requests
    assert [turn.role for turn in request.turns] == roles.split()
    assert [tool["function"]["name"] for tool in request.tools] == tools.split()
    said = request.turns[-2]
    assert (request.turns[0].parts, said.reasoning, said.parts) == (("Code.",), "Easy.", ("OK.",))
    assert [(call.id, call.arguments) for call in said.calls] == [(request.turns[-1].call_id, {"cmd": "ls"})]


def places(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        yield (*path, key)
        if member != COMMAND:
            yield from places(member, (*path, key))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/responses", CODEX | {"store": True}), ("/v1/messages", CLAUDE_CODE), ("/v1/completions", COMPLETION)],
)
def test_no_member_with_a_value_of_any_kind_fails_the_server(path, body):
    with serving(Replay(Update(0, [TextEvent("ok")], [1], end=End("stop", 1)))) as server:
        for *parents, last in places(body):
            for value in (None, True, -1, float("nan"), 10**30, "", "\ud800", [], [[]], [{}], {}, {"type": []}):
                changed = json.loads(json.dumps(body | {"stream": False}))
                reduce(getitem, parents, changed)[last] = value
                response = server.http.post(path, content=json.dumps(changed))
                assert response.status_code < 500, (parents, last, value)
