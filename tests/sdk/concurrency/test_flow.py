"""Waiting and cancelling, from threads and from asyncio."""

import asyncio
import signal
import threading

import pytest

from tests.sdk.held import Held, echo, say
from treadle import LLM, AsyncLLM, ModelError, RequestError, ServerError


def test_leaving_or_dropping_a_stream_cancels_it():
    model = Held(lambda job: say(job, "a"))
    with LLM(model).stream("x") as stream:
        next(stream)
        assert not model.jobs[0].cancelled
    for _ in LLM(model).stream("x"):
        break
    assert [job.cancelled for job in model.jobs] == [True, True]
    with pytest.raises(RequestError, match="not read to its end"):
        _ = stream.reply


@pytest.mark.parametrize("call", ["chat", "stream", "run", "map"])
def test_ctrl_c_cancels(call):
    model = Held()

    def interrupt():
        model.arrivals.get(timeout=30)
        threading.Event().wait(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            list(getattr(LLM(model), call)(["x", "y"]))
    finally:
        signal.signal(signal.SIGINT, before)
    assert model.jobs and all(job.cancelled for job in model.jobs)


def test_cancelling_a_task_cancels_its_request():
    model = Held()

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(AsyncLLM(model).chat("x"), 0.01)

    asyncio.run(main())
    assert model.jobs[0].cancelled


def test_what_came_before_a_failure_is_delivered():
    def fail_midway(job):
        say(job, "half")
        job.fail(ServerError("gone"))

    stream = LLM(Held(fail_midway)).stream("x")
    assert next(stream).text == "half"
    with pytest.raises(ServerError, match="gone"):
        next(stream)
    with pytest.raises(ServerError, match="gone"):
        _ = stream.reply


def test_the_blocking_face_works_inside_a_running_loop():
    async def notebook_cell():
        llm = LLM(Held(lambda job: threading.Timer(0.01, echo, [job]).start()))
        return llm.chat("a").text, llm.stream("b").reply.text, [reply.text for reply in llm.map(["c", "d"])]

    assert asyncio.run(notebook_cell()) == ("a", "b", ["c", "d"])


def test_many_streams_need_no_threads():
    model = Held()

    async def read(llm, text):
        return "".join([event.text async for event in llm.stream(text)])

    def produce():
        for letter in "abc":
            for job in model.jobs:
                say(job, letter)
        for job in model.jobs:
            echo(job)

    async def main():
        llm, before = AsyncLLM(model), set(threading.enumerate())
        reading = asyncio.gather(*(read(llm, str(number)) for number in range(500)))
        await asyncio.sleep(0)
        assert len(model.jobs) == 500 and set(threading.enumerate()) <= before
        threading.Thread(target=produce).start()
        return await asyncio.wait_for(reading, 30)

    assert asyncio.run(main()) == [f"abc{number}" for number in range(500)]


def test_a_model_loads_off_the_event_loop_and_its_error_reaches_each_call(monkeypatch):
    loop_ran = threading.Event()

    def load(model, **options):
        raise ModelError(f"the loop {'ran' if loop_ran.wait(10) else 'was blocked'}")

    async def main():
        llm = AsyncLLM("any/model")
        asyncio.get_running_loop().call_later(0.01, loop_ran.set)
        for _ in range(2):
            with pytest.raises(ModelError, match="the loop ran"):
                await llm.chat("x")
        await llm.close()

    monkeypatch.setattr("treadle.session.open_core", load)
    asyncio.run(main())


def test_another_thread_can_close_a_stream_that_is_being_read():
    model = Held(lambda job: threading.Timer(0.02, stream.close).start())
    stream = LLM(model).stream("x")
    assert list(stream) == [] and model.jobs[0].cancelled


def test_a_large_schema_is_checked_aside_while_other_requests_go_on(monkeypatch):
    other_finished, overlapped = threading.Event(), []
    monkeypatch.setattr(
        "treadle.structured.answer.json_reader", lambda schema: overlapped.append(other_finished.wait(10))
    )

    async def main():
        llm = AsyncLLM(Held(echo))
        large = asyncio.create_task(llm.chat("7", schema={"enum": list(range(2000))}, show_schema=False))
        await asyncio.sleep(0)
        await llm.chat("small")
        other_finished.set()
        return (await large).parsed

    assert asyncio.run(main()) == 7 and overlapped == [True]
