"""Graphs, padding and staging, with a stand-in for the device."""

from itertools import pairwise

import pytest
import torch

from tests.engine.backends.triton.graphs import with_graphs
from tests.engine.models.test_families import CASES, TOKENS, their_logprobs
from tests.tiny import tiny_checkpoint
from treadle_engine import platforms
from treadle_engine.backends import select
from treadle_engine.backends.base import Batch, Heads
from treadle_engine.backends.sampling import SampleInput
from treadle_engine.backends.triton.backend import TritonBackend
from treadle_engine.backends.triton.device import buckets
from treadle_engine.models.model import Model
from treadle_engine.options import EngineOptions
from treadle_engine.runtime import memory
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_engine.weights.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("interpreter")


@pytest.fixture
def platform(monkeypatch):
    found = with_graphs(monkeypatch)
    monkeypatch.setattr(select, "choose_platform", lambda *options: found)
    return found


def two_layers(folder, case, **options):
    family, config = CASES[case]
    kinds = {"layer_types": ["linear_attention", "full_attention"]} if case == "qwen3_next" else {}
    theirs = tiny_checkpoint(folder, family, **config | kinds, num_hidden_layers=2)
    return theirs, Model(Checkpoint.open(folder), EngineOptions(**options))


@pytest.mark.parametrize("most", [1, 3, 16, 100, 2048])
def test_buckets_cover_every_size_with_little_padding(most):
    sizes = buckets(most)
    assert (sizes[0], sizes[-1]) == (1, most)
    assert len(sizes) < 30
    assert all(low < high <= (1.25 * low if low >= 128 else 2 * low) for low, high in pairwise(sizes))


@pytest.mark.parametrize("case", ["qwen3_next", pytest.param("deepseek_v3", marks=pytest.mark.slow)])
def test_a_graph_captured_on_padding_serves_any_batch(tmp_path, platform, case):
    theirs, model = two_layers(tmp_path, case, step_tokens=32, max_sequences=3)
    model.allocate(9, None, 3)
    model.backend.warm_up(model.vocab_size)
    texts, done = [TOKENS[:48], TOKENS[20:68], TOKENS[40:88]], [0, 0, 0]
    expected = [their_logprobs(theirs, text) for text in texts]
    for counts in ([29, 0, 2], [1, 16, 1], [3, 12, 10], [1, 1, 1], [1, 1, 1]):
        active = [index for index, count in enumerate(counts) if count]
        chunks = [Chunk(texts[i][done[i] : done[i] + counts[i]], done[i], [8 - i, i, 3 + i], slot=i) for i in active]
        model.forward(StepPlan(chunks))
        done = [before + count for before, count in zip(done, counts, strict=True)]
        got = model.head([sum(counts[: i + 1]) - 1 for i in active]).log_softmax(-1)
        assert (got - torch.stack([expected[i][done[i] - 1] for i in active])).abs().max() < 1e-3
    assert platform.runtime.replays >= 12
    assert platform.runtime.waits == 0
    if (counts := model.expert_counts()) is not None:
        assert counts.sum(1).tolist() == [3 * sum(done)] * len(counts)


def test_padding_writes_nothing_to_the_cache_whatever_the_host_buffers_hold(platform):
    ops, heads = TritonBackend(platform), Heads(2, 1, 16)
    batch = Batch(*torch.tensor([[0, 1, 2, 10**9], [0, 0, 0, -5], [1, 0, 0, 0]], dtype=torch.int32))
    qkv, cache = torch.ones(4, heads.qkv_width), ops.kv_cache(2, heads, "float32").zero_()
    step = ops.record(lambda rows: ops.rope(qkv[:rows], heads, cache, batch.first(rows), None), 4)
    for _ in range(2):
        step(3)
        assert cache.sum(1).tolist() == [0, 3 * 32]
    with pytest.raises(ValueError, match="position out of range"):
        step(4)


def test_the_next_step_takes_its_tokens_without_a_wait(platform):
    ops, table, out = TritonBackend(platform), torch.arange(9.0)[:, None], torch.empty(4, 1)
    ids = torch.tensor([-2, 5, -1, -3], dtype=torch.int32)
    embed = ops.record(lambda rows: ops.embed(out[:rows], table, ids[:rows]), 4)
    results = []
    for tokens in ([7, 3], [2, 8]):
        logits = torch.cat([torch.eye(9)[tokens], torch.full((1, 9), torch.nan)])
        results.append(ops.sample(logits, [SampleInput()] * 3))
        embed(4)
        assert out.flatten().tolist() == [tokens[1], 5, tokens[0], 0]
    assert platform.runtime.waits == 0
    assert [[drawn.token for drawn in result] for result in results] == [[7, 3, -1], [2, 8, -1]]
    assert platform.runtime.waits == 2


def test_the_cache_takes_what_a_trial_with_the_largest_media_leaves(tmp_path, platform, monkeypatch):
    options = EngineOptions(step_tokens=2, max_sequences=1, encoder_cache_size=1 << 20)
    _, model = two_layers(tmp_path, "llama", step_tokens=2, max_sequences=1)
    free = [64 << 20]

    def encode(tensors):
        free[0] -= 60 << 20
        yield

    monkeypatch.setattr(platforms, "find", lambda device: platform)
    platform.runtime.mem_get_info = lambda device: (free[0], 80 << 30)
    model.largest_media, model.encode = lambda: {"pixels": None}, encode
    layout = memory.fit(model, options)
    assert layout.pages == (int(memory.DEVICE_SHARE * (4 << 20)) - (1 << 20)) // model.page_bytes
    captures = platform.runtime.captures
    model.forward(StepPlan([Chunk([1], 0, [0])]))
    model.head([0])
    assert platform.runtime.captures == captures


def test_the_memory_of_every_graph_is_counted_before_the_cache_is_sized(tmp_path, platform, monkeypatch):
    sizes = {"step_tokens": 2, "max_sequences": 2}
    _, model = two_layers(tmp_path, "llama", **sizes)
    runtime, each, total = platform.runtime, 1 << 20, 8 << 20
    monkeypatch.setattr(platforms, "find", lambda device: platform)
    runtime.mem_get_info = lambda device: (total - runtime.captures * each, total)
    layout = memory.fit(model, EngineOptions(**sizes))
    graphs = 3 * len(buckets(2))  # the embedding, the layers and the head
    assert layout.pages == int(memory.DEVICE_SHARE * (total - graphs * each)) // model.page_bytes
