"""The self-check, on a platform that a package adds and Triton's interpreter runs. That package can damage a kernel."""

import json
import logging
import os
import sys
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
import torch

from tests.engine.backends.triton import real_shapes
from tests.engine.backends.triton.graphs import with_graphs
from tests.engine.models.plain_phi3_small import phi3_small_checkpoint
from tests.engine.models.test_families import CASES, TOKENS, their_logprobs
from tests.sdk.cores.pooling.checkpoints import save_model
from tests.tiny import tiny_checkpoint
from tests.tiny_media import built
from treadle import LLM
from treadle.cli import main
from treadle_engine import platforms
from treadle_engine.backends.base import Experts
from treadle_engine.backends.select import choose_platform, select_backend
from treadle_engine.backends.triton.backend import TritonBackend
from treadle_engine.backends.triton.device import Device
from treadle_engine.models.inputs import InputBuffers
from treadle_engine.options import EngineOptions
from treadle_engine.platforms import builtin, diagnosis
from treadle_engine.pooling.engine import PoolingEngine
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.runtime import device_check, faults, verdicts
from treadle_engine.runtime.verdicts import CheckJob, SelfCheckResult
from treadle_engine.selfcheck import steps, tolerances
from treadle_engine.selfcheck.comparing import ComparingBackend
from treadle_engine.selfcheck.models import run_model
from treadle_engine.selfcheck.standard import run_standard_cases
from treadle_engine.speech.engine import SpeechEngine
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError

SLOW = pytest.mark.slow
PACKAGE = """
import triton
import triton.language as tl
from treadle_engine.backends.triton.kernels import rowwise
from treadle_engine.platforms import Platform

right_norm = rowwise.norm

@triton.jit
def norm(out, out_stride, x, x_stride, weight, bias, rows, width, eps, CENTRED: tl.constexpr,
         ACCUMULATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    {before}
    right_norm(out, out_stride, x, x_stride, weight, bias, rows, width, eps, CENTRED, ACCUMULATE, ROWS, COLUMNS)

rowwise.norm = norm

def find(device):
    return Platform(name="card", device="cpu", backend="triton") if device in ("auto", "card") else None
"""
DAMAGE = {
    "is wrong": "eps += 0.002",  # a thousandth of each result
    r"crashed \(Segmentation fault\)": "tl.store(out + (1 << 50), 0.0)",
    "did not end within 5 seconds": "while True: pass",
}
CARD = replace(builtin.nvidia(90), device="cuda:0", card="H100")


@pytest.fixture(autouse=True)
def checking(monkeypatch, tmp_path):
    monkeypatch.delenv("TREADLE_SELF_CHECK", raising=False)
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(faults, "_watched", {})


@pytest.fixture
def install(tmp_path, monkeypatch, interpreter):
    """Installs the package, with a line to run at the start of the norm kernel, for this process and its children."""
    from treadle_engine.backends.triton.kernels import rowwise

    def add(before):
        (folder := tmp_path / "site/card-1.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text("Name: card\nVersion: 1\n")
        (folder / "entry_points.txt").write_text("[treadle.platforms]\ncard = card:find\n")
        (folder.parent / "card.py").write_text(PACKAGE.format(before=before))
        monkeypatch.syspath_prepend(folder.parent)
        monkeypatch.setattr(platforms, "_entries", platforms._entries.__wrapped__)
        monkeypatch.setattr(rowwise, "norm", rowwise.norm)  # so that it is put back

    yield add
    sys.modules.pop("card", None)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny_checkpoint(folder, num_hidden_layers=1)


def answer(llama, **options):
    """The backend that gave the answer, which must be transformers' own."""
    folder, theirs = llama
    with LLM(folder, kv_cache_size="1MiB", **options) as llm:
        tokens = list(llm.generate(TOKENS[:9], max_tokens=3, temperature=0, ignore_eos=True).token_ids)
        assert tokens == their_logprobs(theirs, TOKENS[:9] + tokens)[-4:-1].argmax(-1).tolist()
        return llm.info.backend


def forbid_children(monkeypatch):
    monkeypatch.setattr(device_check, "Child", lambda *_: pytest.fail("the check ran"))


@pytest.mark.parametrize("reason", [pytest.param(one, marks=[SLOW] * ("seconds" in one)) for one in DAMAGE])
def test_a_damaged_kernel_is_caught_and_the_answer_is_right(reason, llama, install, monkeypatch, caplog):
    install(DAMAGE[reason])
    if "seconds" in reason:
        monkeypatch.setenv("TREADLE_SELF_CHECK_SECONDS", "5")
    assert answer(llama) == "native"
    assert "failed its self-check: norm(" in caplog.text
    forbid_children(monkeypatch)
    with pytest.raises(ModelError, match=rf"norm\(.* on \d+ rows {reason}.*treadle doctor --check"):
        answer(llama, device="card")


@SLOW
def test_right_kernels_are_checked_once_and_used(llama, install, monkeypatch):
    install("pass")
    assert answer(llama) == "triton"
    forbid_children(monkeypatch)
    assert answer(llama, device="card") == "triton"


@SLOW
def test_speech_pooling_and_split_models_fall_back_too(llama, install, tmp_path):
    from tests.engine.speech.test_whisper import random_whisper

    install(DAMAGE["is wrong"])
    assert answer(llama, tensor_parallel=2) == "native"
    random_whisper(tmp_path / "whisper", decoder_layers=1, encoder_layers=1)
    save_model(tmp_path / "bert")
    for kind, name in ((SpeechEngine, "whisper"), (PoolingEngine, "bert")):
        engine = kind(str(tmp_path / name), EngineOptions())
        engine.close()
        assert engine.backend_name == "native"


def test_the_cpus_own_kernels_are_not_checked_at_a_start(llama, monkeypatch):
    forbid_children(monkeypatch)
    assert answer(llama, device="cpu") == "native"


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        (SelfCheckResult(), ("auto", "auto")),
        (SelfCheckResult("wrong", "why", torch_works=True), ("reference", "auto")),
        (SelfCheckResult("no compiler", "why", torch_works=True), ("reference", "auto")),
        (SelfCheckResult("out of memory", "why", torch_works=True), ("auto", "cpu")),
        (SelfCheckResult("crashed", "why"), ("auto", "cpu")),
    ],
)
def test_a_card_keeps_the_model_if_torch_works_there(verdict, expected, llama, monkeypatch, caplog):
    monkeypatch.setattr(device_check, "choose_platform", lambda *_: CARD)
    monkeypatch.setattr(device_check, "_check", lambda *_, **__: verdict)
    with caplog.at_level(logging.WARNING):
        options = device_check.checked_options(Checkpoint.open(llama[0]), EngineOptions())
    assert (options.backend, options.device) == expected
    assert ("cuda:0 (H100) failed its self-check: why" in caplog.text) != verdict.passed


@pytest.mark.parametrize(
    ("outcome", "kept"),
    [("passed", 2), ("wrong", 2), ("crashed", 1), ("timed out", 1), ("out of memory", 0), ("no compiler", 0)],
)
def test_a_failure_that_may_pass_is_not_kept(outcome, kept, tmp_path):
    verdicts.write_verdict(file := tmp_path / "verdict", verdict := SelfCheckResult(outcome))
    now = verdicts.read_verdict(file)
    os.utime(file, (0, file.stat().st_mtime - 86400))
    assert [now, verdicts.read_verdict(file)] == [verdict] * kept + [None] * (2 - kept)
    for damaged in ("", "[]", '{"outcome": "passed", "other": 1}'):
        file.write_text(damaged)
        assert verdicts.read_verdict(file) is None


def test_a_verdict_holds_only_for_what_was_checked(llama, tmp_path, monkeypatch):
    job = CheckJob(EngineOptions(), Checkpoint.open(llama[0]))
    tiny_checkpoint(tmp_path / "other", num_hidden_layers=1, intermediate_size=128)
    files = [
        verdicts.verdict_file(CARD, job),
        verdicts.verdict_file(replace(CARD, card="H200"), job),
        verdicts.verdict_file(CARD, job._replace(options=EngineOptions(dtype="float16"))),
        verdicts.verdict_file(CARD, job._replace(checkpoint=Checkpoint.open(tmp_path / "other"))),
    ]
    assert verdicts.verdict_file(CARD, job._replace(options=EngineOptions(kv_cache_size="1GiB"))) == files[0]
    monkeypatch.setattr(verdicts, "SOURCES", (*verdicts.SOURCES, tmp_path))
    for change in (
        lambda: monkeypatch.setattr(diagnosis, "_nvidia_driver", lambda root: "999.1"),
        lambda: monkeypatch.setattr(torch, "__version__", "9.9"),
        lambda: (tmp_path / "kernel.py").write_text("1"),
        lambda: (tmp_path / "kernel.py").write_text("2"),
    ):
        change()
        files.append(verdicts.verdict_file(CARD, job))
    assert len(set(files)) == len(files)


@pytest.mark.parametrize(("compiler", "words"), [("/absent/cc", "cannot be run"), ("false", "Python's headers")])
def test_a_broken_compiler_is_named(compiler, words, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    assert words in diagnosis.compiler_problem()


def test_the_doctor_checks_the_cpu(capsys):
    assert main(["doctor", "--check", "--device", "cpu", "--json"]) == 0
    check = json.loads(capsys.readouterr().out)["check"]
    assert check["passed"] and 0 < max(check["errors"].values()) < 1
    assert {"linear", "attention", "moe", "scan", "sample"} <= {case.partition("(")[0] for case in check["errors"]}


@SLOW
def test_the_doctor_reports_every_case_after_a_wrong_one(llama, install, capsys):
    install(DAMAGE["is wrong"])
    assert main(["doctor", "--check", "-m", str(llama[0])]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[2].partition("(")[0] for line in lines if line.startswith("WRONG")] == ["norm"]
    assert "sample(" in lines[-2]
    assert lines[-1].startswith("self-check     failed: norm(")


def comparing(backend="auto", platform=None):
    """A `ComparingBackend` in this process, and the largest error that it has found in each case."""
    errors = {}

    def send(kind, case, error=0.0):
        if kind == "error":
            errors[case] = max(error, errors.get(case, 0))

    device = "cpu" if backend == "auto" else "auto"
    tested = TritonBackend(platform) if platform else select_backend(backend, device)
    return ComparingBackend(tested, platform or choose_platform(backend, device), send), errors


@pytest.mark.parametrize(
    ("case", "options", "words"),
    [
        ("deepseek_v3", {"quantization": "int8", "kv_dtype": "int8"}, ["latent_attention(", "up=int8", "cache=int8"]),
        ("gpt_oss", {}, ["sinks", "window=", "clamped_silu"]),
        ("qwen3_next", {}, ["scan(", "causal_conv("]),
        ("gemma2", {"kv_dtype": "fp8_e5m2"}, ["cap", "cache=fp8_e5m2"]),
        ("bloom", {}, ["slopes", "centred"]),
        ("llama", {"tensor_parallel": 2}, ["queries=2, keys=1"]),
        ("smolvlm", {}, ["encoder_attention("]),
        ("mamba", {}, ["channel_scan("]),
    ],
)
def test_the_cases_are_the_models_own(case, options, words, tmp_path, tmp_path_factory):
    if case in CASES:
        tiny_checkpoint(tmp_path, CASES[case][0], **CASES[case][1])
    folder = tmp_path if case in CASES else built(case, tmp_path_factory.getbasetemp())[0]
    ops, errors = comparing()
    run_model(ops, Checkpoint.open(folder), EngineOptions(**options))
    assert max(errors.values()) < 1
    assert all(any(word in name for name in errors) for word in words)


def test_a_block_sparse_pattern_is_checked_with_few_local_blocks(tmp_path):
    phi3_small_checkpoint(tmp_path)
    ops, errors = comparing()
    run_model(ops, Checkpoint.open(tmp_path), EngineOptions())
    assert max(errors.values()) < 1
    assert all(any(word in name for name in errors) for word in ("sparsity=(block=16, local=1", "gegelu"))


def test_a_product_that_only_adapters_use_is_checked(llama, monkeypatch):
    from treadle_engine.backends.native import NativeBackend

    right = NativeBackend.linear

    def wrong_for_gates_apart(self, out, x, matrix, activation="none", scale=1.0, accumulate=False):
        right(self, out, x, matrix, activation, scale * (1.1 if out.shape[1] == 2 * 136 else 1), accumulate)

    monkeypatch.setattr(NativeBackend, "linear", wrong_for_gates_apart)
    ops, errors = comparing()
    run_model(ops, Checkpoint.open(llama[0]), EngineOptions())
    wrong = [case for case, error in errors.items() if error > 1]
    assert all(any(shape in case for case in wrong) for shape in ("[272, 96] gated", "[272, 48]", "[272, 6]"))
    assert all("out=float32[272]" in case for case in wrong)


@SLOW
@pytest.mark.parametrize("family", ["whisper", "bert", "mpnet", "qwen3"])
def test_right_kernels_pass_for_speech_and_pooling_models(family, tmp_path):
    from tests.engine.speech.test_whisper import random_whisper

    if family == "whisper":
        random_whisper(tmp_path, decoder_layers=1, encoder_layers=1)
    else:
        save_model(tmp_path, family)
    ops, errors = comparing("triton")
    run_model(ops, Checkpoint.open(tmp_path), EngineOptions(dtype="float16"))
    assert 0 < max(errors.values()) < 0.7
    assert {"embed", "norm", "linear"} <= {case.partition("(")[0] for case in errors}


def test_a_graph_that_replays_wrongly_is_caught(interpreter, monkeypatch):
    ops, errors = comparing(platform=with_graphs(monkeypatch))
    ops.blend(ops.buffer(3, 64), ops.buffer(3, 64), accumulate=True)
    assert max(errors.values()) < 1
    capture = Device.capture
    monkeypatch.setattr(Device, "capture", lambda self, work: capture(self, lambda: None))
    ops.blend(ops.buffer(2, 64), ops.buffer(2, 64), accumulate=True)
    assert max(errors.values()) > 1


@SLOW
@pytest.mark.parametrize("case", ["qwen3_next", "deepseek_v3"])
def test_every_op_passes_from_a_graph_at_each_size(case, tmp_path, interpreter, monkeypatch):
    tiny_checkpoint(tmp_path, CASES[case][0], **CASES[case][1])
    ops, errors = comparing(platform=(platform := with_graphs(monkeypatch)))
    send, replays = ops._send, defaultdict(list)  # for each case, the replays in each of its runs

    def counted(kind, case, error=0.0):
        if kind == "error":
            replays[case].append(platform.runtime.replays - sum(map(sum, replays.values())))
        send(kind, case, error)

    monkeypatch.setattr(ops, "_send", counted)
    run_model(ops, Checkpoint.open(tmp_path), EngineOptions(step_tokens=16))
    assert max(errors.values()) < 1
    runs = [counts for case, counts in replays.items() if not case.startswith("sample(")]
    assert all(set(counts) == {1} for counts in runs)
    sizes = Counter(map(len, runs))  # the adapters' two ranks take the five sizes in turn
    assert sizes.keys() == {2, 3, 5} and sizes[2] == sizes[3]


def test_tolerances_allow_a_cards_rounding_and_little_else():
    torch.manual_seed(0)
    x, weight = torch.randn(32, 4096).bfloat16().float(), (torch.randn(4096, 512) / 64).bfloat16().float()
    exact, half = x @ weight, tolerances.PRODUCTS[torch.bfloat16]
    parts = [(a @ b).bfloat16() for a, b in zip(x.chunk(8, 1), weight.chunk(8), strict=True)]
    assert tolerances.relative_error(sum(parts), exact, half) < 0.5  # split-K, added in bfloat16
    one_value = exact.clone()
    one_value[3, exact[3].abs().argmax()] = 0
    for wrong in (exact * 1.005, x[:, :-8] @ weight[:-8], one_value, exact * torch.nan):
        assert tolerances.relative_error(wrong.bfloat16(), exact, half) > 1

    x, weight = torch.randn(32, 4096), torch.randn(4096, 512) / 64
    tf32 = [(part.view(torch.int32) & -(1 << 13)).view(torch.float32) for part in (x, weight)]
    assert tolerances.relative_error(tf32[0] @ tf32[1], x @ weight, tolerances.PRODUCTS[torch.float32]) < 0.5


@SLOW
@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_triton_passes_the_standard_cases_with_room_to_spare(dtype):
    ops, errors = comparing("triton")
    run_standard_cases(ops, EngineOptions(dtype=dtype))
    assert max(errors.values()) < 0.7


@SLOW
@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize("model", real_shapes.HEADS | real_shapes.ENCODER_HEADS)
def test_the_heads_of_real_models(model):
    ops, errors = comparing("triton")
    heads = real_shapes.HEADS.get(model) or real_shapes.ENCODER_HEADS[model]
    dtype = ops.resolve_dtype("bfloat16" if model in real_shapes.HEADS else "float16", "")
    inputs = InputBuffers(24, steps.PAGES, axes=1, windows=False, spans=False, slots=False)
    for chunks in steps.steps([24, 2], 100):
        batch = inputs.batch(rows := inputs.fill(chunks))
        qkv, out = ops.buffer(rows, heads.qkv_width), ops.buffer(rows, heads.queries * heads.size)
        if model in real_shapes.HEADS:
            cache = ops.kv_cache(steps.PAGES, heads, dtype)
            ops.rope(qkv, heads, cache, batch, ops.buffer(rows, heads.size, precise=True))
            ops.attention(out, qkv, heads, cache, batch, 1.0)
        else:
            ops.encoder_attention(out, qkv, heads, 1.0, torch.zeros(rows, dtype=torch.int32))
    assert 0 < max(errors.values()) < 0.7


@SLOW
@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize("model", real_shapes.EXPERTS)
def test_the_expert_counts_of_real_models(model):
    ops, errors = comparing("triton")
    (count, top_k, routing), dtype = real_shapes.EXPERTS[model], ops.resolve_dtype("bfloat16", "")
    forms = ("float32", count, 64), (dtype, 32, 64, True, count), (dtype, 64, 32, False, count)
    experts = Experts(*(ops.matrix(MatrixFormat(*form)) for form in forms), top_k, "silu", routing)
    ops.moe(ops.buffer(5, 64), ops.buffer(5, 64), experts)
    assert 0 < max(errors.values()) < 0.7
