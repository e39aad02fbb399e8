"""Split models as users meet them: from a script, through faults, and at their end."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import openai
import pytest

from tests.engine.driving import Call, ask, assert_idle, load, random_prompt, together
from tests.engine.generation.test_overlap import mixed_answers
from tests.engine.generation.tokens.test_candidates import FORM
from tests.sdk.server.serving import HELLO, interruptible, serve_command
from tests.tiny import TOKENIZER_SOURCE, tiny_checkpoint
from treadle import LLM, Image
from treadle_engine.parallel import launch, placement, ranks
from treadle_types.errors import ModelError, RequestError, ServerError

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SCRIPT = """
import sys, time
from treadle import LLM

llm = LLM(sys.argv[1], tensor_parallel=2)
print(len(llm.generate([5, 6, 7], max_tokens=3, ignore_eos=True, logprobs=True).logprobs), flush=True)
while sys.argv[2] == "stay":
    llm.generate([5, 6, 7], max_tokens=400, ignore_eos=True)
"""
NOTEBOOK = """
import sys
from treadle import LLM

llm = LLM(sys.argv[1], tensor_parallel=2)
try:
    for number, _ in enumerate(llm.stream("Hello", max_tokens=8000, ignore_eos=True)):
        if number == 0:
            print("under way", flush=True)
except KeyboardInterrupt:
    print(llm.chat("Hello", max_tokens=3, ignore_eos=True).usage.completion_tokens, flush=True)
    input()
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_checkpoint(folder, "mixtral", tokenizer=True, num_local_experts=4, max_position_embeddings=8192)
    return folder


def processes(engine):
    return list(engine.model.ranks.launched.processes.values())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def ranks_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in read(file).split()]
    return [child for child in children if "parallel.process" in read(f"/proc/{child}/cmdline")]


def read(file):
    try:
        return Path(file).read_text()
    except OSError:
        return ""


def is_running(pid):
    return read(f"/proc/{pid}/stat").rpartition(") ")[2][:1] not in ("", "Z")


@pytest.mark.parametrize(
    ("options", "victim"),
    [
        ({"tensor_parallel": 2}, 1),
        pytest.param({"pipeline_parallel": 2}, 0, marks=pytest.mark.slow),
        pytest.param({"tensor_parallel": 2, "expert_parallel": True}, 0, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_dead_rank_fails_its_requests_and_the_next_one_is_served(tiny, options, victim):
    prompt = random_prompt(0, 70)
    with load(tiny) as whole:
        expected = ask(whole, prompt).token_ids
    with load(tiny, max_sequences=2, step_tokens=32, **options) as engine:
        assert ask(engine, prompt).token_ids == expected
        first = processes(engine)
        calls = [Call(engine, random_prompt(seed, 9), max_tokens=8000, ignore_eos=True) for seed in range(3)]
        assert calls[0].started.wait(60)
        first[victim].kill()
        for call in calls:
            error = call.wait().last.error
            assert isinstance(error, ServerError) and f"rank {victim} was killed" in str(error)
        assert all(process.poll() is not None for process in first)
        assert ask(engine, prompt).token_ids == expected  # with no help from the lost prefix cache
        assert_idle(engine)
        second = processes(engine)
    assert all(process.poll() is not None for process in second)


@pytest.mark.slow
def test_a_stuck_rank_is_given_up_on_and_one_that_dies_idle_fails_nothing(tiny, monkeypatch):
    with load(tiny, tensor_parallel=2) as engine:
        expected = ask(engine, [5, 6, 7]).token_ids
        processes(engine)[0].send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch, pytest.raises(ServerError, match="gave no answer for 1 seconds"):
            patch.setattr(ranks, "STEP_SECONDS", 1)
            ask(engine, [5, 6, 7])
        assert ask(engine, [5, 6, 7]).token_ids == expected
        before = processes(engine)
        before[1].kill()
        before[1].wait()
        assert engine.model.ranks.lost and before[0].poll() is not None  # before another load needs its memory
        assert ask(engine, [5, 6, 7]).token_ids == expected
        before = processes(engine)
        engine.sleep()
        assert all(process.poll() is not None for process in before)


@linux
@pytest.mark.parametrize(
    "ending",
    ["killed", *(pytest.param(way, marks=pytest.mark.slow) for way in ("exit", "ctrl-c", "ctrl-c while loading"))],
)
def test_a_plain_script_leaves_nothing_behind(tiny, tmp_path, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tiny, "leave" if ending == "exit" else "stay"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with interruptible(command, stdout=subprocess.PIPE, env=environment, start_new_session=True) as script:
        try:
            eventually(lambda: len(ranks_of(script.pid)) >= 2)
            started = ranks_of(script.pid)
            if ending != "ctrl-c while loading":
                assert script.stdout.readline() == b"3\n"
            if ending != "exit":
                os.killpg(script.pid, signal.SIGKILL if ending == "killed" else signal.SIGINT)
            assert (script.wait(60) == 0) == (ending == "exit")
        finally:
            script.kill()
    eventually(lambda: not any(map(is_running, started)))
    assert not list(tmp_path.glob("treadle-ranks-*"))


@linux
@pytest.mark.slow
def test_ctrl_c_in_a_notebook_keeps_the_ranks(tiny):
    command = [sys.executable, "-c", NOTEBOOK, tiny]
    with interruptible(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as notebook:
        try:
            assert notebook.stdout.readline() == b"under way\n"
            before = ranks_of(notebook.pid)
            os.killpg(notebook.pid, signal.SIGINT)
            assert notebook.stdout.readline() == b"3\n"
            assert len(before) == 2 and ranks_of(notebook.pid) == before
        finally:
            notebook.kill()


@linux
@pytest.mark.slow
def test_the_server_counts_experts_and_outlives_a_rank(tiny):
    with serve_command(tiny, "--tensor-parallel", 2, "--expert-parallel", "--speculation", "off") as (served, server):
        ask = partial(served.client.chat.completions.create, model=str(tiny), messages=HELLO, temperature=0)
        first = ask(max_tokens=5)
        counts = [served.metric("expert_tokens_total", rank=rank, layer="0") for rank in "01"]
        assert min(counts) > 0 and sum(counts) == 2 * (first.usage.total_tokens - 1)

        before = ranks_of(server.pid)
        with pytest.raises(openai.APIError, match=r"rank \d was killed"):
            for number, _ in enumerate(ask(max_tokens=8000, stream=True, extra_body={"ignore_eos": True})):
                if number == 0:
                    os.kill(before[0], signal.SIGKILL)
        assert served.http.get("/health").status_code == 200
        assert ask(max_tokens=5).choices[0].message.content == first.choices[0].message.content
        after = ranks_of(server.pid)
        server.send_signal(signal.SIGINT)
        server.wait(60)
    assert len(after) == 2 and not any(map(is_running, before + after))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel": 2, "deterministic": True, "draft_model": True},
        {"pipeline_parallel": 2, "speculation": "lookup", "kv_dtype": "int8"},
    ],
    ids=str,
)
def test_choices_guesses_and_preemption_are_as_in_one_process(tiny, options):
    options = options | {"draft_model": str(tiny) if "draft_model" in options else None, "step_tokens": 32}
    results = []
    for split in ({"tensor_parallel": 1, "pipeline_parallel": 1}, {}):
        with load(tiny, **options | split, kv_cache_size=1 << 18) as engine:
            prompts = [random_prompt(seed, 12) * 2 for seed in range(engine.stats.pages // 2)]
            with together():
                calls = [Call(engine, prompt, n=2, max_tokens=24, ignore_eos=True) for prompt in prompts]
            results.append([answer.token_ids for call in calls if call.wait() for answer in call.answers])
            assert engine.stats.preemptions and {len(tokens) for tokens in results[-1]} == {24}
            assert_idle(engine)
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "split",
    [
        {"tensor_parallel": 2},
        pytest.param({"pipeline_parallel": 2}, marks=pytest.mark.slow),
        pytest.param({"tensor_parallel": 2, "backend": "reference"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_ranks_sample_as_one_process_does_and_keep_their_logits(tiny, split, monkeypatch):
    def sampled(engine):
        requests = [{"n": 3, "logprobs": 2, "presence_penalty": 1}, {"grammar": FORM, "max_tokens": 60}, {"top_p": 0.1}]
        with together():
            calls = [Call(engine, [5, 6, 7], temperature=0.1, seed=1, **options) for options in requests]
        assert all(call.wait().last.error is None for call in calls)
        return [answer for call in calls for answer in call.answers]

    with load(tiny, speculation="off") as whole:
        expected = mixed_answers(whole) + sampled(whole)
    with load(tiny, speculation="off", **split) as engine:
        found = mixed_answers(engine)
        monkeypatch.setattr(engine.model, "head", None)
        found += sampled(engine)
    assert any(answer.candidates for answer in found)
    for ours, plain in zip(found, expected, strict=True):
        assert ours.token_ids == plain.token_ids
        assert [e.logprob for e in ours.logprobs] == pytest.approx([e.logprob for e in plain.logprobs], abs=1e-3)
        assert [len(e.top) for e in ours.logprobs] == [len(e.top) for e in plain.logprobs]
        assert [(at, top[:1] and top[0].token_id) for at, top in ours.candidates] == [
            (at, top[:1] and top[0].token_id) for at, top in plain.candidates
        ]


@linux
@pytest.mark.slow
def test_a_rank_binds_itself_to_its_node(tiny, monkeypatch):
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two processors, to stand for two nodes")
    monkeypatch.setattr(launch, "numa_nodes", lambda: [frozenset([cpu]) for cpu in cpus[:2]])
    with load(tiny, tensor_parallel=2) as engine:
        ask(engine, [5, 6, 7])
        for process, cpu in zip(processes(engine), cpus, strict=False):
            threads = Path(f"/proc/{process.pid}/task").iterdir()
            assert all(os.sched_getaffinity(int(thread.name)) == {cpu} for thread in threads)


@pytest.mark.slow
def test_a_real_model_says_the_same_and_sees_the_same():
    from tests.tiny_media import picture

    for name, prompt, ways in (
        (TOKENIZER_SOURCE, "Explain how a loom works.", ("tensor_parallel", "pipeline_parallel")),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", [Image(picture(64, 64)), "Describe it."], ("tensor_parallel",)),
    ):
        texts = set()
        for options in ({}, *({way: 2} for way in ways)):
            with LLM(name, dtype="float32", **options) as llm:
                texts.add(llm.chat(prompt, max_tokens=32, temperature=0).text)
        assert len(texts) == 1 and len(texts.pop()) > 20


@pytest.mark.parametrize("value", [0, -1, 1.5, "2", None])
def test_a_count_must_be_a_whole_number(tiny, value):
    with pytest.raises(RequestError, match="tensor_parallel must be a whole number"):
        LLM(tiny, tensor_parallel=value)


def test_only_chat_models_are_split(tmp_path):
    from transformers import BertConfig, BertModel

    BertModel(BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=8)).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="pipeline_parallel is for chat models"):
        LLM(tmp_path, pipeline_parallel=2)


@linux
def test_ranks_take_the_nodes_that_this_process_may_use(tmp_path, monkeypatch):
    for node, cpus in {0: range(4), 2: range(4, 8), 10: range(8, 12), 11: ()}.items():
        (tmp_path / f"node{node}" / "cpulist").mkdir(parents=True)
        for cpu in cpus:
            (tmp_path / f"node{node}" / f"cpu{cpu}").mkdir()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(4, 12)))
    low, high = nodes = placement.numa_nodes(tmp_path)
    assert nodes == [{4, 5, 6, 7}, {8, 9, 10, 11}]
    assert placement.assign_cpus(2, 2, 8, nodes) == placement.assign_cpus(2, 1, 8, nodes) == [(low, 4), (high, 4)]
    assert placement.assign_cpus(4, 4, 8, nodes) == [(low, 2), (low, 2), (high, 2), (high, 2)]
    assert placement.assign_cpus(2, 2, 16, [low, high, {12}, {13}]) == [(low | high, 12), ({12, 13}, 3)]
    assert placement.assign_cpus(2, 2, 8, [low]) == [(None, 4)] * 2
