"""How far a right kernel may be from the float32 reference, and the measure of that distance."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from treadle_engine.backends.base import Matrix
from treadle_engine.quantization.formats import FLOAT_TYPES, MatrixFormat

# Each is relative to a row's length, and is two to four times what rounding gives.
# These ops compute in float32, with fast exp and rsqrt, and round their result once.
ELEMENTWISE_OPS = ("embed", "norm", "blend", "rope", "causal_conv")
ELEMENTWISE = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 6e-3}
# The others also round what they multiply, which for float32 may be to TF32, and add in any order.
PRODUCTS = {torch.float32: 3e-3, torch.float16: 4e-3, torch.bfloat16: 1.6e-2}
INT8_INPUTS, FP8_INPUTS = 2.5e-2, 8e-2  # added for each matrix whose inputs are rounded to a byte
# FP4 inputs get fp8's too. The reference rounds them alike, so it only allows for values that are near a midpoint.
# A tiny difference before rounding can be a whole step after it.
BYTE_CACHES = {"int8": 2e-2, "fp8": 8e-2, "fp8_e5m2": 0.16}
TF32_BIAS = 1.5e-3  # TF32 truncates, so its products are all slightly too small
WORST = 1e9  # stands for a result that is not finite, which JSON cannot hold


def tolerance(op: str, dtypes: Iterable[torch.dtype], operands: Sequence[torch.dtype]) -> float:
    """For an op whose arguments have these `dtypes`, and whose matrices multiply these `operands`."""
    table = ELEMENTWISE if op in ELEMENTWISE_OPS else PRODUCTS
    added = sum(FP8_INPUTS if dtype.is_floating_point else INT8_INPUTS for dtype in operands if dtype.itemsize == 1)
    return max(table.get(dtype, 0.0) for dtype in (torch.float32, *dtypes, *operands)) + added


def operand_dtype(form: MatrixFormat, packed: Matrix) -> torch.dtype:
    """What a matrix's inputs are rounded to. The Triton backend says so, and the native one follows the weights."""
    return getattr(packed, "operand", torch.int8 if form.quantized or form.coding else FLOAT_TYPES[form.number])


def relative_error(actual: Tensor, expected: Tensor, allowed: float, spared_rows: int = 0) -> float:
    """The error of `got` [rows, width] as a share of what is allowed, so that above 1 it is wrong.

    It is the worst of three: of a row, of one value, and of the overall scale. Rounding averages out of the last, so
    that finds a bias far below `allowed`. The `spared_rows` worst rows are left out.
    """
    actual, expected = actual.float(), expected.float()
    if not actual.isfinite().all():
        return WORST
    difference = actual - expected
    if spared_rows:
        kept = difference.norm(dim=1).argsort()[:-spared_rows]
        difference, expected = difference[kept], expected[kept]
    squares = expected.square()
    typical = squares.mean().clamp_min(1.0 if expected.numel() < 64 else 1e-30)  # a few values may all be near 0
    sizes = squares.mean(1, keepdim=True).clamp_min(typical).sqrt()
    row = (difference.square().mean(1, keepdim=True).sqrt() / sizes).max() / (1 + 6 / expected.shape[1] ** 0.5)
    value = (difference.abs() / expected.abs().clamp_min(sizes)).max() / 24  # gates give rounding a long tail
    scale = (difference * expected).mean().abs() / typical
    allowed_scale = max(allowed / 8, min(allowed, TF32_BIAS)) + 3 * allowed / expected.numel() ** 0.5
    errors = torch.stack([row / allowed, value / allowed, scale / allowed_scale])
    return float(errors.max().nan_to_num(WORST).clamp_max(WORST))
