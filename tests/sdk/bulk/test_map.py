import asyncio
import itertools
import re
import threading
import zlib

import pytest

from tests.sdk.held import Held, echo
from tests.sdk.test_chat import BAD, GOOD, Receipt, png
from treadle import LLM, AsyncLLM, Image, MediaError, OutputError, RequestError, SchemaError, ServerError, TreadleError
from treadle.testing import Scripted
from treadle_multimodal import MediaPolicy


def texts(results):
    return [result.text for result in results]


def test_inputs_run_together_and_leave_in_order():
    model = Held()

    def finish_backwards():
        for job in reversed([model.arrivals.get(timeout=30) for _ in range(8)]):
            echo(job)

    threading.Thread(target=finish_backwards).start()
    assert texts(LLM(model).map(map(str, range(8)))) == list("01234567")


def test_an_endless_iterable_is_taken_as_needed_and_leaving_cancels():
    model = Held(lambda job: job.text == "0" and threading.Timer(0.05, echo, [job]).start())
    results = LLM(model).map(map(str, itertools.count()), concurrency=5)
    assert not model.jobs
    with results:
        assert next(results).text == "0"
    assert len(model.jobs) == 5 and all(job.cancelled for job in model.jobs)


def test_results_do_not_pile_up_behind_a_slow_one():
    model = Held(lambda job: threading.Timer(0.05, echo, [job]).start() if job.text == "0" else echo(job))
    next(LLM(model).map(map(str, itertools.count()), concurrency=2))
    assert 2 < len(model.jobs) <= 8


def test_a_bad_item_fails_alone():
    model = Scripted([GOOD, BAD, BAD, ServerError("down"), KeyError("odd"), '{"shop": "' + "a " * 50, BAD, GOOD])
    results = list(LLM(model).map(["a", 7, "b", "c", "d", "e", "f"], schema=Receipt, max_tokens=30))
    assert [type(result) for result in results[1:-1]] == [
        RequestError,
        OutputError,
        ServerError,
        TreadleError,
        OutputError,
    ]
    assert results[0].parsed == results[-1].parsed == Receipt(**GOOD)


def test_what_is_wrong_with_the_whole_job_is_raised():
    llm = LLM(Scripted([]))
    for one in ("a string", {"role": "user", "content": "x"}, Image("a.png")):
        with pytest.raises(TypeError, match="iterable of inputs"):
            llm.map(one)
    with pytest.raises(SchemaError):
        next(llm.map(["a"], schema={"type": "nonsense"}))


def test_a_failing_iterable_loses_no_earlier_result():
    def inputs():
        yield from "ab"
        raise OSError("the disk went away")

    results = LLM(Held(lambda job: threading.Timer(0.01, echo, [job]).start())).map(inputs())
    assert texts(itertools.islice(results, 2)) == ["a", "b"]
    with pytest.raises(OSError, match="went away"):
        next(results)


def test_a_generator_may_close_each_file_it_yields(tmp_path):
    def inputs():
        for colour in ("red", "blue"):
            (tmp_path / "a.png").write_bytes(png(colour))
            with (tmp_path / "a.png").open("rb") as file:
                yield Image(file)

    model = Scripted(["a", "b"])
    list(LLM(model).map(inputs()))
    assert [request.media[0].source.data for request in model.requests] == [png("red"), png("blue")]


def test_progress(capsys):
    seen = []
    list(LLM(Scripted("a" * n for n in (1, 2))).map(["a", 7, "b"], progress=lambda *counts: seen.append(counts)))
    assert seen == [(1, 3), (2, 3), (3, 3)]
    list(LLM(Scripted(["a"])).map(["a"], progress=True))
    printed = capsys.readouterr()
    assert "1/1" in printed.err and not printed.out


def test_async_map_takes_async_iterables_and_does_not_wait_for_the_next_input():
    async def main():
        first_seen = asyncio.Event()

        async def inputs():
            yield "a"
            await first_seen.wait()
            yield "b"

        results = []
        async for reply in AsyncLLM(Held(echo)).map(inputs()):
            first_seen.set()
            results.append(reply)
        return texts(results)

    assert asyncio.run(asyncio.wait_for(main(), 30)) == ["a", "b"]


def test_a_checkpoint_replays_successes_and_retries_failures(tmp_path):
    options = {"schema": Receipt, "checkpoint": tmp_path / "job", "retries": 0, "logprobs": True}
    first = list(LLM(Scripted([GOOD, BAD])).map(["a", "b"], **options))
    model = Scripted([GOOD | {"total": 9}])
    b, a = LLM(model).map(["b", "a"], **options)
    assert len(model.requests) == 1 and b.parsed.total == 9
    for name in ("parsed", "text", "usage", "token_ids", "logprobs", "confidence", "messages", "finish_reason"):
        assert getattr(a, name) == getattr(first[0], name)


@pytest.mark.parametrize(
    "change", [{"temperature": 0.5}, {"system": "x"}, {"schema": float}, {"show_schema": False}, {"thinking": 9}, None]
)
def test_a_checkpoint_is_keyed_by_options_and_model(tmp_path, change):
    options = {"schema": int, "checkpoint": tmp_path / "job"}
    list(LLM(Scripted([1])).map(["a"], **options))
    model = Scripted([2])
    if change is None:
        model.identity = "another model"
    assert texts(LLM(model).map(["a"], **options | (change or {}))) == ["2"]


def test_a_checkpoint_is_keyed_by_content_not_by_name(tmp_path):
    a, b, job = tmp_path / "a.png", tmp_path / "b.png", tmp_path / "job"
    a.write_bytes(png("red"))
    list(LLM(Scripted(["red"])).map([Image(a)], checkpoint=job))
    a.rename(b)
    a.write_bytes(png("blue"))
    inputs = [Image(a), Image(b), Image(b, detail="low"), tmp_path / "gone.png"]
    *results, missing = LLM(Scripted(["blue", "dim"])).map(inputs, checkpoint=job)
    assert texts(results) == ["blue", "red", "dim"] and isinstance(missing, MediaError)


def test_an_item_given_by_its_id_alone_is_never_answered_from_a_checkpoint(tmp_path):
    llm = LLM(Scripted(["Apples", "Grapes"]))
    for answer in ("Apples", "Grapes"):  # the id has come to stand for another picture
        assert texts(llm.map([[Image(None, id="a")]], checkpoint=tmp_path / "job")) == [answer]


def test_a_checkpoint_cut_or_damaged_anywhere_loses_only_that_record(tmp_path):
    job = tmp_path / "job"
    list(LLM(Held(echo)).map(["a", "b"], checkpoint=job))
    whole = job.read_bytes()
    ends = [place for place, byte in enumerate(whole) if byte == ord("\n")][1:]
    for size in [*range(0, len(whole), 7), *ends]:
        job.write_bytes(whole[:size])
        model = Held(echo)
        for _ in range(2):
            assert texts(LLM(model).map(["a", "b"], checkpoint=job)) == ["a", "b"]
        assert len(model.jobs) == sum(end > size for end in ends)
    job.write_bytes(whole.replace(b'"text": "a"', b'"text": "z"'))
    assert texts(LLM(Held(echo)).map(["a", "b"], checkpoint=job)) == ["a", "b"]


@pytest.mark.parametrize(("content", "cause"), [("my notes\n", "not a"), ("treadle-checkpoint 2\n", "another version")])
def test_another_file_is_never_taken_for_a_checkpoint(tmp_path, content, cause):
    (tmp_path / "job").write_text(content)
    (tmp_path / "job").chmod(0o644)
    with pytest.raises(RequestError, match=cause):
        list(LLM(Scripted(["a"])).map(["a"], checkpoint=tmp_path / "job"))
    assert (tmp_path / "job").read_text() == content and (tmp_path / "job").stat().st_mode & 0o777 == 0o644


def test_each_occurrence_of_an_input_keeps_its_own_reply(tmp_path):
    job, names = tmp_path / "job", ["Ann", "Bo", "Cy", "Di", "Ed", "Flo"]
    model = Held()

    def finish_backwards():
        for held, name in reversed([(model.arrivals.get(timeout=30), name) for name in names[:3]]):
            held.text = name
            echo(held)

    threading.Thread(target=finish_backwards).start()
    assert texts(LLM(model).map(["Invent a name."] * 3, checkpoint=job)) == names[:3]
    assert texts(LLM(Scripted(names[3:])).map(["Invent a name."] * 6, checkpoint=job)) == names
    assert texts(LLM(Scripted([])).map(["Invent a name."] * 6, checkpoint=job)) == names


def test_an_occurrence_that_failed_is_the_one_that_runs_again(tmp_path):
    list(LLM(Scripted(["Ann", ServerError("down"), "Cy"])).map(["x"] * 3, checkpoint=tmp_path / "job"))
    assert texts(LLM(Scripted(["Bo"])).map(["x"] * 3, checkpoint=tmp_path / "job")) == ["Ann", "Bo", "Cy"]


def test_each_occurrence_of_a_document_keeps_its_own_record(tmp_path):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}

    def names(count, *script):
        llm = LLM(Scripted({"name": name} for name in script))
        replies = llm.extract_many(
            ["Ann, Bo and Cy"] * count, schema=schema, checkpoint=tmp_path / "job", concurrency=1
        )
        return [reply.data["name"] for reply in replies]

    assert names(2, "Ann", "Bo") == ["Ann", "Bo"]
    assert names(3, "Cy") == ["Ann", "Bo", "Cy"]


def test_replies_stored_with_no_occurrence_go_to_one_input_each(tmp_path):
    job = tmp_path / "job"
    list(LLM(Scripted(["Ann", "Bo"])).map(["x"] * 2, checkpoint=job))
    header, *lines = job.read_bytes().splitlines()
    fields = [re.sub(rb'"occurrence": \d+, ', b"", line).split(b" ", 2) for line in lines]
    job.write_bytes(b"\n".join([header, *(b"%s %08x %s" % (k, zlib.crc32(k + body), body) for k, _, body in fields)]))
    for script in (["Cy"], []):
        assert texts(LLM(Scripted(script)).map(["x"] * 3, checkpoint=job)) == ["Ann", "Bo", "Cy"]


def test_a_checkpoint_is_private_to_its_owner(tmp_path):
    job = tmp_path / "job"
    for script in (["a"], []):
        assert texts(LLM(Scripted(script)).map(["x"], checkpoint=job)) == ["a"]
        assert job.stat().st_mode & 0o777 == 0o600
        job.chmod(0o664)


def test_a_checkpoint_reads_media_under_the_models_policy(tmp_path):
    (tmp_path / "a.png").write_bytes(png("red"))
    llm = LLM(Scripted(["red"]), media_policy=MediaPolicy(files=False))
    (result,) = llm.map([tmp_path / "a.png"], checkpoint=tmp_path / "job")
    assert isinstance(result, MediaError) and "local files are not allowed" in str(result)


def test_an_adapter_that_was_saved_again_is_not_answered_from_the_checkpoint(tmp_path):
    def run(*script):
        return texts(LLM(Scripted(script)).map(["x"], adapter=str(tmp_path), checkpoint=tmp_path / "job"))

    (tmp_path / "adapter_model.safetensors").write_bytes(b"first")
    assert run("old") == run() == ["old"]
    (tmp_path / "adapter_model.safetensors").write_bytes(b"second")
    assert run("new") == ["new"]
