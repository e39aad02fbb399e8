# fmt: off
# ruff: noqa: SIM300, since an upper-case name here is a parameter
"""Elementwise helpers that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def activate(x, NAME: tl.constexpr):
    """Applies the activation function NAME."""
    if NAME == "silu":
        x = x / (1 + tl.exp(-x))
    elif NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    elif NAME == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "quick_gelu":
        x = x / (1 + tl.exp(-1.702 * x))
    elif NAME == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif NAME == "tanh":
        x = 2 / (1 + tl.exp(-2 * x)) - 1
    elif NAME == "clamped_silu":
        x = tl.where(x > 7, 7.0, x)
        x = x / (1 + tl.exp(-1.702 * x))
    elif NAME == "gegelu":
        x = tl.where(x > 20, 20.0, x)
        x = x / (1 + tl.exp(-1.702 * x))
    else:
        tl.static_assert(NAME == "none")
    return x


@triton.jit
def gated_input(ups, NAME: tl.constexpr):
    """What gates under the activation NAME multiply."""
    if NAME == "clamped_silu":
        ups = tl.where(ups > 7, 7.0, tl.where(ups < -7, -7.0, ups)) + 1
    elif NAME == "gegelu":
        ups = tl.where(ups > 20, 20.0, tl.where(ups < -20, -20.0, ups)) + 1
    return ups


@triton.jit
def store(pointers, values, mask, ACCUMULATE: tl.constexpr):
    """A masked store, which with ACCUMULATE adds to what is there."""
    if ACCUMULATE:
        values += tl.load(pointers, mask, 0.0).to(tl.float32)
    tl.store(pointers, values, mask)


@triton.jit
def magnitude(x):
    """The absolute value, with NaN as infinity, because `tl.max` ignores NaN."""
    return tl.where(x == x, tl.abs(x), float("inf"))


@triton.jit
def to_byte(x, BYTE: tl.constexpr):
    """Rounds to int8 or fp8. `x` must be within that type's range."""
    if BYTE == tl.int8:
        x = tl.floor(x + 0.5)
    else:  # rounds the mantissa by hand, since the interpreter's conversion drops the carry
        STEP: tl.constexpr = 1 << (23 - BYTE.fp_mantissa_width)
        x = ((x.to(tl.int32, bitcast=True) + STEP // 2) & -STEP).to(tl.float32, bitcast=True)
    return x.to(BYTE)
