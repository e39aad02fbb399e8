"""The native products with published codes, and with our own 5 and 6 bits, on every instruction set."""

from dataclasses import replace

import pytest
import torch

from tests.engine.backends.test_ops import CODINGS, ISAS, TOLERANCE, agree, random_matrix
from treadle_engine.backends.base import Experts
from treadle_engine.backends.native import NativeBackend
from treadle_engine.quantization.formats import NARROW_BITS, CodedMatrix, Coding, MatrixFormat

pytestmark = pytest.mark.parametrize("isa", ISAS)
INTEGER_CODINGS = [coding for coding in CODINGS if coding.levels != "fp8"]


@pytest.mark.parametrize("coding", INTEGER_CODINGS, ids=str)
def test_a_row_of_published_codes_does_not_depend_on_its_batch(isa, coding):
    ops, x = NativeBackend(isa), torch.randn(29, 200)
    matrix, results = random_matrix(ops, MatrixFormat("float16", 40, 200, coding=coding), bias=True), []
    for rows in (1, 4, 5, 16, 29):
        ops.linear(out := torch.empty(rows, 40), x[:rows], matrix)
        results.append(out[0])
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("coding", [*INTEGER_CODINGS, Coding("natural", 5, 32), Coding("integer", 6, 32)], ids=str)
def test_sums_of_published_codes_do_not_saturate(isa, coding):
    def compute(ops):
        form = MatrixFormat("float16", 32, 256, coding=replace(coding, offsets=False, ordered=False, superblocks=False))
        codes = torch.tensor([0, 7, 11, 255], dtype=torch.uint8).repeat(256, 8).T & (1 << coding.bits) - 1
        matrix = ops.matrix(form, lambda: CodedMatrix(codes, torch.ones(32, -(-256 // coding.group))))
        ops.linear(out := torch.empty(6, 32), torch.tensor([1.0, -1.0]).repeat(256, 3).T.contiguous(), matrix)
        return out

    agree(NativeBackend(isa), compute, 1e-2)  # an input of 63.5 steps rounds to 64


@pytest.mark.parametrize("number", NARROW_BITS)
@pytest.mark.parametrize("inputs", [1, 130, 640])
def test_int5_and_int6(isa, number, inputs):
    def compute(ops):
        matrix = random_matrix(ops, MatrixFormat(number, 40, inputs), bias=True)
        results = [torch.empty(rows, 40) for rows in (1, 4, 5, 29)]
        for out in results:
            ops.linear(out, torch.randn(len(out), inputs), matrix)
        router = random_matrix(ops, MatrixFormat("float32", 3, 40))
        up, down = (random_matrix(ops, MatrixFormat(number, *sizes, 3)) for sizes in ((9, 40, True), (40, 9, False)))
        ops.moe(results[-1], torch.randn(29, 40), Experts(router, up, down, 2, "silu"))
        return torch.cat(results)

    agree(NativeBackend(isa), compute, TOLERANCE["int8"])
