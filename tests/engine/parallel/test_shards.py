"""Tiny models split over real processes, against transformers at every position."""

import functools
import os
import pickle
import threading
from multiprocessing import Pipe
from types import SimpleNamespace

import pytest
import torch

from tests.engine.models import plain_phi3_small
from tests.engine.models.test_adapters import adapted
from tests.engine.models.test_draft_head import with_draft_head
from tests.engine.models.test_families import CASES, TOKENS, distance_with_unread_rows, our_logprobs, their_logprobs
from tests.engine.models.test_families import load as load_whole
from tests.engine.quantization.test_published import SCHEMES, SPARSE, WIDE, awq, compress, gptq, rewrite
from tests.engine.weights.gguf.test_gguf import SIZES, mixed, write
from tests.tiny import tiny_checkpoint
from treadle_engine import platforms
from treadle_engine.backends.sampling import SampleInput
from treadle_engine.options import EngineOptions
from treadle_engine.parallel import worker
from treadle_engine.parallel.launch import LocalRanks
from treadle_engine.parallel.model import ShardedModel
from treadle_engine.parallel.sampling import RowRequest
from treadle_engine.runtime.memory import available_memory
from treadle_engine.scheduling.plan import Chunk, StepPlan
from treadle_engine.sharding.rank import RankInfo
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError, RequestError

WAYS = {
    "tensor": {"tensor_parallel": 2},
    "pipeline": {"pipeline_parallel": 2},
    "expert": {"tensor_parallel": 2, "expert_parallel": True},
}
QUICK = ["llama-biased", "gpt_oss", "deepseek_v3", "qwen3_next", "gemma4-moe", "phi3", "mixtral"]
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3}


class KeptRanks(LocalRanks):
    """Starting torch takes far longer than a test, so one set of processes loads model after model."""

    def stop(self):
        pass


@pytest.fixture(scope="module")
def load():
    started = []

    @functools.cache
    def launch(world_config):
        started.append(KeptRanks(world_config))
        return started[-1]

    def load(folder, launch=launch, **options):
        model = ShardedModel(Checkpoint.open(folder), EngineOptions(**options), launch)
        model.allocate(8)
        return model

    yield load
    for ranks in started:
        LocalRanks.stop(ranks)


def is_sparse(case):
    return any("experts" in key and value for key, value in CASES[case][1].items())


def distance(model, theirs, *adapter):
    expected = their_logprobs(theirs, TOKENS)
    with_unread_rows = distance_with_unread_rows(model, expected, *adapter)
    return max(with_unread_rows, (our_logprobs(model, TOKENS, *adapter, prefill=(0, 37, 84)) - expected).abs().max())


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES])
def test_family_matches_transformers_every_way(tmp_path, load, case):
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
    theirs = tiny_checkpoint(tmp_path, CASES[case][0], **CASES[case][1] | (layers if case == "gemma4-small" else {}))
    for way, options in WAYS.items():
        if way != "expert" or is_sparse(case):
            assert distance(load(tmp_path, **options), theirs) < 1e-3, way


@pytest.mark.parametrize("way", WAYS)
def test_the_reference_backend_goes_through_gloo(tmp_path, load, way):
    theirs = tiny_checkpoint(tmp_path, "qwen3_next", **CASES["qwen3_next"][1])
    assert distance(load(tmp_path, backend="reference", **WAYS[way]), theirs) < 1e-3


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="stands in for accelerators where there are none")
@pytest.mark.parametrize(
    ("case", "way", "dtype", "bound"),
    [
        ("mixtral", "expert", "float32", 1e-3),
        ("mixtral", "expert", "float16", 0.1),
        ("gpt_oss", "tensor", "float32", 1e-3),
        ("deepseek_v3", "tensor", "float32", 1e-3),
        ("llama", "pipeline", "float16", 0.1),
    ],
)
def test_the_triton_backend_is_split_too(tmp_path, load, case, way, dtype, bound):
    family, config = CASES[case]
    theirs = tiny_checkpoint(tmp_path, family, **config | {"num_hidden_layers": 2})
    ours, tokens = load(tmp_path, backend="triton", dtype=dtype, step_tokens=16, **WAYS[way]), TOKENS[:12]
    assert not ours.backend.overlaps
    assert (our_logprobs(ours, tokens, prefill=(0, 11)) - their_logprobs(theirs, tokens)).abs().max() < bound
    (result,) = ours.sample([RowRequest(0, True, SampleInput(), 1)])
    assert result.sampled.token == result.top_tokens[0][0] == result.logprob.top[0][0] == ours.head([0]).argmax()
    if case == "mixtral":  # and not the rows of the warm-up
        assert sum(count for *_, count in ours.expert_tokens()) == 2 * len(tokens) * theirs.config.num_experts_per_tok


@pytest.mark.parametrize("heads", [UNEVEN, {"num_attention_heads": 3, "num_key_value_heads": 1}], ids=str)
def test_heads_need_not_divide_evenly(tmp_path, load, heads):
    theirs = tiny_checkpoint(tmp_path, "qwen2", **heads)
    assert distance(load(tmp_path, tensor_parallel=2), theirs) < 1e-3


@pytest.mark.parametrize("heads", [{}, UNEVEN, {"num_key_value_heads": 1}], ids=str)
def test_a_block_sparse_pattern_follows_each_heads_place_in_the_whole_model(tmp_path, load, heads):
    theirs = plain_phi3_small.phi3_small_checkpoint(tmp_path, blocksparse_vert_stride=5, **heads)
    for way in ("tensor", "pipeline")[: 1 if heads else 2]:
        ours = our_logprobs(load(tmp_path, **WAYS[way]), TOKENS, prefill=(0, 37, 84))
        assert plain_phi3_small.distance(ours, their_logprobs(theirs, TOKENS)) < 1e-3, way


@pytest.mark.slow
@pytest.mark.parametrize(("tensor", "stages"), [(3, 1), (2, 2)])
def test_more_than_two_processes(tmp_path, load, tensor, stages):
    theirs = tiny_checkpoint(tmp_path, "gpt_oss", **CASES["gpt_oss"][1] | {"num_local_experts": 7})
    for whole in (False, True):
        ours = load(tmp_path, tensor_parallel=tensor, pipeline_parallel=stages, expert_parallel=whole)
        assert distance(ours, theirs) < 1e-3


@pytest.mark.parametrize("way", WAYS)
def test_each_rank_holds_about_half_and_packs_its_own(tmp_path, load, way):
    expected = their_logprobs(tiny_checkpoint(tmp_path, "qwen3_moe", **SPARSE, head_dim=64), TOKENS)
    whole = load_whole(tmp_path, quantization="int8").weights.stored_bytes
    ours = load(tmp_path, quantization="int8", **WAYS[way])
    assert all(0.45 < shard_info.weights.stored_bytes / whole < 0.56 for shard_info in ours.shard_infos)
    first = our_logprobs(ours, TOKENS)
    assert (first - expected).abs().median() < 0.05
    assert torch.equal(first, our_logprobs(load(tmp_path, quantization="int8", **WAYS[way]), TOKENS))  # from the packs


@pytest.mark.parametrize(("quantization", "bound"), [("int4", 0.4), ("fp8", 0.15)])
def test_other_precisions_stay_as_close_as_in_one_process(tmp_path, load, quantization, bound):
    expected = their_logprobs(tiny_checkpoint(tmp_path), TOKENS)
    ours = load(tmp_path, quantization=quantization, tensor_parallel=2)
    assert (our_logprobs(ours, TOKENS) - expected).abs().mean() < bound


@pytest.mark.parametrize("heads", [(4, 4, 48), (8, 4, 24)], ids=str)
@pytest.mark.parametrize("method", ["awq", "gptq", "FP8-blocks", "W8A8"])
def test_published_codes_are_kept_wherever_the_cut_falls(tmp_path, load, method, heads):
    """The cuts fall inside groups. Codes in act-order, or under the smaller heads, are split by their outputs."""
    sizes = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    theirs = tiny_checkpoint(tmp_path, **WIDE | sizes | {"intermediate_size": 192})
    if method == "awq":
        theirs = rewrite(tmp_path, {"quant_method": "awq", "bits": 4, "group_size": 64}, awq)
    elif method == "gptq":
        config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
        theirs = rewrite(tmp_path, config, lambda weight, name: gptq(weight, seed=len(name)))
    else:
        theirs = compress(tmp_path, theirs, SCHEMES[method])
    assert distance(load(tmp_path, dtype="float32", tensor_parallel=2), theirs) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("way", ["tensor", "pipeline"])
def test_a_gguf_file_is_split_by_ranks_that_work_in_another_folder(tmp_path, load, monkeypatch, way):
    theirs = tiny_checkpoint(tmp_path, "qwen2", **SIZES, tie_word_embeddings=True)
    load(tmp_path, **WAYS[way])  # which starts them
    write(tmp_path / "model.gguf", theirs, "qwen2", mixed)
    monkeypatch.chdir(tmp_path)
    assert distance(load("model.gguf", dtype="float32", **WAYS[way]), theirs) < 1e-2


def test_stages_are_sent_large_chunks_without_waiting_for_the_one_before(tmp_path, load):
    theirs = tiny_checkpoint(tmp_path)
    ours, table = load(tmp_path, pipeline_parallel=2), theirs.get_input_embeddings().weight.detach()
    for start in (0, 40):
        tokens = TOKENS[start : start + 40]
        ours.forward(StepPlan([Chunk(tokens, start, range(6))]), [(list(range(40)), table[tokens])])
    assert "forward" not in ours.ranks.last
    assert (ours.head(range(40)).log_softmax(-1) - their_logprobs(theirs, TOKENS)[40:80]).abs().max() < 1e-3


def test_a_stage_whose_answer_is_unread_still_takes_the_next_call(monkeypatch):
    monkeypatch.setattr(worker, "RankWorker", lambda _: SimpleNamespace(echo=bytes))
    (ours, theirs), large = Pipe(), bytes(4 << 20)
    stage = threading.Thread(target=worker.serve, args=(theirs, RankInfo(0, 2, 1, "")), daemon=True)
    calls = [pickle.dumps(("echo", [large]))] * 2
    sender = threading.Thread(target=lambda: list(map(ours.send_bytes, calls)), daemon=True)
    stage.start()
    sender.start()
    sender.join(30)
    assert not sender.is_alive() and [pickle.loads(ours.recv_bytes()) for _ in calls] == [large] * 2
    ours.close()
    stage.join(30)
    assert not stage.is_alive()


@pytest.mark.parametrize("way", WAYS)
def test_right_collectives_pass_their_check(tmp_path, load, way, monkeypatch):
    monkeypatch.delenv("TREADLE_SELF_CHECK")
    theirs = tiny_checkpoint(tmp_path, "mixtral", num_hidden_layers=2, num_local_experts=4)
    assert distance(load(tmp_path, **WAYS[way]), theirs) < 1e-3


def test_experts_in_act_order_go_whole(tmp_path, load):
    tiny_checkpoint(tmp_path, "qwen3_moe", **SPARSE)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    theirs = rewrite(tmp_path, config, lambda weight, name: gptq(weight, seed=1))
    assert distance(load(tmp_path, dtype="float32", **WAYS["expert"]), theirs) < 1e-2
    with pytest.raises(ModelError, match="add expert_parallel=True"):
        load(tmp_path, LocalRanks, tensor_parallel=2)


@pytest.mark.parametrize("way", WAYS)
def test_lopsided_routing_is_counted_where_each_expert_lives(tmp_path, load, way):
    theirs = tiny_checkpoint(tmp_path, "gpt_oss", **CASES["gpt_oss"][1] | {"num_experts_per_tok": 2})
    for layer in theirs.model.layers:
        layer.mlp.router.bias.data[4:] += 50  # so that one rank's experts get nothing
    theirs.save_pretrained(tmp_path)
    ours = load(tmp_path, **WAYS[way])
    assert (our_logprobs(ours, TOKENS, prefill=(0, 37, 84)) - their_logprobs(theirs, TOKENS)).abs().max() < 1e-3
    homes = {"tensor": lambda layer, expert: 0, "pipeline": lambda layer, _: layer // 2, "expert": lambda _, e: e // 3}
    assert sorted(ours.expert_tokens()) == sorted(
        (homes[way](layer, expert), layer, expert, len(TOKENS) * (expert >= 4))
        for layer in range(4)
        for expert in range(6)
    )


@pytest.mark.parametrize("way", ["tensor", "pipeline"])
def test_adapters_are_split_too(tmp_path, load, way):
    base = tiny_checkpoint(tmp_path, "qwen3_5_text", **CASES["qwen3_5"][1])
    ours = load(tmp_path, **WAYS[way])
    adapted(base, tmp_path / "refused", ["q_proj"], use_dora=True)
    with pytest.raises(RequestError, match="use_dora"):
        ours.adapter(str(tmp_path / "refused"))
    for name, modules in (("last layer", ["o_proj"]), ("all", "all-linear")):
        theirs = adapted(base, tmp_path / name, modules)
        assert distance(ours, theirs, ours.adapter(str(tmp_path / name))) < 1e-3
    assert distance(ours, base) < 1e-3


@pytest.mark.parametrize("way", ["tensor", "pipeline"])
def test_ranks_hold_an_adapter_only_while_a_request_does(tmp_path, load, way):
    base = tiny_checkpoint(tmp_path)
    theirs, ours = {name: adapted(base, tmp_path / name) for name in "ab"}, load(tmp_path, **WAYS[way])

    def held():
        return [sorted(map(int, own.values())) for own in ours.ranks.call("__getattribute__", "_adapters")]

    waiting, twin, other = (ours.adapter(str(tmp_path / name)) for name in "aab")
    assert (waiting, held()) == (twin, [[1, 1, 2]] * 2)
    del twin, other
    assert distance(ours, base) < 1e-3
    assert held() == [[1]] * 2
    assert distance(ours, theirs["a"], waiting) < 1e-3
    del waiting
    assert distance(ours, theirs["b"], ours.adapter(str(tmp_path / "b"))) < 1e-3
    assert held() == [[2]] * 2


@pytest.mark.parametrize("way", WAYS)
def test_the_draft_head_guesses_as_in_one_process(tmp_path, load, way):
    with_draft_head(tmp_path)
    guesses = []
    for model in (load_whole(tmp_path, speculation="head"), load(tmp_path, speculation="head", **WAYS[way])):
        model.forward(StepPlan([Chunk(TOKENS[:20], 0, [3, 1])]))
        guesses.append(model.draft(TOKENS[1:21], range(20)))
    assert (guesses[0] - guesses[1]).abs().max() < 1e-3


def test_a_weight_that_no_rank_reads_is_refused(tmp_path, load):
    tiny_checkpoint(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 4', '"num_hidden_layers": 3'))
    with pytest.raises(ModelError, match=r"has the weight model\.layers\.3"):
        load(tmp_path, pipeline_parallel=2)


@pytest.mark.parametrize(
    ("family", "options", "complaint"),
    [
        ("llama", {"tensor_parallel": 5}, "tensor_parallel=5 is more than this model's 4 attention heads"),
        ("llama", {"pipeline_parallel": 5}, "pipeline_parallel=5 is more than the 4 stages"),
        ("llama", WAYS["expert"], "expert_parallel needs a mixture"),
        ("llama", {"tensor_parallel": 10**6}, "at most 64"),
        ("mixtral", WAYS["expert"] | {"deterministic": True}, "deterministic=True cannot be combined"),
        ("gpt_neox", WAYS["tensor"], "tensor_parallel does not apply to a model that runs through transformers"),
    ],
)
def test_what_cannot_be_split_is_refused_before_any_process_starts(tmp_path, load, family, options, complaint):
    tiny_checkpoint(tmp_path, family)
    with pytest.raises(ModelError, match=complaint):
        load(tmp_path, lambda *_: pytest.fail("ranks were started"), **options)


@pytest.mark.parametrize(
    ("runtime", "complaint"),
    [
        (SimpleNamespace(set_device=None, device_count=lambda: 2), "each of 2 ranks, and from cuda:1 on there are 1"),
        (SimpleNamespace(), "tensor_parallel does not run on cuda:1"),
    ],
)
def test_each_rank_needs_a_device(tmp_path, load, monkeypatch, runtime, complaint):
    tiny_checkpoint(tmp_path)
    monkeypatch.setattr(platforms, "find", lambda _: platforms.Platform(name="", device="cuda:1", runtime=runtime))
    with pytest.raises(ModelError, match=complaint):
        load(tmp_path, lambda *_: pytest.fail("ranks were started"), tensor_parallel=2)


def test_the_fullest_memory_limits_the_cache(tmp_path, load, monkeypatch):
    tiny_checkpoint(tmp_path)
    ours = load(tmp_path, tensor_parallel=2)
    assert ours.free_memory() == pytest.approx(available_memory(), rel=0.3)
    for answers, expected in (([("host", 800)] * 2, 800), ([(0, 800), (1, 300)], 600)):
        monkeypatch.setattr(ours.ranks, "call", lambda _, answers=answers: answers)
        assert ours.free_memory() == expected
