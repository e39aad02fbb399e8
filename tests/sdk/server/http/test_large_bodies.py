"""A very large body costs little, and gives way to other requests while it is read."""

import gc
import json
import threading
import weakref
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partialmethod
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sdk.server.serving import HELLO, PATIENCE, Steered, eventually, serving
from treadle import LLM, ContextLengthError
from treadle.concurrency import pacing
from treadle.server.api.common.length import MIN_MESSAGE_LIMIT
from treadle.server.http import bodies as intake
from treadle.server.http.errors import HttpError
from treadle.server.settings import ServerSettings
from treadle.testing import Scripted

TOO_MANY = MIN_MESSAGE_LIMIT + 1
PART = {"type": "text", "text": "Hello"}


def with_context(core, tokens):
    core.info = replace(core.info, max_context=tokens)
    return core


@pytest.mark.parametrize("messages", [HELLO * TOO_MANY, [{"role": "user", "content": [PART] * TOO_MANY}]], ids=len)
def test_too_many_messages_are_refused_before_any_is_read(messages, monkeypatch):
    with serving(with_context(Scripted([]), 8192)) as server:
        with LLM("m", base_url=server.url) as llm, pytest.raises(ContextLengthError, match="limit of 16,384 messages"):
            llm.chat(messages)
        monkeypatch.setattr("treadle.intake.messages._part", None)
        for path, body in {
            "/v1/chat/completions": {"messages": messages, "truncate_prompt_tokens": 100},
            "/playground/run": {"messages": messages},
            "/tokenize": {"messages": messages},
            "/v1/messages": {"messages": messages, "max_tokens": 1},
            "/v1/messages/count_tokens": {"messages": messages},
            "/v1/responses": {"input": messages},
            "/v1/responses/input_tokens": {"input": messages},
            "/v1/extract": {"input": messages, "schema": {}},
        }.items():
            response = server.http.post(path, json=body)
            assert response.status_code == 400 and "limit of 16,384 messages" in response.text, path
    assert not server.core.requests


def test_as_many_as_could_fit_in_the_context_are_taken():
    with serving(with_context(Scripted(["Yes."]), TOO_MANY)) as server:
        assert server.post(messages=HELLO * TOO_MANY).is_success


def test_reading_a_large_body_sleeps_only_while_another_request_is_under_way(monkeypatch):
    sleeps, ticks = [], count()
    monkeypatch.setattr(pacing, "time", SimpleNamespace(thread_time=lambda: next(ticks), sleep=sleeps.append))
    values = 2 * intake.QUICK_VALUES
    with serving(other := Steered(), {"large": Scripted(["Yes."] * 2)}) as server:
        server.post(model="large", metadata=[0] * values).raise_for_status()
        assert not sleeps
        waiting = {"model": "m", "messages": HELLO, "stream": True}
        with server.http.stream("POST", "/v1/chat/completions", json=waiting):
            other.next_job()
            server.post(model="large", metadata=[0] * values).raise_for_status()
    assert len(sleeps) >= values // intake.WINDOW and set(sleeps) == {3}  # for each tick of work


@contextmanager
def stalling_workers():
    """Each worker stops once it has handed over its result, as it may on a busy machine."""

    def stall(future, hand_over, value):
        hand_over(future, value)
        if threading.current_thread().name.startswith("treadle-server"):
            free.wait(PATIENCE)

    free = threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("set_result", "set_exception"):
            patch.setattr(Future, name, partialmethod(stall, getattr(Future, name)))
        try:
            yield
        finally:
            free.set()


@pytest.mark.parametrize("field", ["metadata", "messages", "tools", "unknown"])
def test_no_full_collection_has_to_walk_a_body_of_many_arrays(field, monkeypatch, request):
    """It would hold the GIL throughout. So none is due while the body is held, and it is freed without one."""

    def parse(*arguments):
        events.append(gc.get_threshold()[2])
        body = intake.parse_json(*arguments)
        if field in body and len(body[field]) == arrays:
            body[field][arrays // 2].append(marker := set())  # which, unlike a list, can be watched
            weakref.finalize(marker, events.append, "freed")
        return body

    def set_threshold(*thresholds):
        gc.set_threshold(*thresholds)
        if thresholds == usual:
            events.append("resumed")

    monkeypatch.setattr("treadle.server.calls.parse_json", parse)
    monkeypatch.setattr(intake, "gc", SimpleNamespace(get_threshold=gc.get_threshold, set_threshold=set_threshold))
    events, usual, arrays = [], gc.get_threshold(), intake.QUICK_VALUES
    gc.disable()
    request.addfinalizer(gc.enable)
    with serving(Scripted(["Yes."] * 2)) as server, stalling_workers():
        server.post(**{field: [[None]] * arrays})
        eventually(lambda: "resumed" in events)
        server.post()
        assert events == [intake.RARE_FULL_COLLECTIONS, "freed", "resumed", usual[2]]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\[]{},é', max_size=8)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner))


@given(VALUES, st.integers(1, 40), st.sampled_from([None, 1]))
def test_parsing_by_windows_gives_the_same_values(value, window, indent):
    text = json.dumps({"value": value}, indent=indent).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intake, "QUICK_VALUES", 0)
        patch.setattr(intake, "WINDOW", window)
        assert intake.parse_json(bytearray(text), ServerSettings()) == {"value": value}
        with pytest.raises(HttpError, match="not JSON"):
            intake.parse_json(bytearray(text[: len(text) // 2]), ServerSettings())


@pytest.mark.parametrize(
    "text", ["[1,]", "[,1]", "[1 2]", "[1,,2]", "[1, ,2]", '{"a":1,}', '{"a" 1}', "{1:2}", '{"a":}', "[1}", "1}{"]
)
def test_parsing_by_windows_is_as_strict(text, monkeypatch):
    monkeypatch.setattr(intake, "QUICK_VALUES", 0)
    with pytest.raises(HttpError, match="not JSON"):
        intake.parse_json(bytearray(f'{{"value": {text}}}'.encode()), ServerSettings())


def test_the_deepest_body_that_is_allowed_is_parsed_by_windows(monkeypatch):
    monkeypatch.setattr(intake, "QUICK_VALUES", 0)
    text = '{"a":' * 256 + json.dumps("x" * intake.WINDOW) + "}" * 256
    assert intake.parse_json(bytearray(text.encode()), ServerSettings()) == json.loads(text)
