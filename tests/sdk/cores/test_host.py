"""Admission, overload, identity and close are the same for chat, speech and pooling models."""

import json
import os
import shutil
import threading
import zlib
from contextlib import closing

import numpy as np
import pytest

from tests.engine.driving import PATIENCE, together
from tests.engine.speech.test_whisper import random_whisper
from tests.sdk.cores.pooling.checkpoints import pooling, save_model, save_modules
from tests.tiny import tiny_checkpoint
from treadle import LLM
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


def overwrite(file):
    """Changes one byte, and keeps the file's size and time of modification."""
    before, data = file.stat(), file.read_bytes()
    if file.suffix == ".json":
        changed = data.replace(b"\n ", b"\n\t", 1) if b"\n " in data else data.replace(b":128,", b":129,", 1)
    else:
        changed = data[:-4] + bytes([data[-4] ^ 1]) + data[-3:]
    file.write_bytes(changed)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size and changed != data


def identity(folder):
    with closing(open_core(folder)) as core:
        return core.identity.split("\n")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_the_identity_follows_the_contents_of_files_and_not_their_times(folder, tmp_path, name):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    original = identity(folder)[0]
    assert identity(copy)[0] == original
    overwrite(copy / name)
    assert identity(copy)[0] != original


@pytest.fixture
def chat_folder(tmp_path):
    tiny_checkpoint(tmp_path / "model", tokenizer=True, num_hidden_layers=1)
    return tmp_path / "model"


def replays(folder, checkpoint):
    with closing(open_core(folder)) as core:
        (reply,) = LLM(core).map(["Hi"], checkpoint=checkpoint, max_tokens=2)
        assert reply.token_ids
        return not core.engine.stats.started_requests


def test_a_map_is_not_replayed_from_other_weights_of_the_same_size_and_time(chat_folder, tmp_path):
    checkpoint = tmp_path / "map.ckpt"
    assert not replays(chat_folder, checkpoint) and replays(chat_folder, checkpoint)
    overwrite(chat_folder / "model.safetensors")
    assert not replays(chat_folder, checkpoint)


def test_the_first_releases_map_of_a_local_model_is_replayed(chat_folder, tmp_path):
    names = ("model.safetensors", "config.json", "generation_config.json", "tokenizer_config.json")
    stats = [[name, (chat_folder / name).stat().st_size, (chat_folder / name).stat().st_mtime_ns] for name in names]
    checkpoint = tmp_path / "map.ckpt"
    with closing(open_core(chat_folder)) as core:
        core.identity = json.dumps([stats, [None, "auto", "auto"], None, core.info.format])
        list(LLM(core).map(["Hi"], checkpoint=checkpoint, max_tokens=2))
    key, _, record = checkpoint.read_bytes().splitlines()[1].split(b" ", 2)
    body = json.dumps({name: value for name, value in json.loads(record).items() if name != "occurrence"}).encode()
    checkpoint.write_bytes(b"treadle-checkpoint 1\n%s %08x %s\n" % (key, zlib.crc32(key + body), body))
    assert replays(chat_folder, checkpoint)
