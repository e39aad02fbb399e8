"""NVFP4 and MXFP4 on matrix units that read them. `test_compiling.py` looks for the instruction."""

import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.backends.accelerated import triton_backend
from tests.engine.backends.triton import scaled_dot
from tests.engine.backends.triton.test_self_check import comparing
from tests.engine.quantization.test_published import WIDE, compress, describe
from tests.tiny import tiny_checkpoint
from treadle_engine.backends.base import Experts
from treadle_engine.backends.reference import ReferenceBackend
from treadle_engine.backends.select import choose_platform
from treadle_engine.backends.triton import matrices
from treadle_engine.backends.triton.matrices import FP4
from treadle_engine.quantization.formats import FP4_LEVELS, CodedMatrix, Coding, MatrixFormat
from treadle_engine.quantization.fp4 import round_to_fp4
from treadle_engine.selfcheck.comparing import Fp4InputMatrix
from treadle_engine.selfcheck.weights import random_weight
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.loader import WeightLoader
from treadle_engine.weights.safetensors.published import SafetensorsSource

NVFP4, MXFP4 = (Coding("fp4", 4, group, fp4_inputs=True) for group in (16, 32))
BOTH = pytest.mark.parametrize("coding", [NVFP4, MXFP4], ids=["NVFP4", "MXFP4"])
CPU, LAYER = torch.device("cpu"), "model.layers.0.mlp"
MLP_SHAPE = WIDE["intermediate_size"], WIDE["hidden_size"]


@pytest.fixture(autouse=True)
def fp4(monkeypatch):
    torch.manual_seed(0)
    if os.environ.get("TRITON_INTERPRET") == "1":
        scaled_dot.teach(monkeypatch)
    elif not choose_platform("triton").fp4:
        pytest.skip("this card has no FP4")


def both_matrices(ops, coding, *sizes):
    """Each row has its own second scale, as rows of fused layers do."""
    form = MatrixFormat("float16", *sizes, coding=coding)
    weight, bias = random_weight(form, CPU), torch.randn(form.experts * form.rows)
    if coding == NVFP4:
        weight.scales.mul_(torch.rand(len(bias), 1) + 0.5)
    matrix = ops.matrix(form, lambda: weight, bias)
    assert matrix.operand == FP4
    return matrix, Fp4InputMatrix(form, weight, bias)


@BOTH
@pytest.mark.parametrize(("rows", "outputs", "inputs", "gated"), [(1, 50, 608, True), (131, 150, 96, False)])
def test_products_are_those_of_rounded_inputs(coding, rows, outputs, inputs, gated):
    ops = triton_backend("float16", fp4=True, processors=8)  # the first case is split along its inputs
    matrix, reference = both_matrices(ops, coding, outputs, inputs, gated)
    x = torch.randn(rows, inputs + 7)[:, :inputs] * torch.logspace(0, -4, inputs)
    x[1:2] = 0
    expected = (got := torch.randn(rows, outputs)).clone()
    ops.linear(got, x, matrix, "silu", 0.7, accumulate=True)
    ReferenceBackend().linear(expected, x, reference, "silu", 0.7, accumulate=True)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@BOTH
def test_experts(coding):
    ops, router = triton_backend("float16", fp4=True), torch.randn(3, 64)
    ups, downs = both_matrices(ops, coding, 32, 64, True, 3), both_matrices(ops, coding, 64, 32, False, 3)
    x, results = torch.randn(21, 64), torch.zeros(2, 21, 64)
    for backend, out, up, down in zip((ops, ReferenceBackend()), results, ups, downs, strict=True):
        routing = backend.matrix(MatrixFormat("float32", 3, 64), lambda: router)
        backend.moe(out, x, Experts(routing, up, down, 2, "silu"))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@BOTH
def test_ties_go_to_the_even_level_and_what_is_not_finite_shows(coding):
    ops, form = triton_backend("float16", fp4=True), MatrixFormat("float16", 32, 32, coding=coding)
    identity = ops.matrix(
        form, lambda: CodedMatrix(2 * torch.eye(32, dtype=torch.uint8), torch.ones(32, 32 // coding.group))
    )
    ties, even = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], [0.0, 1, 1, 2, 2, 4, 4, 6]
    x, expected = (448 * torch.tensor([[*one, *(-value for value in one)] * 2] * 3) for one in (ties, even))
    if coding == MXFP4:
        x, expected = x / 7, expected / 7
    x[1, 3], x[2, 20] = torch.inf, torch.nan
    ops.linear(out := torch.empty(3, 32), x, identity)
    torch.testing.assert_close(out[0], expected[0])
    assert torch.equal(round_to_fp4(x[:1], coding.group), expected[:1])
    assert not out[1:].isfinite().any()


@BOTH
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(coding):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = preset_name_to_scheme("NVFP4" if coding == NVFP4 else "MXFP4", ["Linear"]).weights
    x = torch.randn(1, 1024) * torch.logspace(1, -2, 1024)
    groups, second = x.view(1, -1, coding.group), generate_gparam(x.min(), x.max()) if coding == NVFP4 else None
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), arguments, second)
    torch.testing.assert_close(round_to_fp4(x, coding.group), fake_quantize(x, scales, zeros, arguments, second))


@pytest.mark.parametrize(
    ("coding", "dtype", "has_fp4", "factor"),
    [
        pytest.param(replace(NVFP4, fp4_inputs=False), "float16", True, 1, id="W4A16"),
        pytest.param(NVFP4, "float32", True, 1, id="float32"),
        pytest.param(NVFP4, "float16", False, 1, id="another card"),
        pytest.param(replace(NVFP4, group=64), "float16", True, 1, id="other groups"),
        pytest.param(NVFP4, "float16", True, 1.01, id="not E4M3"),
        pytest.param(NVFP4, "float16", True, -1, id="negative"),
        pytest.param(MXFP4, "float16", True, 1.5, id="not a power of two"),
    ],
)
def test_inputs_are_otherwise_not_rounded(coding, dtype, has_fp4, factor):
    form = MatrixFormat(dtype, 16, 128, coding=coding)
    weight = random_weight(form, CPU)
    weight.scales[3, 1] *= factor
    assert triton_backend(dtype, fp4=has_fp4).matrix(form, lambda: weight).operand == getattr(torch, dtype)


def asks_for_fp4(folder):
    source = SafetensorsSource(Checkpoint.open(folder))
    return source.matrix(f"{LAYER}.up_proj.weight", MLP_SHAPE, MLP_SHAPE[1]).coding.fp4_inputs


@pytest.mark.parametrize("scheme", ["NVFP4", "MXFP4", "NVFP4A16", "MXFP4A16"])
def test_published_weights_stay_exact_and_the_checkpoint_chooses_the_inputs(tmp_path, scheme):
    compress(tmp_path, tiny_checkpoint(tmp_path, **WIDE), (scheme, {}))
    assert asks_for_fp4(tmp_path) == ("A16" not in scheme)
    ops, (outputs, inputs) = triton_backend("float16", fp4=True), MLP_SHAPE
    layers, results = {f"{LAYER}.{name}_proj": outputs for name in ("gate", "up")}, torch.empty(2, 3, outputs)
    x = torch.tensor(FP4_LEVELS)[torch.randint(16, (3, inputs))]
    x[:, ::16] = 6  # so rounding changes nothing
    for backend, out in zip((ops, ReferenceBackend()), results, strict=True):
        matrix = WeightLoader(Checkpoint.open(tmp_path), backend, "float16", None).linear(layers, inputs, gated=True)
        assert backend is not ops or (matrix.operand == FP4) == asks_for_fp4(tmp_path)
        backend.linear(out, x, matrix, "silu")
    assert (results[0] - results[1]).norm() < (3e-3 if "A16" in scheme else 1e-5) * results[1].norm()


def test_what_model_optimizer_and_mixed_checkpoints_ask_for(tmp_path):
    compress(tmp_path, tiny_checkpoint(tmp_path, **WIDE), ("NVFP4A16", {}))
    describe(tmp_path, {"quant_algo": "NVFP4"})
    assert not asks_for_fp4(tmp_path)
    file = tmp_path / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(weights | {f"{LAYER}.up_proj.input_scale": torch.ones(())}, file)
    assert asks_for_fp4(tmp_path)
    fp4, fp8 = ({"num_bits": bits, "type": "float"} for bits in (4, 8))
    w4a4, w8a8 = ({"weights": numbers, "input_activations": numbers} for numbers in (fp4, fp8))
    for config, expected in (
        ({"quant_algo": "W4A8_NVFP4_FP8"}, False),
        ({"quant_algo": "MIXED_PRECISION", "config_groups": {"a": w4a4, "b": w8a8}}, True),
        ({"quant_algo": "NVFP4", "config_groups": {"a": w4a4, "b": {"weights": fp4}}}, False),
    ):
        describe(tmp_path, config)
        assert asks_for_fp4(tmp_path) == expected


@BOTH
@pytest.mark.usefixtures("bfloat16")
def test_the_self_check_passes_a_right_product_and_not_one_that_is_slightly_wrong(coding, monkeypatch):
    def error():
        ops, errors = comparing(platform=replace(choose_platform("triton"), fp4=True))
        dtype = ops.resolve_dtype("bfloat16", "")
        up, down = (MatrixFormat(dtype, 128, 128, gated, 2, coding) for gated in (True, False))
        ops.linear(ops.buffer(16, 128), ops.buffer(16, 128), ops.matrix(replace(down, experts=1)))
        experts = Experts(*map(ops.matrix, (MatrixFormat("float32", 2, 128), up, down)), 2, "silu")
        ops.moe(ops.buffer(16, 128), ops.buffer(16, 128), experts)
        assert len(errors) == 2
        assert all("W4A4" in case for case in errors)
        return max(errors.values())

    assert error() < 0.5
    split = matrices.split_scales
    if coding == NVFP4:
        monkeypatch.setattr(matrices, "split_scales", lambda scales, group: split(1.04 * scales, group))
    else:
        monkeypatch.setattr(matrices, "split_scales", lambda scales, group: split(scales.roll(1, 1), group))
    assert error() > 1
