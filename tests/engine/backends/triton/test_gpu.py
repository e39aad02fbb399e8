"""What only a real card can show: its graphs, that a step never waits for it, and its running out of memory."""

import os
from contextlib import contextmanager

import pytest
import torch

from tests.engine.models.test_families import CASES, TOKENS, their_logprobs
from tests.tiny import tiny_checkpoint
from treadle import LLM
from treadle_engine.backends.sampling import SampleInput
from treadle_engine.models.model import Model
from treadle_engine.options import EngineOptions
from treadle_engine.runtime import memory
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1", reason="needs a GPU"
)


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("case", ["qwen3", "qwen3_moe", "qwen3_next"])
def test_steps_queue_up_without_a_wait_and_give_what_transformers_does(tmp_path, case):
    family, config = CASES[case]
    theirs = tiny_checkpoint(tmp_path, family, **config)
    options = EngineOptions(dtype="float32", kv_cache_size="16MiB", step_tokens=64, max_sequences=4)
    model = Model(Checkpoint.open(tmp_path), options)
    memory.fit(model, options)
    prompts, results = [TOKENS[at : at + 20] for at in (0, 30, 60)], []
    torch.cuda._sleep(10**9)  # the host runs ahead, and overwrites whatever was not staged
    with never_waiting():
        for step in range(8):
            fed = [([-1 - i], 19 + step) if step else (prompt, 0) for i, prompt in enumerate(prompts)]
            model.forward(StepPlan([Chunk(*part, [2 * i, 2 * i + 1], slot=i) for i, part in enumerate(fed)]))
            results.append(model.backend.sample(model.head([0, 1, 2] if step else [19, 39, 59]), [SampleInput()] * 3))
    for i, prompt in enumerate(prompts):
        tokens = [result[i].token for result in results]
        logits = theirs(torch.tensor([prompt + tokens])).logits[0, 19:-1]
        assert (logits.amax(1) - logits[range(8), tokens]).max() < 1e-3


def test_a_model_loads_by_default_and_gives_its_memory_back(tmp_path):
    tiny_checkpoint(tmp_path)
    before = torch.cuda.memory_reserved()
    with LLM(tmp_path, dtype="bfloat16") as llm:
        assert (llm.info.backend, llm.info.device[:4]) == ("triton", "cuda")
        reply = llm.generate(TOKENS, max_tokens=20, n=3, temperature=0.8, top_k=20, top_p=0.9, ignore_eos=True)
        assert [len(choice.token_ids) for choice in reply.choices] == [20] * 3
    assert torch.cuda.memory_reserved() - before < 256 << 20


def test_logprobs_come_without_a_wait(tmp_path):
    theirs, prompt = tiny_checkpoint(tmp_path), TOKENS[:20]
    with LLM(tmp_path, dtype="float32", kv_cache_size="1MiB", step_tokens=32) as llm, never_waiting():
        reply = llm.generate(prompt, max_tokens=8, temperature=0, ignore_eos=True, logprobs=True, top_logprobs=2)
    expected = their_logprobs(theirs, prompt + list(reply.token_ids))[19:-1].amax(1)
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_cache_that_cannot_fit_names_its_setting(tmp_path):
    tiny_checkpoint(tmp_path)
    with pytest.raises(ModelError, match="kv_cache_size"):
        LLM(tmp_path, kv_cache_size="8TiB")
