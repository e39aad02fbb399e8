"""Admission, overload, identity and close are the same for chat, speech and pooling models."""

import threading
from contextlib import closing

import numpy as np
import pytest

from tests.engine.driving import PATIENCE, together
from tests.pooling.checkpoints import pooling, save_model, save_modules
from tests.speech.test_whisper import random_whisper
from tests.tiny import tiny_checkpoint
from treadle.cores import open_core
from treadle.cores.pooling import pooling_request
from treadle.cores.speech import speech_request
from treadle.intake import chat_request
from treadle_types.errors import OverloadedError, ServerError

SOUND = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
REQUESTS = {
    "chat": lambda: chat_request("Hi", max_tokens=1),
    "speech": lambda: speech_request(SOUND, voice_detection=False, language="en", beams=1),
    "pooling": lambda: pooling_request("embed", ["one"]),
}


@pytest.fixture(scope="module", params=REQUESTS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def folder(kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp(kind)
    if kind == "chat":
        tiny_checkpoint(folder, tokenizer=True, num_hidden_layers=1)
    elif kind == "speech":
        random_whisper(folder)
    else:
        save_model(folder)
        save_modules(folder, pooling(pooling_mode_mean_tokens=True))
    return folder


def wait(job, each=False):
    ready = threading.Event()
    job.when_ready(ready.set, each)
    assert ready.wait(PATIENCE)


def finish(job):
    wait(job)
    while job.drain():
        pass


@pytest.mark.parametrize(("max_sequences", "max_waiting"), [(1, 0), (1, 2), (34, 0)])
def test_max_sequences_and_max_waiting_bound_the_requests_in_flight(kind, folder, max_sequences, max_waiting):
    request = REQUESTS[kind]()
    with closing(open_core(folder, max_sequences=max_sequences, max_waiting=max_waiting)) as core:
        with together():
            first, *others = (core.submit(request) for _ in range(max_sequences + max_waiting))
            if kind != "pooling":  # a request that has reached the engine still counts
                wait(first, each=True)
            with pytest.raises(OverloadedError, match="max_waiting"):
                core.submit(request).drain()
            for job in (first, *others):
                job.drain()  # none was refused
            for job in (first, *others[1:]):
                job.cancel()
            replacement = core.submit(request)
        for job in (replacement, *others[:1]):
            finish(job)
        for _ in range(3):  # a request's place is free by the time that its last item can be read
            finish(core.submit(request))


def test_closing_fails_the_requests_in_flight_and_later_ones(kind, folder):
    request, core = REQUESTS[kind](), open_core(folder)
    closer = threading.Thread(target=core.close)
    with together():
        job = core.submit(request)
        closer.start()
        wait(job)
    closer.join(PATIENCE)
    core.close()
    for ended in (job, core.submit(request)):
        with pytest.raises(ServerError, match="the model is closed"):
            finish(ended)
