"""Text, pictures, schemas and tools through the real command, with a fifth dropped and too small a cache."""

import base64
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection

import jsonschema
import psutil
import pytest

from tests.faults.processes import descendants
from tests.multimodal.samples import saved
from tests.sdk.server.serving import eventually
from tests.tiny_media import picture

CLIENTS = 12
KINDS = ("text", "picture", "schema", "tools")


def new_schema(rng):
    """Half are one of three, and half have never been seen."""
    name = f"n{rng.choice([rng.randrange(3), rng.randrange(10**6)])}"
    members = {name: {"type": "integer", "minimum": 0, "maximum": 99}, "s": {"type": "string", "maxLength": 6}}
    return {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}


def new_request(rng, kind):
    """Its fields, and the schema that its answer must meet."""
    text = "Some opening. " * rng.randrange(4) + rng.randbytes(rng.randint(1, 30)).hex()
    content, schema = [{"type": "text", "text": text}], new_schema(rng)
    fields = {"messages": [{"role": "user", "content": content}], "temperature": 1, "seed": rng.randrange(1000)}
    if kind == "picture":
        data = saved(picture(rng.randint(20, 60), 20, seed=rng.randrange(1000)))
        url = "data:image/png;base64," + base64.b64encode(data).decode()
        content.insert(0, {"type": "image_url", "image_url": {"url": url}})
    if kind == "schema":
        return fields | {"structured_outputs": {"json": schema}, "show_schema": False}, schema
    if kind == "tools":
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
        return fields | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}, schema
    return fields | {"max_tokens": rng.randint(1, 40), "ignore_eos": True, "n": rng.choice([1, 1, 2])}, None


def ask(server, number):
    rng, kind, dropped = random.Random(number), KINDS[number % 4], number % 5 == 0
    fields, schema = new_request(rng, kind)
    fields |= {"model": server.model, "stream": dropped}
    if dropped and not schema:
        fields["max_tokens"] = 500
    connection = HTTPConnection("127.0.0.1", server.http.base_url.port, timeout=120)
    try:
        connection.request("POST", "/v1/chat/completions", json.dumps(fields))
        if dropped and rng.random() < 0.3:
            return "dropped"  # before it was even admitted
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            if dropped:
                for _ in range(rng.randrange(4)):
                    response.readline()
                return "dropped"
            answer = json.load(response)
    finally:
        connection.close()
    message = answer["choices"][0]["message"]
    if schema:
        text = message["tool_calls"][0]["function"]["arguments"] if kind == "tools" else message["content"]
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))
    else:
        assert answer["usage"]["completion_tokens"] == fields["max_tokens"] * fields["n"]
    return kind


def soak(server, numbers):
    """The outcomes, and then the resident bytes of the idle server and of each of its workers."""
    with ThreadPoolExecutor(CLIENTS) as clients:
        outcomes = Counter(clients.map(partial(ask, server), numbers))
    eventually(lambda: not any(map(server.metric, ("requests_running", "requests_waiting", "kv_cache_usage_ratio"))))
    processes = [psutil.Process(server.process.pid), *descendants(server.process.pid)]
    return outcomes, {process.pid: process.memory_info().rss for process in processes}


@pytest.mark.parametrize(
    ("warming", "count"), [(range(100), 100), pytest.param(range(5000, 8000), 5000, marks=pytest.mark.slow)]
)
def test_a_soak_frees_every_page_and_memory_does_not_grow(server, warming, count):
    """The caches, each of which is bounded, fill while it warms. The short form cannot fill them, and so repeats."""
    _, before = soak(server, warming)
    preempted, cancelled = server.metric("preemptions_total"), server.metric("requests_total", outcome="cancelled")
    outcomes, after = soak(server, range(count))
    preempted = server.metric("preemptions_total") - preempted
    cancelled = server.metric("requests_total", outcome="cancelled") - cancelled
    first, last = (sum(sizes[pid] for pid in before.keys() & after.keys()) for sizes in (before, after))
    own = [sizes[server.process.pid] for sizes in (before, after)]
    print(f"{preempted:.0f} preemptions, {cancelled:.0f} cancelled")
    print(f"KiB: the server, {own[0] >> 10} to {own[1] >> 10}; with its workers, {first >> 10} to {last >> 10}")
    assert outcomes == dict.fromkeys([*KINDS, "dropped"], count // 5)
    assert preempted and cancelled >= count // 20
    assert not server.metric("requests_total", outcome="error")
    assert last < 1.02 * first and own[1] < 1.02 * own[0]
