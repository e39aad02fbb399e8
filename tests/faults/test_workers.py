"""A failed step or a crashed worker is a clear error for its own requests, and the next ones are served."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from fcntl import ioctl
from termios import FIONREAD

import openai
import pytest

from tests.faults.processes import descendants
from tests.multimodal.samples import saved
from tests.sdk.server.serving import PATIENCE, eventually, serving
from tests.tiny_media import picture
from treadle import LLM, Image, MediaError, SchemaError, ServerError
from treadle.cores import open_core
from treadle.cores.host import HostedJob
from treadle_engine.scheduling.scheduler import Scheduler

SHORT = {"max_tokens": 5, "temperature": 0}


def fail_once(monkeypatch, owner, name, after=0):
    real, calls = getattr(owner, name), iter(range(after))

    def failing(*arguments):
        if next(calls, None) is None:
            monkeypatch.undo()
            raise MemoryError("no room")
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)


@pytest.fixture(scope="module")
def local(seer):
    with serving(open_core(str(seer))) as served:
        yield served


@pytest.mark.parametrize("stage", ["forward", "head", "encode"])
def test_a_failed_step_is_a_500_or_an_error_event(local, monkeypatch, stage):
    with LLM("m", base_url=local.url) as llm:
        shown = [Image(picture(30, 20, seed=len(stage))), "What is it?"]
        fail_once(monkeypatch, local.core.engine.model, stage)
        with pytest.raises(MediaError if stage == "encode" else ServerError, match=r"memory|no room"):
            llm.chat(shown, **SHORT)
        assert llm.chat(shown, ignore_eos=True, **SHORT).usage.completion_tokens == 5
    if stage != "encode":
        expected = local.create(**SHORT).choices[0].message.content
        fail_once(monkeypatch, local.core.engine.model, stage, after=2)
        with pytest.raises(openai.APIError, match=r"memory|no room"):
            list(local.create(stream=True, extra_body={"ignore_eos": True}, **SHORT))
        assert local.create(**SHORT).choices[0].message.content == expected
    assert local.metric("kv_cache_usage_ratio") == 0 and local.http.get("/health").is_success


def test_a_model_whose_scheduler_breaks_is_loaded_again(local, monkeypatch):
    def corrupt(scheduler):
        monkeypatch.undo()
        scheduler._admit()
        scheduler.running.clear()
        raise MemoryError

    expected = local.create(**SHORT).choices[0].message.content
    eventually(lambda: not local.core.engine._runner.tracker.requests)
    schedule = Scheduler.schedule
    monkeypatch.setattr(Scheduler, "schedule", lambda own: corrupt(own) if own.waiting else schedule(own))
    assert local.post(**SHORT).status_code == 500
    assert local.create(**SHORT).choices[0].message.content == expected


def test_an_answer_that_cannot_be_delivered_is_an_error(local, monkeypatch):
    put = HostedJob.put
    monkeypatch.setattr(HostedJob, "put", lambda job, item, **how: 1 / 0 if how else put(job, item))
    assert "could not deliver" in local.post(ignore_eos=True, **SHORT).text


def has_work(worker):
    """Whether something waits on a stopped worker's standard input."""
    pipe = os.open(f"/proc/{worker.pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK)
    try:
        return int.from_bytes(ioctl(pipe, FIONREAD, bytes(4)), sys.byteorder) > 0
    finally:
        os.close(pipe)


def see(llm, number):
    return llm.chat([Image(saved(picture(30, 20, seed=number))), "What is it?"], ignore_eos=True, **SHORT)


def follow(llm, number):
    return llm.chat("Go on.", grammar=f'start: "a{number}" /[a-z]{{9}}/', **SHORT)


@pytest.mark.parametrize(
    ("module", "ask", "error", "cause"),
    [("isolation", see, MediaError, "crashed its decoder"), ("grammar", follow, SchemaError, "crashed the process")],
)
def test_a_worker_that_crashes_at_work_fails_that_request_alone(server, module, ask, error, cause):
    with LLM(server.model, base_url=server.url) as llm, ThreadPoolExecutor(1) as pool:
        ask(llm, 1)
        (worker,) = descendants(server.process.pid, module)
        worker.suspend()
        unlucky = pool.submit(ask, llm, 2)
        eventually(lambda: has_work(worker))
        assert llm.chat("Meanwhile.", ignore_eos=True, **SHORT).usage.completion_tokens == 5
        worker.send_signal(signal.SIGKILL)
        with pytest.raises(error, match=cause):
            unlucky.result(PATIENCE)
        assert ask(llm, 2).usage.completion_tokens == 5
    assert not worker.is_running()
