"""The engine waits for an accelerator as often for many rows as for few, and no other thread ever does."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.engine.driving import Call, ask, load, random_prompt, together
from tests.tiny import tiny_checkpoint
from treadle_engine.generation import engine as engine_module
from treadle_engine.pooling.head import REDUCTIONS, PoolingHead
from treadle_engine.pooling.trunk import PoolingInput
from treadle_engine.runtime import compute


class OnDevice(torch.Tensor):
    """A tensor that says that it is not on the host, and notes each call that would wait for its device."""

    is_cpu = False
    waits = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name not in ("cpu", "to", "tolist", "item", "numpy", "__float__", "__int__", "__bool__"):
            return super().__torch_function__(function, types, args, kwargs)
        cls.waits += not kwargs.get("non_blocking")
        with torch._C.DisableTorchFunctionSubclass():
            return function(args[0].as_subclass(torch.Tensor).clone(), *args[1:], **kwargs)


def pretend_device(engine):
    model, head, sample = engine.model, engine.model.head, engine.model.backend.sample

    def sample_and_wait(logits, draws):
        OnDevice.waits += 1
        return sample(logits.as_subclass(torch.Tensor), draws)

    model.head, model.backend.sample = lambda rows: head(rows).as_subclass(OnDevice), sample_and_wait


def answers(engine, requests, scope, **options):
    OnDevice.waits = 0
    with together():
        calls = [Call(engine, random_prompt(0, 12), cache_scope=f"{scope} {n}", **options) for n in range(requests)]
    found = [call.wait() for call in calls]
    assert all(answer.last.error is None for answer in found)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_checkpoint(folder, "mixtral", num_hidden_layers=1, num_local_experts=4)
    return folder


@pytest.mark.parametrize(
    "options", [{"logprobs": 2}, {"prompt_logprobs": True, "logprobs": 1}, {"beam_width": 2, "logprobs": 1}], ids=str
)
def test_more_rows_add_no_waits_and_change_no_result(folder, options):
    with load(folder, speculation="off") as engine:
        (expected,) = answers(engine, 1, "host", **options)
        pretend_device(engine)
        answers(engine, 1, "one", **options)
        alone = OnDevice.waits
        found = answers(engine, 4, "four", **options)
    assert 0 < OnDevice.waits == alone
    for ours in found:
        assert ours.token_ids == expected.token_ids
        assert ours.last.prompt_logprobs == pytest.approx(expected.last.prompt_logprobs, abs=1e-4)
        for entry, plain in zip(ours.logprobs, expected.logprobs, strict=True):
            assert entry.logprob == pytest.approx(plain.logprob, abs=1e-4)
            assert dict(entry.top) == pytest.approx(dict(plain.top), abs=1e-4)


def test_drafts_are_verified_together(folder):
    with load(folder, speculation="lookup") as engine:
        (expected,) = answers(engine, 1, "host")

        def draft(choices, *_):
            return ((choice, expected.token_ids[choice.generated :][:2]) for choice in choices)

        engine._runner.speculator.proposer.draft = draft
        pretend_device(engine)
        before = engine.stats.accepted_tokens
        found = answers(engine, 4, "four")
        assert engine.stats.accepted_tokens - before >= 4 * 6
    assert [ours.token_ids for ours in found] == [expected.token_ids] * 4
    assert OnDevice.waits == len(expected.token_ids)


def test_expert_counts_are_read_only_by_the_compute_thread(folder, monkeypatch):
    runner, readers = engine_module.ModelRunner, set()

    def on_device(loaded, *others):
        with monkeypatch.context() as patch:
            patch.setattr(loaded.model.backend, "device", torch.device("meta"))
            return runner(replace(loaded, speculator=None), *others)

    monkeypatch.setattr(engine_module, "ModelRunner", on_device)
    with load(folder) as engine:
        read, idle = engine.model.expert_tokens, threading.Event()

        def noted():
            readers.add(threading.current_thread().name)
            if not engine.stats.requests:
                compute.compute_thread.post(idle.set)
            return read()

        engine.model.expert_tokens = noted
        ask(engine, [5, 6, 7], max_tokens=4, ignore_eos=True)
        assert idle.wait(60)
        assert sum(count for *_, count in engine.expert_tokens) == 2 * engine.stats.computed_tokens
    assert readers == {"treadle-compute"}


def test_states_are_pooled_on_the_device():
    head = PoolingHead(SimpleNamespace(modes=list(REDUCTIONS), stages=[], padding=0, token_head=None), None, 8, 4)
    batch = [PoolingInput(np.array(ids), prompt=prompt) for ids, prompt in (([4, 5, 6, 0], 1), ([7], 0), ([8, 9], 0))]
    states = torch.randn(7, 8, generator=torch.Generator().manual_seed(0))
    OnDevice.waits = 0
    found = head(batch, states.as_subclass(OnDevice))
    assert OnDevice.waits == 1 and np.shape(found) == (3, 1, 8 * len(REDUCTIONS))
    np.testing.assert_allclose(found, head(batch, states), atol=1e-6)
